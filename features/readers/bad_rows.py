"""Rows that cannot be read: how they are reported, and the file that keeps the skipped ones."""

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
    """A text file counts by the line, and anything else by the row."""
    number: int
    column: str
    cause: str
    text: str

    def __str__(self) -> str:
        column = f", column {self.column}" if self.column else ""
        return f"{self.file}: {self.unit} {self.number}{column}: {self.cause}"


def describe_row(rows: Rows, row: int, column: str, cause: str) -> BadRow:
    return BadRow(str(rows.header.source), *rows.place(row), column, cause, rows.text(row))


def as_csv(bad: Sequence[BadRow]) -> bytes:
    return b"".join(csv_line([b.file, str(b.number), b.column, b.cause, b.text]) for b in bad)


class BadRowSaver:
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
    """An earlier run's would pass for this one's. A file that we did not write stays."""
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(BAD_ROWS_HEADER)) == BAD_ROWS_HEADER:
                path.unlink()


@contextmanager
def saving_bad_rows(path: Path) -> Iterator[BadRowSaver]:
    """Writes `path` only if there are any."""
    with ExitStack() as stack:
        yield (saver := BadRowSaver(path, stack))
    if not saver.count:
        remove_stale_bad_rows(path)
