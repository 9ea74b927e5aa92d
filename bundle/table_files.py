"""HPS's table folder: `key` holds N int64 values and `emb_vector` N x D float32, no header."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from hotrow.common.atomic import replacing_folder
from hotrow.common.errors import HotrowError
from hotrow.hps_config.config import MAX_WIDTH

KEY_FILE, VECTOR_FILE = "key", "emb_vector"
LOG_FILE, HOT_KEYS_FILE = "updates.log", "hot_keys"
LOG_DRAFT_FILE = f".{LOG_FILE}.draft"
TABLE_FILES = (KEY_FILE, VECTOR_FILE, HOT_KEYS_FILE, "meta", "slot_id")
_KEY, _VALUE = np.dtype("<i8"), np.dtype("<f4")
_CHUNK_BYTES = 64 << 20


def as_array(value: ArrayLike, name: str, dtype: DTypeLike | None = None) -> NDArray[Any]:
    try:
        return np.asarray(value, dtype)
    except ValueError:
        raise HotrowError(f"{name}: expected rows of equal length") from None


def as_keys(keys: ArrayLike) -> NDArray[np.int64]:
    """Contiguous int64 keys of the same shape. A uint64 keeps its bits, as in HPS."""
    array = as_array(keys, "keys")
    if array.dtype.kind not in "iu" and array.size > 0:
        raise HotrowError(f"keys: found {array.dtype}, expected integers of at most 64 bits")
    return np.asarray(array, dtype=np.int64, order="C")


def chunk_slices(rows: int, width: int) -> list[slice]:
    """Row ranges small enough to copy without doubling a large table's memory."""
    step = _CHUNK_BYTES // (width * _VALUE.itemsize)
    return [slice(first, min(first + step, rows)) for first in range(0, rows, step)]


def write_table(folder: str | os.PathLike[str], keys: ArrayLike, vectors: ArrayLike) -> None:
    """Write `keys` [N] and their rows `vectors` [N, D] as a table folder, replacing any old one."""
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
    write_table_chunks(Path(folder), ((key_array[s], rows[s]) for s in chunk_slices(*rows.shape)))


def write_table_chunks(folder: Path, chunks: Iterable[tuple[ArrayLike, ArrayLike]]) -> None:
    with (
        replacing_folder(folder, TABLE_FILES) as draft,
        (draft / KEY_FILE).open("wb") as key_file,
        (draft / VECTOR_FILE).open("wb") as vector_file,
    ):
        for keys, vectors in chunks:
            key_file.write(np.ascontiguousarray(keys, _KEY).data)
            vector_file.write(np.ascontiguousarray(vectors, _VALUE).data)


def _size_of(path: Path) -> int:
    if not path.is_file():
        raise HotrowError(f"{path}: the table's file is missing")
    return path.stat().st_size


def count_rows(folder: Path, width: int) -> int:
    """Check the two files' sizes against each other, without reading them."""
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
    """Map the files read-only, for one-off reads. Servers copy them instead."""
    rows = count_rows(folder, width)
    return (
        np.memmap(folder / KEY_FILE, _KEY, "r"),
        np.memmap(folder / VECTOR_FILE, _VALUE, "r", shape=(rows, width)),
    )
