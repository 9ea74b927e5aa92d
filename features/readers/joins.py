"""Left-joins side files, such as a catalogue of items, to a log's rows."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from hotrow.common.errors import HotrowError
from hotrow.features.readers.bad_rows import describe_row
from hotrow.features.readers.cells import Cells
from hotrow.features.readers.files import File
from hotrow.features.readers.ids import read_keys
from hotrow.features.readers.names import Header
from hotrow.features.readers.numbers import DecimalMark
from hotrow.features.readers.rows import Rows


class SideFile:
    """A file that is held in memory, and joined on the log column that its first is named after."""

    def __init__(self, file: File, mark: DecimalMark) -> None:
        self.header, self._mark = file.header, mark
        self.key_column = self.header.names[0]
        columns = range(len(self.header.names))
        blocks = [chunk.load() for chunk in file.chunks(columns)]
        if not sum(map(len, blocks)):
            raise HotrowError(f"{file.path}: found no rows to join")
        keys = []
        for rows in blocks:
            found, problems = read_keys(rows.cells([0]), [""], mark)
            causes = rows.ragged() | {row: cause for (row, _), cause in problems.items()}
            if causes:
                row = min(causes)
                raise HotrowError(str(describe_row(rows, row, "", causes[row])))
            keys.append(found[:, 0])
        self.arrays = [pa.concat_arrays([rows.array(c) for rows in blocks]) for c in columns]
        self._keys, self._rows, counts = np.unique(
            np.concatenate(keys), return_index=True, return_counts=True
        )
        if counts.max() > 1:
            ids = pa.concat_arrays([rows.strings(0) for rows in blocks])
            raise HotrowError(
                f"{file.path}: found {counts.max()} rows whose {self.key_column} is "
                f"{ids[self._rows[counts.argmax()]].as_py()!r}, but a join needs unique ids"
            )

    def rows_for(self, log_rows: Rows) -> tuple[pa.Array, dict[int, str]]:
        """Return this file's row for each log row, and the problems of unreadable ids.

        An id that this file lacks gets null, so the cells that the join adds are missing values.
        """
        cells = log_rows.cells([log_rows.header.position(self.key_column)])
        found, problems = read_keys(cells, [""], self._mark)
        keys = found[:, 0]
        causes = {row: f"{self.key_column}: {cause}" for (row, _), cause in problems.items()}
        at = np.searchsorted(self._keys, keys).clip(max=len(self._keys) - 1)
        return pa.array(self._rows[at], mask=self._keys[at] != keys), causes

    def extend(self, header: Header) -> Header:
        if self.key_column not in header:
            raise HotrowError(
                f"{self.header.source}: cannot join on its first column, {self.key_column}, "
                f"because {header.source} has no such column"
            )
        return Header(header.source, [*header.names, *self.header.names[1:]])


@dataclass(frozen=True)
class JoinedRows(Rows):
    """The log's own rows, followed by all but the first column of a side file."""

    own: Rows
    side: SideFile

    @functools.cached_property
    def _matches(self) -> tuple[pa.Array, dict[int, str]]:
        return self.side.rows_for(self.own)

    @property
    def _first_added(self) -> int:
        return len(self.own.header.names)

    def __len__(self) -> int:
        return len(self.own)

    def array(self, column: int) -> pa.Array:
        if (added := column - self._first_added) < 0:
            return self.own.array(column)
        return self.side.arrays[added + 1].take(self._matches[0])

    def typed(self, column: int) -> pa.Array | None:
        return self.own.typed(column) if column < self._first_added else super().typed(column)

    def cells(self, columns: Sequence[int]) -> Cells:
        are_own = all(column < self._first_added for column in columns)
        return self.own.cells(columns) if are_own else super().cells(columns)

    def origin(self, column: int) -> int:
        return self.own.origin(column) if column < self._first_added else self._first_added

    def location(self, row: int) -> tuple[str, int]:
        return self.own.location(row)

    def text(self, row: int) -> str:
        return self.own.text(row)

    def blank_rows(self) -> int:
        return self.own.blank_rows()

    def ragged(self) -> dict[int, str]:
        return self._matches[1] | self.own.ragged()
