"""Looks rows up in a bundle's memory-mapped table files, without loading or indexing them.

A runtime copies each table into memory, which a machine that only converts may not have. This is
much slower for each lookup, but takes no memory, and shares no code with the native lookup.
"""

import functools
from collections.abc import Callable, Mapping

import numpy as np
from numpy.typing import NDArray

from hotrow.bundle.bundle import Bundle
from hotrow.bundle.narrow_rows import encode_rows, storage_of
from hotrow.bundle.table_files import map_table, release_pages
from hotrow.common.errors import HotrowError
from hotrow.graph_surgery.ir.interpreter import pool_rows
from hotrow.graph_surgery.ir.lookup_nodes import Lookup
from hotrow.plugin.lookup.bags import Bags

RowReader = Callable[[NDArray[np.int64]], NDArray[np.float32]]
"""Reads a table's rows by their numbers."""
_ABSENT = -1
_KEYS_PER_SCAN = 1 << 20


class MappedTable:
    def __init__(self, bundle: Bundle, table_id: int, source_rows: RowReader | None = None) -> None:
        record = bundle.manifest.tables[table_id]
        self._name, self._source_rows = record.name, source_rows
        self._keys, self._vectors = map_table(bundle.table_folder(table_id), record.width)
        self._default = np.float32(record.default_value)
        self._known_positions: dict[int, int] = {}

    @functools.cached_property
    def _keys_are_row_numbers(self) -> bool:
        for first in range(0, len(self._keys), _KEYS_PER_SCAN):
            keys = self._keys[first : first + _KEYS_PER_SCAN]
            if not np.array_equal(keys, np.arange(first, first + len(keys))):
                return False
            release_pages(keys)
        return True

    def _scan_for(self, wanted: NDArray[np.int64]) -> None:
        """Find the sorted keys `wanted`. If the file repeats a key, its last row counts."""
        self._known_positions |= dict.fromkeys(wanted.tolist(), _ABSENT)
        for first in range(0, len(self._keys), _KEYS_PER_SCAN):
            keys = self._keys[first : first + _KEYS_PER_SCAN]
            nearest = wanted[np.searchsorted(wanted, keys).clip(max=len(wanted) - 1)]
            for position in np.flatnonzero(nearest == keys).tolist():
                self._known_positions[int(keys[position])] = first + position

    def _positions(self, keys: NDArray[np.int64]) -> NDArray[np.int64]:
        if self._keys_are_row_numbers:
            return np.where((keys >= 0) & (keys < len(self._keys)), keys, _ABSENT)
        key_list = keys.ravel().tolist()
        if unknown := set(key_list) - self._known_positions.keys():
            self._scan_for(np.array(sorted(unknown), np.int64))
        positions = [self._known_positions[key] for key in key_list]
        return np.array(positions, np.int64).reshape(keys.shape)

    def has(self, keys: NDArray[np.int64]) -> NDArray[np.bool_]:
        return np.asarray(self._positions(keys) != _ABSENT)

    def rows(self, keys: NDArray[np.int64]) -> NDArray[np.float32]:
        positions = self._positions(keys)
        present = positions.clip(0)
        rows = self._vectors[present]
        if self._source_rows:
            stored, rows = rows, self._source_rows(present)
            rounded = encode_rows(rows.reshape(-1, rows.shape[-1]), storage_of(self._vectors))[:]
            if not np.array_equal(stored, rounded.reshape(stored.shape), equal_nan=True):
                raise HotrowError(f"table {self._name}: its rows are not the source's, rounded")
        return np.where(positions[..., None] == _ABSENT, self._default, rows)


class MappedTables:
    """This is the `lookup_rows` function of an `Interpreter`. It ignores update logs.

    The tables whose ids are in `source_rows` give those rows, once they are seen to round to the
    stored ones. A graph can then be checked as strictly as if nothing had been rounded.
    """

    def __init__(self, bundle: Bundle, source_rows: Mapping[int, RowReader] | None = None) -> None:
        ids = range(len(bundle.manifest.tables))
        self._tables = [MappedTable(bundle, i, (source_rows or {}).get(i)) for i in ids]

    def __call__(
        self, lookup: Lookup, keys: NDArray[np.int64], bags: Bags | None
    ) -> NDArray[np.float32]:
        rows = self._tables[lookup.table_id].rows(keys)
        return rows if bags is None else pool_rows(rows, bags, lookup.combiner)
