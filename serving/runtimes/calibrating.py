"""Measures a model on its user's rows, to decide which of its layers can work in FP8."""

import contextlib
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import numpy as np
import onnx_graphsurgeon as gs

from hotrow.bundle.bundle import Bundle
from hotrow.bundle.calibration import CalibratedLayer, Calibration
from hotrow.bundle.request_forms import resize_rows
from hotrow.bundle.shared_rows import requests_of
from hotrow.bundle.signature import Arrays, count_rows
from hotrow.common.errors import HotrowError
from hotrow.common.progress import progress
from hotrow.graph_surgery.ir.interaction_nodes import expand_interactions
from hotrow.graph_surgery.ir.interpreter import Interpreter, LookupFunction
from hotrow.graph_surgery.ir.layers import is_fp8_conversion
from hotrow.graph_surgery.ir.nodes import FLOAT32
from hotrow.graph_surgery.ir.protos import import_graph, read_bundle_graph
from hotrow.graph_surgery.passes.fp8 import find_candidates, quantise_layers, to_fp8
from hotrow.plugin.lookup.table import open_tables
from hotrow.serving.runtimes.encoding import after_encoding

# Independent noise of this size costs a model with an AUC of 0.8 about 0.04% of it.
DEFAULT_MAX_ERROR = 0.05
MOST_ROWS = 16_384
_FEWEST_ROWS, _MOST_REQUESTS = 32, 200
# Each layer's error takes a run of its own, so it is measured on fewer rows than the ranges are.
_TRIAL_ROWS = 2048
_LARGEST_ERROR = 1e6

_Run = Callable[[Arrays], Arrays]


def relative_error(found: Sequence[Arrays], expected: Sequence[Arrays]) -> float:
    """The root mean square difference over the standard deviation, for the worst float output."""
    errors = [0.0]
    for name in (name for name, array in expected[0].items() if array.dtype.kind == "f"):
        got, wanted = (
            np.concatenate([outputs[name].ravel() for outputs in results]).astype(float)
            for results in (found, expected)
        )
        if got.shape != wanted.shape:
            return _LARGEST_ERROR
        # A model may give NaN for some rows, such as the mean of an empty history.
        is_known = np.isfinite(wanted)
        if (difference := got[is_known] - wanted[is_known]).any():
            with np.errstate(all="ignore"):
                errors.append(np.sqrt(np.mean(difference**2)) / wanted[is_known].std())
    return float(np.nan_to_num(errors, nan=_LARGEST_ERROR).clip(max=_LARGEST_ERROR).max())


def _loading_tables(bundle: Bundle) -> LookupFunction:
    tables = open_tables(bundle)
    return lambda lookup, keys, bags: tables[lookup.table_id].lookup(keys, None, bags)


class Emulation:
    """Runs a bundle in FP32 on the CPU, and rounds what some of its layers read to FP8."""

    def __init__(self, bundle: Bundle, lookup_rows: LookupFunction | None = None) -> None:
        """Without `lookup_rows`, it loads the bundle's tables."""
        self._bundle, self._model = bundle, read_bundle_graph(bundle)
        lookup_rows = lookup_rows or _loading_tables(bundle)
        self._interpreter = Interpreter(self._model, bundle.graph_path, lookup_rows)

    def graph(self) -> gs.Graph:
        return import_graph(self._model)

    def function(self, graph: gs.Graph, outputs: Sequence[gs.Tensor]) -> _Run:
        """NumPy does the rounding, because most graphs' opsets are older than FP8."""
        expand_interactions(graph)
        known, roundings = list(graph.inputs), []
        for node in graph.nodes:
            if node.op != "DequantizeLinear" or not is_fp8_conversion(node):
                continue
            (codes, scale, _), (result,) = node.inputs, node.outputs
            source = codes.inputs[0].inputs[0] if codes.inputs else codes
            compute = self._interpreter.function(known, [source])
            roundings.append((compute, source.name, scale.values, result.name))
            known.append(result)
        finish = self._interpreter.function(known, outputs)

        def run(inputs: Arrays) -> Arrays:
            values = dict(inputs)
            for compute, source, scale, result in roundings:
                codes = compute(values)[source]
                codes = to_fp8(codes, scale) if codes.dtype == FLOAT32 else codes
                values[result] = codes.astype(FLOAT32) * scale
            return finish(values)

        return after_encoding(self._bundle, run)

    def scores(self, ranges: Mapping[str, float], requests: Sequence[Arrays]) -> list[Arrays]:
        graph = self.graph()
        quantise_layers(graph, ranges)
        return list(map(self.function(graph, graph.outputs), requests))


def _first_rows(bundle: Bundle, requests: list[Arrays], limit: int) -> Iterator[Arrays]:
    manifest = bundle.manifest
    for request in requests[:_MOST_REQUESTS]:
        rows = _count(bundle, request)
        if manifest.is_batched and rows > limit:
            request = resize_rows(request, limit, manifest.shared)
        if limit > 0:
            yield request
        limit -= rows


def _count(bundle: Bundle, request: Arrays) -> int:
    with contextlib.suppress(StopIteration):
        return count_rows(request, [*bundle.manifest.shared, *bundle.manifest.jagged])
    return max(map(len, request.values()))


def first_requests(bundle: Bundle, inputs: Arrays) -> tuple[list[Arrays], int]:
    """As many requests as an emulation scores in a few seconds, and how many rows they have."""
    requests = list(_first_rows(bundle, requests_of(bundle.manifest, inputs), MOST_ROWS))
    return requests, sum(_count(bundle, request) for request in requests)


def calibrate(
    bundle: Bundle,
    inputs: Arrays,
    max_error: float = DEFAULT_MAX_ERROR,
    *,
    fp8_layers: Collection[str] | None = None,
    lookup_rows: LookupFunction | None = None,
) -> Calibration:
    """Give FP8 to the layers that save the most work for their error, up to `max_error` in all.

    With `fp8_layers`, exactly the layers of those names get it, whatever their error.
    """
    requests, rows = first_requests(bundle, inputs)
    if rows < _FEWEST_ROWS:
        raise HotrowError(f"--data: found {rows} rows, expected at least {_FEWEST_ROWS}")
    if not any(spec.dtype.startswith("float") for spec in bundle.manifest.outputs):
        raise HotrowError("the model has no output of floats, by which to measure fp8's error")
    emulation = Emulation(bundle, lookup_rows)
    trials = list(_first_rows(bundle, requests, _TRIAL_ROWS))
    graph = emulation.graph()
    candidates = find_candidates(graph)
    layers = {each.digest: each.layer for each in candidates}
    ranges, errors = dict.fromkeys(layers, 0.0), {}

    with progress("calibrate") as report:
        read_inputs = emulation.function(graph, [each.layer.x for each in candidates])
        for values in map(read_inputs, requests):
            for each in candidates:
                magnitudes = np.abs(values[each.layer.x.name])
                largest = magnitudes.max(initial=ranges[each.digest], where=np.isfinite(magnitudes))
                ranges[each.digest] = float(largest)
        expected = emulation.scores({}, trials)

        def error_of(digests: Sequence[str]) -> float:
            return relative_error(
                emulation.scores({d: ranges[d] for d in digests}, trials), expected
            )

        for done, digest in enumerate(layers):
            errors[digest] = error_of([digest])
            report(done, len(layers))
        # The layers' errors are nearly independent, so their squares add up.
        chosen: list[str] = []
        for digest in sorted(layers, key=lambda d: errors[d] ** 2 / layers[d].weight.size):
            if math.hypot(*(errors[d] for d in (*chosen, digest))) <= max_error:
                chosen.append(digest)
        if fp8_layers is not None:
            chosen = [d for d, layer in layers.items() if layer.node.outputs[0].name in fp8_layers]
        while (error := error_of(chosen)) > max_error and chosen and fp8_layers is None:
            chosen.pop()

    return Calibration(
        format_version=1,
        graph_checksum=bundle.graph_checksum,
        rows=rows,
        error=error,
        layers=[
            CalibratedLayer(
                name=layer.node.outputs[0].name,
                weights=digest,
                largest_input=ranges[digest],
                error=errors[digest],
                is_fp8=digest in chosen,
            )
            for digest, layer in layers.items()
        ],
    )
