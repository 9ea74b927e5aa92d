"""Finds a log's files, and opens each in the format that its first bytes show."""

import codecs
import glob
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from hotrow.common.errors import HotrowError
from hotrow.features.readers.names import natural_sort_key
from hotrow.features.readers.numbers import DecimalMark
from hotrow.features.readers.parquet_file import SIGNATURE, ParquetFile
from hotrow.features.readers.text_file import TextFile

File = TextFile | ParquetFile
_NEVER_LOGS = (".md", ".json", ".toml", ".html", ".crc", ".yaml", ".yml")


@dataclass(frozen=True)
class ReadOptions:
    """The user's options for reading text. One that is None is detected for each file."""

    separator: str | None = None
    decimal: DecimalMark = None
    encoding: str | None = None

    def __post_init__(self) -> None:
        separator = self.separator
        if separator is not None and not re.fullmatch(r'[^"\r\n\x80-\U0010ffff]', separator):
            raise HotrowError(f"--separator must be one ASCII character, not {separator!r}")
        try:
            "".encode(codecs.lookup(self.encoding or "utf-8").name)
        except LookupError:
            raise HotrowError(
                f"--encoding: {self.encoding!r} is unknown; use a name such as cp1252 or shift_jis"
            ) from None


def _logs_in(folder: Path) -> list[Path]:
    """List a folder's files, except notes and the markers and checksums of Spark and Hadoop."""
    return [
        path
        for path in folder.rglob("*")
        if not any(part.startswith((".", "_")) for part in path.relative_to(folder).parts)
        and path.is_file()
        and path.suffix.lower() not in _NEVER_LOGS
        and path.stem.upper() not in ("README", "LICENSE")
    ]


def find_files(path: Path) -> list[Path]:
    """List the files that `path` stands for. It is a file, a folder or a glob."""
    if path.is_dir():
        found = _logs_in(path)
    elif path.exists() or not glob.has_magic(str(path)):
        return [path]
    else:
        found = []
        for match in map(Path, glob.glob(str(path), recursive=True)):  # noqa: PTH207
            found += _logs_in(match) if match.is_dir() else [match]
    found = [file for file in set(found) if file.stat().st_size]
    if not found:
        raise HotrowError(f"{path}: found no files with rows in them")
    return sorted(found, key=natural_sort_key)


def file_stamps(files: Iterable[Path]) -> list[tuple[Path, int, int]]:
    """Return each file's path, size and modification time, to detect a later change."""
    stamps = []
    for file in files:
        status = file.stat()
        stamps.append((file.resolve(), status.st_size, status.st_mtime_ns))
    return stamps


def open_file(path: Path, read_options: ReadOptions) -> File:
    if path.exists() and not path.is_file():
        raise HotrowError(
            f"{path} is a pipe, a device or a folder, but a log must be a regular file"
        )
    try:
        with path.open("rb") as file:
            signature = file.read(8)
    except OSError as error:
        raise HotrowError(f"{path}: cannot open: {error.strerror}") from None
    if signature.startswith(SIGNATURE):
        return ParquetFile(path)
    return TextFile(path, signature, read_options.separator, read_options.encoding)
