"""Measures how training scales with the log and with the table."""

import resource
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from hotrow.benchmarks.measure.process import run_in_fresh_process
from hotrow.benchmarks.measure.report import Result
from hotrow.benchmarks.measure.timing import summarise
from hotrow.benchmarks.training.quality import run_train
from hotrow.benchmarks.training.reading import reading_rate
from hotrow.common.errors import HotrowError
from hotrow.features.encoding.encoder import Encoding
from hotrow.features.encoding.roles import SchemaOverrides, assign_roles
from hotrow.features.readers.log import Log
from hotrow.features.synthetic import write_synthetic_log
from hotrow.graph_surgery.importers.tensorflow_source import import_tensorflow
from hotrow.training.settings import PRESETS

_LOG_ROWS, _READ_COPIES = 200_000, 20
_TABLE_ROWS, _STEPS, _WARM_UP_STEPS = (260_000, 2_600_000), 40, 5


def _repeat(source: Path, copies: int, path: Path) -> Path:
    """Write a longer log with the same ids, so that the tables keep their size."""
    text = source.read_bytes()
    with path.open("wb") as file:
        file.writelines([text] * copies)
    return path


def _step_times(encoding: Encoding) -> list[float]:
    """Time the reference model's step in ms for each table size. The sizes take turns."""
    import_tensorflow()
    from hotrow.training.cluster import Cluster
    from hotrow.training.dlrm import Dlrm
    from hotrow.training.learner import Learner
    from hotrow.training.records import record_type
    from hotrow.training.tables import Tables
    from hotrow.training.vocabulary import SHARED, Group, Vocabulary

    settings, random = PRESETS["reference"], np.random.default_rng(0)
    model, slots, batch = Dlrm(settings, encoding), len(encoding.id_columns), settings.batch_for(0)
    cluster, learners = Cluster(model.parameters * batch), []
    for rows in _TABLE_ROWS:
        keys = random.integers(1, 2**63, rows)
        vocabulary = Vocabulary([Group(SHARED, [*range(slots)], keys, np.full(rows, 10))])
        tables = Tables.start(settings, vocabulary, np.arange(slots))
        learners.append(
            Learner(model, vocabulary, tables, model.initial_weights(0.5), cluster, rows)
        )
    times: list[list[int]] = [[] for _ in learners]
    records = np.zeros(batch, record_type(slots, len(encoding.dense_columns)))
    for step in range(_STEPS):
        for learner, own in zip(learners, times, strict=True):
            records["keys"] = random.choice(learner.vocabulary.groups[0].keys, (batch, slots))
            records["label"] = random.integers(2, size=batch)
            touched = learner.vocabulary.rows_of(records["keys"])
            before, started = learner.tables.values[touched], time.perf_counter_ns()
            learner.learn(*learner.prepare(records), step, 1.0)
            own.append(time.perf_counter_ns() - started)
            if (learner.tables.values[touched] == before).all(axis=2).any():
                raise HotrowError("a step left a row of its batch as it was")
    return [summarise(own[_WARM_UP_STEPS:]).p50 / 1000 for own in times]


def _whole_run(log: Path, out: Path) -> tuple[float, float]:
    """Train once, and return the seconds taken and the peak memory of the largest process in GB."""
    started = time.perf_counter()
    run_train(log, out, ["--epochs", 1, "--min-count", 1, "--batch-size", 1024])
    seconds = time.perf_counter() - started
    return seconds, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e6


def training(scratch: Path) -> Iterator[Result]:
    write_synthetic_log(short := scratch / "short.tsv", _LOG_ROWS)
    encoding = assign_roles(Log.open(short), SchemaOverrides()).encoding
    long = _repeat(short, _READ_COPIES, scratch / "long.tsv")
    yield run_in_fresh_process(reading_rate, long, encoding)

    small, large = run_in_fresh_process(_step_times, encoding)
    work = f"a step of the reference model, {_TABLE_ROWS[1]:,} table rows"
    yield Result(work, large, "ms", small, f"{_TABLE_ROWS[0]:,} rows")

    logs = (short, _repeat(short, 10, scratch / "long.tsv"))
    (seconds, peak), (longer, higher) = (
        run_in_fresh_process(_whole_run, log, scratch / "bundle") for log in logs
    )
    tenth = f"{_LOG_ROWS:,} rows"
    yield Result(f"train for an epoch on {10 * _LOG_ROWS:,} rows", longer, "s", seconds, tenth)
    yield Result("its peak memory", higher, "GB", peak, tenth)
