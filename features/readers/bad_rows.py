"""Describes the rows that cannot be read, and saves the skipped ones in a CSV file."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from hotrow.common.atomic import replacing_file
from hotrow.common.csv_text import csv_line
from hotrow.features.readers.rows import Rows

BAD_ROWS_HEADER = b"file,line,column,cause,text\n"


@dataclass(frozen=True)
class BadRow:
    file: str
    unit: str
    """What `number` counts: "line" in a text file, and "row" in anything else."""
    number: int
    column: str
    cause: str
    text: str

    def __str__(self) -> str:
        column = f", column {self.column}" if self.column else ""
        return f"{self.file}: {self.unit} {self.number}{column}: {self.cause}"


def describe_row(rows: Rows, row: int, column: str, cause: str) -> BadRow:
    return BadRow(str(rows.header.source), *rows.location(row), column, cause, rows.text(row))


def as_csv(bad: Sequence[BadRow]) -> bytes:
    return b"".join(csv_line([b.file, str(b.number), b.column, b.cause, b.text]) for b in bad)


class BadRowSaver:
    """Call this with each batch's bad rows. It creates its file when the first one arrives."""

    def __init__(self, path: Path, stack: ExitStack) -> None:
        self.count, self._path, self._stack = 0, path, stack
        self._file: BinaryIO | None = None

    def __call__(self, bad: Sequence[BadRow]) -> None:
        if not bad:
            return
        if self._file is None:
            draft = self._stack.enter_context(replacing_file(self._path))
            self._file = self._stack.enter_context(draft.open("wb"))
            self._file.write(BAD_ROWS_HEADER)
        self._file.write(as_csv(bad))
        self.count += len(bad)


def remove_stale_bad_rows(path: Path) -> None:
    """Delete an earlier run's file, which would pass for this run's. Any other file is kept."""
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(BAD_ROWS_HEADER)) == BAD_ROWS_HEADER:
                path.unlink()


@contextmanager
def saving_bad_rows(path: Path) -> Iterator[BadRowSaver]:
    """Yield a saver. Afterwards `path` holds bad rows only if this run had some."""
    with ExitStack() as stack:
        saver = BadRowSaver(path, stack)
        yield saver
    if not saver.count:
        remove_stale_bad_rows(path)
