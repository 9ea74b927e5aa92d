"""Turns the graph of one ranking request into the graph of several, as `vmap` does in JAX.

The executor cuts each request's candidates into groups of one size, and lays the groups end to end.
Every tensor that depends on a request gains a leading axis. On the user's side it counts requests,
so that side runs once for each. Where the candidates come in, it counts groups, and each group
reads its request's entry through an index. All the candidates of a group then meet one history in
a single matrix product.

Each entry of the leading axis gets exactly what the original graph gives it, whatever the graph
computes. Only cutting a request into groups needs a proof, and the caller must have that.
"""

from collections.abc import Collection
from dataclasses import replace

import onnx_graphsurgeon as gs

from hotrow.graph_surgery.analysis.axes.facts import UnprovedError
from hotrow.graph_surgery.analysis.axes.propagate import AxisAnalysis
from hotrow.graph_surgery.ir.builder import Builder, remove_identities
from hotrow.graph_surgery.ir.lookup_nodes import add_lookups, lookups_of
from hotrow.graph_surgery.ir.nodes import INT64, LOOKUP, reads
from hotrow.graph_surgery.passes.batching.stacking import Level, NotVectorisedError, Stacking
from hotrow.graph_surgery.passes.batching.vectorising_rules import RULES

REQUEST_OF_GROUP = "hotrow/request_of_group"
_FIRST_OPSET = 12


def _read_sizes(stacking: Stacking, node: gs.Node) -> None:
    """The sizes are those that one entry has, so they get no leading axis themselves."""
    builder, data = stacking.builder, node.inputs[0]
    axes = range(stacking.rank_of(data))[node.attrs.get("start") : node.attrs.get("end")]
    sizes = builder.sizes(data, [axis + 1 for axis in axes])
    if node.op == "Size":
        sizes = builder.add("ReduceProd", sizes, keepdims=0)
    builder.redefine(node.outputs[0], sizes)


def _look_up(stacking: Stacking, node: gs.Node) -> None:
    """The lookups of the users and of the candidates stay in one node, and so in one launch."""
    lookups = []
    for lookup in lookups_of(node):
        if level := max(map(stacking.level_of, lookup.inputs)):
            if lookup.offsets is not None:
                raise NotVectorisedError("a lookup pools by offsets")
            keys = stacking.stacked(lookup.keys, level)
            weights = lookup.weights and stacking.stacked(lookup.weights, level)
            lookup = replace(lookup, keys=keys, weights=weights)
            stacking.mark(lookup.rows, level)
        lookups.append(lookup)
    add_lookups(stacking.builder.graph, lookups)


def _visit(stacking: Stacking, node: gs.Node) -> None:
    if not (level := max(map(stacking.level_of, reads(node)), default=Level.NONE)):
        return
    if node.op in ("Shape", "Size"):
        _read_sizes(stacking, node)
    elif node.op == LOOKUP:
        _look_up(stacking, node)
    elif node.op in RULES:
        outputs = [tensor for tensor in node.outputs if tensor.name]
        # Picking the group's entry before it is repeated for the candidates copies far less.
        if any(stacking.analysis[tensor].rows for tensor in outputs):
            level = Level.GROUP
        RULES[node.op](stacking, node, level)
        for tensor in outputs:
            stacking.mark(tensor, level)
    else:
        raise NotVectorisedError(f"it has the operator {node.op}")


def vectorise(graph: gs.Graph, analysis: AxisAnalysis, shared: Collection[str]) -> None:
    """Add the leading axis, and a last input that gives each group's request.

    `analysis` has the candidates as its rows. After NotVectorisedError, the graph is unusable.
    """
    if graph.opset < _FIRST_OPSET:
        raise NotVectorisedError(f"its opset is older than {_FIRST_OPSET}")
    builder = Builder(graph, "hotrow/stacked")
    index = gs.Variable(REQUEST_OF_GROUP, INT64, [None])
    stacking = Stacking(builder, analysis, index)
    for tensor in graph.inputs:
        stacking.mark(tensor, Level.REQUEST if tensor.name in shared else Level.GROUP)
    graph.inputs.append(index)
    try:
        for node in list(graph.nodes):
            _visit(stacking, node)
    except UnprovedError as error:
        raise NotVectorisedError(f"a node {error}") from None
    graph.outputs = [stacking.stacked(tensor, Level.GROUP) for tensor in graph.outputs]
    graph.cleanup().toposort()
    remove_identities(graph)
