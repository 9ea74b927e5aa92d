"""The stages of `hotrow train`, which the demo shares: read, train, convert and verify."""

import dataclasses
import functools
import importlib.util
import shlex
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotrow.bundle.bundle import Bundle, check_bundle_target, writing_bundle
from hotrow.bundle.delta import BASE_FILE, DeltaBase
from hotrow.bundle.file_names import FEATURES, METRICS, REPORT, TABLES, TRAINING
from hotrow.bundle.items import ITEM_TABLE
from hotrow.bundle.signature import Arrays, count_rows
from hotrow.bundle.table_files import map_table
from hotrow.common.atomic import check_inputs_are_safe, check_replaceable, replacing_folder
from hotrow.common.errors import HotrowError, require
from hotrow.common.isolation import report_stage, run_isolated
from hotrow.common.progress import progress
from hotrow.features.encoding.encoder import Encoding
from hotrow.features.encoding.roles import SchemaOverrides
from hotrow.features.encoding.schema import KeyType
from hotrow.features.encoding.sides import CANDIDATE_INPUT, input_names, shared_side
from hotrow.features.readers.bad_rows import saving_bad_rows
from hotrow.features.readers.log import Log
from hotrow.graph_surgery.convert import convert, model_name_for
from hotrow.graph_surgery.importers.tensorflow_source import import_tensorflow_without_keras
from hotrow.serving.verify.checks import Finding, check_parity, run_source_model
from hotrow.training.catalogue import with_id_role, write_catalogue
from hotrow.training.dataset import OUTPUT, Dataset, check_learnable, encode_log, model_inputs
from hotrow.training.job import DELTAS, SCORES, SCRATCH, STUB_GRAPH, Job, work_folder
from hotrow.training.plan import Plan
from hotrow.training.settings import CHECKPOINT_SECONDS, PRESETS, SHAPE_SETTINGS
from hotrow.training.trained_bundle import table_snapshots
from hotrow.training.worker import Worker

Show = Callable[[str], None]
"""Receives each line of the results as soon as it is known."""

_BAD_ROWS = ".bad-rows.csv"
_CATALOGUE = "catalogue.parquet"


@dataclass(frozen=True)
class ModelOptions:
    """Which model to train."""

    preset: str | None = None
    """The default is `small`, or the shape of the model in `continue_from`."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """The fields of `Settings` that the user gave."""
    columns: SchemaOverrides = field(default_factory=SchemaOverrides)
    key_type: KeyType = "int64"
    frozen: Mapping[str, Path] = field(default_factory=dict)
    """For some columns, a folder of fixed vectors."""
    continue_from: Path | None = None
    train_dense: bool = False
    """Whether a continued model's dense weights are trained too."""
    candidate: str | None = None
    """For a ranking model, the column that differs between the rows of a request."""


@dataclass(frozen=True)
class RunOptions:
    """How to run the training, and how to write its result."""

    skip_bad_rows: bool = False
    checkpoint_seconds: float = CHECKPOINT_SECONDS
    onnx: Path | None = None
    fuse: bool = True
    cache_fraction: float | None = None
    max_batch: int | None = None
    discard_updates: bool = False


@dataclass(frozen=True)
class CheckedRows:
    """The test rows on which the bundle was verified, with TensorFlow's scores."""

    inputs: Arrays
    labels: NDArray[np.float32]
    scores: Arrays


def _beside(out: Path, suffix: str) -> Path:
    named = out.resolve() if out.name in ("", "..") else out
    return named.with_name(named.name + suffix)


def _check_outputs(log: Log, out: Path, model: ModelOptions, run: RunOptions) -> None:
    """Fail now, and not after hours of training, if an output would overwrite something."""
    elsewhere = [*log.all_files, *model.frozen.values()]
    if run.onnx:
        elsewhere.append(run.onnx)
    check_bundle_target(out, elsewhere, discard_updates=run.discard_updates)
    if run.onnx:
        check_inputs_are_safe("--onnx", [run.onnx, _beside(run.onnx, ".data")], log.all_files)
    if run.skip_bad_rows:
        check_inputs_are_safe("--out", [_beside(out, _BAD_ROWS)], log.all_files)


def _plan(log: Log, model: ModelOptions) -> Plan:
    preset = PRESETS[model.preset or "small"]
    if model.continue_from is None:
        if model.train_dense:
            raise HotrowError("--train-dense goes with --from; a new model trains all its weights")
        settings = dataclasses.replace(preset, **model.settings)
        columns = model.columns
        if model.candidate:
            columns = with_id_role(columns, log, model.candidate)
        return Plan.fresh(log, columns, settings, model.key_type, model.frozen)
    if model.frozen:
        raise HotrowError("--frozen cannot be used with --from, which keeps the frozen tables")
    asked = {name: getattr(preset, name) for name in SHAPE_SETTINGS} if model.preset else {}
    asked.update(model.settings)
    return Plan.continued(
        log, model.columns, asked, model.key_type, model.continue_from, model.train_dense
    )


def _read(log: Log, plan: Plan, scratch: Path, bad_rows: Path | None, show: Show) -> Dataset:
    show("\n  ".join(["columns:", *plan.roles.lines()]))
    with ExitStack() as stack:
        save = stack.enter_context(saving_bad_rows(bad_rows)) if bad_rows else None
        dataset = encode_log(log, plan.roles.encoding, scratch, plan.time_column, save)
    if save and save.count:
        rows = "row" if save.count == 1 else "rows"
        show(f"skipped {save.count:,} bad {rows}, saved in {bad_rows}")
    check_learnable(dataset, log.path)
    return dataset


def _run_job(job: Job) -> list[str]:
    """This runs in a child process, and returns the lines of the summary."""
    report_stage("training (the same command resumes it)")
    # This configures TensorFlow, so it must come before the modules that import it.
    import_tensorflow_without_keras()
    from hotrow.training.session import train

    return train(job)


def _describe_sides(encoding: Encoding, sharing: str) -> str:
    sent = ", ".join(shared_side(encoding).feature_names) or "nothing"
    lines = [f"a request has {sent} once, and {encoding.candidate} for each candidate"]
    if encoding.item_columns:
        lines.append(f"the server looks up {', '.join(encoding.item_columns)}")
    return "\n".join([*lines, *sharing.splitlines()])


def _check_bundle(
    bundle: Bundle, inputs: Arrays, scores: Arrays, onnx: Path | None
) -> Iterator[Finding]:
    """`inputs` are rows of the exported model, and `scores` are TensorFlow's for them."""
    manifest, kept = bundle.manifest, np.arange(count_rows(inputs))
    if manifest.items:
        # Training reads an unknown item's columns as missing, and the bundle reads them as zeros.
        known, _ = map_table(bundle.folder / TABLES / ITEM_TABLE, manifest.items.width)
        kept = np.flatnonzero(np.isin(inputs[CANDIDATE_INPUT], known))
        if not kept.size:
            raise HotrowError("--join: the catalogue has none of the test rows' items")
    rows = {spec.name: inputs[spec.name][kept] for spec in manifest.inputs}
    references = {"TensorFlow": {OUTPUT: scores[OUTPUT][kept]}}
    if onnx:
        references["the original ONNX graph"] = run_source_model(onnx, bundle, rows)
    return check_parity(bundle, rows, references)


def _write_bundle(job: Job, out: Path, run: RunOptions, show: Show) -> CheckedRows:
    """Convert the trained graph. The bundle replaces `out` only if it gives TensorFlow's scores."""
    records = job.checked_records()
    encoding = job.plan.roles.encoding
    inputs = model_inputs(encoding, records)
    scores = {OUTPUT: np.load(job.scratch / SCORES)}
    with writing_bundle(out, discard_updates=run.discard_updates) as draft:
        for name in (FEATURES, METRICS, REPORT, TRAINING):
            (job.scratch / name).rename(draft / name)
        with progress("convert"):
            conversion = convert(
                job.scratch / STUB_GRAPH,
                draft,
                name=job.name,
                fuse=run.fuse,
                cache_fraction=run.cache_fraction,
                max_batch=run.max_batch,
                tables={table.name: table for table in sorted((job.scratch / TABLES).iterdir())},
                shared=input_names(shared_side(encoding)) if encoding.candidate else (),
                items=job.scratch / _CATALOGUE if encoding.item_columns else None,
                item_key=CANDIDATE_INPUT if encoding.item_columns else None,
            )
        bundle = Bundle.open(draft)
        if encoding.candidate:
            show(_describe_sides(encoding, conversion.sharing))
        for finding in _check_bundle(bundle, inputs, scores, run.onnx):
            show(str(finding))
    show(f"wrote {out}, with a report in {out / REPORT}")
    return CheckedRows(inputs, records["label"].copy(), scores)


def _write_deltas(job: Job, out: Path, continued_from: Path, show: Show) -> None:
    """Each delta names the snapshot of its table that it starts from, and the one that it gives."""
    assert job.plan.base is not None
    deltas, tables = _beside(out, ".delta"), job.plan.base.trained_tables
    before, after = job.plan.base.snapshots, table_snapshots(Bundle.open(out))
    with replacing_folder(deltas, tables) as draft:
        for table in tables:
            (job.scratch / DELTAS / table).rename(draft / table)
            base = DeltaBase(format_version=1, base=before[table], result=after[table])
            base.write(draft / table / BASE_FILE)
    command = ["hotrow", "update", continued_from, "--delta", deltas]
    if job.plan.trains_dense:
        command += ["--weights", out]
    show(f"wrote the changed rows to {deltas}; to release this model as one version:")
    show(f"  {shlex.join(map(str, command))}")


def train_bundle(
    log: Log, out: Path, model: ModelOptions, run: RunOptions, show: Show
) -> CheckedRows | None:
    """Train a model and write its bundle. Returns None on every worker but the chief."""
    worker = Worker.from_environment()
    _check_outputs(log, out, model, run)
    if importlib.util.find_spec("tensorflow") is None:
        # This says how to install it. When it is installed, it is never loaded into this process.
        require("tensorflow", "train")
    plan = _plan(log, model).ranking(log, model.candidate)
    if plan.base:
        check_replaceable(_beside(out, ".delta"), plan.base.trained_tables)

    with work_folder(out, worker) as folder:
        bad_rows = _beside(out, _BAD_ROWS) if worker.is_chief else folder / "bad-rows.csv"
        dataset = _read(log, plan, folder / SCRATCH, bad_rows if run.skip_bad_rows else None, show)
        plan = plan.fitted_to(dataset)
        if plan.roles.encoding.item_columns:  # A bad catalogue fails now, and not after training.
            write_catalogue(log, plan.roles.encoding, folder / SCRATCH / _CATALOGUE)
        name = model_name_for(out)
        job = Job(name, plan, dataset, folder, plan.digest(log), run.checkpoint_seconds, run.onnx)
        for line in run_isolated(functools.partial(_run_job, job), out, show_output=True):
            show(line)
        if not worker.is_chief:
            show(f"worker {worker.number} is done; the chief writes {out}")
            return None
        checked = _write_bundle(job, out, run, show)
        if model.continue_from:
            _write_deltas(job, out, model.continue_from, show)
    return checked
