"""Checks a bundle against its references, and every runtime and precision against the bundle."""

import contextlib
import importlib.util
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

import numpy as np

from hotrow.bundle.bundle import Bundle
from hotrow.bundle.file_names import CALIBRATION
from hotrow.bundle.items import ITEM_TABLE
from hotrow.bundle.request_forms import resize_rows
from hotrow.bundle.shared_rows import requests_of
from hotrow.bundle.signature import Arrays, join_batches
from hotrow.bundle.table_files import chunk_slices, map_table
from hotrow.common.errors import HotrowError
from hotrow.graph_surgery.analysis.batching import with_batching_verdict
from hotrow.graph_surgery.analysis.sample_inputs import (
    DEFAULT_ROWS,
    InputSampler,
    Run,
)
from hotrow.graph_surgery.ir.protos import import_graph, read_bundle_graph
from hotrow.graph_surgery.passes.precision import LARGEST_FP16
from hotrow.plugin.lookup.table import open_tables, why_no_gpu
from hotrow.serving.runtimes.base import Precision, Runtime
from hotrow.serving.runtimes.choice import open_runtime
from hotrow.serving.verify.comparison import Agreement, Scorer, compare, compare_scorers
from hotrow.serving.verify.near_ties import NearTies
from hotrow.serving.verify.quality import Cost, Sample, UserRows, fp8_difference
from hotrow.serving.verify.references import source_model
from hotrow.serving.verify.rounding import own_precision

CPU_TOLERANCE, GPU_TOLERANCE = 1e-5, 1e-4
NARROW_TOLERANCES = {"fp16": 1e-2, "bf16": 8e-2, "fp8": 1e-2}
"""FP8 also gets the difference that its own rounding explains."""
# 33 rows are one more than the smallest CUDA graph takes, so they are padded.
_SMALL_BATCHES = (1, 33)
# With shared inputs, each row of a log may be a request of its own.
_MOST_REQUESTS = 200


@dataclass(frozen=True)
class Skipped:
    stage: str
    reason: str
    runtime: str = ""
    precision: Precision | None = None

    def __str__(self) -> str:
        return f"{self.stage}: not run ({self.reason})"


@dataclass(frozen=True)
class Unsafe:
    """A precision that fails the comparison, but that the bundle does not use yet."""

    precision: Precision
    reason: str

    def __str__(self) -> str:
        return f"do not use {self.precision}: {self.reason}"


Finding = Agreement | Cost | Skipped | Unsafe


def _batches_to_try(
    bundle: Bundle, inputs: Arrays | None, sampler: InputSampler, run: Run
) -> list[Arrays]:
    """Return the user's rows or made-up ones, first all together and then at other batch sizes."""
    largest = bundle.config.max_batch_size
    if inputs is None:
        rows = DEFAULT_ROWS if bundle.manifest.is_batched else min(DEFAULT_ROWS, largest)
        batches = [sampler.find_accepted(run, rows)[0]]
    else:
        batches = requests_of(bundle.manifest, inputs)[:_MOST_REQUESTS]
    if bundle.manifest.is_batched:
        batches += [resize_rows(batches[0], size) for size in sorted({*_SMALL_BATCHES, largest})]
    elif inputs is None:
        for size in _SMALL_BATCHES:
            with contextlib.suppress(HotrowError):  # The model may need more rows than this.
                batches.append(sampler.find_accepted(run, min(size, largest))[0])
    return batches


def run_source_model(path: Path, bundle: Bundle, inputs: Arrays) -> Arrays:
    with source_model(path, bundle) as source:
        return join_batches([source.predict(each) for each in requests_of(bundle.manifest, inputs)])


def _check_fp16_range(bundle: Bundle, table_ids: Collection[int]) -> None:
    """Read every row, because made-up keys would seldom hit the one row that overflows."""
    for table_id in table_ids:
        table = bundle.manifest.tables[table_id]
        if table.name == ITEM_TABLE:  # It is stored and looked up in FP32 under every setting.
            continue
        keys, vectors = map_table(bundle.table_folder(table_id), table.width)
        for part in chunk_slices(*vectors.shape):
            overflowing = np.argwhere(np.abs(vectors[part]) > LARGEST_FP16)
            if overflowing.size:
                row, column = overflowing[0] + (part.start, 0)
                raise HotrowError(
                    f"table {table.name}: key {keys[row]}, column {column}: found "
                    f"{vectors[row, column]:.7g}, expected at most {LARGEST_FP16:.0f} under fp16"
                )
        if abs(table.default_value) > LARGEST_FP16:
            raise HotrowError(
                f"table {table.name}: found default {table.default_value:.7g}, "
                f"expected at most {LARGEST_FP16:.0f} under fp16"
            )


def _scorer(name: str, runtime: Runtime) -> Scorer:
    return Scorer(name, runtime.predict, runtime.trace)


class _Comparer:
    """Compares two scorers of one bundle, allowing for what rounding may do to that model."""

    def __init__(self, bundle: Bundle, tolerance: float | None) -> None:
        precision = own_precision(import_graph(read_bundle_graph(bundle)))
        self._chosen, self._least = tolerance, NARROW_TOLERANCES.get(precision, 0)
        tables = open_tables(bundle)
        self._ties = NearTies(
            bundle,
            lambda lookup, keys, bags: tables[lookup.table_id].lookup(keys, None, bags),
        )

    def __call__(
        self, scorer: Scorer, reference: Scorer, batches: list[Arrays], default_tolerance: float
    ) -> Agreement:
        bound = self._chosen or max(default_tolerance, self._least)
        return compare_scorers(scorer, reference, batches, bound, self._ties.excuse)


def try_runtime(
    bundle: Bundle, name: str, precision: Precision | None, *, compiles: bool = True
) -> Runtime | Skipped:
    """Open a runtime, or say why it cannot run here. Only onnxruntime must work everywhere."""
    try:
        if name == "torch" and importlib.util.find_spec("torch") is None:
            raise HotrowError("PyTorch is not installed")
        return open_runtime(bundle, name, None, precision, compiles=compiles)
    except HotrowError as error:
        if name == "onnxruntime":
            raise
        narrow = f" in {precision}" if precision in NARROW_TOLERANCES else ""
        return Skipped(f"{name} runtime{narrow}", str(error), name, precision)


def check_nothing_in_use_was_skipped(
    skipped: Sequence[Skipped], in_use: Collection[Precision], engine: Precision | None
) -> None:
    """`engine` is the precision of the bundle's engine, which is in use wherever a GPU is."""
    no_engine = next((each for each in skipped if each.runtime == "tensorrt"), None)
    if engine and no_engine and not why_no_gpu():
        raise HotrowError(
            f"the bundle's engine is in use, but could not be run: {no_engine.reason}"
        )
    for each in skipped:
        ran_as_engine = each.precision == engine and not no_engine
        if each.precision in NARROW_TOLERANCES and each.precision in in_use and not ran_as_engine:
            raise HotrowError(
                f"{each.precision} is in use, but the {each.stage} could not be run: {each.reason}"
            )


def _check_runtimes(
    bundle: Bundle,
    baseline: Runtime,
    batches: list[Arrays],
    comparer: _Comparer,
    precisions: dict[Precision, bool],
    *,
    compiles: bool,
    rows: UserRows | None = None,
) -> Iterator[Finding]:
    """Compare the other runtimes with `baseline`. `precisions` says whether each must pass.

    Compiling takes long, so even with `compiles` it is done only for those that must pass.
    """
    reference = _scorer("the onnxruntime runtime", baseline)

    def check(name: str, precision: Precision | None) -> Iterator[Finding]:
        runtime = try_runtime(
            bundle,
            name,
            precision,
            compiles=compiles and precisions.get(precision or "fp32", False),
        )
        if isinstance(runtime, Skipped):
            yield runtime
            return
        fp32_tolerance = CPU_TOLERANCE if runtime.device is None else GPU_TOLERANCE
        bound = NARROW_TOLERANCES.get(runtime.precision, fp32_tolerance)
        if runtime.precision == "fp8":
            bound += fp8_difference(bundle, baseline, batches)
        yield comparer(_scorer(runtime.describe(), runtime), reference, batches, bound)
        if rows and runtime.precision != "fp32":
            yield rows.cost_of(runtime)

    for precision, must_pass in precisions.items():
        try:
            if precision in ("fp16", "fp8"):
                _check_fp16_range(bundle, range(len(bundle.manifest.tables)))
            yield from check("torch", precision)
        except HotrowError as error:
            if must_pass:
                raise
            yield Unsafe(precision, str(error))
    yield from check("tensorrt", None)


def check_parity(
    bundle: Bundle, inputs: Arrays, references: dict[str, Arrays]
) -> Iterator[Finding]:
    """In FP32, compare the bundle with known scores for `inputs`, and each runtime with it."""
    baseline = open_runtime(bundle, "onnxruntime", None, None)
    requests = requests_of(bundle.manifest, inputs)
    scores = join_batches([baseline.predict(request) for request in requests])
    for name, expected in references.items():
        yield compare("bundle", scores, name, expected, CPU_TOLERANCE)
    comparer = _Comparer(bundle, None)
    yield from _check_runtimes(bundle, baseline, requests, comparer, {"fp32": True}, compiles=False)


def verify_scores(
    bundle: Bundle,
    sample: Sample | None,
    references: Sequence[tuple[Scorer, float]],
    in_use: Collection[Precision],
    tolerance: float | None,
) -> Iterator[Finding]:
    """Try every runtime, precision and batch size. Each reference has its default tolerance.

    A precision that is not `in_use` gets a warning if it fails, rather than an error.
    """
    bundle = with_batching_verdict(bundle)
    storages = bundle.config.embedding_storage_per_table or []
    _check_fp16_range(bundle, [i for i, storage in enumerate(storages) if storage == "fp16"])
    baseline = open_runtime(bundle, "onnxruntime", None, None)
    sampler, comparer = InputSampler.for_bundle(bundle), _Comparer(bundle, tolerance)
    batches = _batches_to_try(bundle, sample.inputs if sample else None, sampler, baseline.predict)
    smallest = min(batches, key=lambda batch: sum(array.size for array in batch.values()))
    for reference, default_tolerance in references:
        edge_cases = [request for request, _ in sampler.with_edge_ids(reference.predict, smallest)]
        yield comparer(
            _scorer("bundle", baseline), reference, batches + edge_cases, default_tolerance
        )
    precisions = {each: each == "fp32" or each in in_use for each in get_args(Precision)}
    if "fp8" not in in_use and not (bundle.weights_folder / CALIBRATION).exists():
        del precisions["fp8"]
    rows = UserRows(bundle, baseline, sample) if sample else None
    if rows and (why := rows.why_no_auc()):
        yield Skipped("AUC", why)
    yield from _check_runtimes(
        bundle, baseline, batches, comparer, precisions, compiles=True, rows=rows
    )
