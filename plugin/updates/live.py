"""Updating a table that servers may be running."""

import itertools
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from hotrow.bundle.delta import Delta
from hotrow.bundle.table_files import KEY_FILE, chunk_slices, map_table
from hotrow.common.errors import HotrowError
from hotrow.plugin import _native
from hotrow.plugin.updates.log import (
    Keys,
    TableLog,
    check_32_bit,
    key_note,
    last_places,
    signed_keys,
)
from hotrow.plugin.updates.writer import writing

_POLL_SECONDS, _NOTICE_SECONDS = 0.002, 0.3
_OBSTACLES = {
    "no room": "has too few spare rows for the next; reload the model, which makes room",
    "shared": "shares this table with another version of the model; it goes on when one unloads",
    "bad log": "cannot follow the log; its own output says why",
    "": "did not go on in time; one of its processes may be stopped",
}


def as_logged(config: _native.TableConfig, delta: Delta) -> Delta:
    """Refuses what the table could not load, which in the log would stop every later start."""
    if delta.vectors.shape[1] != config.width:
        raise HotrowError(f"found rows of width {delta.vectors.shape[1]}, expected {config.width}")
    _native.check_rows(config, delta.keys, delta.vectors)
    if not config.keys_are_32_bit:
        return delta
    check_32_bit(np.concatenate([delta.keys, delta.deleted]))
    return Delta.of(signed_keys(delta.keys), delta.vectors, signed_keys(delta.deleted))


class LiveTable:
    """`patience` is how many seconds to wait for running servers."""

    def __init__(self, config: _native.TableConfig, patience: float = 30) -> None:
        self._config, self._patience = config, patience
        if not config.is_tiered:
            map_table(Path(config.folder), config.width)
        self.log = TableLog(config.folder, config.width)

    def update(self, delta: Delta, source: str, force: bool = False) -> int:
        """Log a delta, and return its version. Unless forced, only if the servers have room."""
        logged = as_logged(self._config, delta)
        return self._append(lambda: logged, source, force)

    def roll_back(self, version: int, force: bool = False) -> int:
        """Log a new version that is equal to an earlier one."""
        return self._append(lambda: self._undoing(version), f"rollback to {version}", force)

    def compact(self, keep: int) -> None:
        with writing(self.log) as writer:
            writer.compact(keep)

    def servers(self) -> list[_native.FollowerStatus]:
        return _native.read_statuses(self._config.folder)

    def wait_until_served(self, version: int) -> bool:
        """Returns whether any server is running."""
        deadline = time.monotonic() + self._patience
        while behind := [server for server in self.servers() if server.version < version]:
            stuck = all(server.obstacle in ("no room", "bad log") for server in behind)
            if stuck or time.monotonic() > deadline:
                raise HotrowError(
                    f"version {version} is safe in the log, but a running server is at version "
                    f"{behind[0].version}, and {_OBSTACLES[behind[0].obstacle]}"
                )
            time.sleep(_POLL_SECONDS)
        return bool(self.servers())

    def _append(self, make_delta: Callable[[], Delta], source: str, force: bool) -> int:
        if not self.log.folder.exists():  # A tiered table need not have one.
            self.log.folder.mkdir(parents=True, exist_ok=True)
            time.sleep(_NOTICE_SECONDS)  # For servers to post their status on it.
        with writing(self.log) as writer:
            delta = make_delta()
            if not force:
                self._check_room(delta)
            return writer.append(delta, {"source": source} | key_note(self._config))

    def _has_ample_room(self, server: _native.FollowerStatus, keys: int) -> bool:
        """Even if every key that it has yet to apply is a new one."""
        unapplied = itertools.takewhile(
            lambda r: r.version > server.version, reversed(self.log.records)
        )
        return not server.obstacle and keys + sum(r.upserts for r in unapplied) <= server.room

    def _check_room(self, delta: Delta) -> None:
        keys = np.concatenate([delta.keys, delta.deleted])
        if all(self._has_ample_room(server, len(keys)) for server in self.servers()):
            return
        try:
            self.wait_until_served(self.log.version)
        except HotrowError as error:
            raise HotrowError(f"{error}. Nothing was changed; --force logs it anyway") from None
        room = min((server.room for server in self.servers()), default=None)
        if room is None or self._config.is_tiered or len(keys) <= room:
            return
        if (changed := len(np.unique(keys))) > room:
            raise HotrowError(
                f"table {self._config.name}: found {changed:,} keys to change, expected at most "
                f"{room:,}, the spare rows of a running server. Nothing was changed. Split the "
                "delta, or log it with --force and reload the model; spare_rows_per_table sets "
                "the room"
            )

    def _undoing(self, version: int) -> Delta:
        log = self.log
        if version != 0 and version not in (record.version for record in log.records):
            kept = f" or {log.records[0].version} to {log.version}" if log.records else ""
            raise HotrowError(f"{log.folder}: found no version {version}, expected 0{kept}")
        since = log.net([record for record in log.records if record.version > version])
        changed, then = np.concatenate([since.keys, since.deleted]), log.merged(version)
        logged = np.isin(then.keys, changed)
        original = self._read_files(
            np.setdiff1d(changed, np.concatenate([then.keys, then.deleted]))
        )
        keys = np.concatenate([then.keys[logged], original.keys])
        rows = np.concatenate([then.vectors[logged], original.vectors])
        return Delta(keys, rows, np.setdiff1d(changed, keys))

    def _read_files(self, wanted: Keys) -> Delta:
        """The rows that the table's files have for any of these keys."""
        folder, width = self.log.folder, self._config.width
        if wanted.size == 0:
            return Delta.of([], np.empty((0, width)))
        if not (folder / KEY_FILE).exists():
            raise HotrowError(
                f"{folder}: cannot roll key {wanted[0]} back, as the table has no files and the "
                "log has no earlier row for it"
            )
        keys, vectors = map_table(folder, width)
        spell = signed_keys if self._config.keys_are_32_bit else np.asarray
        rows = np.concatenate(
            [
                chunk.start + np.flatnonzero(np.isin(spell(keys[chunk]), wanted))
                for chunk in chunk_slices(len(keys), 2)
            ]
        )
        rows = rows[last_places(spell(keys[rows]))]
        return Delta.of(spell(keys[rows]), vectors[rows])
