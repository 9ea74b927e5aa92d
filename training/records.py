"""Keeps the encoded rows in a file, and reads them a window at a time to bound the memory."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotrow.common.errors import HotrowError

Records = NDArray[Any]
"""A structured array with the fields `keys`, `numbers`, `time` and `label`."""

_BLOCK_ROWS = 1 << 15
# Shuffling is by blocks: a window mixes this many runs of consecutive rows from all over the log.
_RUN_ROWS, _WINDOW_RUNS = 128, 512


def record_type(slots: int, numbers: int) -> np.dtype[Any]:
    fields = [("keys", "i8", (slots,)), ("numbers", "f8", (numbers,)), ("time", "f8")]
    return np.dtype([*fields, ("label", "f4")], align=True)


@dataclass(frozen=True)
class RecordRange:
    """The rows from `start` up to `stop` of a file of records."""

    path: Path
    dtype: np.dtype[Any]
    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start

    def __getitem__(self, rows: slice) -> "RecordRange":
        first, end, _ = rows.indices(len(self))
        return replace(self, start=self.start + first, stop=self.start + end)

    def blocks(self) -> Iterator[Records]:
        for first in range(0, len(self), _BLOCK_ROWS):
            yield self[first : first + _BLOCK_ROWS].read_all()

    def read_all(self) -> Records:
        return self.read([(self.start, self.stop)])

    def read(self, runs: list[tuple[int, int]]) -> Records:
        """Read each (start, stop) range of rows. A memory mapping would keep them all resident."""
        records, filled = np.empty(sum(stop - start for start, stop in runs), self.dtype), 0
        with self.path.open("rb", buffering=0) as file:
            for start, stop in runs:
                part = records[filled : filled + stop - start].view(np.uint8)
                if os.preadv(file.fileno(), [part.data], start * self.dtype.itemsize) < part.nbytes:
                    raise HotrowError(f"{self.path}: the file was truncated during training")
                filled += stop - start
        return records


def shuffled(parts: list[RecordRange], seed: list[int], first_window: int = 0) -> Iterator[Records]:
    """Yield the rows of `parts`, which are in one file, as shuffled windows.

    A window depends only on `seed` and on its number, so a pass can resume at any window.
    """
    starts = [np.arange(part.start, part.stop, _RUN_ROWS) for part in parts]
    stops = [(s + _RUN_ROWS).clip(max=part.stop) for s, part in zip(starts, parts, strict=True)]
    runs = np.stack([np.concatenate(starts), np.concatenate(stops)], axis=1)
    runs = np.random.default_rng(seed).permutation(runs)
    windows = np.array_split(runs, math.ceil(len(runs) / _WINDOW_RUNS))
    for number in range(first_window, len(windows)):
        records = parts[0].read(sorted(windows[number].tolist()))
        yield records[np.random.default_rng([*seed, number, 1]).permutation(len(records))]


def _ordered_bits(times: NDArray[np.float64]) -> NDArray[np.uint64]:
    """Map floats to unsigned integers that sort in the same order."""
    bits = (times + 0.0).view(np.uint64)  # Adding zero turns -0.0 into 0.0.
    sign_bit = np.uint64(1 << 63)
    return np.where(bits & sign_bit, ~bits, bits | sign_bit)


def _time_at(rows: RecordRange, rank: int) -> tuple[int, int]:
    """Find the time of the row at `rank` in time order, and how many rows of that time precede it.

    This is radix selection. Each pass finds 16 bits, so the times are never all in memory.
    """
    prefix = 0
    for shift in (48, 32, 16, 0):
        counts = np.zeros(1 << 16, np.int64)
        for records in rows.blocks():
            high = _ordered_bits(records["time"]) >> shift
            digits = high[high >> 16 == prefix] & 0xFFFF
            counts += np.bincount(digits.astype(np.intp), minlength=len(counts))
        digit = int(np.searchsorted(counts.cumsum(), rank, "right"))
        prefix, rank = prefix << 16 | digit, rank - int(counts[:digit].sum())
    return prefix, rank


def partition_by_time(rows: RecordRange, cuts: list[int], path: Path) -> RecordRange:
    """Copy the rows so that none before a cut is later than one after it. Ties keep their order."""
    limits, written = [_time_at(rows, cut) for cut in cuts], [0, *cuts]
    tied_so_far = [0] * len(cuts)
    with path.open("wb") as file:
        for records in rows.blocks():
            times, part = _ordered_bits(records["time"]), np.zeros(len(records), np.intp)
            for number, (limit, earlier_ties) in enumerate(limits):
                tied = times == limit
                is_late_tie = tied & (tied_so_far[number] + tied.cumsum() > earlier_ties)
                part += (times > limit) | is_late_tie
                tied_so_far[number] += int(tied.sum())
            for number in range(len(written)):
                file.seek(written[number] * rows.dtype.itemsize)
                chosen = records[part == number]
                file.write(chosen.view(np.uint8).data)
                written[number] += len(chosen)
    return RecordRange(path, rows.dtype, 0, len(rows))
