"""Reads and encodes a log of any length on every core, in order and in constant memory."""

import functools
import itertools
import os
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hotrow.bundle.signature import Arrays
from hotrow.common.errors import HotrowError
from hotrow.features.encoding.dialect import Habits
from hotrow.features.encoding.encoder import Encoding
from hotrow.features.encoding.parser import Parsed, Parser
from hotrow.features.readers.bad_rows import BadRow
from hotrow.features.readers.log import Log
from hotrow.features.readers.rows import Piece

_MOST_THREADS = 16
# A position is a file's number and a piece's, so that resuming need not open the earlier files.
_PIECES_A_FILE = 1 << 32


@dataclass(frozen=True)
class Batch:
    inputs: Arrays
    parsed: Parsed
    """Both hold the good rows only."""
    good: NDArray[np.bool_]
    kept: dict[str, pa.Array]
    """Both cover every row. The kept columns are text, as written."""
    bad: list[BadRow]
    position: int
    """As `start`, resumes after this batch."""
    bytes_done: int
    read_seconds: float
    encode_seconds: float

    @property
    def labels(self) -> NDArray[np.float32] | None:
        return self.parsed.labels


@dataclass(frozen=True)
class _FileEncoder:
    encoding: Encoding
    parser: Parser
    habits: Habits
    kept: dict[str, int]
    bytes_before: int

    def __call__(self, piece: Piece, position: int, read_seconds: float) -> Batch:
        started = time.thread_time()
        rows = piece.load()
        loaded = time.thread_time()
        parsed, good, bad = self.parser.parse(rows, self.habits)
        return Batch(
            self.encoding.inputs(parsed),
            parsed,
            good,
            {name: rows.strings(column) for name, column in self.kept.items()},
            bad,
            position,
            self.bytes_before + piece.bytes_done,
            read_seconds + loaded - started,
            time.thread_time() - loaded,
        )


def _jobs(
    log: Log,
    encoding: Encoding,
    bind: Callable[..., Parser],
    keep: Sequence[str],
    start: int,
    scale: int,
) -> Iterator[Callable[[], Batch]]:
    first_file = start // _PIECES_A_FILE
    bytes_before = sum(file.stat().st_size for file in log.files[:first_file])
    for number in range(first_file, len(log.files)):
        part = log.part(number)
        parser, kept = bind(part.header), {name: part.header.position(name) for name in keep}
        pieces = part.pieces([*parser.columns, *kept.values()], scale)
        if first := next(pieces, None):
            habits = parser.habits(first.load(), log.spelling.decimal)
            encode = _FileEncoder(encoding, parser, habits, kept, bytes_before)
            started = time.thread_time()
            numbered = enumerate(itertools.chain([first], pieces), number * _PIECES_A_FILE + 1)
            for position, piece in numbered:
                if position > start:
                    yield functools.partial(encode, piece, position, time.thread_time() - started)
                started = time.thread_time()
        bytes_before += log.files[number].stat().st_size


def _in_order(jobs: Iterator[Callable[[], Batch]]) -> Iterator[Batch]:
    threads = min(len(os.sched_getaffinity(0)), _MOST_THREADS)
    # One thread reads ahead, so that the caller's is free for what it does with the batches.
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
    skip_bad_rows: bool = False,
    start: int = 0,
    need_labels: bool = False,
    time_column: str | None = None,
    scale: int = 1,
) -> Iterator[Batch]:
    """Yield a few thousand rows at a time, with the `keep` columns passed through.

    Batches `scale` times as large spare many cores the GIL. A `start` holds for one scale only.
    """
    bind = functools.partial(Parser, encoding, label=need_labels or None, time=time_column)
    for batch in _in_order(_jobs(log, encoding, bind, keep, start, scale)):
        if batch.bad and not skip_bad_rows:
            more = f"{len(batch.bad) - 1:,} more follow nearby; " if len(batch.bad) > 1 else ""
            raise HotrowError(f"{batch.bad[0]} ({more}--skip-bad-rows sets such rows aside)")
        if len(batch.good):
            yield batch
