"""A delta folder: rows to upsert, laid out like a table, and int64 keys to delete in `deleted`.

Any part may be empty or missing, but `key` and `emb_vector` go together. A repeated key keeps its
last row, and a key that is both upserted and deleted is an error.
"""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hotrow.bundle.table_files import KEY_FILE, VECTOR_FILE, as_keys, map_table, narrow_format
from hotrow.common.atomic import replacing_folder
from hotrow.common.document import Document
from hotrow.common.errors import HotrowError

DELETED_FILE, BASE_FILE = "deleted", "base.json"
_FILES = (KEY_FILE, VECTOR_FILE, DELETED_FILE)


class DeltaBase(Document):
    """The optional `base.json` of a delta that is right for only one snapshot of its table."""

    NEWEST_VERSION: ClassVar[int] = 1

    format_version: Literal[1]
    base: str
    """The snapshot that the delta was trained from."""
    result: str
    """The snapshot that applying it gives."""


def read_delta_base(folder: Path) -> DeltaBase | None:
    return DeltaBase.read(folder / BASE_FILE) if (folder / BASE_FILE).exists() else None


@dataclass(frozen=True)
class Delta:
    """Changes to one table, which take effect together."""

    keys: NDArray[np.int64]
    vectors: NDArray[np.float32]
    deleted: NDArray[np.int64]

    @classmethod
    def of(cls, keys: ArrayLike, vectors: ArrayLike, deleted: ArrayLike = ()) -> Self:
        """`keys` [N] get the rows `vectors` [N, D], and the keys `deleted` [M] are removed."""
        upserted, rows, removed = as_keys(keys), np.asarray(vectors), as_keys(deleted)
        for name, array in (("keys", upserted), ("deleted", removed)):
            if array.ndim != 1:
                raise HotrowError(f"{name}: found shape {list(array.shape)}, expected [N]")
        if rows.ndim != 2 or len(rows) != len(upserted) or rows.dtype.kind not in "fiu":
            raise HotrowError(
                f"vectors: found {rows.dtype} {list(rows.shape)}, "
                f"expected real numbers [{len(upserted)}, D]"
            )
        if removed.size:
            in_both = removed[np.isin(removed, upserted)]
            if in_both.size:
                raise HotrowError(f"a delta cannot have key {in_both[0]} both upserted and deleted")
        return cls(upserted, np.ascontiguousarray(rows, np.float32), removed)


def write_delta(
    folder: str | os.PathLike[str], keys: ArrayLike, vectors: ArrayLike, deleted: ArrayLike = ()
) -> None:
    """Write a delta folder, replacing any old one. The arguments are those of `Delta.of`."""
    delta = Delta.of(keys, vectors, deleted)
    with replacing_folder(Path(folder), (*_FILES, BASE_FILE)) as draft:
        (draft / KEY_FILE).write_bytes(delta.keys.data)
        (draft / VECTOR_FILE).write_bytes(delta.vectors.ravel().data)
        if delta.deleted.size:
            (draft / DELETED_FILE).write_bytes(delta.deleted.data)


def _size_of(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _read_keys(path: Path) -> NDArray[np.int64]:
    if (size := _size_of(path)) % 8:
        raise HotrowError(f"{path}: found {size} bytes, expected a multiple of 8 (int64 keys)")
    return np.fromfile(path, "<i8") if size else np.empty(0, np.int64)


def is_delta(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _FILES)


def read_delta(folder: Path, width: int) -> Delta:
    """Open a delta folder. Its rows are memory-mapped and not copied."""
    if not is_delta(folder):
        raise HotrowError(
            f"{folder} is not a delta, which is a folder with {KEY_FILE} and {VECTOR_FILE}, "
            f"with {DELETED_FILE}, or with all three"
        )
    if narrow_format(folder):  # A narrow table can serve as a delta, but is decoded in memory.
        keys, rows = map_table(folder, width)
        return Delta.of(keys, rows[:], _read_keys(folder / DELETED_FILE))
    keys, path = _read_keys(folder / KEY_FILE), folder / VECTOR_FILE
    if (size := _size_of(path)) != len(keys) * width * 4:
        raise HotrowError(
            f"{path}: found {size} bytes, expected {len(keys) * width * 4} "
            f"({len(keys)} keys x {width} float32); a file is truncated or is for another table"
        )
    values = np.memmap(path, "<f4", "r") if size else np.empty(0, np.float32)
    deleted = _read_keys(folder / DELETED_FILE)
    try:
        return Delta.of(keys, values.reshape(len(keys), width), deleted)
    except HotrowError as error:
        raise HotrowError(f"{folder}: {error}") from None
