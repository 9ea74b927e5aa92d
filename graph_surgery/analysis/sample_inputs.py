"""Seeded inputs that a model accepts, made without knowing what they mean.

Each element of the inputs is given a number of its own, and the graph is run as far as its tables.
Where an element's number arrives, and what was added to it on the way, says what it may hold.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs
from numpy.typing import NDArray

from hotrow.bundle.signature import DYNAMIC, Arrays, TensorSpec, join_batches
from hotrow.common.errors import HotrowError
from hotrow.graph_surgery.ir.interpreter import Interpreter
from hotrow.graph_surgery.ir.lookup_nodes import lookups_of
from hotrow.graph_surgery.ir.nodes import LOOKUP, upstream

_OTHER_AXES = 3
_FIRST_KEY_SHARE = 0.1
_Integers = NDArray[np.int64]
Pick = Callable[[np.random.Generator, _Integers], _Integers]
"""Gives, for each count of keys to choose from, the position of one."""


def _pick_evenly(random: np.random.Generator, counts: _Integers) -> _Integers:
    """A table's first key is the usual padding, so drawing it often exercises masks."""
    return random.integers(counts) * (random.random(len(counts)) >= _FIRST_KEY_SHARE)


@dataclass(frozen=True)
class _Site:
    """A tensor that must hold some of `keys`, or else the bounds of bags in `bounded`."""

    tensor: gs.Tensor
    keys: _Integers | None = None
    bounded: gs.Tensor | None = None


def _sites(graph: gs.Graph, keys_of: Callable[[int], _Integers]) -> list[_Site]:
    sites = []
    for node in graph.nodes:
        if node.op == LOOKUP:
            for lookup in lookups_of(node):
                sites.append(_Site(lookup.keys, keys_of(lookup.table_id)))
                if lookup.offsets is not None:
                    sites.append(_Site(lookup.offsets, bounded=lookup.keys))
        elif node.op == "Gather" and isinstance(node.inputs[0], gs.Constant):
            rows = node.inputs[0].shape[node.attrs.get("axis", 0)]
            sites.append(_Site(node.inputs[1], np.arange(rows)))

    def can_be_reached(tensor: gs.Tensor) -> bool:
        # The numbers would be out of range in a table on the way.
        return isinstance(tensor, gs.Variable) and not any(
            node.op == LOOKUP or (node.op == "Gather" and isinstance(node.inputs[0], gs.Constant))
            for node in upstream([tensor])
        )

    return [site for site in sites if can_be_reached(site.tensor)]


def _arrivals(runs: Sequence[Arrays], tensor: gs.Tensor) -> tuple[_Integers, _Integers]:
    """For each element of `tensor`: the input element that it comes from or -1, and its addend."""
    zero, once, twice = (run[tensor.name].reshape(-1).astype(np.int64) for run in runs)
    if not zero.shape == once.shape == twice.shape:
        return np.full(1, -1), np.zeros(1, np.int64)
    return np.where((once > zero) & (twice - once == once - zero), once - zero - 1, -1), zero


def draw_inputs(
    graph: gs.Graph,
    interpreter: Interpreter,
    specs: Sequence[TensorSpec],
    keys_of: Callable[[int], _Integers],
    rows: int,
    pick: Pick | None = None,
) -> Arrays:
    """`rows` is the size of every free axis that is some input's first."""
    random = np.random.default_rng(0)
    declared = {tensor.name: tensor.shape for tensor in graph.inputs}
    first_axes = {shape[0] for shape in declared.values() if len(shape) and shape[0] is not None}
    shapes = {
        spec.name: [
            size if size != DYNAMIC else rows if axis == 0 or name in first_axes else _OTHER_AXES
            for axis, (size, name) in enumerate(zip(spec.shape, declared[spec.name], strict=True))
        ]
        for spec in specs
    }
    ends = np.cumsum([np.prod(shape, dtype=int) for shape in shapes.values()])

    def shaped(flat: NDArray[Any]) -> Arrays:
        parts = zip(specs, np.split(flat, ends[:-1]), strict=True)
        return {s.name: part.reshape(shapes[s.name]).astype(s.dtype) for s, part in parts}

    sites, total = _sites(graph, keys_of), int(ends[-1])
    try:
        reach = interpreter.function(graph.inputs, [site.tensor for site in sites])
        runs = [reach(shaped(np.arange(1, total + 1) * factor)) for factor in range(3)]
    except HotrowError:
        sites = []
    drawn = random.integers(2, size=total)
    room = np.full(total, np.iinfo(np.int64).max)
    for site in sites:
        elements, added = _arrivals(runs, site.tensor)
        traced = (elements >= 0) & (elements < total)
        if site.keys is not None:
            # An id that meets several tables must suit the smallest.
            free = len(site.keys) - added
            traced &= (free > 0) & (free < room[elements.clip(0, total - 1)])
            elements, added, free = elements[traced], added[traced], free[traced]
            picks = (pick or _pick_evenly)(random, free)
            drawn[elements], room[elements] = np.where(added, picks, site.keys[picks]), free
        elif site.bounded is not None and site.bounded.name in runs[0] and traced.any():
            count = runs[0][site.bounded.name].size
            bounds = np.sort(random.integers(count + 1, size=len(elements)))
            bounds[0], bounds[-1] = 0, count
            drawn[elements[traced]], room[elements[traced]] = bounds[traced], 0

    inputs, is_id = shaped(drawn), shaped(room < np.iinfo(np.int64).max)
    for name, array in inputs.items():
        if array.dtype.kind == "f":
            inputs[name] = np.where(is_id[name], array, random.random(array.shape)).astype(
                array.dtype
            )
    return inputs


def rows_are_independent(run: Callable[[Arrays], Arrays], inputs: Arrays, whole: Arrays) -> bool:
    """Whether scoring `inputs` in two parts gives `whole`, their scores in one."""
    try:
        parts = [
            run({name: array[part] for name, array in inputs.items()})
            for part in (slice(2), slice(2, None))
        ]
        joined: Mapping[str, NDArray[np.generic]] = join_batches(parts)
    except (HotrowError, ValueError):
        return False
    return all(
        joined[name].shape == scores.shape
        and np.allclose(joined[name], scores, rtol=1e-3, atol=1e-4, equal_nan=True)
        for name, scores in whole.items()
    )
