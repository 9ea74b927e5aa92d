"""Finds a log's files, and opens each as what its first bytes say it is."""

import codecs
import glob
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from hotrow.common.errors import HotrowError
from hotrow.features.readers.names import counting_order
from hotrow.features.readers.numbers import Mark
from hotrow.features.readers.parquet_file import SIGNATURE, ParquetFile
from hotrow.features.readers.text_file import TextFile

File = TextFile | ParquetFile
_NEVER_LOGS = (".md", ".json", ".toml", ".html", ".crc", ".yaml", ".yml")


@dataclass(frozen=True)
class Spelling:
    """What the user says of a log's text. Each is otherwise worked out for each file."""

    separator: str | None = None
    decimal: Mark = None
    encoding: str | None = None

    def __post_init__(self) -> None:
        separator = self.separator
        if separator is not None and not re.fullmatch(r'[^"\r\n\x80-\U0010ffff]', separator):
            raise HotrowError(f"--separator: found {separator!r}, expected one ASCII character")
        try:
            "".encode(codecs.lookup(self.encoding or "utf-8").name)
        except LookupError:
            raise HotrowError(
                f"--encoding: found {self.encoding!r}, expected one such as cp1252 or shift_jis"
            ) from None


def _logs_in(folder: Path) -> list[Path]:
    """Leaves out notes, and the markers and checksums that Spark and Hadoop write."""
    return [
        path
        for path in folder.rglob("*")
        if not any(part.startswith((".", "_")) for part in path.relative_to(folder).parts)
        and path.is_file()
        and path.suffix.lower() not in _NEVER_LOGS
        and path.stem.upper() not in ("README", "LICENSE")
    ]


def find_files(path: Path) -> list[Path]:
    """A file, the files under a folder, or those that match a pattern."""
    if path.is_dir():
        found = _logs_in(path)
    elif path.exists() or not glob.has_magic(str(path)):
        return [path]
    else:
        matches = map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207
        found = [file for m in matches for file in (_logs_in(m) if m.is_dir() else [m])]
    if not (found := [file for file in set(found) if file.stat().st_size]):
        raise HotrowError(f"{path}: found no files with rows in them, expected at least one")
    return sorted(found, key=counting_order)


def stamps_of(files: Iterable[Path]) -> list[tuple[Path, int, int]]:
    """Changes when one of them does."""
    return [(f.resolve(), (s := f.stat()).st_size, s.st_mtime_ns) for f in files]


def open_file(path: Path, spelling: Spelling) -> File:
    if path.exists() and not path.is_file():
        raise HotrowError(f"{path}: found a pipe, a device or a folder, expected a file")
    try:
        with path.open("rb") as file:
            signature = file.read(8)
    except OSError as error:
        raise HotrowError(f"{path}: cannot open: {error.strerror}") from None
    if signature.startswith(SIGNATURE):
        return ParquetFile(path)
    return TextFile(path, signature, spelling.separator, spelling.encoding)
