"""The stages of `hotrow train`, which the demo shares: read, train, convert and verify."""

import importlib.util
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from hotrow.common.errors import HotrowError, require
from hotrow.training.settings import Settings

if TYPE_CHECKING:
    import numpy as np

    from hotrow.bundle.signature import Arrays
    from hotrow.features.encoding.roles import Choices
    from hotrow.features.readers.log import Log
    from hotrow.training.dataset import Dataset
    from hotrow.training.job import Job
    from hotrow.training.plan import Plan

CHECKPOINT_SECONDS = 120.0
_BAD_ROWS = ".bad-rows.csv"


@dataclass(frozen=True)
class Examples:
    inputs: "Arrays"
    labels: "np.ndarray"


def _beside(out: Path, suffix: str) -> Path:
    named = out if out.name not in ("", "..") else out.resolve()
    return named.with_name(named.name + suffix)


def _read(log: "Log", plan: "Plan", scratch: Path, bad_rows: Path | None) -> "Dataset":
    from hotrow.features.readers.bad_rows import saving_bad_rows
    from hotrow.training.dataset import check_learnable, encode_log

    print("columns:", *plan.roles.lines(), sep="\n  ", flush=True)
    with ExitStack() as stack:
        save = stack.enter_context(saving_bad_rows(bad_rows)) if bad_rows else None
        dataset = encode_log(log, plan.roles.encoding, scratch, plan.time_column, save)
    if save and save.count:
        print(f"skipped {save.count:,} bad row{'s' * (save.count > 1)}, saved in {bad_rows}")
    check_learnable(dataset, log.path)
    return dataset


def _write_bundle(
    job: "Job", out: Path, inputs: "Arrays", fuse: bool, cache_fraction: float, max_batch: int
) -> "Arrays":
    """Returns TensorFlow's scores of `inputs`, which the bundle had to match."""
    import numpy as np

    from hotrow.bundle import bundle as files
    from hotrow.common.progress import progress
    from hotrow.graph_surgery.convert import convert
    from hotrow.serving.verify.checks import check_parity, run_source_model
    from hotrow.training.dataset import OUTPUT
    from hotrow.training.job import SCORES, STUB_GRAPH

    with files.writing_bundle(out) as draft:
        for name in (files.FEATURES, files.METRICS, files.REPORT, files.TRAINING):
            (job.scratch / name).rename(draft / name)
        with progress("convert"):
            convert(
                job.scratch / STUB_GRAPH,
                draft,
                name=job.name,
                fuse=fuse,
                cache_fraction=cache_fraction,
                max_batch=max_batch,
                tables={
                    table.name: table for table in sorted((job.scratch / files.TABLES).iterdir())
                },
            )
        bundle, scores = files.Bundle.open(draft), {OUTPUT: np.load(job.scratch / SCORES)}
        references = {"TensorFlow": scores}
        if job.whole_graph:
            references["the original ONNX graph"] = run_source_model(
                job.whole_graph, bundle, inputs
            )
        for finding in check_parity(bundle, inputs, references):
            print(finding)
    print(f"wrote {out}, with a report in {out / files.REPORT}")
    return scores


def _keep_deltas(job: "Job", deltas: Path, earlier: Path) -> None:
    from hotrow.common.atomic import replacing_folder
    from hotrow.training.job import DELTAS

    tables = sorted(folder.name for folder in (job.scratch / DELTAS).iterdir())
    with replacing_folder(deltas, tables) as draft:
        for table in tables:
            (job.scratch / DELTAS / table).rename(draft / table)
    print(f"wrote the changed rows to {deltas}; to publish them:")
    for table in tables:
        print(f"  hotrow update {earlier} --table {table} --delta {deltas / table}")


def train_bundle(
    data: "Path | Log",
    out: Path,
    settings: Settings,
    *,
    choices: "Choices | None" = None,
    key_type: Literal["int64", "int32"] = "int64",
    frozen: Mapping[str, Path] | None = None,
    skip_bad_rows: bool = False,
    continue_from: Path | None = None,
    named: Collection[str] = (),
    checkpoint_seconds: float = CHECKPOINT_SECONDS,
    onnx: Path | None = None,
    fuse: bool = True,
    cache_fraction: float = 0.2,
    max_batch: int = 1024,
) -> "tuple[Examples, Arrays]":
    """Returns the test rows that were verified, and TensorFlow's scores (none off the chief).

    `named` are the settings that the user gave. `continue_from` takes the others from its bundle.
    """
    from hotrow.bundle.bundle import check_bundle_target
    from hotrow.common.atomic import check_replaceable, check_spares
    from hotrow.features.encoding.roles import Choices
    from hotrow.features.readers.log import Log
    from hotrow.graph_surgery.convert import model_name_for
    from hotrow.training.dataset import model_inputs
    from hotrow.training.job import CHECKED_ROWS, SCRATCH, Job, run_apart, work_folder
    from hotrow.training.plan import Plan
    from hotrow.training.worker import Worker

    log, choices = data if isinstance(data, Log) else Log.open(data), choices or Choices()
    worker, deltas, frozen = Worker.from_environment(), _beside(out, ".delta"), frozen or {}
    check_bundle_target(out, [*log.all_files, *frozen.values(), *([onnx] if onnx else [])])
    check_spares("--onnx", [onnx, _beside(onnx, ".data")] if onnx else [], log.all_files)
    check_spares("--out", [_beside(out, _BAD_ROWS)] if skip_bad_rows else [], log.all_files)
    if importlib.util.find_spec("tensorflow") is None:
        # Says how to install it before the log is read, yet never loads it into this process.
        require("tensorflow", "train")
    if continue_from is None:
        plan = Plan.fresh(log, choices, settings, key_type, frozen)
    elif frozen:
        raise HotrowError("--from keeps the model's frozen tables, so expected no --frozen")
    else:
        plan = Plan.continued(log, choices, settings, named, key_type, continue_from)
    if plan.earlier:
        check_replaceable(deltas, plan.earlier.trained_tables)

    with work_folder(out, worker) as folder:
        bad_rows = folder / "bad-rows.csv" if worker.number else _beside(out, _BAD_ROWS)
        dataset = _read(log, plan, folder / SCRATCH, bad_rows if skip_bad_rows else None)
        plan = plan.fitted_to(dataset)
        name, run = model_name_for(out), plan.digest(log)
        run_apart(job := Job(name, plan, dataset, folder, run, checkpoint_seconds, onnx))
        checked = dataset.test[:CHECKED_ROWS].read_all()
        test = Examples(model_inputs(plan.roles.encoding, checked), checked["label"].copy())
        if worker.number:
            print(f"worker {worker.number} is done; the chief writes {out}")
            return test, {}
        scores = _write_bundle(job, out, test.inputs, fuse, cache_fraction, max_batch)
        if continue_from:
            _keep_deltas(job, deltas, continue_from)
    return test, scores
