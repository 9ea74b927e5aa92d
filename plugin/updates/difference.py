"""The delta that turns one table into another."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from hotrow.bundle.delta import write_delta
from hotrow.bundle.table_files import chunk_slices
from hotrow.common.errors import HotrowError
from hotrow.plugin.updates.log import Keys
from hotrow.plugin.updates.stored_table import StoredTable


@dataclass(frozen=True)
class Difference:
    new: StoredTable
    upserts: NDArray[np.intp]
    """The positions in `new` of the rows that were added or changed."""
    added: int
    deleted: Keys

    @classmethod
    def between(cls, old: StoredTable, new: StoredTable) -> Self:
        """Rows are compared bit for bit, so that applying the difference gives `new` exactly."""
        if old.width != new.width:
            raise HotrowError(f"cannot compare tables of widths {old.width} and {new.width}")
        _, in_old, in_new = np.intersect1d(
            old.keys, new.keys, assume_unique=True, return_indices=True
        )
        order = np.argsort(in_new)  # This reads the new file sequentially.
        in_old, in_new = in_old[order], in_new[order]
        differs = np.ones(len(new.keys), bool)
        for part in chunk_slices(len(in_new), new.width):
            before, after = old.rows(in_old[part]), new.rows(in_new[part])
            differs[in_new[part]] = (before.view(np.uint32) != after.view(np.uint32)).any(axis=1)
        added = len(new.keys) - len(in_new)
        return cls(new, np.flatnonzero(differs), added, np.delete(old.keys, in_old))

    def write(self, folder: Path) -> None:
        """Write a delta folder. The rows may be most of a table, so they are gathered on disk."""
        folder.parent.mkdir(parents=True, exist_ok=True)
        width = self.new.width
        with tempfile.TemporaryFile(dir=folder.parent) as file:
            for part in chunk_slices(len(self.upserts), width):
                self.new.rows(self.upserts[part]).tofile(file)
            values = np.memmap(file, np.float32, "r") if len(self.upserts) else np.empty(0)
            keys = self.new.keys[self.upserts]
            write_delta(folder, keys, values.reshape(-1, width), self.deleted)
