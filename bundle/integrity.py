"""Identifying a table by its content, and checking it against its bundle's manifest.

A table's digest is the first 8 bytes of a SHA-256 over the CRC-32 of each block of its files.
Unlike a plain SHA-256, it can be computed in parallel, on the bytes that a load copies anyway.
plugin/core/table/table_digest.cpp computes the same value, and docs/formats.md defines it.
"""

import functools
import hashlib
import os
import struct
import zlib
from pathlib import Path

from hotrow.bundle.file_names import CONFIG, MANIFEST, TABLES
from hotrow.bundle.table_files import KEY_FILE, NARROW_FILE, NARROW_HEADER, file_format, rows_path
from hotrow.common.document import Document
from hotrow.common.errors import HotrowError

_BLOCK_BYTES = 256 << 10
# Smaller tables are read every time. That is quick, and does not depend on the clock's resolution.
_LARGE_TABLE_BYTES = 64 << 20


class _RecordedChecksums(Document):
    """The part of a manifest that describes the contents of its tables."""

    checksums: dict[str, str] | None = None
    table_digests: dict[str, str] | None = None


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_table_digest(folder: Path, width: int) -> str:
    """Read both files in full. A missing file counts as an empty one."""
    row_bytes = file_format(folder, width).bytes
    block_of_rows = _BLOCK_BYTES // row_bytes * row_bytes
    digest = hashlib.sha256()
    for path, block_bytes in (folder / KEY_FILE, _BLOCK_BYTES), (rows_path(folder), block_of_rows):
        size = 0
        if path.is_file():
            with path.open("rb") as file:
                block = file.read(NARROW_HEADER.size if path.name == NARROW_FILE else block_bytes)
                while block:
                    digest.update(struct.pack("<I", zlib.crc32(block)))
                    size += len(block)
                    block = file.read(block_bytes)
        digest.update(struct.pack("<Q", size))
    return digest.hexdigest()[:16]


def large_table_stamp(folder: Path) -> str | None:
    """A value that changes whenever a large table's files are written. None for a small table."""
    paths = [folder / KEY_FILE, rows_path(folder)]
    statuses = [path.stat() for path in paths if path.is_file()]
    if sum(status.st_size for status in statuses) < _LARGE_TABLE_BYTES:
        return None
    return " ".join(f"{each.st_ino}:{each.st_size}:{each.st_ctime_ns}" for each in statuses)


@functools.lru_cache(maxsize=256)
def _remembered_digest(folder: Path, width: int, stamp: str) -> str:
    """`stamp` is only part of the cache's key."""
    return compute_table_digest(folder, width)


def _digest_of_files(folder: Path, width: int) -> str:
    if stamp := large_table_stamp(folder):
        return _remembered_digest(folder.resolve(), width, stamp)
    return compute_table_digest(folder, width)


def find_bundle_of(table_folder: Path) -> tuple[Path, str] | None:
    """The bundle that holds a table, and the table's name there. Links may lead in or out of it."""
    for folder in (Path(os.path.normpath(table_folder.absolute())), table_folder.resolve()):
        bundle = folder.parent.parent
        has_bundle_files = (bundle / MANIFEST).is_file() and (bundle / CONFIG).is_file()
        if folder.parent.name == TABLES and has_bundle_files:
            return bundle, folder.name
    return None


def _recorded(folder: Path) -> tuple[str | None, dict[str, str]]:
    """The digest that a manifest has for this table, and the SHA-256 of each of its files."""
    if (found := find_bundle_of(folder)) is None:
        return None, {}
    bundle, table = found
    manifest = _RecordedChecksums.read(bundle / MANIFEST)
    checksums = manifest.checksums or {}
    prefix = f"{TABLES}/{table}/"
    by_file = {p.removeprefix(prefix): v for p, v in checksums.items() if p.startswith(prefix)}
    return (manifest.table_digests or {}).get(table), by_file


def table_identity(folder: Path, width: int) -> str:
    """The table's digest. The files are not read if their bundle's manifest records it."""
    digest, _ = _recorded(folder)
    return digest or _digest_of_files(folder, width)


def check_table(folder: Path, width: int) -> str:
    """Read the table, fail if it differs from its bundle's manifest, and return its digest."""
    recorded_digest, checksums = _recorded(folder)
    digest = _digest_of_files(folder, width)
    if recorded_digest:
        is_intact = digest == recorded_digest
    else:
        paths = (folder / KEY_FILE, rows_path(folder))
        is_intact = not checksums or all(sha256_of(p) == checksums.get(p.name) for p in paths)
    if not is_intact:
        raise HotrowError(
            f"{folder}: the table's files have changed since the bundle was written, and no longer "
            f"match the checksums in {MANIFEST}. Restore them, or write the bundle again"
        )
    return digest
