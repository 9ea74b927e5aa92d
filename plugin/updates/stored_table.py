"""Reading a table's folder in place, with the rows that a lookup would give."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from hotrow.bundle.integrity import check_table, find_bundle_of
from hotrow.bundle.narrow_rows import NarrowRows, RowFormat, TableRows, encode_rows, storage_of
from hotrow.bundle.table_files import (
    KEY_FILE,
    NARROW_FILE,
    VECTOR_FILE,
    chunk_slices,
    map_table,
    narrow_format,
    release_pages,
    rows_path,
)
from hotrow.common.errors import HotrowError
from hotrow.hps_config.config import MAX_WIDTH
from hotrow.plugin.updates.log import Keys, NetChange, Rows, TableLog, last_positions


def _width_of(folder: Path) -> int:
    """HPS's files have no header, so their width is inferred from their sizes."""
    if not (folder / KEY_FILE).is_file() or not rows_path(folder).is_file():
        raise HotrowError(
            f"{folder} is not a table, which has the files {KEY_FILE} and {VECTOR_FILE}, "
            f"or {KEY_FILE} and {NARROW_FILE}"
        )
    if narrow := narrow_format(folder):
        return narrow.width
    rows = max((folder / KEY_FILE).stat().st_size / 8, 1)
    values = (folder / VECTOR_FILE).stat().st_size / 4
    return min(max(round(values / rows), 1), MAX_WIDTH)


@dataclass(frozen=True)
class StoredTable:
    """A table with its updates applied. A key that repeats has its last row."""

    keys: Keys
    """Each key once: those of the file in its order, and then those that were updated."""
    version: int
    """The latest version in its update log, or 0."""
    _row_numbers: NDArray[np.intp]
    """Each key's row. Numbers past the end of the file continue into `_updates`."""
    _file_keys: Keys
    _file_rows: TableRows
    _updates: NetChange

    @classmethod
    def open(cls, folder: Path, width: int | None = None) -> Self:
        width = width or _width_of(folder)
        file_keys, file_rows = map_table(folder, width)
        if find_bundle_of(folder):
            check_table(folder, width)
        log = TableLog(folder, width)
        updates = log.replay()
        keys, deleted = np.concatenate([file_keys, updates.keys]), updates.deleted
        if log.has_32_bit_keys and file_keys.max() >= 2**31:
            # The log's keys are signed and the file's are not. Use the file's form for both.
            keys, deleted = keys % 2**32, deleted % 2**32
        kept = last_positions(keys)
        kept = kept[~np.isin(keys[kept], deleted)]
        return cls(keys[kept], log.version, kept, file_keys, file_rows, updates)

    @property
    def width(self) -> int:
        return int(self._file_rows.shape[1])

    @property
    def format(self) -> RowFormat:
        return RowFormat(storage_of(self._file_rows), self.width)

    def encoded_rows(self, positions: slice | NDArray[np.intp]) -> NarrowRows:
        """Copy out the rows of `keys[positions]`, in the format of the files."""
        numbers, end = self._row_numbers[positions], len(self._file_rows)
        in_files = encode_rows(self._file_rows, self.format.storage)
        encoded = np.asarray(in_files.encoded[numbers.clip(max=end - 1)])
        release_pages(self._file_rows)
        is_updated = numbers >= end
        updated = self._updates.rows(numbers[is_updated] - end)
        encoded[is_updated] = encode_rows(updated, self.format.storage).encoded
        return NarrowRows(self.format, encoded)

    def rows(self, positions: slice | NDArray[np.intp]) -> Rows:
        return self.encoded_rows(positions)[:]

    def encoded_chunks(self) -> Iterator[tuple[Keys, NarrowRows]]:
        for part in chunk_slices(len(self.keys), self.width):
            yield self.keys[part], self.encoded_rows(part)

    def chunks(self) -> Iterator[tuple[Keys, Rows]]:
        for part in chunk_slices(len(self.keys), self.width):
            yield self.keys[part], self.rows(part)

    def describe(self) -> str:
        low, high, not_finite = np.inf, -np.inf, 0
        for _, rows in self.chunks():
            finite = np.isfinite(rows)
            not_finite += rows.size - int(finite.sum())
            low = min(low, rows.min(where=finite, initial=np.inf))
            high = max(high, rows.max(where=finite, initial=-np.inf))
        count = len(self.keys)
        storage = "" if self.format.storage == "fp32" else f" {self.format.storage}"
        lines = [f"{count:,} rows x {self.width}{storage}, {count * self.format.bytes:,} bytes"]
        if count:
            lines.append(f"keys from {self.keys.min()} to {self.keys.max()}")
            lines.append(f"values from {low:.7g} to {high:.7g}")
        if not_finite:
            lines.append(f"{not_finite:,} values are NaN or infinite")
        if repeats := len(self._file_keys) - len(np.unique(self._file_keys)):
            lines.append(f"{repeats:,} keys repeat an earlier one")
        if self.version:
            lines.append(f"updated to version {self.version}")
        return "\n  ".join(lines)
