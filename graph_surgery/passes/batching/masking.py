"""Makes it harmless to pad a history, so that histories of different lengths can share a batch.

The axis analysis runs with the history's positions in the place of rows. It then proves that no
position affects another, except in the nodes that sum over the positions or normalise along them.
Each of those is given a mask, which leaves the padding out. If anything else mixes positions, as
self-attention does, or if their number reaches a score, the graph is not changed.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np
import onnx_graphsurgeon as gs

from hotrow.graph_surgery.analysis.axes.facts import Content, Facts, RowAxis
from hotrow.graph_surgery.analysis.axes.propagate import AxisAnalysis
from hotrow.graph_surgery.analysis.axes.sizes import Size
from hotrow.graph_surgery.ir.builder import Builder, remove_identities
from hotrow.graph_surgery.ir.lookup_nodes import add_lookups, lookups_of
from hotrow.graph_surgery.ir.nodes import FLOAT32, INT64, LOOKUP, axes_of

IS_PRESENT = "hotrow/is_present"
"""The new input, which has the shape [rows, positions] and is false for padding."""
_FILLERS = {"ReduceMax": -np.inf, "ReduceMean": 0, "ReduceSum": 0, "Softmax": -np.inf}


@dataclass(frozen=True)
class _Masked:
    """An input of a node, or the keys of a lookup, that needs the mask along `axis`."""

    node: gs.Node
    tensor: gs.Tensor
    axis: int


def _axes_combined(node: gs.Node, position: int, rank: int, opset: int) -> list[int]:
    """List the axes of an input along which a node that can be masked combines its elements."""
    if node.op == "MatMul":
        return [rank - 2 if position == 1 and rank > 1 else rank - 1]
    if position > 0 or node.op not in _FILLERS:
        return []
    if node.op == "Softmax":
        axis = node.attrs.get("axis", -1 if opset >= 13 else 1) % rank
        return [axis] if opset >= 13 or axis == rank - 1 else []
    axes = axes_of(node) or []
    return [axis % rank for axis in axes] if len(axes) == 1 else []


class _PositionAnalysis(AxisAnalysis):
    """Treats each node that can be masked as if it already were, and lists those nodes."""

    def __init__(self, graph: gs.Graph, inputs: Collection[str]) -> None:
        self.masked: list[_Masked] = []
        super().__init__(graph, inputs, axis=1)

    def _to_mask(self, node: gs.Node) -> list[_Masked]:
        if node.op == LOOKUP:
            pooled = [e for e in lookups_of(node) if e.combiner != "none" and e.offsets is None]
            places = [(e.keys, len(self[e.keys].shape or ()) - 1) for e in pooled]
        else:
            places = [
                (tensor, axis)
                for position, tensor in enumerate(node.inputs)
                if self[tensor].rows and tensor.dtype == FLOAT32
                for axis in _axes_combined(node, position, self[tensor].rank, self._opset)
            ]
        found = [
            _Masked(node, tensor, axis)
            for tensor, axis in places
            if self[tensor].content is Content.PER_ROW and self[tensor].rows == RowAxis(axis)
        ]
        return found if node.op != "MatMul" or len(found) == 2 else []

    def _visit(self, node: gs.Node, read: list[Facts]) -> list[Facts]:
        if not (masked := self._to_mask(node)):
            return super()._visit(node, read)
        self.masked += masked
        if node.op == "Softmax":
            return [Facts.of(read[0].dims, read[0].rows)]
        if node.op == LOOKUP:
            return self._visit_lookup(node)
        # Once the positions are summed, the result is that of an axis of any fixed length.
        originals = {each.tensor.name: self[each.tensor] for each in masked}
        for each in masked:
            shape = list(originals[each.tensor.name].dims)
            shape[each.axis] = Size.named("summed positions")
            self.assume(each.tensor, Facts.of(shape))
        results = super()._visit(node, [self[tensor] for tensor in node.inputs if tensor.name])
        self._facts |= originals
        return results

    def _visit_lookup(self, node: gs.Node) -> list[Facts]:
        (lookup,) = lookups_of(node)
        keys = self[lookup.keys]
        if lookup.weights is not None and self[lookup.weights].rows != keys.rows:
            return [Facts(Content.MIXED)]
        return [Facts.of([*keys.dims[:-1], Size.of(lookup.width)])]


def _mask_for(
    builder: Builder, mask: gs.Tensor, facts: Facts, axis: int, has_rows: bool
) -> gs.Tensor:
    """Shape the mask to broadcast over a tensor, whose `facts` have the batch as their rows."""
    shape: list[int | gs.Tensor] = [1] * facts.rank
    shape[axis] = builder.sizes(mask, [1])
    if has_rows and facts.rows:
        shape[facts.rows.index] = -1
        mask = builder.add("Transpose", mask, perm=[1, 0]) if facts.rows.index > axis else mask
    return builder.reshape(mask, *shape)


def _apply(builder: Builder, place: _Masked, mask: gs.Tensor) -> None:
    node, tensor = place.node, place.tensor
    if node.op == LOOKUP:
        (lookup,) = lookups_of(node)
        shape = builder.add("Shape", tensor, dtype=INT64)
        # Weights may have any shape that has one element for each key.
        if lookup.weights is None:
            weights = builder.add("Expand", np.ones((), FLOAT32), shape)
        else:
            weights = builder.cast(builder.add("Reshape", lookup.weights, shape), FLOAT32)
        weights = builder.add("Where", mask, weights, np.zeros((), FLOAT32), dtype=FLOAT32)
        add_lookups(builder.graph, [replace(lookup, weights=weights)])
        return
    filler = np.array(_FILLERS.get(node.op, 0), FLOAT32)
    masked = builder.add("Where", mask, tensor, filler, dtype=FLOAT32)
    node.inputs[[each is tensor for each in node.inputs].index(True)] = masked
    if node.op == "ReduceMean":
        keeps = node.attrs.get("keepdims", 1)
        total = builder.with_axes("ReduceSum", masked, [place.axis], keepdims=keeps)
        count = builder.with_axes(
            "ReduceSum", builder.cast(mask, FLOAT32), [place.axis], keepdims=keeps
        )
        builder.redefine(node.outputs[0], builder.add("Div", total, count))


def mask_padding(graph: gs.Graph, inputs: Collection[str], rows: AxisAnalysis) -> bool:
    """Let the second axis of `inputs` be padded, and return whether that could be done.

    `rows` is the analysis that has the batch as its rows. Each lookup must have a node to itself.
    """
    positions = _PositionAnalysis(graph, inputs)
    for output in graph.outputs:
        if positions[output].content is not Content.SHARED:
            return False
    first = next(tensor for tensor in graph.inputs if tensor.name in inputs)
    has_rows = rows[first].rows is not None
    own_nodes = {id(node) for node in graph.nodes}
    for place in positions.masked:
        facts = rows[place.tensor]
        has_plain_rows = facts.rows is not None and facts.rows == RowAxis(facts.rows.index)
        if (
            id(place.node) not in own_nodes
            or facts.shape is None
            or (has_rows and not has_plain_rows)
        ):
            return False
    builder = Builder(graph, "hotrow/masked")
    mask = gs.Variable(IS_PRESENT, np.dtype(bool), first.shape[:2])
    graph.inputs.append(mask)
    for place in positions.masked:
        _apply(builder, place, _mask_for(builder, mask, rows[place.tensor], place.axis, has_rows))
    graph.cleanup().toposort()
    remove_identities(graph)
    return True
