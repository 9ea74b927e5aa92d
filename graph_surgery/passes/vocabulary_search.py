"""Replaces each integer vocabulary that stays in the graph with a search in ordinary operators.

Only ONNX Runtime has LabelEncoder. The sorted ids form a static B-tree, in which each step gathers
one node and counts its entries that are below the id.
"""

from typing import Any

import numpy as np
import onnx_graphsurgeon as gs
from numpy.typing import NDArray

from hotrow.graph_surgery.ir.builder import Builder
from hotrow.graph_surgery.ir.nodes import INT64, all_nodes

_FAN_OUT = 32
_LARGEST = np.iinfo(np.int64).max
# Earlier opsets cannot compare integers or choose between them.
_FIRST_OPSET = 11
_WHY_IT_STAYS = "the graph does more with its numbers than read a table that moved"


def _padded(values: NDArray[Any], padding: Any) -> NDArray[Any]:
    return np.pad(values, (0, -len(values) % _FAN_OUT), constant_values=padding)


def _levels(ids: NDArray[np.int64]) -> list[NDArray[np.int64]]:
    """Return the tree from its root down. An entry is the largest id of the node below it."""
    levels = [_padded(ids, _LARGEST).reshape(-1, _FAN_OUT)]
    while len(levels[0]) > 1:
        levels.insert(0, _padded(levels[0][:, -1], _LARGEST).reshape(-1, _FAN_OUT))
    return levels


def _replace(graph: gs.Graph, node: gs.Node) -> None:
    ids, first = np.unique(np.array(node.attrs["keys_int64s"], INT64), return_index=True)
    default = np.array(node.attrs.get("default_int64", -1), INT64)
    # No id is above the added last one, so every search ends inside the tree.
    ids = np.append(ids, _LARGEST)
    numbers = np.append(np.array(node.attrs["values_int64s"], INT64)[first], default)
    wanted, result = node.inputs[0], node.outputs[0]
    build = Builder(graph, f"{result.name}/search")
    column = build.with_axes("Unsqueeze", wanted, [-1])

    def count_below(entries: gs.Tensor) -> gs.Tensor:
        flags = build.cast(build.add("Less", entries, column, dtype=np.dtype(bool)), np.dtype("i4"))
        return build.cast(build.with_axes("ReduceSum", flags, [-1], keepdims=0), INT64)

    root, *levels = _levels(ids)
    position = count_below(build.constant(root[0]))
    for level in levels:
        below = count_below(build.add("Gather", build.constant(level), position))
        position = build.add("Add", build.add("Mul", position, np.array(_FAN_OUT)), below)
    nearest = build.add("Gather", build.constant(ids), position)
    is_known = build.add("Equal", nearest, wanted, dtype=np.dtype(bool))
    number = build.add("Gather", build.constant(numbers), position)
    build.redefine(result, build.add("Where", is_known, number, default, dtype=INT64))


def search_vocabularies(graph: gs.Graph, min_rows: int) -> dict[str, str]:
    """Return why each vocabulary of at least `min_rows` ids stays, by the name of its result."""
    reasons = {}
    for scope, node in all_nodes(graph, "LabelEncoder"):
        ids, numbers = node.attrs.get("keys_int64s", ()), node.attrs.get("values_int64s", ())
        if graph.opset >= _FIRST_OPSET and len(ids) == len(numbers) == len(set(ids)) > 0:
            if len(ids) >= min_rows:
                reasons[node.outputs[0].name] = f"a vocabulary of {len(ids):,} ids; {_WHY_IT_STAYS}"
            _replace(scope, node)
    graph.cleanup().toposort()
    return reasons
