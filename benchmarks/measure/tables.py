"""Benchmark tables. Each value is a function of its position, so any answer can be checked."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from hotrow.bundle.table_files import KEY_FILE, VECTOR_FILE
from hotrow.common.errors import HotrowError
from hotrow.common.progress import progress
from hotrow.hps_config.config import HpsConfig
from hotrow.plugin.lookup.table import Table

WIDTH = 128
MODEL = "bench"
_CHUNK_ROWS = 1 << 14
_ODD_MULTIPLIER = 0x9E3779B97F4A7C15 - 2**64

Integers = TypeVar("Integers", torch.Tensor, np.ndarray)


def keys_of(rows: Integers) -> Integers:
    """Give each row number a distinct key. The keys are scattered over all of int64."""
    keys: Integers = (rows + 1) * _ODD_MULTIPLIER
    return keys


def values_of(rows: torch.Tensor) -> torch.Tensor:
    """Give each row number a distinct float32 row, with values in [0, 1) that use all 24 bits."""
    columns = torch.arange(WIDTH, dtype=torch.int32, device=rows.device)
    numbers = rows.int()[:, None]
    mixed = (numbers * 40503 + (numbers >> 24) * columns + columns * 7654321) & 0xFFFFFF
    return mixed * 2.0**-24


def check_rows(
    found: torch.Tensor, rows: torch.Tensor, stored_as: torch.dtype = torch.float32
) -> None:
    if not torch.equal(found, values_of(rows).to(stored_as).to(found.dtype)):
        raise HotrowError("a benchmark's lookup gave a wrong row, so its time means nothing")


def write_benchmark_table(folder: Path, rows: int) -> None:
    """The table is temporary, so it is written in parallel and without fsync."""
    folder.mkdir()
    keys_of(np.arange(rows)).tofile(folder / KEY_FILE)
    (folder / VECTOR_FILE).touch()

    def write_chunk(first: int) -> int:
        with (folder / VECTOR_FILE).open("r+b") as file:
            file.seek(first * WIDTH * 4)
            numbers = torch.arange(first, min(first + _CHUNK_ROWS, rows), device=device)
            file.write(values_of(numbers).cpu().numpy().data)
        return first

    device = "cuda" if torch.cuda.is_available() else "cpu"
    with progress(f"write {rows:,} rows") as report, ThreadPoolExecutor(4) as pool:
        for first in pool.map(write_chunk, range(0, rows, _CHUNK_ROWS)):
            report(first, rows)


def write_config(
    path: Path,
    folder: Path,
    stores: dict[str, Any] | None = None,
    **settings: Any,
) -> Path:
    """`settings` are keys of a model in the HPS configuration, and `stores` are top-level keys."""
    model = {
        "model": MODEL,
        "sparse_files": [str(folder.absolute())],
        "embedding_vecsize_per_table": [WIDTH],
        "maxnum_catfeature_query_per_table_per_sample": [26],
        "default_value_for_each_table": [-1.0],
        "deployed_device_list": [0],
    }
    top = {"supportlonglong": True, "models": [model | settings]} | (stores or {})
    HpsConfig.model_validate(top).write(path)
    return path


def open_table(folder: Path, **settings: Any) -> Table:
    with tempfile.TemporaryDirectory() as scratch:
        return Table.open(write_config(Path(scratch, "hps.json"), folder, **settings), MODEL, 0)
