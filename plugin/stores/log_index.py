"""Reading updated rows straight from the update log.

Lookups take a key's row from the log unless every tier is known to hold that update. So they never
wait for updates to be written to a database, and an update needs no database that can be written.

The index is a small log-structured merge tree. Each run is the net change of a range of versions,
sorted by key, and a run is merged with the one before it when it grows to half of its size. The
rows stay in the log and large runs go to temporary files, so the process's own memory is bounded.
"""

import tempfile
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from hotrow.bundle.delta import Delta
from hotrow.bundle.table_files import LOG_FILE
from hotrow.common.errors import HotrowError
from hotrow.plugin import _native
from hotrow.plugin.stores.files import TableFiles
from hotrow.plugin.stores.tier import LogPosition, Positions, rows_per_chunk
from hotrow.plugin.updates.log import Keys, Rows, TableLog

_MAX_KEYS_IN_MEMORY = 1 << 16
_DELETED = -1


class LogReplacedError(HotrowError):
    """The same files now have another history, so the store has to start again."""


def _move_to_disk_if_large(values: NDArray[np.int64]) -> NDArray[np.int64]:
    if len(values) <= _MAX_KEYS_IN_MEMORY:
        return values
    with tempfile.TemporaryFile() as file:
        values.tofile(file)
        return np.asarray(np.memmap(file, values.dtype, "r"))


class _Run:
    """The net change of the versions after `after`, up to the one that the log is at."""

    def __init__(self, log: TableLog, after: int) -> None:
        change = log.replay(after=after)
        self.after, self.until, self._log_rows = after, log.version, change.windows
        keys = np.concatenate([change.keys, change.deleted])
        offsets = np.concatenate([change.row_starts, np.full(len(change.deleted), _DELETED)])
        order = np.argsort(keys)
        self.keys = _move_to_disk_if_large(keys[order])
        self._offsets = _move_to_disk_if_large(offsets[order])

    def find(self, keys: Keys) -> tuple[NDArray[np.bool_], Positions, Rows]:
        """Which keys changed, the positions of those that still exist, and their rows."""
        slots = np.searchsorted(self.keys, keys).clip(max=len(self.keys) - 1)
        is_changed = self.keys[slots] == keys
        changed = np.flatnonzero(is_changed)
        offsets = self._offsets[slots[changed]]
        exists = offsets != _DELETED
        return is_changed, changed[exists], self._log_rows[offsets[exists]]


@dataclass(frozen=True)
class LogView:
    """The index at one version. It never changes, so readers need no lock."""

    position: LogPosition
    runs: tuple[_Run, ...] = ()

    def find(self, keys: Keys) -> tuple[list[tuple[Positions, Rows]], Positions]:
        """The updated rows of these keys, and the positions of the keys that have not changed."""
        found, unchanged = [], np.arange(len(keys))
        for run in reversed(self.runs):
            is_changed, positions, rows = run.find(keys[unchanged])
            found.append((unchanged[positions], rows))
            unchanged = unchanged[~is_changed]
        return found, unchanged


class LogIndex:
    def __init__(self, config: _native.TableConfig, files: TableFiles | None) -> None:
        self._folder, self._width, self._files = Path(config.folder), config.width, files
        self._lock = threading.Lock()
        self._inode = self._log_status()[0]
        self._foreign_inode: int | None = None
        self._log = TableLog(self._folder, self._width)
        self._log_id = self._identify()
        self.view = self._build_view(required_version=0, runs=())

    def refresh(self) -> LogView:
        """Index the versions that have been logged since the last call."""
        with self._lock:
            self._refresh()
            return self.view

    def set_required_version(self, version: int) -> None:
        """Index only the changes after `version`, because every tier holds those up to it."""
        if version == self.view.position.required_version:
            return
        with self._lock:
            self._refresh()
            is_narrower = version > self.view.position.required_version
            self.view = self._build_view(version, self.view.runs if is_narrower else ())

    def changes_after(self, version: int) -> tuple[Iterator[Delta], LogPosition]:
        """The net change since `version`, in chunks, and the position that it leads to."""
        with self._lock:
            self._refresh()
            change = self._log.replay(after=version)
            return change.chunks(rows_per_chunk(self._width)), self.view.position

    def _refresh(self) -> None:
        runs, position = self.view.runs, self.view.position
        inode, size = self._log_status()
        if inode == self._inode:
            self._read_new_versions(size)
        elif inode != self._foreign_inode and self._reopen(inode):
            runs = ()  # They would keep the file from before a compaction on the disk.
        is_current = (self._log.version, self._log_id) == (position.version, position.log_id)
        if not is_current or runs != self.view.runs:
            self.view = self._build_view(position.required_version, runs)

    def _build_view(self, required_version: int, runs: tuple[_Run, ...]) -> LogView:
        log = self._log
        kept = [run for run in runs if run.until > required_version]
        indexed_version = kept[-1].until if kept else required_version
        if indexed_version < log.version:
            newest = _Run(log, indexed_version)
            after, size = newest.after, len(newest.keys)
            while kept and 2 * size >= len(kept[-1].keys):
                older = kept.pop()
                after, size = older.after, size + len(older.keys)
            if after != newest.after:
                newest = _Run(log, max(after, required_version))
            if len(newest.keys):
                kept.append(newest)
        position = LogPosition(self._log_id, log.lineage, log.version, required_version)
        return LogView(position, tuple(kept))

    def _log_status(self) -> tuple[int, int]:
        """The inode and the size of the file at the log's path, or zeros."""
        try:
            status = (self._folder / LOG_FILE).stat()
        except FileNotFoundError:
            return 0, 0
        return status.st_ino, status.st_size

    def _identify(self) -> str:
        """A copy of the folder has the same lineage, but may get other updates from then on."""
        return f"{self._log.lineage:x}-{self._folder.stat().st_ino:x}" if self._log.lineage else ""

    def _read_new_versions(self, size: int) -> None:
        log = self._log
        if not log.lineage and not size:
            return
        if log.records and size < log.records[-1].end:
            raise self._replaced()
        log.refresh()
        self._check_continues(log)
        self._log_id = self._log_id or self._identify()

    def _reopen(self, inode: int) -> bool:
        """Switch to a new file at the log's path, unless it belongs to a new version's files."""
        if self._files and self._files.are_replaced():
            self._foreign_inode = inode
            return False
        log = TableLog(self._folder, self._width)
        self._check_continues(log)
        self._log, self._inode = log, inode
        self._log_id = self._log_id or self._identify()
        return True

    def _check_continues(self, log: TableLog) -> None:
        known = self.view.position
        if known.lineage and (log.lineage != known.lineage or log.version < known.version):
            raise self._replaced()

    def _replaced(self) -> LogReplacedError:
        return LogReplacedError(f"{self._folder / LOG_FILE} has been replaced; reload the model")
