"""A log: one or many files of text or Parquet, read in order."""

import functools
import hashlib
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from hotrow.features.readers.files import File, Spelling, find_files, open_file, stamps_of
from hotrow.features.readers.joins import JoinedRows, Side
from hotrow.features.readers.names import Header
from hotrow.features.readers.rows import Piece, Rows

__all__ = ["Log", "Part", "Spelling"]


class Part:
    """One file of a log, with the columns that the side files add."""

    def __init__(self, file: File, sides: Sequence[Side]) -> None:
        self._file, self.header = file, file.header
        self._joins: list[tuple[Side, Header]] = []
        for side in sides:
            self.header = side.extend(self.header)
            self._joins.append((side, self.header))

    def _join(self, load: Callable[[], Rows]) -> Rows:
        rows = load()
        for side, header in self._joins:
            rows = JoinedRows(header, rows, side)
        return rows

    def pieces(self, columns: Collection[int], scale: int = 1) -> Iterator[Piece]:
        """Rows that have at least `columns`, in pieces of `scale` times the usual size."""
        needed = {*columns, *(header.position(side.key_column) for side, header in self._joins)}
        own = sorted(column for column in needed if column < len(self._file.header.names))
        for piece in self._file.pieces(own, scale):
            yield Piece(functools.partial(self._join, piece.load), piece.bytes_done)


@dataclass(frozen=True)
class Log:
    path: Path
    files: list[Path]
    spelling: Spelling
    joins: list[Path]

    @classmethod
    def open(
        cls,
        path: str | os.PathLike[str],
        spelling: Spelling | None = None,
        joins: Sequence[Path] = (),
    ) -> Self:
        """`path` is a file, a folder or a glob. Only the first file is looked into so far."""
        log = cls(Path(path), find_files(Path(path)), spelling or Spelling(), list(joins))
        log.part(0)
        return log

    @functools.cached_property
    def _sides(self) -> list[Side]:
        return [Side(open_file(path, self.spelling), self.spelling.decimal) for path in self.joins]

    @functools.cached_property
    def _first(self) -> Part:
        return Part(open_file(self.files[0], self.spelling), self._sides)

    def part(self, number: int) -> Part:
        if number == 0:
            return self._first
        return Part(open_file(self.files[number], self.spelling), self._sides)

    @property
    def header(self) -> Header:
        return self._first.header

    @property
    def columns(self) -> list[str]:
        return self.header.names

    @functools.cached_property
    def size(self) -> int:
        return sum(file.stat().st_size for file in self.files)

    def fingerprint(self) -> str:
        """Changes when the log might read differently."""
        return hashlib.sha256(repr((stamps_of(self.all_files), self.spelling)).encode()).hexdigest()

    @property
    def all_files(self) -> list[Path]:
        return [*self.files, *self.joins]
