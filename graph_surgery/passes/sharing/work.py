"""Counts a graph's work, to show how much of it no longer runs for each candidate."""

from collections.abc import Collection
from dataclasses import dataclass

import onnx_graphsurgeon as gs

from hotrow.graph_surgery.analysis.axes.facts import Facts
from hotrow.graph_surgery.analysis.axes.propagate import AxisAnalysis
from hotrow.graph_surgery.analysis.axes.sizes import Size, product
from hotrow.graph_surgery.ir.lookup_nodes import lookups_of
from hotrow.graph_surgery.ir.nodes import INTERACTION, LOOKUP

ASSUMED_LENGTH = 100
"""The size at which a free axis, such as the length of a history, is counted."""


@dataclass(frozen=True)
class Work:
    multiplications: int
    keys: int


def _count(facts: Facts, times: Size | None = None) -> int:
    """Count a tensor's elements for each row. A tensor that has no rows costs nothing more."""
    if facts.rows is None:
        return 0
    return product([*facts.dims, *([times] if times else [])]).for_one_row().at(ASSUMED_LENGTH)


def _depth(node: gs.Node, analysis: AxisAnalysis) -> Size | None:
    """The number of products in each element of a layer's output."""
    if node.op == "Conv":
        return product(analysis[node.inputs[1]].dims[1:])
    if node.op in ("Gemm", "MatMul"):
        return analysis[node.inputs[0]].dims[0 if node.attrs.get("transA") else -1]
    return None


def work_for_each_row(graph: gs.Graph, row_inputs: Collection[str]) -> Work:
    """Nodes whose rows interact are left out, because the analysis knows nothing of their sizes."""
    analysis, multiplications, keys = AxisAnalysis(graph, row_inputs), 0, 0
    for node in graph.nodes:
        if node.op == LOOKUP:
            keys += sum(_count(analysis[lookup.keys]) for lookup in lookups_of(node))
        elif node.op == INTERACTION:
            keys += _count(analysis[node.inputs[0]])
        elif (result := analysis[node.outputs[0]]).rows and (depth := _depth(node, analysis)):
            multiplications += _count(result, depth)
    return Work(multiplications, keys)
