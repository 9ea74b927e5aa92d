"""Finds jagged inputs: a vector of values, which another input cuts into one bag for each row."""

from dataclasses import dataclass, replace
from typing import Literal

import onnx_graphsurgeon as gs

from hotrow.graph_surgery.analysis.axes.facts import Content, RowAxis
from hotrow.graph_surgery.analysis.axes.propagate import AxisAnalysis
from hotrow.graph_surgery.analysis.axes.rules.shape_values import WIDE_INTEGERS
from hotrow.graph_surgery.analysis.axes.sizes import ROWS, Size
from hotrow.graph_surgery.ir.lookup_nodes import Lookup, add_lookups, lookups_of
from hotrow.graph_surgery.ir.nodes import LOOKUP, constant_value, producer, scalar_value, skip

BoundsKind = Literal["lengths", "starts", "offsets"]
"""`starts` has the position of each bag's first value, and `offsets` adds the last one's end."""
# Exporters write "to the end of the values" as the largest int32 or int64.
_END_OF_VALUES = 2**31 - 1


@dataclass(frozen=True)
class JaggedInput:
    values: tuple[str, ...]
    """The inputs that have one entry for each value, such as ids and their weights."""
    bounds: str
    kind: BoundsKind
    lookups: tuple[str, ...]
    """The outputs of the pooled lookups that read it."""


def _before_casts(tensor: gs.Tensor) -> gs.Tensor:
    tensor = skip(tensor, "Identity")
    while (cast := producer(tensor, "Cast")) and cast.attrs["to"] in WIDE_INTEGERS:
        tensor = skip(cast.inputs[0], "Identity")
    return tensor


def _input_behind(graph: gs.Graph, tensor: gs.Tensor) -> str | None:
    source = _before_casts(tensor)
    is_vector = any(source is each for each in graph.inputs) and len(source.shape) == 1
    return source.name if is_vector and str(source.dtype) in ("int32", "int64") else None


def _lengths_behind(graph: gs.Graph, sums: gs.Tensor) -> str | None:
    node = producer(_before_casts(sums), "CumSum")
    if node is None or node.attrs.get("exclusive") or node.attrs.get("reverse"):
        return None
    return _input_behind(graph, node.inputs[0])


def _read_bounds(graph: gs.Graph, offsets: gs.Tensor, values: str) -> tuple[str, BoundsKind] | None:
    if name := _input_behind(graph, offsets):
        return name, "offsets"
    offsets = _before_casts(offsets)
    if (pad := producer(offsets, "Pad")) and pad.attrs.get("mode", "constant") == "constant":
        pads = AxisAnalysis(graph, [])[pad.inputs[1]].values if len(pad.inputs) > 1 else None
        has_zero = all(scalar_value(t) == 0 for t in pad.inputs[2:] if t.name)
        if pads is not None and pads.tolist() == [Size.of(1), Size.of(0)] and has_zero:
            name = _lengths_behind(graph, pad.inputs[0])
            return (name, "lengths") if name else None
    if (concat := producer(offsets, "Concat")) is None or len(concat.inputs) != 2:
        return None
    first, second = concat.inputs
    if scalar_value(first) == 0 and (name := _lengths_behind(graph, second)):
        return name, "lengths"
    if name := _input_behind(graph, first):
        if constant_value(second) is not None:
            return (name, "starts") if (scalar_value(second) or 0) >= _END_OF_VALUES else None
        end = AxisAnalysis(graph, [values])[second].values
        return (name, "starts") if end is not None and end.tolist() == [ROWS] else None
    return None


def _values_behind(graph: gs.Graph, lookup: Lookup, anywhere: AxisAnalysis) -> set[str] | None:
    """Each key and weight must follow from the inputs' entries at its own position alone."""
    tensors = [tensor for tensor in (lookup.keys, lookup.weights) if tensor is not None]
    names = set().union(*(anywhere[tensor].inputs for tensor in tensors))
    for tensor in tensors:
        facts = anywhere[tensor]
        if facts.content is not Content.PER_ROW or (facts.rows, facts.rank) != (RowAxis(0), 1):
            return None
    return names if all(len(t.shape) == 1 for t in graph.inputs if t.name in names) else None


def find_jagged_inputs(graph: gs.Graph) -> list[JaggedInput]:
    """Return nothing if a vector of values is cut in two different ways."""
    lookups = [each for node in graph.nodes if node.op == LOOKUP for each in lookups_of(node)]
    pooled = [(each, each.offsets) for each in lookups if each.offsets is not None]
    if not pooled:
        return []
    free = [t.name for t in graph.inputs if t.shape and not isinstance(t.shape[0], int)]
    anywhere = AxisAnalysis(graph, free)
    found: dict[tuple[str, BoundsKind], tuple[set[str], list[str]]] = {}
    for lookup, offsets in pooled:
        values = _values_behind(graph, lookup, anywhere)
        if values and (bounds := _read_bounds(graph, offsets, min(values))) and bounds[0] in free:
            names, outputs = found.setdefault(bounds, (set(), []))
            names |= values
            outputs.append(lookup.rows.name)
    used = [name for (bounds, _), (values, _) in found.items() for name in (bounds, *values)]
    if len(set(used)) < len(used):
        return []
    return [
        JaggedInput(tuple(sorted(values)), bounds, kind, tuple(outputs))
        for (bounds, kind), (values, outputs) in found.items()
    ]


def as_row_by_row(graph: gs.Graph, jagged: list[JaggedInput]) -> gs.Graph | None:
    """Return a copy for the axis analysis, in which each bag is the lookup of one key in its row.

    Returns None if anything but those lookups reads the values, or positions within them.
    """
    copy = graph.copy()
    inputs = {tensor.name: tensor for tensor in copy.inputs}
    keys = {name: inputs[each.bounds] for each in jagged for name in each.lookups}
    for node in [node for node in copy.nodes if node.op == LOOKUP]:
        for lookup in lookups_of(node):
            if (own := keys.get(lookup.rows.name)) is not None:
                lookup = replace(lookup, keys=own, combiner="none", offsets=None, weights=None)
            add_lookups(copy, [lookup])
        node.inputs.clear()
    copy.cleanup().toposort()
    for each in jagged:
        readers = [node for name in each.values for node in inputs[name].outputs]
        if each.kind != "lengths":
            readers += [n for n in inputs[each.bounds].outputs if n.outputs[0].name not in keys]
        if any(node.outputs for node in readers):
            return None
    values = {name for each in jagged for name in each.values}
    copy.inputs = [tensor for tensor in copy.inputs if tensor.name not in values]
    return copy
