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
from hotrow.bundle.table_files import KEY_FILE, VECTOR_FILE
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
    row_bytes = 4 * width
    block_sizes = {KEY_FILE: _BLOCK_BYTES, VECTOR_FILE: _BLOCK_BYTES // row_bytes * row_bytes}
    digest = hashlib.sha256()
    for name, block_bytes in block_sizes.items():
        size = 0
        if (folder / name).is_file():
            with (folder / name).open("rb") as file:
                while block := file.read(block_bytes):
                    digest.update(struct.pack("<I", zlib.crc32(block)))
                    size += len(block)
        digest.update(struct.pack("<Q", size))
    return digest.hexdigest()[:16]


def large_table_stamp(folder: Path) -> str | None:
    """A value that changes whenever a large table's files are written. None for a small table."""
    paths = [folder / KEY_FILE, folder / VECTOR_FILE]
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
    paths = {name: f"{TABLES}/{table}/{name}" for name in (KEY_FILE, VECTOR_FILE)}
    by_file = {name: checksums[path] for name, path in paths.items() if path in checksums}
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
        is_intact = all(sha256_of(folder / name) == value for name, value in checksums.items())
    if not is_intact:
        raise HotrowError(
            f"{folder}: the table's files have changed since the bundle was written, and no longer "
            f"match the checksums in {MANIFEST}. Restore them, or write the bundle again"
        )
    return digest
