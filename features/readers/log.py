"""Opens a log, which is one or many text or Parquet files that are read in order."""

import functools
import hashlib
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from hotrow.features.readers.files import File, ReadOptions, file_stamps, find_files, open_file
from hotrow.features.readers.joins import JoinedRows, SideFile
from hotrow.features.readers.names import Header
from hotrow.features.readers.rows import Chunk, Rows


class LogFile:
    """One file of a log, with the columns that the side files add."""

    def __init__(self, file: File, sides: Sequence[SideFile]) -> None:
        self._file, self.header = file, file.header
        self._joins: list[tuple[SideFile, Header]] = []
        for side in sides:
            self.header = side.extend(self.header)
            self._joins.append((side, self.header))

    def _join(self, load: Callable[[], Rows]) -> Rows:
        rows = load()
        for side, header in self._joins:
            rows = JoinedRows(header, rows, side)
        return rows

    def chunks(self, columns: Collection[int], scale: int = 1) -> Iterator[Chunk]:
        """Yield the rows, with at least `columns`, in chunks of `scale` times the usual size."""
        needed = {*columns, *(header.position(side.key_column) for side, header in self._joins)}
        own = sorted(column for column in needed if column < len(self._file.header.names))
        for chunk in self._file.chunks(own, scale):
            yield Chunk(functools.partial(self._join, chunk.load), chunk.bytes_done)


@dataclass(frozen=True)
class Log:
    path: Path
    files: list[Path]
    read_options: ReadOptions
    joins: list[Path]

    @classmethod
    def open(
        cls,
        path: str | os.PathLike[str],
        read_options: ReadOptions | None = None,
        joins: Sequence[Path] = (),
    ) -> Self:
        """`path` is a file, a folder or a glob. Only the first file's header is checked here."""
        log = cls(Path(path), find_files(Path(path)), read_options or ReadOptions(), list(joins))
        log.part(0)
        return log

    @functools.cached_property
    def _sides(self) -> list[SideFile]:
        return [
            SideFile(open_file(path, self.read_options), self.read_options.decimal)
            for path in self.joins
        ]

    @functools.cached_property
    def _first(self) -> LogFile:
        return LogFile(open_file(self.files[0], self.read_options), self._sides)

    def part(self, number: int) -> LogFile:
        if number == 0:
            return self._first
        return LogFile(open_file(self.files[number], self.read_options), self._sides)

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
        """Return a digest that changes when the files or the options for reading them do."""
        return hashlib.sha256(
            repr((file_stamps(self.all_files), self.read_options)).encode()
        ).hexdigest()

    @property
    def all_files(self) -> list[Path]:
        return [*self.files, *self.joins]
