"""Finds which input elements are ids, and which values each of them may take.

Every element of the inputs is given its own number, and the graph is run as far as its lookups.
The run is repeated with the numbers multiplied by 0, 1 and 2. That shows which element arrives at
each position of a lookup's keys, and what constant was added to it on the way.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs
from numpy.typing import NDArray

from hotrow.bundle.signature import Arrays
from hotrow.common.errors import HotrowError
from hotrow.graph_surgery.analysis.key_paths import gathers_from_constant
from hotrow.graph_surgery.ir.interpreter import Interpreter
from hotrow.graph_surgery.ir.lookup_nodes import lookups_of
from hotrow.graph_surgery.ir.nodes import LOOKUP, upstream

Integers = NDArray[np.int64]
KeysOfTable = Callable[[int], Integers]
"""Takes a table's id, and gives some or all of its keys."""
Pick = Callable[[np.random.Generator, Integers], Integers]
"""Takes the number of keys that each element can choose from, and gives the positions chosen."""

_UNCONSTRAINED = np.iinfo(np.int64).max


@dataclass(frozen=True)
class _Target:
    """A tensor that must hold some of `keys`, or else the offsets of bags in `bag_keys`."""

    tensor: gs.Tensor
    keys: Integers | None = None
    bag_keys: gs.Tensor | None = None


def _is_traceable(tensor: gs.Tensor) -> bool:
    """The elements' numbers cannot pass through a table, where they would be out of range."""
    return isinstance(tensor, gs.Variable) and not any(
        node.op == LOOKUP or gathers_from_constant(node) for node in upstream([tensor])
    )


def _find_targets(graph: gs.Graph, keys_of: KeysOfTable) -> list[_Target]:
    targets = []
    for node in graph.nodes:
        if node.op == LOOKUP:
            for lookup in lookups_of(node):
                targets.append(_Target(lookup.keys, keys_of(lookup.table_id)))
                if lookup.offsets is not None:
                    targets.append(_Target(lookup.offsets, bag_keys=lookup.keys))
        elif gathers_from_constant(node):
            rows = node.inputs[0].shape[node.attrs.get("axis", 0)]
            targets.append(_Target(node.inputs[1], np.arange(rows)))
    return [target for target in targets if _is_traceable(target.tensor)]


def _origins(runs: Sequence[Arrays], tensor: gs.Tensor) -> tuple[Integers, Integers]:
    """For each element of `tensor`, return its input element (or -1) and what was added to it."""
    zero, once, twice = (run[tensor.name].reshape(-1).astype(np.int64) for run in runs)
    if not zero.shape == once.shape == twice.shape:
        return np.full(1, -1), np.zeros(1, np.int64)
    is_linear = (once > zero) & (twice - once == once - zero)
    return np.where(is_linear, once - zero - 1, -1), zero


class IdTracer:
    def __init__(self, graph: gs.Graph, interpreter: Interpreter, keys_of: KeysOfTable) -> None:
        self._targets = _find_targets(graph, keys_of)
        self._run = interpreter.function(graph.inputs, [each.tensor for each in self._targets])

    def draw_ids(
        self,
        values: Integers,
        as_inputs: Callable[[NDArray[Any]], Arrays],
        random: np.random.Generator,
        pick: Pick,
    ) -> NDArray[np.bool_]:
        """Overwrite the ids and bag offsets in `values` with valid ones, and return their mask.

        `values` holds the elements of all the inputs, which `as_inputs` cuts into arrays.
        """
        total = len(values)
        try:
            runs = [self._run(as_inputs(np.arange(1, total + 1) * factor)) for factor in range(3)]
        except HotrowError:
            return np.zeros(total, bool)
        choices = np.full(total, _UNCONSTRAINED)
        for target in self._targets:
            elements, added = _origins(runs, target.tensor)
            traced = (elements >= 0) & (elements < total)
            if target.keys is not None:
                # An id that reaches several tables must be valid in the smallest.
                counts = len(target.keys) - added
                traced &= (counts > 0) & (counts < choices[elements.clip(0, total - 1)])
                elements, added, counts = elements[traced], added[traced], counts[traced]
                picks = pick(random, counts)
                values[elements] = np.where(added, picks, target.keys[picks])
                choices[elements] = counts
            elif target.bag_keys is not None and target.bag_keys.name in runs[0] and traced.any():
                key_count = runs[0][target.bag_keys.name].size
                offsets = np.sort(random.integers(key_count + 1, size=len(elements)))
                offsets[0], offsets[-1] = 0, key_count
                values[elements[traced]] = offsets[traced]
                choices[elements[traced]] = 0
        return np.asarray(choices != _UNCONSTRAINED)
