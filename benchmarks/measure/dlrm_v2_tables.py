"""The tables and the traffic of a model with the shape of MLPerf's DLRM-v2.

Each value is a function of its position, and exact in every storage, so any answer can be checked.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from hotrow.benchmarks.measure.tables import WIDTH
from hotrow.bundle.narrow_rows import NarrowRows, RowFormat
from hotrow.bundle.table_files import write_table_chunks
from hotrow.hps_config.config import Storage

FULL_ROWS = (
    *(40_000_000, 39_060, 17_295, 7_424, 20_265, 3, 7_122, 1_543, 63, 40_000_000, 3_067_956),
    *(405_282, 10, 2_209, 11_938, 155, 4, 976, 14, 40_000_000, 40_000_000, 40_000_000, 590_152),
    *(12_973, 108, 36),
)
BAGS = (3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1)
_CHUNK_ROWS = 1 << 18
_POWER = 1.05
# A prime beyond any table's size, so that multiplying by it shuffles the rows.
_SHUFFLE = 2654435761


def _mixed(numbers: Tensor) -> Tensor:
    """Scramble non-negative integers into 31 bits."""
    numbers = (numbers ^ (numbers >> 15)) * 0x2C1B3C6D & 0x7FFFFFFF
    numbers = (numbers ^ (numbers >> 12)) * 0x297A2D39 & 0x7FFFFFFF
    return numbers ^ (numbers >> 15)


def codes_of(rows: Tensor, storage: Storage) -> Tensor:
    columns = torch.arange(WIDTH, dtype=torch.int32, device=rows.device)
    codes = _mixed(_mixed(rows).int()[..., None] ^ columns * 7_654_321)
    return (codes & (15 if storage == "int4" else 255)).to(torch.uint8)


def affine_of(rows: Tensor, storage: Storage) -> Tensor:
    """Each row's scale and bias, which put its values within an eighth of zero."""
    levels, half_range = 16 if storage == "int4" else 256, 2.0 ** (-3 - rows % 2)
    return torch.stack([2 * half_range / levels, -half_range], -1)


def values_of(rows: Tensor, storage: Storage) -> Tensor:
    scale, bias = affine_of(rows, storage).split(1, -1)
    values: Tensor = codes_of(rows, storage) * scale + bias
    return values


def packed_values_of(rows: Tensor, storage: Storage) -> Tensor:
    """The bytes of each row, without its scale and bias."""
    if storage == "fp16":
        return values_of(rows, storage).half().view(torch.uint8)
    codes = codes_of(rows, storage)
    return codes[:, ::2] | codes[:, 1::2] << 4 if storage == "int4" else codes


def row_chunks(count: int) -> Iterator[tuple[slice, Tensor]]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    for first in range(0, count, _CHUNK_ROWS):
        last = min(first + _CHUNK_ROWS, count)
        yield slice(first, last), torch.arange(first, last, device=device)


def _write(folder: Path, count: int, storage: Storage) -> None:
    def encoded(rows: Tensor) -> NarrowRows:
        parts = [packed_values_of(rows, storage)]
        parts += [] if storage == "fp16" else [affine_of(rows, storage).view(torch.uint8)]
        return NarrowRows(RowFormat(storage, WIDTH), torch.cat(parts, 1).cpu().numpy())

    chunks = ((np.arange(at.start, at.stop), encoded(rows)) for at, rows in row_chunks(count))
    write_table_chunks(folder, chunks, storage=storage)
    for file in folder.iterdir():
        file.chmod(0o444)  # `convert` links to a read-only file, and copies any other.


@dataclass(frozen=True)
class Tables:
    rows: tuple[int, ...]
    storage: Storage

    def write(self, scratch: Path) -> list[Path]:
        """Tables of one size link to the same files. Each is still loaded on its own."""
        folders = [scratch / f"{self.storage}_{number}" for number in range(len(self.rows))]
        for folder, count in zip(folders, self.rows, strict=True):
            if (first := folders[self.rows.index(count)]) == folder:
                _write(folder, count, self.storage)
                continue
            folder.mkdir()
            for file in first.iterdir():
                os.link(file, folder / file.name)
        return folders

    def draw(self, batch: int, is_skewed: bool = True) -> list[Tensor]:
        """Draw each table's [batch, bag] keys. A bag is an id and a fixed expansion of that id."""
        device, keys = "cuda" if torch.cuda.is_available() else "cpu", []
        for count, size in zip(self.rows, BAGS, strict=True):
            uniform = torch.rand(batch, 1, dtype=torch.float64, device=device)
            ids = (uniform * count).long()
            if is_skewed:
                span = (count + 1.0) ** (1 - _POWER) - 1
                ranks = ((span * uniform + 1) ** (1 / (1 - _POWER))).long() - 1
                ids = ranks.clamp(0, count - 1) * _SHUFFLE % count
            others = _mixed(_mixed(ids) ^ torch.arange(1, size, device=device) * 1_000_003) % count
            keys.append(torch.cat([ids, others], 1).int())
        return keys

    def pooled(self, keys: list[Tensor]) -> Tensor:
        """The right answer, as [batch, tables * width]."""
        return torch.cat([values_of(each.long(), self.storage).sum(1) for each in keys], 1)
