"""Holds a chunk of a log's rows, before any column has been given a role."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hotrow.features.readers.cells import Cells, as_strings
from hotrow.features.readers.delimited import Records
from hotrow.features.readers.names import Header
from hotrow.features.readers.typed import id_text


@dataclass(frozen=True)
class Rows(ABC):
    """A column is identified by its position in the header."""

    header: Header

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def array(self, column: int) -> pa.Array: ...

    @abstractmethod
    def location(self, row: int) -> tuple[str, int]:
        """Tell where the row is in its file: ("line", 7) or ("row", 6), counting from 1."""

    @abstractmethod
    def text(self, row: int) -> str: ...

    def typed(self, column: int) -> pa.Array | None:
        """Return the column with its own type, or None if it comes from a text file."""
        return self.array(column)

    def cells(self, columns: Sequence[int]) -> Cells:
        return Cells.of([id_text(self.array(column)) for column in columns])

    def strings(self, column: int) -> pa.Array:
        return as_strings(id_text(self.array(column))).fill_null("")

    def origin(self, column: int) -> int:
        """Identify the file that a column comes from. The log is 0, and side files are not."""
        return 0

    def ragged(self) -> dict[int, str]:
        """Describe each row that has too few or too many cells, is a header or cannot be joined."""
        return {}

    def blank_rows(self) -> int:
        """Count the blank rows that the file has among these, which are not rows here."""
        return 0

    def exact(self, column: int) -> pa.Array:
        """Return the column in its own type. Text that is not UTF-8 stays bytes."""
        values = self.array(column)
        if pa.types.is_binary(values.type) and (self.origin(column) or self.typed(column) is None):
            with contextlib.suppress(pa.ArrowInvalid):
                return values.cast(pa.string())
        return values


@dataclass(frozen=True)
class TextRows(Rows):
    chunk: bytes
    records: Records
    first_line: int

    def __len__(self) -> int:
        return len(self.records.fields)

    def array(self, column: int) -> pa.Array:
        return self.records.cells.binary((slice(None), column))

    def location(self, row: int) -> tuple[str, int]:
        return "line", self.first_line + int(self.records.lines[row])

    def text(self, row: int) -> str:
        return self.chunk[slice(*self.records.spans[row])].decode(errors="replace").rstrip("\r")

    def typed(self, column: int) -> None:
        return None

    def cells(self, columns: Sequence[int]) -> Cells:
        return self.records.cells.select(columns)

    def ragged(self) -> dict[int, str]:
        fields, expected = self.records.fields, len(self.header.names)
        return {
            row: f"found {fields[row]} fields, expected {expected}"
            for row in np.flatnonzero(fields != expected).tolist()
        } | dict.fromkeys(self._repeated_headers(), "this line repeats the header; remove it")

    def blank_rows(self) -> int:
        return self.records.blank_rows

    def _repeated_headers(self) -> list[int]:
        """Files joined end to end have these. In a log of only ids, one would pass for a row."""
        names = self.header.names
        longest = max(names, key=len)
        is_distinctive = len(names) > 1 and not all(name.isdecimal() for name in names)
        if not is_distinctive or longest.encode() not in self.chunk:
            return []
        rows = np.arange(len(self))
        for column in sorted(range(len(names)), key=lambda column: -len(names[column])):
            cells = as_strings(self.records.cells.binary((rows, column)))
            trimmed = pc.utf8_trim(cells, ' \t\r"\ufeff')
            rows = rows[pc.equal(trimmed, names[column]).to_numpy(zero_copy_only=False)]
            if not len(rows):
                break
        return list(rows.tolist())


@dataclass(frozen=True)
class TypedRows(Rows):
    """Rows from Parquet or from memory. Each column is fetched when it is first needed."""

    count: int
    fetch: Callable[[int], pa.Array]
    first_row: int = 1
    _fetched: dict[int, pa.Array] = field(default_factory=dict)

    def __len__(self) -> int:
        return self.count

    def array(self, column: int) -> pa.Array:
        if column not in self._fetched:
            self._fetched[column] = self.fetch(column)
        return self._fetched[column]

    def location(self, row: int) -> tuple[str, int]:
        return "row", self.first_row + row

    def text(self, row: int) -> str:
        """Show the row's cells in the columns that have been fetched."""
        return "; ".join(
            f"{self.header.names[column]}={as_strings(id_text(values[row : row + 1]))[0]}"
            for column, values in sorted(self._fetched.items())
        )


@dataclass(frozen=True)
class Chunk:
    """Rows that have been read from disk but not yet split. Any thread may call `load`."""

    load: Callable[[], Rows]
    bytes_done: int
