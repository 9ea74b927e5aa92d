"""Finds the lookups that can write straight into a concatenation of their rows.

Models join their embeddings in many ways, such as by stacking them and flattening the stack. All
of these only lay each row's parts side by side. Whether a graph does just that depends on shapes,
which are known exactly only while it is traced.
"""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import onnx_graphsurgeon as gs
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from hotrow.graph_surgery.ir.nodes import FLOAT8, LOOKUP, only_consumer, reads, upstream
from hotrow.serving.runtimes.lowering.tensors import quantised_to_float

_RESHAPING = ("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")
# The lookup's vector stores need rows that start at a multiple of this many elements.
ALIGNMENT = 8


def _moved_inputs(node: gs.Node) -> list[gs.Tensor]:
    """List the inputs whose elements the node only moves."""
    if node.op == "Concat":
        return list(node.inputs)
    return list(node.inputs[:1]) if node.op in (*_RESHAPING, "Split") else []


def _last_concat(graph: gs.Graph, lookup: gs.Node) -> gs.Node | None:
    """Return the last Concat through which all of the lookup's results pass on their only way."""
    found, carrying = None, {tensor.name for tensor in lookup.outputs}
    unread = {t.name: sum(user.op != "Shape" for user in t.outputs) for t in lookup.outputs}
    for node in graph.nodes:
        read = [tensor for tensor in reads(node) if tensor.name in carrying]
        if not read or node.op == "Shape":
            continue
        if any(t not in _moved_inputs(node) or t in graph.outputs for t in read):
            break
        for tensor in read:
            unread[tensor.name] -= sum(user is node for user in tensor.outputs)
        if node.op == "Concat" and not any(unread.values()):
            found = node
        carrying |= {tensor.name for tensor in node.outputs}
        unread |= {t.name: sum(user.op != "Shape" for user in t.outputs) for t in node.outputs}
    return found


def _fp8_conversion(graph: gs.Graph, tensor: gs.Tensor) -> gs.Node | None:
    """Return the node that converts an FP16 tensor to FP8, if nothing else reads its values."""
    while node := only_consumer(graph, tensor, "QuantizeLinear", *_RESHAPING, ignoring="Shape"):
        if node.inputs[0] is not tensor:
            break
        if node.op == "QuantizeLinear":
            return node if (tensor.dtype, node.outputs[0].dtype) == ("float16", FLOAT8) else None
        tensor = node.outputs[0]
    return None


class Concatenation(NamedTuple):
    lookup: gs.Node
    concat: gs.Node
    """It takes all of the lookup node's results."""


def find_concatenations(graph: gs.Graph, *, in_fp8_too: bool) -> dict[str, Concatenation]:
    """Map the name of each tensor that a lookup could write to the nodes that make it.

    That is a Concat's output or, with `in_fp8_too`, also what it is converted to.
    """
    found = {}
    # If several share a Concat, the one with the most results comes last and so gets it.
    for lookup in sorted((n for n in graph.nodes if n.op == LOOKUP), key=lambda n: len(n.outputs)):
        if concat := _last_concat(graph, lookup):
            conversion = _fp8_conversion(graph, concat.outputs[0]) if in_fp8_too else None
            for node in filter(None, (concat, conversion)):
                found[node.outputs[0].name] = Concatenation(lookup, concat)
    return found


class _Part(NamedTuple):
    name: str
    width: int


@dataclass(frozen=True)
class Placement:
    """Where the parts of a concatenation lie in its rows."""

    width: int
    starts: list[int]
    """The first column of each of the lookup node's results."""
    others: list[tuple[int, Tensor]]
    """Each other part's first column and values."""
    fp8_scale: Tensor | None = None
    """If the rows are in FP8, this one FP16 value divides them first."""

    def add_others(self, joined: Tensor) -> Tensor:
        for start, part in self.others:
            matrix = part.reshape(part.shape[0], math.prod(part.shape[1:]))
            if self.fp8_scale is not None:
                matrix = quantised_to_float(matrix, self.fp8_scale.float(), joined.dtype)
            columns = torch.arange(start, start + matrix.shape[1], device=joined.device)
            # The compiler does this in place. For a slice it would copy the whole matrix.
            joined = torch.ops.aten.index_put(joined, [None, columns], matrix)
        return joined


class _Layouts:
    """Follows the parts of a row through the nodes that move them."""

    def __init__(self, lookup: gs.Node, values: Mapping[str, Any]) -> None:
        self._values, self._rows = values, values[lookup.outputs[0].name].shape[0]
        self.parts = {
            tensor.name: [_Part(tensor.name, values[tensor.name].shape[-1])]
            for tensor in lookup.outputs
        }

    def width_of(self, tensor: gs.Tensor) -> int | None:
        """The number of elements in a row, if it is fixed and the first axis indexes the rows."""
        value = self._values[tensor.name]
        if not isinstance(value, Tensor) or value.ndim < 2:
            return None
        width = math.prod(value.shape[1:])
        is_by_row = statically_known_true(value.shape[0] == self._rows)
        return width if is_by_row and isinstance(width, int) else None

    def follow(self, node: gs.Node) -> bool:
        """Record the parts of the node's outputs. Returns False if it mixes them up."""
        moved = _moved_inputs(node)
        if not any(tensor.name in self.parts for tensor in moved):
            return True
        widths = [self.width_of(tensor) for tensor in (*moved, *node.outputs)]
        if not all(widths):
            return False
        if node.op in ("Concat", "Split"):
            shape = self._values[node.outputs[0].name].shape
            axis = node.attrs.get("axis", 0) % len(shape)
            if axis == 0 or math.prod(shape[1:axis]) != 1:
                return False
        parts = [
            part
            for tensor, width in zip(moved, widths, strict=False)
            for part in self.parts.get(tensor.name, [_Part(tensor.name, width or 0)])
        ]
        for tensor, width in zip(node.outputs, widths[len(moved) :], strict=True):
            ends = list(itertools.accumulate(part.width for part in parts))
            if width not in ends:
                return False
            count = ends.index(width) + 1
            self.parts[tensor.name], parts = parts[:count], parts[count:]
        return True


def place(lookup: gs.Node, concat: gs.Node, values: Mapping[str, Any]) -> Placement | None:
    """`values` has every tensor up to the Concat's output. None if the layout does not suit."""
    layouts, results = _Layouts(lookup, values), [tensor.name for tensor in lookup.outputs]
    if any(layouts.width_of(t) != values[t.name].shape[-1] for t in lookup.outputs):
        return None
    if not all(map(layouts.follow, upstream(concat.outputs, results))):
        return None
    parts = layouts.parts[concat.outputs[0].name]
    *starts, width = itertools.accumulate((part.width for part in parts), initial=0)
    placed = list(zip(starts, parts, strict=True))
    own = sorted((results.index(p.name), start) for start, p in placed if p.name in results)
    if [index for index, _ in own] != list(range(len(results))):
        return None
    if any(column % ALIGNMENT for column in (width, *(start for _, start in own))):
        return None
    others = [(start, values[part.name]) for start, part in placed if part.name not in results]
    return Placement(width, [start for _, start in own], others)
