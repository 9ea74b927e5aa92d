"""The scoring pipeline. Reading, encoding, scoring and writing all overlap, in constant memory."""

import functools
import hashlib
import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from hotrow.bundle.signature import Arrays
from hotrow.common.atomic import check_inputs_are_safe, check_outside
from hotrow.common.errors import warn
from hotrow.common.progress import progress
from hotrow.features.encoding.batches import read_batches
from hotrow.features.encoding.encoder import Encoding
from hotrow.features.readers.log import Log
from hotrow.serving.scoring.blocks import Block, gather
from hotrow.serving.scoring.inputs import (
    ColumnReader,
    holds_arrays,
    no_encoding_error,
    read_arrays,
)
from hotrow.serving.scoring.lines import Lines, as_lines
from hotrow.serving.scoring.output import Job, PartialOutput, paths_written_for
from hotrow.serving.scoring.table_versions import TableVersions

Predict = Callable[[Arrays], Arrays]
BLOCK_ROWS = 1 << 16
_MANY_CORES = 8


@dataclass
class Times:
    """Seconds, summed over threads. The stages overlap, so together they exceed `wall`."""

    wall: float = 0.0
    read: float = 0.0
    encode: float = 0.0
    predict: float = 0.0
    write: float = 0.0


@dataclass(frozen=True)
class Scored:
    rows: int
    """The output's rows, including the bad ones and those of an earlier run."""
    resumed_rows: int = 0
    bad_rows: int = 0
    auc: float | None = None
    log_loss: float | None = None
    times: Times = field(default_factory=Times)
    blank_rows: int = 0
    cut_bags: dict[str, int] = field(default_factory=dict)
    """For each column of bags, how many had more items than the model reads."""


def _scored_in_order(
    blocks: Iterable[Block],
    predict: Predict,
    in_flight: int,
    times: Times,
    as_output: Callable[..., Lines],
) -> Iterator[tuple[Block, Lines]]:
    """Score up to `in_flight` blocks at once, and yield them in their original order."""

    def score(block: Block) -> tuple[Block, Lines, float, float]:
        started = time.monotonic()
        outputs = predict(block.inputs())
        predicted = time.monotonic()
        lines = as_output(outputs, block.good(), block.kept())
        return block, lines, predicted - started, time.monotonic() - predicted

    def oldest() -> tuple[Block, Lines]:
        block, lines, predict_seconds, format_seconds = pending.popleft().result()
        times.read += sum(batch.read_seconds for batch in block.batches)
        times.encode += sum(batch.encode_seconds for batch in block.batches)
        times.predict += predict_seconds
        times.write += format_seconds
        return block, lines

    pending: deque[Future[tuple[Block, Lines, float, float]]] = deque()
    with ThreadPoolExecutor(in_flight, "hotrow-score") as pool:
        for block in blocks:
            pending.append(pool.submit(score, block))
            while pending and (len(pending) > in_flight or pending[0].done()):
                yield oldest()
        while pending:
            yield oldest()


def _score_arrays(
    path: Path, out: Path, predict: Predict, table_versions: TableVersions | None
) -> Scored:
    check_inputs_are_safe("--out", paths_written_for(out), [path])
    with PartialOutput(out, None) as output:
        started = time.monotonic()
        inputs = read_arrays(path)
        read = time.monotonic()
        outputs = predict(inputs)
        predicted = time.monotonic()
        if table_versions:
            table_versions.check_unchanged()
        output.append(as_lines(outputs, None, {}, parquet=output.is_parquet))
        output.finish([])
    ended = time.monotonic()
    times = Times(ended - started, read - started, 0, predicted - read, ended - predicted)
    return Scored(output.rows, times=times)


def score_file(
    source: Path | Log,
    out: Path,
    predict: Predict,
    encoding: Encoding | ColumnReader | None,
    *,
    keep: Sequence[str] | None = None,
    skip_bad_rows: bool = False,
    model_id: str | None = None,
    table_versions: TableVersions | None = None,
    allow_updates: bool = False,
    in_flight: int = 2,
) -> Scored:
    """Write CSV or Parquet with the scores, and the `keep` columns, which default to the row ids.

    With a `model_id`, an unfinished run can be resumed. That also needs either `table_versions`,
    to prove that the tables are unchanged, or `allow_updates`.
    """
    if isinstance(source, Path) and holds_arrays(source):
        if keep:
            warn("--keep has no effect on an .npz, which has no columns")
        return _score_arrays(source, out, predict, table_versions)
    log = Log.open(source) if isinstance(source, Path) else source
    check_inputs_are_safe("--out", paths_written_for(out), log.all_files)
    check_outside(out, log.path)  # A later run would read the scores as a part of the log.
    if encoding is None:
        raise no_encoding_error(log.files[0])
    kept = list(dict.fromkeys(encoding.row_id_columns(log) if keep is None else keep))
    # Many cores contend for the GIL, so they read larger pieces, which take it no more often.
    scale = 4 if len(os.sched_getaffinity(0)) >= _MANY_CORES else 1
    job = None
    if model_id:
        facts = repr((log.fingerprint(), model_id, kept, skip_bad_rows, scale))
        versions = table_versions.at_start if table_versions else None
        job = Job(hashlib.sha256(facts.encode()).hexdigest(), versions, allow_updates)

    times, started = Times(), time.monotonic()
    with PartialOutput(out, job) as output, progress(f"score {log.files[0].name}") as report:
        resumed_rows, size, start = output.rows, log.size, output.position
        if isinstance(encoding, Encoding):
            batches = read_batches(
                log,
                encoding,
                keep=kept,
                keep_types=output.is_parquet,
                skip_bad_rows=skip_bad_rows,
                start=start,
                scale=scale,
            )
            blocks = gather(batches, BLOCK_ROWS)
        else:  # A text takes far longer to score than a row of a log, so each batch is a block.
            blocks = gather(encoding.batches(log, kept, skip_bad_rows, start), 1)
        is_ranker = isinstance(encoding, Encoding)
        as_output = functools.partial(as_lines, renames=is_ranker, parquet=output.is_parquet)
        for block, lines in _scored_in_order(blocks, predict, in_flight, times, as_output):
            if table_versions:
                table_versions.check_unchanged()
            writing = time.monotonic()
            output.append(lines, block)
            times.write += time.monotonic() - writing
            report(block.batches[-1].bytes_done, size)
        output.finish(kept)
    times.wall, tally = time.monotonic() - started, output.tally
    log_loss = tally.log_loss if tally.rows else None
    skipped = output.blank_rows, dict(output.cut_bags)
    return Scored(output.rows, resumed_rows, output.bad_rows, tally.auc, log_loss, times, *skipped)
