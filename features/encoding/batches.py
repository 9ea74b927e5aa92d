"""Reads and encodes a log of any length on every core, in order and in constant memory."""

import functools
import itertools
import os
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hotrow.bundle.signature import Arrays
from hotrow.common.errors import HotrowError
from hotrow.features.encoding.dialect import FileDialect
from hotrow.features.encoding.encoder import Encoding
from hotrow.features.encoding.parser import Parsed, Parser
from hotrow.features.readers.bad_rows import BadRow
from hotrow.features.readers.log import Log
from hotrow.features.readers.rows import Chunk
from hotrow.features.readers.times import TimeScales

_MOST_THREADS = 16
# A position combines a file's number with a chunk's, so resuming need not open the earlier files.
_CHUNKS_PER_FILE = 1 << 32


@dataclass(frozen=True)
class Batch:
    inputs: Arrays
    parsed: Parsed
    """`inputs` and `parsed` hold only the good rows."""
    good: NDArray[np.bool_]
    kept: dict[str, pa.Array]
    """`good` and `kept` cover every row."""
    bad: list[BadRow]
    position: int
    """Pass this as `start` to resume after this batch."""
    bytes_done: int
    read_seconds: float
    encode_seconds: float
    blank_rows: int = 0

    @property
    def labels(self) -> NDArray[np.float32] | None:
        return self.parsed.labels


@dataclass(frozen=True)
class _FileEncoder:
    encoding: Encoding
    parser: Parser
    dialect: FileDialect
    kept: dict[str, int]
    keeps_types: bool
    bytes_before: int

    def __call__(self, chunk: Chunk, position: int, read_seconds: float) -> Batch:
        started = time.thread_time()
        rows = chunk.load()
        loaded = time.thread_time()
        parsed, good, bad = self.parser.parse(rows, self.dialect)
        keep = rows.exact if self.keeps_types else rows.strings
        return Batch(
            self.encoding.inputs(parsed),
            parsed,
            good,
            {name: keep(column) for name, column in self.kept.items()},
            bad,
            position,
            self.bytes_before + chunk.bytes_done,
            read_seconds + loaded - started,
            time.thread_time() - loaded,
            rows.blank_rows(),
        )


def _jobs(
    log: Log,
    encoding: Encoding,
    bind: Callable[..., Parser],
    keep: Sequence[str],
    keeps_types: bool,
    start: int,
    scale: int,
) -> Iterator[Callable[[], Batch]]:
    first_file = start // _CHUNKS_PER_FILE
    bytes_before = sum(file.stat().st_size for file in log.files[:first_file])
    for number in range(first_file, len(log.files)):
        part = log.part(number)
        parser, kept = bind(part.header), {name: part.header.position(name) for name in keep}
        chunks = part.chunks([*parser.columns, *kept.values()], scale)
        if first := next(chunks, None):
            dialect = parser.detect_dialect(first.load(), log.read_options.decimal)
            encode = _FileEncoder(encoding, parser, dialect, kept, keeps_types, bytes_before)
            started = time.thread_time()
            numbered = enumerate(itertools.chain([first], chunks), number * _CHUNKS_PER_FILE + 1)
            for position, chunk in numbered:
                if position > start:
                    yield functools.partial(encode, chunk, position, time.thread_time() - started)
                started = time.thread_time()
        bytes_before += log.files[number].stat().st_size


def _in_order(jobs: Iterator[Callable[[], Batch]]) -> Iterator[Batch]:
    """Run the jobs on a pool of threads, a few ahead of the caller, and yield them in order."""
    threads = min(len(os.sched_getaffinity(0)), _MOST_THREADS)
    # A separate thread reads from disk, so that the caller's is free to use the batches.
    reader, workers = ThreadPoolExecutor(1, "hotrow-read"), ThreadPoolExecutor(threads, "hotrow")

    def start_next() -> Future[Batch] | None:
        job = next(jobs, None)
        return workers.submit(job) if job else None

    ahead = deque(reader.submit(start_next) for _ in range(threads + 2))
    try:
        while started := ahead.popleft().result():
            ahead.append(reader.submit(start_next))
            yield started.result()
    finally:
        reader.shutdown(cancel_futures=True)
        workers.shutdown(cancel_futures=True)


def read_batches(
    log: Log,
    encoding: Encoding,
    *,
    keep: Sequence[str] = (),
    keep_types: bool = False,
    skip_bad_rows: bool = False,
    start: int = 0,
    need_labels: bool = False,
    time_column: str | None = None,
    scale: int = 1,
) -> Iterator[Batch]:
    """Yield a few thousand rows at a time, with the `keep` columns passed through.

    Those are text for display, or with `keep_types` exactly what the file holds.

    `scale` multiplies the batch size, which reduces contention for the GIL on many cores. A
    `start` is valid only with the scale that produced it.
    """
    bind = functools.partial(Parser, encoding, label=need_labels or None, time=time_column)
    scales, blank_rows = TimeScales(), 0
    for batch in _in_order(_jobs(log, encoding, bind, keep, keep_types, start, scale)):
        if batch.bad and not skip_bad_rows:
            more = f"{len(batch.bad) - 1:,} more follow nearby; " if len(batch.bad) > 1 else ""
            raise HotrowError(f"{batch.bad[0]} ({more}--skip-bad-rows sets such rows aside)")
        if batch.parsed.times is not None:
            scales.add(batch.parsed.times)
        blank_rows += batch.blank_rows
        if len(batch.good):
            yield replace(batch, blank_rows=blank_rows)
            blank_rows = 0
    if scales.are_mixed:
        raise HotrowError(
            f"{log.path}: column {time_column} has both dates and a spreadsheet's numbers for "
            "dates, such as 45352; export every row's time in one form"
        )
