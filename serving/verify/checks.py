"""Checks that every stage gives the same scores."""

import functools
import importlib.util
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

import numpy as np

from hotrow.bundle.bundle import GRAPH, Bundle
from hotrow.bundle.signature import Arrays
from hotrow.bundle.table_files import chunk_slices, map_table
from hotrow.common.errors import HotrowError
from hotrow.graph_surgery.analysis import sample_inputs
from hotrow.graph_surgery.ir.interpreter import Interpreter
from hotrow.graph_surgery.ir.protos import import_graph, read_bundle_graph
from hotrow.graph_surgery.passes.interaction import expand_interactions
from hotrow.graph_surgery.passes.precision import LARGEST_FP16
from hotrow.serving.runtimes.base import Precision, Runtime
from hotrow.serving.runtimes.choice import open_runtime
from hotrow.serving.verify.comparison import Agreement, Scorer, hold_to
from hotrow.serving.verify.references import source_model

CPU_TOLERANCE, GPU_TOLERANCE = 1e-5, 1e-4
NARROW_TOLERANCES = {"fp16": 1e-2, "bf16": 8e-2}
_DRAWN_ROWS = 777
# One row, and one past the smallest captured graph.
_SMALL_BATCHES = (1, 33)


@dataclass(frozen=True)
class Skipped:
    stage: str
    reason: str

    def __str__(self) -> str:
        return f"{self.stage}: not run ({self.reason})"


@dataclass(frozen=True)
class Unsafe:
    """A precision that fails, and that nothing uses yet."""

    precision: Precision
    reason: str

    def __str__(self) -> str:
        return f"do not use {self.precision}: {self.reason}"


Finding = Agreement | Skipped | Unsafe


def draw_inputs(
    bundle: Bundle, rows: int = _DRAWN_ROWS, pick: sample_inputs.Pick | None = None
) -> Arrays:
    """Seeded inputs, whose ids are keys of the tables that they meet."""
    model = read_bundle_graph(bundle)
    graph, tables = import_graph(model), bundle.manifest.tables
    expand_interactions(graph)
    return sample_inputs.draw_inputs(
        graph,
        Interpreter(model, bundle.folder / GRAPH),
        bundle.manifest.inputs,
        lambda table_id: map_table(bundle.table_folder(table_id), tables[table_id].width)[0],
        rows,
        pick,
    )


def batches_to_try(bundle: Bundle, inputs: Arrays | None) -> list[Arrays]:
    """The user's rows, or else drawn ones: all at once, and then in batches of other sizes."""
    most = bundle.config.max_batch_size
    if not bundle.manifest.is_batched:
        sizes = sorted({min(size, most) for size in (*_SMALL_BATCHES, _DRAWN_ROWS)}, reverse=True)
        drawn = (draw_inputs(bundle, rows) for rows in sizes)
        return list(drawn) if inputs is None else [bundle.manifest.conform(inputs)]
    rows = bundle.manifest.conform(draw_inputs(bundle) if inputs is None else inputs)
    resized = (
        {name: np.resize(array, (size, *array.shape[1:])) for name, array in rows.items()}
        for size in sorted({*_SMALL_BATCHES, most})
    )
    return [rows, *resized]


def run_source_model(path: Path, bundle: Bundle, inputs: Arrays) -> Arrays:
    with source_model(path, bundle) as source:
        return source.predict(inputs)


def check_fp16_range(bundle: Bundle, table_ids: Collection[int]) -> None:
    """Drawn keys would seldom meet the one row that overflows, so this reads them all."""
    for table_id in table_ids:
        table = bundle.manifest.tables[table_id]
        keys, vectors = map_table(bundle.table_folder(table_id), table.width)
        for part in chunk_slices(*vectors.shape):
            if (beyond := np.argwhere(np.abs(vectors[part]) > LARGEST_FP16)).size:
                row, column = beyond[0] + (part.start, 0)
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


def try_runtime(bundle: Bundle, name: str, precision: Precision | None) -> Runtime | Skipped:
    """Only the onnxruntime runtime must work everywhere."""
    try:
        if name == "torch" and importlib.util.find_spec("torch") is None:
            raise HotrowError("PyTorch is not installed")
        return open_runtime(bundle, name, None, precision)
    except HotrowError as error:
        if name == "onnxruntime":
            raise
        narrow = f" in {precision}" if precision in NARROW_TOLERANCES else ""
        return Skipped(f"{name} runtime{narrow}", str(error))


def _other_runtime(
    bundle: Bundle,
    name: str,
    precision: Precision | None,
    baseline: Scorer,
    batches: list[Arrays],
    tolerance: float | None,
) -> Agreement | Skipped:
    if isinstance(runtime := try_runtime(bundle, name, precision), Skipped):
        return runtime
    usual = CPU_TOLERANCE if runtime.device is None else GPU_TOLERANCE
    usual = NARROW_TOLERANCES.get(runtime.precision, usual)
    return hold_to(_scorer(runtime.describe(), runtime), baseline, batches, tolerance or usual)


def _parity(
    bundle: Bundle,
    batches: list[Arrays],
    references: Sequence[tuple[Scorer, float]],
    tolerance: float | None,
    precisions: dict[Precision, bool],
) -> Iterator[Finding]:
    """`precisions` says of each whether it must pass."""
    runtime = open_runtime(bundle, "onnxruntime", None, None)
    for reference, usual in references:
        yield hold_to(_scorer("bundle", runtime), reference, batches, tolerance or usual)
    baseline = _scorer("the onnxruntime runtime", runtime)
    for precision, must_pass in precisions.items():
        try:
            if precision == "fp16":
                check_fp16_range(bundle, range(len(bundle.manifest.tables)))
            yield _other_runtime(bundle, "torch", precision, baseline, batches, tolerance)
        except HotrowError as error:
            if must_pass:
                raise
            yield Unsafe(precision, str(error))
    yield _other_runtime(bundle, "tensorrt", None, baseline, batches, tolerance)


def check_parity(
    bundle: Bundle, inputs: Arrays, references: dict[str, Arrays]
) -> Iterator[Finding]:
    """In FP32, hold the bundle to scores already made for `inputs`, and the runtimes to it."""
    known = [
        (Scorer(name, functools.partial(lambda given, _: given, scores)), CPU_TOLERANCE)
        for name, scores in references.items()
    ]
    return _parity(bundle, [inputs], known, None, {"fp32": True})


def verify_scores(
    bundle: Bundle,
    inputs: Arrays | None,
    references: Sequence[tuple[Scorer, float]],
    in_use: Collection[Precision],
    tolerance: float | None,
) -> Iterator[Finding]:
    """Try every runtime, precision and batch size. Each reference comes with its usual tolerance.

    A precision that is not `in_use` gets a warning where it fails, and not an error.
    """
    storages = bundle.config.embedding_storage_per_table or []
    check_fp16_range(bundle, [i for i, storage in enumerate(storages) if storage == "fp16"])
    precisions = {each: each == "fp32" or each in in_use for each in get_args(Precision)}
    return _parity(bundle, batches_to_try(bundle, inputs), references, tolerance, precisions)
