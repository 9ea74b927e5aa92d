"""A table folder as a lookup would see it, read in place: last rows win, and updates apply."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from hotrow.bundle.table_files import KEY_FILE, VECTOR_FILE, chunk_slices, map_table
from hotrow.common.errors import HotrowError
from hotrow.hps_config.config import MAX_WIDTH
from hotrow.plugin.updates.log import Keys, Rows, TableLog, last_places


def _width_of(folder: Path) -> int:
    """The files do not say, but their sizes do."""
    if not (folder / KEY_FILE).is_file() or not (folder / VECTOR_FILE).is_file():
        raise HotrowError(f"{folder}: found no table, expected {KEY_FILE} and {VECTOR_FILE} in it")
    key_bytes, vector_bytes = ((folder / name).stat().st_size for name in (KEY_FILE, VECTOR_FILE))
    return min(max(round(2 * vector_bytes / max(key_bytes, 1)), 1), MAX_WIDTH)


@dataclass(frozen=True)
class StoredTable:
    keys: Keys
    """Each once, in the file's order, and then those of the updates."""
    version: int
    """Of its update log, or 0."""
    _places: NDArray[np.intp]
    """Of each key's row: in the file, or past its end in the updates."""
    _file_keys: Keys
    _file: Rows
    _updated: Rows

    @classmethod
    def open(cls, folder: Path, width: int | None = None) -> Self:
        width = width or _width_of(folder)
        keys, rows = map_table(folder, width)
        log = TableLog(folder, width)
        updates = log.merged()
        everything, deleted = np.concatenate([keys, updates.keys]), updates.deleted
        if log.has_32_bit_keys and keys.max() >= 2**31:  # The log's are signed, and these are not.
            everything, deleted = everything % 2**32, deleted % 2**32
        places = last_places(everything)
        places = places[~np.isin(everything[places], deleted)]
        return cls(everything[places], log.version, places, keys, rows, updates.vectors)

    @property
    def width(self) -> int:
        return int(self._file.shape[1])

    def rows(self, positions: slice | NDArray[np.intp]) -> Rows:
        """Of `keys[positions]`."""
        places, end = self._places[positions], len(self._file)
        rows = np.array(self._file[places.clip(max=end - 1)])
        rows[places >= end] = self._updated[places[places >= end] - end]
        return rows

    def chunks(self) -> Iterator[tuple[Keys, Rows]]:
        for part in chunk_slices(len(self.keys), self.width):
            yield self.keys[part], self.rows(part)

    def describe(self) -> str:
        sizes = f"{len(self.keys):,} rows x {self.width}, {len(self.keys) * self.width * 4:,} bytes"
        lines, low, high, unusable = [sizes], np.inf, -np.inf, 0
        for _, rows in self.chunks():
            finite = np.isfinite(rows)
            unusable += rows.size - int(finite.sum())
            low = min(low, rows.min(where=finite, initial=np.inf))
            high = max(high, rows.max(where=finite, initial=-np.inf))
        if len(self.keys):
            lines.append(f"keys from {self.keys.min()} to {self.keys.max()}")
            lines.append(f"values from {low:.7g} to {high:.7g}")
        lines += [f"{unusable:,} values are NaN or infinite"] * bool(unusable)
        repeats = len(self._file_keys) - len(np.unique(self._file_keys))
        lines += [f"{repeats:,} keys repeat an earlier one"] * bool(repeats)
        lines += [f"updated to version {self.version}"] * bool(self.version)
        return "\n  ".join(lines)


@dataclass(frozen=True)
class Difference:
    upserts: NDArray[np.intp]
    """Positions in the new table."""
    added: int
    deleted: Keys

    @classmethod
    def between(cls, old: StoredTable, new: StoredTable) -> Self:
        """Rows are compared bit for bit, so that applying the difference gives `new` exactly."""
        if old.width != new.width:
            raise HotrowError(f"found tables of widths {old.width} and {new.width}, expected one")
        _, in_old, in_new = np.intersect1d(old.keys, new.keys, True, return_indices=True)
        order = np.argsort(in_new)  # Read the new file front to back.
        in_old, in_new = in_old[order], in_new[order]
        differs = np.ones(len(new.keys), bool)
        for part in chunk_slices(len(in_new), new.width):
            before, after = old.rows(in_old[part]), new.rows(in_new[part])
            differs[in_new[part]] = (before.view(np.uint32) != after.view(np.uint32)).any(axis=1)
        return cls(
            np.flatnonzero(differs), len(new.keys) - len(in_new), np.delete(old.keys, in_old)
        )
