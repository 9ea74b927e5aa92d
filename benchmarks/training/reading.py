"""Measures how fast a text log is read and encoded, with our CSV splitter and with pyarrow's."""

import os
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.csv as arrow_csv

from hotrow.benchmarks.measure.report import Result
from hotrow.common.errors import HotrowError
from hotrow.features.encoding.batches import read_batches
from hotrow.features.encoding.encoder import DENSE_INPUT, KEY_INPUT, Encoding
from hotrow.features.readers.criteo import ID_COLUMNS
from hotrow.features.readers.log import Log
from hotrow.features.readers.rows import Rows, TypedRows
from hotrow.features.readers.text_file import TextFile

_REPEATS = 3


def _split_with_arrow(file: TextFile, chunk: bytes, _first_line: int) -> Rows:
    """Give pyarrow its best case: it parses the numbers itself, and validates no text."""
    names = file.header.names
    types = {name: pa.binary() if name in ID_COLUMNS else pa.float64() for name in names}
    table = arrow_csv.read_csv(
        pa.BufferReader(chunk),
        # The chunks are already split on a pool of threads.
        arrow_csv.ReadOptions(column_names=names, use_threads=False, block_size=len(chunk) + 1),
        arrow_csv.ParseOptions(delimiter="\t"),
        arrow_csv.ConvertOptions(column_types=types),
    )
    return TypedRows(file.header, len(table), lambda column: table.column(column).chunk(0))


def _read(path: Path, encoding: Encoding) -> tuple[list[float], tuple[int, ...]]:
    """Return the wall and processor seconds, and the row count with checksums of the inputs."""
    wall, processor = time.perf_counter(), time.process_time()
    rows = key_sum = dense_sum = 0
    for batch in read_batches(Log.open(path), encoding):
        rows += len(batch.good)
        key_sum += int(batch.inputs[KEY_INPUT].sum())
        dense_sum += int(batch.inputs[DENSE_INPUT].view(np.int32).sum())
    seconds = [time.perf_counter() - wall, time.process_time() - processor]
    return seconds, (rows, key_sum, dense_sum)


def reading_rate(path: Path, encoding: Encoding) -> Result:
    """`path` is a TSV log in Criteo's layout. This pins its process to two cores."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    ours, arrows = [], []
    for _ in range(_REPEATS):
        seconds, checksums = _read(path, encoding)
        ours.append(seconds)
        with mock.patch.object(TextFile, "_load", _split_with_arrow):
            seconds, arrow_checksums = _read(path, encoding)
        arrows.append(seconds)
        if checksums != arrow_checksums:
            raise HotrowError("the two splitters gave different inputs, so the times are void")
    rows = checksums[0]
    wall, processor = np.median(ours, axis=0).tolist()
    arrow_wall, arrow_processor = np.median(arrows, axis=0).tolist()
    details = {
        "processor us a row": processor / rows * 1e6,
        "with pyarrow": arrow_processor / rows * 1e6,
    }
    work = "read and encode Criteo rows on two cores"
    baseline = "with pyarrow's CSV reader"
    return Result(work, rows / wall, "rows/s", rows / arrow_wall, baseline, details=details)
