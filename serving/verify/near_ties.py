"""Excuses the differences that come from rounding two almost equal scores in a top-k or an argmax.

Either order of such candidates is right, yet the chosen ids, and all that follows from them, differ
by any amount. So the graph is run again with each other choice that is within the tolerance.
"""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs
from numpy.typing import NDArray

from hotrow.bundle.bundle import Bundle
from hotrow.bundle.signature import Arrays
from hotrow.common.errors import HotrowError
from hotrow.graph_surgery.ir.interaction_nodes import expand_interactions
from hotrow.graph_surgery.ir.interpreter import Interpreter, LookupFunction
from hotrow.graph_surgery.ir.protos import import_graph, read_bundle_graph
from hotrow.serving.runtimes.encoding import after_encoding
from hotrow.serving.verify.comparison import differences_of

_MOST_PLACES_MOVED = 64


def _other_choices(
    node: gs.Node, scores: NDArray[Any], chosen: NDArray[np.int64], tolerance: float
) -> Iterator[Arrays]:
    """Yield the node's outputs as they would be if candidates moved up or down some places."""
    is_top_k = node.op == "TopK"
    axis = node.attrs.get("axis", -1 if is_top_k else 0)
    is_descending = node.attrs.get("largest", 1) if is_top_k else node.op == "ArgMax"
    wide = np.moveaxis(scores, axis, -1).astype(np.float64)
    order = np.argsort(-wide if is_descending else wide, kind="stable")
    ranked = np.take_along_axis(wide, order, -1)
    places = np.arange(chosen.shape[axis] if is_top_k else 1)
    # Each of the two scores may be off by the tolerance.
    reach = 2 * tolerance * np.maximum(1, np.abs(ranked[..., places]))

    def moved_by(steps: NDArray[np.int64]) -> NDArray[np.int64]:
        others = np.clip(places + steps, 0, order.shape[-1] - 1)
        with np.errstate(invalid="ignore"):
            is_near = np.abs(ranked[..., others] - ranked[..., places]) <= reach
        is_near |= ranked[..., others] == ranked[..., places]
        return np.moveaxis(np.where(is_near, order[..., others], order[..., places]), -1, axis)

    unmoved = moved_by(0 * places)
    for distance in range(1, _MOST_PLACES_MOVED + 1):
        # A sum over the top k changes only when its last member does.
        moves = (distance + 0 * places, -distance + 0 * places, distance * (places == places[-1]))
        choices = [each for each in map(moved_by, moves) if not np.array_equal(each, unmoved)]
        if not choices:
            return
        for indices in [unmoved, *choices] if distance == 1 else choices:
            results = [np.take_along_axis(scores, indices, axis), indices.reshape(chosen.shape)]
            names = [tensor.name for tensor in node.outputs]
            yield dict(zip(names, results[-len(names) :], strict=True))


class NearTies:
    def __init__(self, bundle: Bundle, lookup_rows: LookupFunction) -> None:
        self._bundle, self._lookup_rows = bundle, lookup_rows

    @functools.cached_property
    def _selections(self) -> list[tuple[gs.Node, Any, Any]]:
        """For each selecting node, the functions that run the graph up to it and after it."""
        model = read_bundle_graph(self._bundle)
        graph = import_graph(model)
        expand_interactions(graph)
        interpreter = Interpreter(model, self._bundle.graph_path, self._lookup_rows)
        return [
            (
                node,
                interpreter.function(graph.inputs, [node.inputs[0], node.outputs[-1]]),
                interpreter.function([*graph.inputs, *_typed_outputs(node)], graph.outputs),
            )
            for node in graph.nodes
            if node.op in ("TopK", "ArgMax", "ArgMin") and node.inputs[0].dtype is not None
        ]

    def _other_outputs(self, request: Arrays, tolerance: float) -> Iterator[Arrays]:
        if not self._selections:
            return
        inputs = after_encoding(self._bundle, dict)(self._bundle.manifest.conform(request))
        for node, run_before, run_after in self._selections:
            values = run_before(inputs)
            scores, chosen = values[node.inputs[0].name], values[node.outputs[-1].name]
            if scores.dtype.kind == "f" and chosen.size:
                for choice in _other_choices(node, scores, chosen, tolerance):
                    yield run_after(inputs | choice)

    def excuse(self, inputs: Arrays, found: Arrays, expected: Arrays, tolerance: float) -> Arrays:
        """Return `found`, with the expected value wherever a near tie explains the difference."""
        names = [n for n in expected if n in found and found[n].shape == expected[n].shape]

        def differing(a: Arrays, b: Arrays) -> dict[str, NDArray[np.bool_]]:
            return {n: differences_of(a[n].reshape(b[n].shape), b[n]) > tolerance for n in names}

        wrong = differing(found, expected)
        if not any(mask.any() for mask in wrong.values()):
            return found
        # Both sides must be a possible result. Either may be the one that broke a tie otherwise.
        unexplained = [dict(wrong), dict(wrong)]
        try:
            for outputs in self._other_outputs(inputs, tolerance):
                for masks, side in zip(unexplained, (found, expected), strict=True):
                    masks.update({n: masks[n] & m for n, m in differing(outputs, side).items()})
                if not any(m.any() for masks in unexplained for m in masks.values()):
                    break
        except (HotrowError, ValueError):  # The request is not the bundle's, or a shape changed.
            return found
        stays = {n: unexplained[0][n] | unexplained[1][n] | ~wrong[n] for n in names}
        return found | {n: np.where(stays[n], found[n], expected[n]) for n in names}


def _typed_outputs(node: gs.Node) -> list[gs.Variable]:
    """ONNX Runtime must know the types of the tensors that it is given."""
    node.outputs[0].dtype = node.inputs[0].dtype
    node.outputs[-1].dtype = np.dtype(np.int64)
    return list(node.outputs)
