"""What a job does: count the ids, fit the model, test it and write it out."""

import dataclasses
import json
import logging
import zlib

import numpy as np

from hotrow.bundle.bundle import FEATURES, METRICS, REPORT, TABLES, TRAINING
from hotrow.common.errors import HotrowError
from hotrow.common.metrics import Tally, describe_quality
from hotrow.common.progress import progress
from hotrow.graph_surgery.importers.export import save_whole, save_with_stubs
from hotrow.training.checkpoint import Place
from hotrow.training.cluster import Cluster
from hotrow.training.dlrm import Dlrm
from hotrow.training.export import served_tables, trace, write_deltas, write_tables
from hotrow.training.frozen import FrozenTable
from hotrow.training.history import write_history
from hotrow.training.job import CHECKED_ROWS, DELTAS, SCORES, STUB_GRAPH, Job
from hotrow.training.learner import Learner
from hotrow.training.loop import Loop, blend
from hotrow.training.report import Traffic, write_training_report
from hotrow.training.spool import Records, Spool
from hotrow.training.tables import Floats, Tables
from hotrow.training.vocabulary import (
    ABSENT_ROW,
    FIRST_ROW,
    build_vocabulary,
    slot_groups,
    slot_spaces,
)

logger = logging.getLogger(__name__)


def start_learner(job: Job, cluster: Cluster) -> Learner:
    earlier = job.plan.earlier
    settings, encoding, dataset = job.plan.settings, job.plan.roles.encoding, job.dataset
    with progress("count the ids"):
        groups = slot_groups(encoding, settings.table_per_feature)
        known = earlier.vocabulary() if earlier else None
        vocabulary = build_vocabulary(dataset.known, groups, settings.min_count, job.scratch, known)
    if not vocabulary.counts.any():
        raise HotrowError(
            f"found no id {settings.min_count} times in the training rows; lower --min-count"
        )
    spaces, absences = np.unique(slot_spaces(encoding), return_inverse=True)[1], None
    if settings.fallback and not earlier:
        absences = np.zeros(len(spaces), np.int64)
        for records in dataset.known.blocks():
            absences += (vocabulary.rows_of(records["keys"]) == ABSENT_ROW).sum(axis=0)
    model, tables = Dlrm(settings, encoding), Tables.start(settings, vocabulary, spaces, absences)
    weights = model.initial_weights(dataset.click_rate)
    if earlier:
        earlier.fill(tables, vocabulary)
        weights = earlier.weights
    rows = len(dataset.train)
    frozen = [FrozenTable(f, job.plan.frozen[f.table], encoding) for f in settings.frozen]
    return Learner(
        model, vocabulary, tables, weights, cluster, rows, frozen=frozen, rows_only=bool(earlier)
    )


def _check_workers_agree(job: Job, learner: Learner, cluster: Cluster) -> None:
    digest = zlib.crc32(
        repr((job.plan.settings, job.plan.roles.encoding, len(job.dataset.rows))).encode()
    )
    digest = zlib.crc32(learner.tables.counts.data, digest)
    if cluster.chiefs(digest) != digest:
        raise HotrowError("found another log or other options than the chief's, expected the same")


def predict(learner: Learner, deep_share: float, records: Records) -> Floats:
    logits = blend(learner.logits(records), deep_share)
    return np.exp(-np.logaddexp(0, -logits)).astype(np.float32)[:, None]


def evaluate(learner: Learner, deep_share: float, rows: Spool) -> Tally:
    tally = Tally()
    for records in rows.blocks():
        tally.add(records["label"], predict(learner, deep_share, records))
    return tally


def _describe(job: Job, learner: Learner, place: Place, before: Tally | None) -> None:
    """Write metrics.json and report.html, and print their gist."""
    dataset, vocabulary, best = job.dataset, learner.vocabulary, place.epochs[place.best_epoch - 1]
    tally, parameters = evaluate(learner, best.deep_share, dataset.test), learner.model.parameters
    metrics = {
        "format_version": 1,
        "test_auc": tally.auc,
        "test_auc_standard_error": tally.auc_standard_error,
        "test_log_loss": tally.log_loss,
        "validation_log_loss": best.validation_loss,
        "train_rows": len(dataset.known),
        "test_rows": len(dataset.test),
        "epochs": place.best_epoch,
        "dense_parameters": parameters,
        "table_rows": len(vocabulary),
        "deep_share": best.deep_share,
        "settings": dataclasses.asdict(job.plan.settings) | {"batch_size": learner.batch_size},
    }
    (job.scratch / METRICS).write_text(json.dumps(metrics, indent=2) + "\n")
    dense = "" if job.plan.earlier else f"{parameters:,} dense parameters and "
    rows = np.count_nonzero(learner.tables.owners[FIRST_ROW : vocabulary.end] >= 0)
    error = f" (the AUC's standard error is {e:.4f})" if (e := tally.auc_standard_error) else ""
    quality = describe_quality(tally.auc, tally.log_loss)
    summary = [
        f"trained {dense}{rows:,} table rows on {len(dataset.known):,} rows, "
        f"for {place.best_epoch} epoch{'s' * (place.best_epoch > 1)}",
        f"test on the last {tally.rows:,} rows: {quality}{error}",
    ]
    if before:
        summary.append(f"before this run: {describe_quality(before.auc, before.log_loss)}")
    print("\n".join(summary))
    write_training_report(
        job.scratch / REPORT,
        f"Training of {job.name}",
        [f"{line[0].upper()}{line[1:]}." for line in summary],
        job.plan.roles.described,
        place,
        tally,
        vocabulary,
        Traffic.of(dataset.test, vocabulary),
        job.plan.settings.row_width * 4,
    )


def _export(job: Job, learner: Learner, deep_share: float) -> None:
    scratch = job.scratch
    job.plan.roles.encoding.write(scratch / FEATURES)
    write_history(
        scratch / TRAINING, learner.tables, learner.vocabulary, learner.weights, deep_share
    )
    write_tables(learner, scratch / TABLES)
    if job.plan.earlier:
        write_deltas(learner, scratch / DELTAS)
    graph = trace(learner, deep_share)
    tables = served_tables(learner)
    save_with_stubs(graph, scratch / STUB_GRAPH, tables)
    if job.whole_graph:
        save_whole(graph, job.whole_graph, tables)
    checked = job.dataset.test[:CHECKED_ROWS].read_all()
    np.save(scratch / SCORES, predict(learner, deep_share, checked))


def train(job: Job) -> None:
    parameters = Dlrm(job.plan.settings, job.plan.roles.encoding).parameters
    cluster = Cluster(parameters * job.plan.settings.batch_for(len(job.dataset.train)))
    earlier = job.plan.earlier
    learner = start_learner(job, cluster)
    _check_workers_agree(job, learner, cluster)
    fixed_share = earlier.deep_share if earlier else None
    before = evaluate(learner, earlier.deep_share, job.dataset.test) if earlier else None
    logger.info(f"training on {cluster.devices}, in batches of {learner.batch_size:,}")
    place = Loop(
        learner,
        job.dataset,
        cluster,
        job.folder,
        checkpoint_seconds=job.checkpoint_seconds,
        fixed_deep_share=fixed_share,
    ).fit(job.run)
    if job.plan.settings.fallback:
        learner.fold_fallbacks()
    if cluster.is_chief:
        _describe(job, learner, place, before)
        with progress("export"):
            _export(job, learner, place.epochs[place.best_epoch - 1].deep_share)
