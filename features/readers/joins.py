"""Side files, such as a catalogue of items, that add their columns to a log's rows."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from hotrow.common.errors import HotrowError
from hotrow.features.encoding.keys import read_keys
from hotrow.features.readers.bad_rows import describe_row
from hotrow.features.readers.cells import Cells
from hotrow.features.readers.files import File
from hotrow.features.readers.names import Header
from hotrow.features.readers.numbers import Mark
from hotrow.features.readers.rows import Rows


class Side:
    """Held in memory. Its first column holds the ids that the log's column of that name has."""

    def __init__(self, file: File, mark: Mark) -> None:
        self.header, self._mark = file.header, mark
        self.key_column = self.header.names[0]
        columns = range(len(self.header.names))
        blocks = [piece.load() for piece in file.pieces(columns)]
        if not sum(map(len, blocks)):
            raise HotrowError(f"{file.path}: found no rows, expected some to join")
        keys = []
        for rows in blocks:
            found, problems = read_keys(rows.cells([0]), [""], mark)
            for row, cause in (rows.ragged() | {r: c for (r, _), c in problems.items()}).items():
                raise HotrowError(str(describe_row(rows, row, "", cause)))
            keys.append(found[:, 0])
        self.arrays = [pa.concat_arrays([rows.array(c) for rows in blocks]) for c in columns]
        self._keys, self._rows, counts = np.unique(
            np.concatenate(keys), return_index=True, return_counts=True
        )
        if counts.max() > 1:
            ids = pa.concat_arrays([rows.strings(0) for rows in blocks])
            raise HotrowError(
                f"{file.path}: found {counts.max()} rows whose {self.key_column} is "
                f"{ids[self._rows[counts.argmax()]].as_py()!r}, expected one to join"
            )

    def rows_for(self, log_rows: Rows) -> tuple[pa.Array, dict[int, str]]:
        """Null for an id that this file lacks, whose added cells are then missing.

        Also returns what is wrong with the ids that cannot be read.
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
                f"{self.header.source}: found {self.key_column} as its first column, expected "
                f"one that {header.source} has too, to join them by"
            )
        return Header(header.source, [*header.names, *self.header.names[1:]])


@dataclass(frozen=True)
class JoinedRows(Rows):
    own: Rows
    side: Side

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

    def place(self, row: int) -> tuple[str, int]:
        return self.own.place(row)

    def text(self, row: int) -> str:
        return self.own.text(row)

    def ragged(self) -> dict[int, str]:
        return self._matches[1] | self.own.ragged()
