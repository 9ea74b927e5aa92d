"""Runs a training job: counts the ids, fits the model, tests it and exports it."""

import dataclasses
import json
import logging
import zlib

import numpy as np
import tensorflow as tf

from hotrow.bundle.file_names import FEATURES, METRICS, REPORT, TABLES, TRAINING
from hotrow.common.errors import HotrowError
from hotrow.common.metrics import ScoreHistogram, describe_quality
from hotrow.common.progress import progress
from hotrow.graph_surgery.importers.export import save_whole, save_with_stubs
from hotrow.training.checkpoint import Position
from hotrow.training.cluster import Cluster
from hotrow.training.dlrm import Dlrm
from hotrow.training.export import served_tables, trace, write_deltas, write_tables
from hotrow.training.frozen import FrozenTable
from hotrow.training.job import DELTAS, SCORES, STUB_GRAPH, Job
from hotrow.training.learner import Learner
from hotrow.training.loop import Loop, blend
from hotrow.training.records import RecordRange, Records
from hotrow.training.report import HitRates, write_training_report
from hotrow.training.tables import Floats, Tables
from hotrow.training.trained_bundle import write_training_state
from hotrow.training.vocabulary import (
    ABSENT_ROW,
    FIRST_ROW,
    build_vocabulary,
    slot_groups,
    slot_spaces,
)

logger = logging.getLogger(__name__)

_QUOTED_CHARACTERS = 400


def start_learner(job: Job, cluster: Cluster) -> Learner:
    base = job.plan.base
    settings, encoding, dataset = job.plan.settings, job.plan.roles.encoding, job.dataset
    with progress("count the ids"):
        groups = slot_groups(encoding, settings.table_per_feature)
        known = base.vocabulary() if base else None
        vocabulary = build_vocabulary(dataset.known, groups, settings.min_count, job.scratch, known)
    if not vocabulary.counts.any():
        raise HotrowError(
            f"no id occurs {settings.min_count} times in the training rows; lower --min-count"
        )
    _, spaces = np.unique(slot_spaces(encoding), return_inverse=True)
    absences = None
    if settings.fallback and not base:
        absences = np.zeros(len(spaces), np.int64)
        for records in dataset.known.blocks():
            absences += (vocabulary.rows_of(records["keys"]) == ABSENT_ROW).sum(axis=0)
    model, tables = Dlrm(settings, encoding), Tables.start(settings, vocabulary, spaces, absences)
    weights = model.initial_weights(dataset.click_rate)
    if base:
        base.fill(tables, vocabulary)
        weights = base.weights
    rows = len(dataset.train)
    frozen = [FrozenTable(f, job.plan.frozen[f.table], encoding) for f in settings.frozen]
    rows_only = not job.plan.trains_dense
    return Learner(
        model, vocabulary, tables, weights, cluster, rows, frozen=frozen, rows_only=rows_only
    )


def _check_workers_agree(job: Job, learner: Learner, cluster: Cluster) -> None:
    digest = zlib.crc32(
        repr((job.plan.settings, job.plan.roles.encoding, len(job.dataset.rows))).encode()
    )
    digest = zlib.crc32(bytes([job.plan.trains_dense]), digest)
    digest = zlib.crc32(learner.tables.counts.data, digest)
    if cluster.value_of_chief(digest) != digest:
        raise HotrowError("this worker's log or options differ from the chief's")


def predict(learner: Learner, deep_share: float, records: Records) -> Floats:
    logits = blend(learner.logits(records), deep_share)
    # This is the sigmoid, in a form that cannot overflow.
    return np.exp(-np.logaddexp(0, -logits)).astype(np.float32)[:, None]


def evaluate(learner: Learner, deep_share: float, rows: RecordRange) -> ScoreHistogram:
    histogram = ScoreHistogram()
    for records in rows.blocks():
        histogram.add(records["label"], predict(learner, deep_share, records))
    return histogram


def _write_reports(
    job: Job, learner: Learner, position: Position, before: ScoreHistogram | None
) -> list[str]:
    """Write metrics.json and report.html, and return the lines of a summary."""
    dataset, vocabulary = job.dataset, learner.vocabulary
    best = position.epochs[position.best_epoch - 1]
    histogram, parameters = (
        evaluate(learner, best.deep_share, dataset.test),
        learner.model.parameters,
    )
    metrics = {
        "format_version": 1,
        "test_auc": histogram.auc,
        "test_auc_standard_error": histogram.auc_standard_error,
        "test_log_loss": histogram.log_loss,
        "validation_log_loss": best.validation_loss,
        "train_rows": len(dataset.known),
        "test_rows": len(dataset.test),
        "epochs": position.best_epoch,
        "dense_parameters": parameters,
        "table_rows": len(vocabulary),
        "deep_share": best.deep_share,
        "settings": dataclasses.asdict(job.plan.settings) | {"batch_size": learner.batch_size},
    }
    (job.scratch / METRICS).write_text(json.dumps(metrics, indent=2) + "\n")
    dense = f"{parameters:,} dense parameters and " if job.plan.trains_dense else ""
    rows = np.count_nonzero(learner.tables.row_spaces[FIRST_ROW : vocabulary.end] >= 0)
    error = ""
    if histogram.auc_standard_error:
        error = f" (the AUC's standard error is {histogram.auc_standard_error:.4f})"
    epochs = "epoch" if position.best_epoch == 1 else "epochs"
    quality = describe_quality(histogram.auc, histogram.log_loss)
    summary = [
        f"trained {dense}{rows:,} table rows on {len(dataset.known):,} rows, "
        f"for {position.best_epoch} {epochs}",
        f"test on the last {histogram.rows:,} rows: {quality}{error}",
    ]
    if before:
        summary.append(f"before this run: {describe_quality(before.auc, before.log_loss)}")
    write_training_report(
        job.scratch / REPORT,
        f"Training of {job.name}",
        [f"{line[0].upper()}{line[1:]}." for line in summary],
        job.plan.roles.described,
        position,
        histogram,
        vocabulary,
        HitRates.of(dataset.test, vocabulary),
        job.plan.settings.row_width * 4,
    )
    return summary


def _export(job: Job, learner: Learner, deep_share: float) -> None:
    scratch = job.scratch
    job.plan.roles.encoding.write(scratch / FEATURES)
    write_training_state(
        scratch / TRAINING, learner.tables, learner.vocabulary, learner.weights, deep_share
    )
    write_tables(learner, scratch / TABLES)
    if job.plan.base:
        write_deltas(learner, scratch / DELTAS)
    graph = trace(learner, deep_share)
    tables = served_tables(learner)
    save_with_stubs(graph, scratch / STUB_GRAPH, tables)
    if job.whole_graph:
        save_whole(graph, job.whole_graph, tables)
    np.save(scratch / SCORES, predict(learner, deep_share, job.checked_records()))


def _train(job: Job) -> list[str]:
    parameters = Dlrm(job.plan.settings, job.plan.roles.encoding).parameters
    cluster = Cluster(parameters * job.plan.settings.batch_for(len(job.dataset.train)))
    base = job.plan.base
    learner = start_learner(job, cluster)
    _check_workers_agree(job, learner, cluster)
    fixed_share = base.deep_share if base else None
    before = evaluate(learner, base.deep_share, job.dataset.test) if base else None
    logger.info(f"training on {cluster.devices}, in batches of {learner.batch_size:,}")
    position = Loop(
        learner,
        job.dataset,
        cluster,
        job.folder,
        checkpoint_seconds=job.checkpoint_seconds,
        fixed_deep_share=fixed_share,
    ).fit(job.run)
    if job.plan.settings.fallback:
        learner.fold_fallbacks()
    if not cluster.is_chief:
        return []
    summary = _write_reports(job, learner, position, before)
    with progress("export"):
        _export(job, learner, position.epochs[position.best_epoch - 1].deep_share)
    return summary


def train(job: Job) -> list[str]:
    """Run the job, and return the lines of its summary. Only the chief worker has any."""
    try:
        return _train(job)
    except (tf.errors.UnavailableError, tf.errors.AbortedError, tf.errors.CancelledError):
        raise HotrowError("lost another worker; start them all again to resume") from None
    except tf.errors.OpError as error:
        # The message starts with a stack trace and ends with the cause.
        cause = " ".join(error.message.split())[-_QUOTED_CHARACTERS:]
        raise HotrowError(f"TensorFlow stopped with {type(error).__name__}: {cause}") from None
