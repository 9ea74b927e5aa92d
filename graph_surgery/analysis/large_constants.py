"""Explains why each large constant that is not a table stays in the graph."""

import math
from collections.abc import Collection

import numpy as np
import onnx_graphsurgeon as gs

from hotrow.graph_surgery.ir.nodes import constants_of

# The layers of an ordinary recommender are below both of these.
_LARGE_BYTES, _LONG_AXIS = 8 << 20, 10_000


def _reason(constant: gs.Constant) -> str:
    gathers = [n for n in constant.outputs if n.op.startswith("Gather") and n.inputs[0] is constant]
    if not gathers:
        users = " and ".join(sorted({node.op for node in constant.outputs}))
        return f"it is a weight of {users}, and no Gather picks rows from it"
    node = gathers[0]
    if "float" not in str(constant.dtype):
        return f"it holds {constant.dtype}, and tables hold float32, float16 or bfloat16"
    if isinstance(node.inputs[1], gs.Constant):
        return f"{node.op} picks the same rows from it for every request"
    if node.op == "Gather" and node.attrs.get("axis", 0) not in (0, -len(constant.shape)):
        return (
            f"Gather picks along its axis {node.attrs['axis']}, and a table's rows are its axis 0"
        )
    return f"{node.op} reads it in a way, or in a subgraph, that a lookup cannot replace"


def large_constants(graph: gs.Graph, tables: Collection[str], min_rows: int) -> dict[str, str]:
    """Return the size and the reason for each, by its name. `tables` are left out."""
    reasons = {}
    for constant in constants_of(graph):
        if constant.name in tables or not len(constant.shape):
            continue
        is_indexed = any(
            node.op.startswith("Gather") and isinstance(node.inputs[1], gs.Variable)
            for node in constant.outputs
        )
        size = math.prod(constant.shape) * np.dtype(constant.dtype).itemsize
        long_axis = min(max(min_rows, 1000), _LONG_AXIS) if is_indexed else _LONG_AXIS
        if size >= _LARGE_BYTES or max(constant.shape) >= long_axis:
            shape = " x ".join(f"{length:,}" for length in constant.shape)
            reasons[constant.name] = f"{shape}; {_reason(constant)}"
    return reasons
