"""A table's own files, as the source that fills the databases and as the tier below Redis."""

import functools
import os
import weakref
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from hotrow.bundle.delta import Delta
from hotrow.bundle.integrity import check_table, table_identity
from hotrow.bundle.table_files import KEY_FILE, chunk_slices, map_table, rows_path
from hotrow.common.errors import HotrowError
from hotrow.common.progress import progress
from hotrow.plugin import _native
from hotrow.plugin.stores.layout import Layout
from hotrow.plugin.stores.tier import Answer, LogPosition, Tier, rows_per_chunk
from hotrow.plugin.updates.log import Keys, check_32_bit, last_positions


def _stamp(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns


class TableFiles:
    """The files as they were when this was made, even if the folder is later replaced."""

    def __init__(self, config: _native.TableConfig) -> None:
        self.layout, self.folder, self._name = Layout.of(config), Path(config.folder), config.name
        self.keys, self._vectors = map_table(self.folder, config.width)
        self._paths = [self.folder / KEY_FILE, rows_path(self.folder)]
        self._descriptors = [os.open(path, os.O_RDONLY) for path in self._paths]
        for descriptor in self._descriptors:
            weakref.finalize(self, os.close, descriptor)
        self._stamps = [_stamp(os.fstat(descriptor)) for descriptor in self._descriptors]
        self._equal_stamps = self._stamps
        self.identity = table_identity(self.folder, config.width)
        self.content = f"{self.identity}-{8 * self.layout.key_type.itemsize}"
        """Copies of a table in a database are interchangeable if they agree in this."""
        self._is_checked = False

    @classmethod
    def find(cls, config: _native.TableConfig) -> "TableFiles | None":
        return cls(config) if Path(config.folder, KEY_FILE).exists() else None

    def check(self) -> None:
        """Fail if the files are damaged. Call this before their rows are used."""
        if self._is_checked:
            return
        if not self.are_replaced():
            check_table(self.folder, self.layout.width)
        if self.layout.key_type.itemsize == 4:
            for chunk in chunk_slices(len(self.keys), 2):
                check_32_bit(self.keys[chunk])
        self._is_checked = True

    def are_replaced(self) -> bool:
        """Whether the folder now holds other files, or none."""
        try:
            stamps = [_stamp(path.stat()) for path in self._paths]
        except FileNotFoundError:
            return True
        if stamps != self._equal_stamps:
            if table_identity(self.folder, self.layout.width) != self.identity:
                return True
            self._equal_stamps = stamps
        return False

    def rows(self, row_numbers: NDArray[np.intp]) -> Delta:
        # The first check avoids reading a truncated mapping, and the second a half-written row.
        self._check_not_overwritten()
        rows = Delta.of(self.keys[row_numbers], self._vectors[row_numbers])
        self._check_not_overwritten()
        return rows

    def chunks(self, row_numbers: NDArray[np.intp] | range) -> Iterator[Delta]:
        """Yield these rows a few at a time, and show the progress of the fill."""
        step = rows_per_chunk(self.layout.width)
        with progress(f"fill {self._name}", only_if_slow=True) as report:
            for first in range(0, len(row_numbers), step):
                yield self.rows(np.asarray(row_numbers[first : first + step]))
                report(first, len(row_numbers))

    def leading_rows(self, share: float) -> NDArray[np.intp]:
        """The numbers of the first rows, without those whose key appears again later."""
        count = round(len(self.keys) * share)
        leading = self.keys[:count].astype(self.layout.key_type)
        numbers = last_positions(leading.astype(np.int64))
        later = self.keys[count:]
        step = max(count, 1 << 23)
        for first in range(0, len(later), step):
            chunk = later[first : first + step].astype(self.layout.key_type)
            numbers = numbers[~np.isin(leading[numbers], chunk)]
        return numbers

    def _check_not_overwritten(self) -> None:
        if [_stamp(os.fstat(descriptor)) for descriptor in self._descriptors] != self._stamps:
            raise HotrowError(f"{self.folder}: the files have been overwritten; reload the model")


class FileTier(Tier):
    """Answers for the rows that Redis lacks. Only the keys and their order take memory."""

    def __init__(self, files: TableFiles) -> None:
        self._files, self._layout = files, files.layout

    @functools.cached_property
    def _index(self) -> tuple[NDArray[np.integer], NDArray[np.intp]]:
        """The sorted keys, and the row number of each."""
        self._files.check()
        keys = np.asarray(self._files.keys, self._layout.key_type)
        order = np.argsort(keys, kind="stable")
        return keys[order], order

    def build_index(self) -> None:
        """Otherwise the first read does it."""
        _ = self._index

    def read(self, keys: Keys, log: LogPosition) -> list[Answer]:
        sorted_keys, row_numbers = self._index
        wanted = keys.astype(self._layout.key_type)
        # A repeated key keeps its last row.
        last = np.searchsorted(sorted_keys, wanted, side="right") - 1
        found = np.flatnonzero(sorted_keys[last] == wanted)
        rows = self._files.rows(row_numbers[last[found]])
        return [(found, self._layout.encode_rows(rows.vectors))]
