"""HPS's table folder: `key` holds N int64 values and `emb_vector` N x D float32, no header."""

import mmap
import os
from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from hotrow.common.atomic import check_replaceable, replacing_folder
from hotrow.common.errors import HotrowError
from hotrow.hps_config.config import MAX_WIDTH

KEY_FILE, VECTOR_FILE = "key", "emb_vector"
LOG_FILE, HOT_KEYS_FILE = "updates.log", "hot_keys"
LOG_DRAFT_FILE = f".{LOG_FILE}.draft"
# HPS's own tools write the last two.
TABLE_FILES = (KEY_FILE, VECTOR_FILE, HOT_KEYS_FILE, "meta", "slot_id")
_OWN_NAMES = (*TABLE_FILES, LOG_FILE, LOG_DRAFT_FILE)
_KEY, _VALUE = np.dtype("<i8"), np.dtype("<f4")
_CHUNK_BYTES = 64 << 20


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
    discard_updates: bool = False,
) -> None:
    """Write `keys` [N] and their rows `vectors` [N, D] as a table folder, replacing any old one.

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
    if rows.dtype.kind not in "fiu":
        raise HotrowError(f"vectors: found {rows.dtype}, expected real numbers")
    chunks = ((key_array[part], rows[part]) for part in chunk_slices(*rows.shape))
    write_table_chunks(Path(folder), chunks, discard_updates)


def write_table_chunks(
    folder: Path, chunks: Iterable[tuple[ArrayLike, ArrayLike]], discard_updates: bool = False
) -> None:
    """Write a table from pairs of keys and rows, so that it need not fit in memory."""
    with (
        writing_table(folder, discard_updates) as draft,
        (draft / KEY_FILE).open("wb") as key_file,
        (draft / VECTOR_FILE).open("wb") as vector_file,
    ):
        for keys, vectors in chunks:
            key_file.write(np.ascontiguousarray(keys, _KEY).data)
            vector_file.write(np.ascontiguousarray(vectors, _VALUE).data)
            release_pages(keys)
            release_pages(vectors)


def _size_of(path: Path) -> int:
    if not path.is_file():
        raise HotrowError(f"{path}: the table's file is missing")
    return path.stat().st_size


def count_rows(folder: Path, width: int) -> int:
    """Count the rows from the sizes of the two files, which must agree. Reads neither file."""
    key_bytes, vector_bytes = _size_of(folder / KEY_FILE), _size_of(folder / VECTOR_FILE)
    rows, rest = divmod(key_bytes, _KEY.itemsize)
    if rows == 0 or rest:
        raise HotrowError(
            f"{folder / KEY_FILE}: found {key_bytes} bytes, expected a positive multiple of 8 "
            "(int64 keys); the file is truncated or empty"
        )
    if vector_bytes != (expected := rows * width * _VALUE.itemsize):
        raise HotrowError(
            f"{folder / VECTOR_FILE}: found {vector_bytes} bytes, expected {expected} "
            f"({rows} keys x {width} float32); a file is truncated or "
            "embedding_vecsize_per_table is wrong"
        )
    return rows


def map_table(folder: Path, width: int) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    """Memory-map the keys and rows read-only. This is for tools; servers copy the files."""
    rows = count_rows(folder, width)
    return (
        np.memmap(folder / KEY_FILE, _KEY, "r"),
        np.memmap(folder / VECTOR_FILE, _VALUE, "r", shape=(rows, width)),
    )
