"""Finds the precision of a model's own arithmetic, which bounds how well two runtimes can agree."""

import onnx_graphsurgeon as gs
from onnx import TensorProto

from hotrow.graph_surgery.ir.lookup_nodes import lookups_of
from hotrow.graph_surgery.ir.nodes import (
    LOOKUP,
    REARRANGING,
    all_nodes,
    has_narrow_arithmetic,
    producer,
    skip,
)
from hotrow.graph_surgery.passes.precision import Precision


def _is_stored_rows(tensor: gs.Tensor) -> bool:
    node = producer(skip(tensor, *REARRANGING), LOOKUP)
    return node is not None and all(each.combiner == "none" for each in lookups_of(node))


def own_precision(graph: gs.Graph) -> Precision:
    """Rows that were stored in 16 bits and are cast back to them lose nothing, and do not count."""
    casts = {n.attrs["to"] for _, n in all_nodes(graph, "Cast") if not _is_stored_rows(n.inputs[0])}
    is_narrow = has_narrow_arithmetic(graph)
    has_bf16 = any(str(t.dtype) == "bfloat16" for _, n in all_nodes(graph) for t in n.outputs)
    if TensorProto.BFLOAT16 in casts or (is_narrow and has_bf16):
        return "bf16"
    return "fp16" if is_narrow or TensorProto.FLOAT16 in casts else "fp32"
