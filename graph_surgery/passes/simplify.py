"""Rewrites exporters' idioms into plainer forms, where the axis analysis shows them to be equal."""

from dataclasses import replace

import onnx_graphsurgeon as gs

from hotrow.graph_surgery.analysis.axes.facts import Content
from hotrow.graph_surgery.analysis.axes.propagate import AxisAnalysis
from hotrow.graph_surgery.ir.builder import Builder, remove_identities
from hotrow.graph_surgery.ir.lookup_nodes import add_lookups, lookups_of
from hotrow.graph_surgery.ir.nodes import LOOKUP


def _inline_if_decided(node: gs.Node, analysis: AxisAnalysis, builder: Builder) -> None:
    """Exporters write an If around a squeeze, to test a size that is often fixed."""
    values = analysis[node.inputs[0]].values
    if values is None or (condition := values.flat[0].number) is None:
        return
    branch = node.attrs["then_branch" if condition else "else_branch"]
    builder.graph.nodes.extend(branch.nodes)
    for output, result in zip(list(node.outputs), branch.outputs, strict=True):
        builder.redefine(output, result)


def _drop_even_offsets(node: gs.Node, analysis: AxisAnalysis, builder: Builder) -> None:
    """Bags of one length need no offsets, because the keys' last axis can be the bag."""
    lookups = old = lookups_of(node)
    for position, lookup in enumerate(old):
        if lookup.offsets is None or analysis[lookup.rows].content is not Content.PER_ROW:
            continue
        if length := analysis[lookup.offsets].step.number:
            keys = builder.reshape(lookup.keys, -1, length)
            weights = lookup.weights and builder.reshape(lookup.weights, -1, length)
            even = replace(lookup, keys=keys, offsets=None, weights=weights)
            lookups = [*lookups[:position], even, *lookups[position + 1 :]]
    if lookups is not old:
        add_lookups(builder.graph, lookups)


def simplify(graph: gs.Graph, analysis: AxisAnalysis, prefix: str) -> None:
    """`analysis` no longer describes the graph afterwards. New tensors' names get `prefix`."""
    builder = Builder(graph, prefix)
    for node in list(graph.nodes):
        if node.op == "If":
            _inline_if_decided(node, analysis, builder)
        elif node.op == LOOKUP:
            _drop_even_offsets(node, analysis, builder)
    graph.cleanup().toposort()
    remove_identities(graph)
