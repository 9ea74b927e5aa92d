"""Measures how far narrow rows move a bundle's scores from those of its source model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import onnx_graphsurgeon as gs
from numpy.typing import NDArray

from hotrow.bundle.bundle import Bundle
from hotrow.bundle.file_names import CONFIG
from hotrow.bundle.narrow_rows import RowFormat, as_storage
from hotrow.bundle.request_forms import resize_rows
from hotrow.bundle.shared_rows import requests_of
from hotrow.bundle.signature import Arrays
from hotrow.bundle.table_files import file_format
from hotrow.graph_surgery.analysis.sample_inputs import DEFAULT_ROWS, InputSampler
from hotrow.graph_surgery.ir.interaction_nodes import expand_interactions
from hotrow.graph_surgery.ir.interpreter import Interpreter, pool_rows
from hotrow.graph_surgery.ir.lookup_nodes import Lookup
from hotrow.graph_surgery.ir.nodes import upstream
from hotrow.graph_surgery.ir.protos import import_graph, read_bundle_graph
from hotrow.plugin import _native
from hotrow.plugin.lookup.bags import Bags
from hotrow.plugin.lookup.table import open_tables
from hotrow.serving.runtimes.choice import open_runtime
from hotrow.serving.runtimes.encoding import after_encoding
from hotrow.serving.verify.comparison import Scorer, differences_of

_MOST_REQUESTS = 200
# The bound on the scores' differences is this many times the largest in some random trials.
_TRIALS, _MARGIN = 6, 4
# Keys that are equal modulo this prime get the same noise, as a repeated key has the same error.
_NOISE_ROWS = 251
_SELECTIONS = ("TopK", "ArgMax", "ArgMin")

_Roundings = Mapping[int, Sequence[RowFormat]]
"""The formats that each table's rows have been rounded to, by the table's id."""


def _float_differences(found: Arrays, expected: Arrays) -> NDArray[np.float64]:
    """Leave out infinite ones and misshapen outputs, which no rounding of rows explains."""
    parts = [
        differences_of(found[name], wanted).ravel()
        for name, wanted in expected.items()
        if wanted.dtype.kind == "f" and name in found and found[name].shape == wanted.shape
    ]
    differences: NDArray[np.float64] = np.concatenate([np.empty(0), *parts])
    return np.extract(np.isfinite(differences), differences)


@dataclass(frozen=True)
class RoundingCost:
    storages: Sequence[str]
    """The storage of each rounded table."""
    largest: float
    mean: float
    """The differences are absolute up to 1 and relative above."""
    changed_ids: float
    """The share of the integer outputs' values that differ."""

    @classmethod
    def between(cls, storages: Sequence[str], results: Sequence[tuple[Arrays, Arrays]]) -> Self:
        """Each result is a request's outputs with the narrow rows, and with the source's."""
        differences = np.concatenate([_float_differences(*pair) for pair in results])
        mean = differences.sum() / max(len(differences), 1)
        changed = [
            (found[name] != wanted).ravel()
            for found, expected in results
            for name, wanted in expected.items()
            if wanted.dtype.kind in "iu" and name in found and found[name].shape == wanted.shape
        ]
        share = sum(map(np.count_nonzero, changed)) / max(sum(map(len, changed)), 1)
        return cls(storages, float(differences.max(initial=0)), float(mean), share)

    def __str__(self) -> str:
        return (
            f"rounding {len(self.storages)} table(s) to {' and '.join(sorted({*self.storages}))} "
            f"moves the scores by up to {self.largest:.1e}, and by {self.mean:.1e} on average"
            + (f"; {self.changed_ids:.1%} of the output ids change" if self.changed_ids else "")
        )


def _roundings(bundle: Bundle) -> _Roundings:
    """Rows are rounded when `convert` writes them, and when hps.json names another storage."""
    found = {}
    for table_id, record in enumerate(bundle.manifest.tables):
        config = _native.find_table(str(bundle.folder / CONFIG), bundle.manifest.model, table_id)
        in_files = file_format(bundle.table_folder(table_id), record.width)
        in_memory = RowFormat(as_storage(config.storage), record.width)
        formats = [in_files] if record.rounded else []
        if not in_memory.holds_exactly(in_files.storage):
            formats.append(in_memory)
        if formats:
            found[table_id] = formats
    return found


class _NoisyTables:
    """Looks rows up, and moves each value at random by as much as rounding may have."""

    def __init__(self, bundle: Bundle, roundings: _Roundings) -> None:
        self._tables, self._roundings = open_tables(bundle), roundings
        self.seed: int | None = None
        """With None, the rows are left as they are."""

    def __call__(
        self, lookup: Lookup, keys: NDArray[np.int64], bags: Bags | None
    ) -> NDArray[np.float32]:
        table = self._tables[lookup.table_id]
        rows = table.lookup(keys, None, None)
        if self.seed is not None and (formats := self._roundings.get(lookup.table_id)):
            random = np.random.default_rng([self.seed, lookup.table_id])
            noise = random.uniform(-1, 1, (_NOISE_ROWS, lookup.width)).astype(np.float32)
            errors = sum(each.largest_errors(rows) for each in formats) * noise[keys % _NOISE_ROWS]
            is_default = (rows == table.config.default_value).all(axis=-1, keepdims=True)
            rows = np.where(is_default, rows, rows + errors)
        return rows if bags is None else pool_rows(rows, bags, lookup.combiner)


def _smooth_results(graph: gs.Graph) -> list[gs.Tensor]:
    """What follows a top-k or an argmax may change by any amount, so its scores stand for that."""
    ranked = [node.inputs[0] for node in graph.nodes if node.op in _SELECTIONS]
    smooth = [
        tensor
        for tensor in (*graph.outputs, *ranked)
        if not any(node.op in _SELECTIONS for node in upstream([tensor], set()))
    ]
    return smooth or list(graph.outputs)


def _explained_difference(bundle: Bundle, roundings: _Roundings, requests: list[Arrays]) -> float:
    """How far rounding can move this model's scores. It is found without the source model."""
    model, tables = read_bundle_graph(bundle), _NoisyTables(bundle, roundings)
    graph = import_graph(model)
    expand_interactions(graph)
    interpreter = Interpreter(model, bundle.graph_path, tables)
    run = after_encoding(bundle, interpreter.function(graph.inputs, _smooth_results(graph)))
    largest = 0.0
    for request in map(bundle.manifest.conform, requests):
        tables.seed = None
        plain = run(request)
        for seed in range(_TRIALS):
            tables.seed = seed
            largest = max(largest, _float_differences(run(request), plain).max(initial=0))
    return _MARGIN * float(largest)


def measure_rounding(
    bundle: Bundle, source: Scorer, inputs: Arrays | None
) -> tuple[RoundingCost, float] | None:
    """Return what the narrow rows cost, and the largest difference that they can explain.

    A bundle whose rows are exactly its source's gives None.
    """
    if not (roundings := _roundings(bundle)):
        return None
    bundled = open_runtime(bundle, "onnxruntime", None, None)
    sampler = InputSampler.for_bundle(bundle)
    rows = min(DEFAULT_ROWS, bundle.config.max_batch_size)
    if inputs is None:
        requests = [sampler.find_accepted(bundled.predict, rows)[0]]
    else:
        requests = requests_of(bundle.manifest, inputs)[:_MOST_REQUESTS]
    results = [(bundled.predict(request), source.predict(request)) for request in requests]
    cost = RoundingCost.between([formats[-1].storage for formats in roundings.values()], results)
    first = resize_rows(requests[0], rows) if bundle.manifest.is_batched else requests[0]
    edge_cases = [request for request, _ in sampler.with_edge_ids(bundled.predict, first)]
    return cost, _explained_difference(bundle, roundings, [first, *edge_cases])
