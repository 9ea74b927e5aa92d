"""Benchmarks of loading a table, and of looking keys up on the CPU."""

import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from hotrow.benchmarks.measure.process import memory_bytes, run_in_fresh_process
from hotrow.benchmarks.measure.report import Result
from hotrow.benchmarks.measure.tables import WIDTH, keys_of, open_table, write_benchmark_table
from hotrow.benchmarks.measure.timing import time_calls
from hotrow.bundle.table_files import VECTOR_FILE
from hotrow.common.errors import HotrowError

_ROWS, _KEYS, _CALLS = 1 << 21, 262_144, 24


def host_lookup(scratch: Path) -> Iterator[Result]:
    folder = scratch / "host"
    write_benchmark_table(folder, _ROWS)
    table = open_table(folder)
    matrix = np.fromfile(folder / VECTOR_FILE, np.float32).reshape(_ROWS, WIDTH)
    rows = np.random.default_rng(0).integers(_ROWS, size=(_CALLS, _KEYS))
    keys = keys_of(rows)
    if not all(np.array_equal(table.lookup(k), matrix[r]) for k, r in zip(keys, rows, strict=True)):
        raise HotrowError("the host lookup gave a wrong row, so its time means nothing")
    ours = time_calls(lambda i: table.lookup(keys[i]), _CALLS)
    theirs = time_calls(lambda i: np.take(matrix, rows[i], axis=0), _CALLS)
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        alone = time_calls(lambda i: table.lookup(keys[i]), _CALLS)
    finally:
        os.sched_setaffinity(0, cores)
    details = {"cores": len(cores), "on one core": alone.p50, "table GB": matrix.nbytes / 1e9}
    yield Result(
        f"host lookup, {_KEYS:,} keys",
        ours.p50,
        "us",
        theirs.p50,
        "numpy.take",
        details=details,
    )


def _measure_load(folders: Sequence[Path]) -> tuple[float, int]:
    """Run this in a fresh process, so that the process's peak memory is that of the load."""
    status = Path("/proc/self/status")
    before, started = memory_bytes(status, "VmRSS"), time.perf_counter()
    tables = [open_table(folder) for folder in folders]
    seconds = time.perf_counter() - started
    del tables
    return seconds, memory_bytes(status, "VmHWM") - before


def table_load(*folders: Path) -> Iterator[Result]:
    """The files must be in the page cache, as they are when just written.

    Every load computes the table's digest, so this includes the cost of checking a bundle.
    """
    size = sum(file.stat().st_size for folder in folders for file in folder.iterdir()) / 1e9
    seconds, peak = run_in_fresh_process(_measure_load, folders)
    yield Result(f"load {size:.1f} GB", size / seconds, "GB/s")
    yield Result("peak host memory of the load", peak / 1e9, "GB", size, "files")
