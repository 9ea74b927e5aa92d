"""A table's own files as its last tier, and its log over a last tier that cannot be written."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from hotrow.bundle.delta import Delta
from hotrow.bundle.table_files import map_table
from hotrow.plugin.stores.tier import Answer, Layout
from hotrow.plugin.updates.log import Keys


class FileRows:
    """Answers for what Redis has evicted or lost. Only the keys, and their order, take memory."""

    def __init__(self, layout: Layout, folder: Path) -> None:
        keys, self._vectors = map_table(folder, layout.width)
        spelled = np.asarray(keys, layout.key_type)
        self._layout, self._order = layout, np.argsort(spelled, kind="stable")
        self._sorted = spelled[self._order]

    def read(self, keys: Keys) -> list[Answer]:
        spelled = keys.astype(self._layout.key_type)
        last = np.searchsorted(self._sorted, spelled, side="right") - 1
        found = np.flatnonzero(self._sorted[last] == spelled)
        return [(found, self._layout.encode_rows(self._vectors[self._order[last[found]]]))]


class Overlaid:
    """Keeps updates in memory, over a tier that is only read. The log refills it at each start."""

    def __init__(self, layout: Layout, read_below: Callable[[Keys], list[Answer]]) -> None:
        self._layout, self._read_below = layout, read_below
        self._rows: dict[bytes, bytes | None] = {}

    def read(self, keys: Keys) -> list[Answer]:
        if not self._rows:
            return self._read_below(keys)
        fields = self._layout.encode_keys(keys)
        changed = np.fromiter(map(self._rows.__contains__, fields), bool, len(fields))
        ours, theirs = np.flatnonzero(changed), np.flatnonzero(~changed)
        below = [(theirs[places], rows) for places, rows in self._read_below(keys[theirs])]
        return [*below, (ours, [self._rows[fields[place]] for place in ours])]

    def write(self, delta: Delta) -> None:
        self._rows.update(dict.fromkeys(self._layout.encode_keys(delta.deleted)))
        rows = self._layout.encode_rows(delta.vectors)
        self._rows.update(zip(self._layout.encode_keys(delta.keys), rows, strict=True))

    def read_bookmark(self) -> None:
        return None

    def write_bookmark(self, bookmark: bytes) -> None:
        """Nothing here outlives the process, so there is no place to keep."""
