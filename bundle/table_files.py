"""A table's folder. `key` holds N int64 values, and one of two files holds their rows.

`emb_vector` is HPS's, with N x D float32. Any other storage goes in `narrow_rows`, after a header.
Such a folder has no `emb_vector`, so that HPS cannot mistake its bytes for floats.
"""

import mmap
import os
import shutil
import stat
import struct
from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from hotrow.bundle.narrow_rows import (
    STORAGES,
    NarrowRows,
    OutOfRangeError,
    RowFormat,
    TableRows,
    as_storage,
    encode_rows,
)
from hotrow.common.atomic import check_replaceable, replacing_folder
from hotrow.common.errors import HotrowError, warn
from hotrow.hps_config.config import MAX_WIDTH, Storage

KEY_FILE, VECTOR_FILE, NARROW_FILE = "key", "emb_vector", "narrow_rows"
LOG_FILE, HOT_KEYS_FILE = "updates.log", "hot_keys"
LOG_DRAFT_FILE = f".{LOG_FILE}.draft"
# HPS's own tools write the last two.
TABLE_FILES = (KEY_FILE, VECTOR_FILE, NARROW_FILE, HOT_KEYS_FILE, "meta", "slot_id")
_OWN_NAMES = (*TABLE_FILES, LOG_FILE, LOG_DRAFT_FILE)
_KEY, _VALUE = np.dtype("<i8"), np.dtype("<f4")
_CHUNK_BYTES = 64 << 20
# The magic, the version, the storage and the width, as in plugin/core/config/narrow_file.cpp.
NARROW_HEADER = struct.Struct("<7sB4sI")
_NARROW_MAGIC, _NARROW_VERSION = b"HOTROWN", 1


def as_array(value: ArrayLike, name: str, dtype: DTypeLike | None = None) -> NDArray[Any]:
    try:
        return np.asarray(value, dtype)
    except ValueError:
        raise HotrowError(f"{name}: expected rows of equal length") from None


def as_keys(keys: ArrayLike) -> NDArray[np.int64]:
    """Convert to contiguous int64 keys of the same shape. A uint64 keeps its bits, as in HPS."""
    array = as_array(keys, "keys")
    if array.dtype.kind not in "iu" and array.size > 0:
        raise HotrowError(f"keys: found {array.dtype}, expected integers of at most 64 bits")
    return np.asarray(array, dtype=np.int64, order="C")


def chunk_slices(rows: int, width: int) -> list[slice]:
    """Split the rows into ranges that are small enough to copy, however large the table is."""
    step = _CHUNK_BYTES // (width * _VALUE.itemsize)
    return [slice(first, min(first + step, rows)) for first in range(0, rows, step)]


def release_pages(array: object) -> None:
    """Take a read-only memory map's pages out of this process, once they have been read."""
    array = array.encoded if isinstance(array, NarrowRows) else array
    while isinstance(array, np.ndarray):
        is_read_only = getattr(array, "mode", None) == "r"
        array = array.base
        if is_read_only and isinstance(array, mmap.mmap):
            array.madvise(mmap.MADV_DONTNEED)


def check_table_target(folder: Path, discard_updates: bool = False) -> None:
    """Fail if replacing this table's folder would lose its updates, or a file that is not ours."""
    if (folder / LOG_FILE).exists() and not discard_updates:
        raise HotrowError(
            f"{folder} holds {LOG_FILE}, and replacing the table would delete the updates in it. "
            "Write to another folder, or pass --discard-updates (discard_updates=True in Python)"
        )
    check_replaceable(folder, _OWN_NAMES)


def writing_table(folder: Path, discard_updates: bool = False) -> AbstractContextManager[Path]:
    """Yield an empty folder, which replaces the table's folder if the block succeeds."""
    return replacing_folder(folder, _OWN_NAMES, lambda: check_table_target(folder, discard_updates))


def write_table(
    folder: str | os.PathLike[str],
    keys: ArrayLike,
    vectors: ArrayLike,
    *,
    storage: Storage = "fp32",
    discard_updates: bool = False,
) -> None:
    """Write `keys` [N] and their rows `vectors` [N, D] as a table folder, replacing any old one.

    `storage` is "fp32", which is HPS's format, or "fp16", "bf16", "int8" or "int4".
    A table that has an update log is replaced only with `discard_updates`, which deletes the log.
    """
    key_array, rows = as_keys(keys), as_array(vectors, "vectors")
    if key_array.ndim != 1 or key_array.size == 0:
        raise HotrowError(f"keys: found shape {list(key_array.shape)}, expected [N] with N > 0")
    if rows.ndim != 2 or len(rows) != len(key_array) or not 1 <= rows.shape[1] <= MAX_WIDTH:
        raise HotrowError(
            f"vectors: found shape {list(rows.shape)}, "
            f"expected [{len(key_array)}, D] with D from 1 to {MAX_WIDTH}"
        )
    if rows.dtype.kind not in "fiu" and rows.dtype.name != "bfloat16":
        raise HotrowError(f"vectors: found {rows.dtype}, expected real numbers")
    chunks = ((key_array[part], rows[part]) for part in chunk_slices(*rows.shape))
    write_table_chunks(Path(folder), chunks, discard_updates, storage)


def write_table_chunks(
    folder: Path,
    chunks: Iterable[tuple[ArrayLike, ArrayLike | NarrowRows]],
    discard_updates: bool = False,
    storage: Storage = "fp32",
) -> None:
    """Write a table from pairs of keys and rows, so that it need not fit in memory.

    Rows that are already encoded as `storage` are written as they are.
    """
    is_narrow = as_storage(storage) != "fp32"
    with (
        writing_table(folder, discard_updates) as draft,
        (draft / KEY_FILE).open("wb") as key_file,
        (draft / (NARROW_FILE if is_narrow else VECTOR_FILE)).open("wb") as row_file,
    ):
        for keys, vectors in chunks:
            key_array = np.ascontiguousarray(keys, _KEY)
            given = vectors if isinstance(vectors, NarrowRows) else np.asarray(vectors)
            try:
                rows = encode_rows(given, storage)
            except OutOfRangeError as error:
                raise HotrowError(f"key {key_array[error.row]}: {error}") from None
            if is_narrow and row_file.tell() == 0:
                fields = (_NARROW_MAGIC, _NARROW_VERSION, storage.encode(), rows.format.width)
                row_file.write(NARROW_HEADER.pack(*fields))
            key_file.write(key_array.data)
            row_file.write(np.ascontiguousarray(rows.encoded).data)
            release_pages(keys)
            release_pages(vectors)


def copy_table(source: Path, folder: Path, is_in_bundle: bool = False) -> None:
    """Copy a table's keys and rows into a new folder, without its updates.

    A read-only file is linked instead, where the file system allows. That takes no time and no
    room, and is safe because a later export cannot overwrite such a file in place. The files of a
    bundle are never written in place either.
    """
    folder.mkdir(parents=True)
    for path in (source / KEY_FILE, rows_path(source)):
        if is_in_bundle or not path.stat().st_mode & (stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH):
            try:
                os.link(path.resolve(), folder / path.name)
                continue
            except OSError as error:
                if is_in_bundle:
                    warn(f"{path} is copied, because it cannot be linked: {error.strerror}")
        shutil.copyfile(path, folder / path.name)


def rows_path(folder: Path) -> Path:
    """The folder's `narrow_rows` if it has one, and otherwise its `emb_vector`."""
    return folder / (NARROW_FILE if (folder / NARROW_FILE).exists() else VECTOR_FILE)


def narrow_format(folder: Path) -> RowFormat | None:
    """Read the header of the folder's `narrow_rows`, if it has one."""
    path = rows_path(folder)
    if path.name != NARROW_FILE:
        return None
    if (folder / VECTOR_FILE).exists():
        raise HotrowError(
            f"{folder}: found both {VECTOR_FILE} and {NARROW_FILE}, expected one of them; "
            "delete the one that is out of date"
        )
    if _size_of(path) >= NARROW_HEADER.size:
        with path.open("rb") as file:
            magic, version, name, width = NARROW_HEADER.unpack(file.read(NARROW_HEADER.size))
        if magic == _NARROW_MAGIC and version > _NARROW_VERSION:
            raise HotrowError(
                f"{path}: found format version {version}, expected at most {_NARROW_VERSION}; "
                "upgrade hotrow"
            )
        storage = name.decode("latin-1")
        is_valid = storage in STORAGES and storage != "fp32" and 1 <= width <= MAX_WIDTH
        if magic == _NARROW_MAGIC and version > 0 and is_valid:
            return RowFormat(storage, width)
    raise HotrowError(f"{path}: its header is damaged, or hotrow did not write it")


def file_format(folder: Path, width: int) -> RowFormat:
    """The format of the rows in a table's files, which must be `width` values wide."""
    found = narrow_format(folder) or RowFormat("fp32", width)
    if found.width != width:
        raise HotrowError(
            f"{folder / NARROW_FILE}: found rows of {found.width} values, expected {width} "
            "as in embedding_vecsize_per_table"
        )
    return found


def _size_of(path: Path) -> int:
    if not path.is_file():
        raise HotrowError(f"{path}: the table's file is missing")
    return path.stat().st_size


def count_rows(folder: Path, width: int) -> int:
    """Count the rows from the sizes of the two files, which must agree. Reads no rows."""
    key_bytes, vector_bytes = _size_of(folder / KEY_FILE), _size_of(rows_path(folder))
    rows, rest = divmod(key_bytes, _KEY.itemsize)
    if rows == 0 or rest:
        raise HotrowError(
            f"{folder / KEY_FILE}: found {key_bytes} bytes, expected a positive multiple of 8 "
            "(int64 keys); the file is truncated or empty"
        )
    stored = file_format(folder, width)
    is_narrow = stored.storage != "fp32"
    if vector_bytes != (expected := is_narrow * NARROW_HEADER.size + rows * stored.bytes):
        raise HotrowError(
            f"{rows_path(folder)}: found {vector_bytes} bytes, expected {expected} "
            f"({rows} keys x {width} {stored.storage if is_narrow else 'float32'}); a file is "
            f"truncated{'' if is_narrow else ' or embedding_vecsize_per_table is wrong'}"
        )
    return rows


def map_table(folder: Path, width: int) -> tuple[NDArray[np.int64], TableRows]:
    """Memory-map the keys and rows read-only. This is for tools; servers copy the files.

    Indexing the rows gives float32, whatever their storage.
    """
    rows, stored = count_rows(folder, width), file_format(folder, width)
    keys, path = np.memmap(folder / KEY_FILE, _KEY, "r"), rows_path(folder)
    if stored.storage == "fp32":
        return keys, np.memmap(path, _VALUE, "r", shape=(rows, width))
    encoded = np.memmap(path, np.uint8, "r", NARROW_HEADER.size, (rows, stored.bytes))
    return keys, NarrowRows(stored, encoded)
