"""Looks up the rows that a bundle serves, or would serve after a release, without loading them."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from hotrow.bundle.bundle import Bundle
from hotrow.bundle.delta import Delta
from hotrow.bundle.file_names import CONFIG
from hotrow.bundle.narrow_rows import as_storage, encode_rows
from hotrow.graph_surgery.ir.interpreter import pool_rows
from hotrow.graph_surgery.ir.lookup_nodes import Lookup
from hotrow.plugin import _native
from hotrow.plugin.lookup.bags import Bags
from hotrow.plugin.updates.log import Keys, Rows, TableLog, signed_keys
from hotrow.serving.verify.mapped_tables import MappedTable, RowReader


class _Changes:
    """Upserts and deletions, sorted so that they can be searched."""

    def __init__(self, keys: Keys, deleted: Keys, rows: RowReader) -> None:
        self._order = np.argsort(keys, kind="stable")
        self._keys, self._deleted, self._rows = keys[self._order], np.sort(deleted), rows

    @staticmethod
    def _last_of(wanted: Keys, keys: Keys) -> tuple[NDArray[np.bool_], NDArray[np.intp]]:
        """Which keys are there, and where each of those occurs last."""
        last = np.searchsorted(keys, wanted, side="right") - 1
        is_found = last >= 0
        is_found[is_found] = keys[last[is_found]] == wanted[is_found]
        return is_found, last[is_found]

    def apply(self, keys: Keys, rows: Rows, is_present: NDArray[np.bool_]) -> None:
        is_present[self._last_of(keys, self._deleted)[0]] = False
        is_upserted, positions = self._last_of(keys, self._keys)
        rows[is_upserted] = self._rows(self._order[positions])
        is_present[is_upserted] = True


class _ReleasedTable:
    def __init__(self, bundle: Bundle, table_id: int) -> None:
        self._config = _native.find_table(
            str(bundle.folder / CONFIG), bundle.manifest.model, table_id
        )
        self._files = MappedTable(bundle, table_id)
        logged = TableLog(bundle.table_folder(table_id), self._config.width).replay()
        self._logged = _Changes(logged.keys, logged.deleted, logged.rows)

    def _as_stored(self, keys: Keys) -> Keys:
        return signed_keys(keys) if self._config.keys_are_32_bit else keys

    def changes_of(self, delta: Delta) -> _Changes:
        keys, deleted = self._as_stored(delta.keys), self._as_stored(delta.deleted)
        return _Changes(keys, deleted, delta.vectors.__getitem__)

    def rows(self, keys: Keys, pending: _Changes | None) -> Rows:
        flat = self._as_stored(keys.ravel())
        rows, is_present = self._files.rows(flat), self._files.has(flat)
        if self._config.keys_are_32_bit:  # The files may hold the keys' unsigned form.
            is_unsigned = ~is_present & self._files.has(flat % 2**32)
            rows[is_unsigned] = self._files.rows(flat[is_unsigned] % 2**32)
            is_present |= is_unsigned
        for changes in filter(None, (self._logged, pending)):
            changes.apply(flat, rows, is_present)
        rows[is_present] = self.rounded(rows[is_present])
        rows[~is_present] = self._config.default_value
        return rows.reshape(*keys.shape, self._config.width)

    def rounded(self, rows: Rows) -> Rows:
        return encode_rows(rows, as_storage(self._config.storage))[:]


class ReleasedRows:
    """`before` and `after` are the `lookup_rows` functions of an `Interpreter`."""

    def __init__(self, bundle: Bundle, deltas: Mapping[str, Delta]) -> None:
        self._names = [table.name for table in bundle.manifest.tables]
        self._bundle, self._deltas = bundle, deltas
        self._opened: dict[int, tuple[_ReleasedTable, _Changes | None]] = {}

    def _open(self, table_id: int) -> tuple[_ReleasedTable, _Changes | None]:
        if table_id not in self._opened:
            table = _ReleasedTable(self._bundle, table_id)
            delta = self._deltas.get(self._names[table_id])
            self._opened[table_id] = table, table.changes_of(delta) if delta else None
        return self._opened[table_id]

    def before(self, lookup: Lookup, keys: Keys, bags: Bags | None) -> Rows:
        rows = self._open(lookup.table_id)[0].rows(keys, None)
        return rows if bags is None else pool_rows(rows, bags, lookup.combiner)

    def after(self, lookup: Lookup, keys: Keys, bags: Bags | None) -> Rows:
        table, pending = self._open(lookup.table_id)
        rows = table.rows(keys, pending)
        return rows if bags is None else pool_rows(rows, bags, lookup.combiner)

    def share_differing(self, name: str, keys: Keys, rows: Rows) -> float:
        """The share of these rows that the table will not have after the release."""
        table, pending = self._open(self._names.index(name))
        return float((table.rows(keys, pending) != table.rounded(rows)).any(axis=1).mean())
