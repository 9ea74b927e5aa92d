"""Building the delta that returns a table to an earlier version."""

import numpy as np

from hotrow.bundle.delta import Delta
from hotrow.bundle.table_files import KEY_FILE, chunk_slices, map_table
from hotrow.common.errors import HotrowError
from hotrow.plugin.updates.log import Keys, TableLog, last_positions, signed_keys

_FLOATS_PER_KEY = 2


def delta_back_to(version: int, log: TableLog, keys_are_32_bit: bool) -> Delta:
    """Each key that changed after `version` gets its row of that time, or is deleted."""
    if version != 0 and version not in (record.version for record in log.records):
        kept = f" or {log.records[0].version} to {log.version}" if log.records else ""
        raise HotrowError(f"{log.folder} has no version {version}; choose 0{kept}")
    earlier, later = log.replay(until=version), log.replay(after=version)
    changed = np.concatenate([later.keys, later.deleted])
    from_log = np.flatnonzero(np.isin(earlier.keys, changed))
    never_logged = np.setdiff1d(changed, np.concatenate([earlier.keys, earlier.deleted]))
    from_files = _read_from_files(never_logged, log, keys_are_32_bit)
    keys = np.concatenate([earlier.keys[from_log], from_files.keys])
    rows = np.concatenate([earlier.rows(from_log), from_files.vectors])
    return Delta(keys, rows, np.setdiff1d(changed, keys))


def _read_from_files(wanted: Keys, log: TableLog, keys_are_32_bit: bool) -> Delta:
    """The rows that the table's files have for any of the wanted keys."""
    if wanted.size == 0:
        return Delta.of([], np.empty((0, log.width)))
    if not (log.folder / KEY_FILE).exists():
        raise HotrowError(
            f"{log.folder}: cannot roll key {wanted[0]} back, as the table has no files and the "
            "log has no earlier row for it"
        )
    keys, vectors = map_table(log.folder, log.width)

    def as_logged(file_keys: Keys) -> Keys:
        return signed_keys(file_keys) if keys_are_32_bit else file_keys

    found = [
        chunk.start + np.flatnonzero(np.isin(as_logged(keys[chunk]), wanted))
        for chunk in chunk_slices(len(keys), _FLOATS_PER_KEY)
    ]
    rows = np.concatenate(found)
    rows = rows[last_positions(as_logged(keys[rows]))]
    return Delta.of(as_logged(keys[rows]), vectors[rows])
