"""Updating a table that servers may have loaded."""

import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from hotrow.bundle.delta import Delta, DeltaBase
from hotrow.bundle.table_files import count_rows
from hotrow.common.errors import HotrowError
from hotrow.plugin import _native
from hotrow.plugin.updates.log import TableLog, check_32_bit, key_note, signed_keys
from hotrow.plugin.updates.rollback import delta_back_to
from hotrow.plugin.updates.servers import Servers, Status
from hotrow.plugin.updates.writer import LogWriter, writing

Note = dict[str, Any]

# Longer than a server takes to notice a new folder and post its status on it.
_NOTICE_SECONDS = 0.3
_DEFAULT_REFUSAL = "a server has loaded this model with the frozen tables of an earlier version"


def as_logged(config: _native.TableConfig, delta: Delta) -> Delta:
    """Return a delta in the form in which the log stores it.

    It refuses rows that would give wrong scores, and rows that would keep the table from loading.
    """
    if delta.vectors.shape[1] != config.width:
        raise HotrowError(f"the rows have width {delta.vectors.shape[1]}, expected {config.width}")
    _native.check_rows(config, delta.keys, delta.vectors)
    if not config.keys_are_32_bit:
        return delta
    check_32_bit(np.concatenate([delta.keys, delta.deleted]))
    return Delta.of(signed_keys(delta.keys), delta.vectors, signed_keys(delta.deleted))


def check_base(base: DeltaBase, current: str, target: str) -> None:
    """Fail unless a trained delta suits `target`, which is at the snapshot `current`."""
    # Applying the same delta twice is harmless, and is how a failed command is retried.
    if current not in (base.base, base.result):
        raise HotrowError(
            f"the delta was trained from snapshot {base.base} of its table, but {target} is at "
            f"snapshot {current}. Nothing was changed. Apply any deltas in between first, or load "
            "the new bundle whole; --force applies it anyway"
        )


def _reason_prefix(folder: Path) -> str:
    status = folder.stat()
    return f"hotrow-refusal-{status.st_dev}-{status.st_ino}-"


@contextmanager
def refusing_updates(folder: Path, reason: str) -> Iterator[None]:
    """Make updates to a table's folder fail with `reason` until the block or the process ends.

    The refusal is a lock on the folder, which needs no write access. The reason is in a temporary
    file, so an update from another user or container gives a general one instead.
    """
    lock = _native.StatusLock(str(folder))
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", prefix=_reason_prefix(folder)) as file:
        file.write(reason)
        file.flush()
        lock.post_refusal()
        try:
            yield
        finally:
            lock.withdraw()


def check_not_refused(folder: Path, reason: str = _DEFAULT_REFUSAL) -> None:
    """Fail while any process holds `refusing_updates` for this folder.

    `reason` is for one that has given none.
    """
    if not _native.has_refusal(str(folder)):
        return
    with suppress(OSError):
        files = Path(tempfile.gettempdir()).glob(f"{_reason_prefix(folder)}*")
        # A killed server leaves its file behind, so the newest is the one that counts.
        if own := [path for path in files if path.lstat().st_uid == os.geteuid()]:
            reason = max(own, key=os.path.getmtime).read_text(encoding="utf-8")
    raise HotrowError(f"{folder}: {reason.rstrip('.')}. Nothing was changed")


class LiveTable:
    """`timeout` is how many seconds to wait for running servers."""

    def __init__(self, config: _native.TableConfig, timeout: float = 30) -> None:
        self.config = config
        if not config.is_tiered:
            count_rows(Path(config.folder), config.width)  # Checks that the files are there.
        self.log = TableLog(config.folder, config.width)
        self._servers = Servers(self.log.folder, timeout)

    def update(
        self, delta: Delta, source: str, force: bool = False, base: DeltaBase | None = None
    ) -> int:
        """Log a delta, and return its version.

        Unless it is forced, the servers must be able to take it and the table must be its `base`.
        """
        logged = as_logged(self.config, delta)
        with self._writing() as writer:
            return writer.append(logged, self.check(logged, source, force, base))

    def roll_back(self, version: int, force: bool = False) -> int:
        """Log a new version that is equal to an earlier one, and return the new one's number."""
        with self._writing() as writer:
            return writer.append(*self.check_rollback(version, f"rollback to {version}", force))

    def check(self, logged: Delta, source: str, force: bool, base: DeltaBase | None = None) -> Note:
        """Under the log's lock, fail unless the delta may be logged next, and return its note."""
        note: Note = {"source": source, **key_note(self.config)}
        if base is not None:
            if not force:
                check_base(base, self.log.snapshot(), str(self.log.folder))
            note["snapshot"] = base.result
        if force:
            self._servers.wait_for_rewind_to_be_noticed(self.log.version)
        else:
            self._check_servers_can_take(logged)
        return note

    def check_rollback(self, version: int, source: str, force: bool) -> tuple[Delta, Note]:
        delta = delta_back_to(version, self.log, self.config.keys_are_32_bit)
        return delta, self.check(delta, source, force) | {"snapshot": self.log.snapshot(version)}

    def compact(self, keep: int) -> None:
        with writing(self.log) as writer:
            writer.compact(keep)

    def servers(self) -> list[Status]:
        return self._servers.statuses()

    def wait_for_at_least(self, version: int) -> None:
        self._servers.wait_for_at_least(version)

    def wait_until_served(self, version: int) -> bool:
        """Wait until every running server serves `version`, and return whether there is any."""
        try:
            self._servers.wait_for_at_least(version)
        except HotrowError as error:
            raise HotrowError(f"version {version} is safe in the log, but {error}") from None
        return bool(self.servers())

    @contextmanager
    def _writing(self) -> Iterator[LogWriter]:
        if not self.log.folder.exists():  # A tiered table need not have a folder yet.
            self.log.folder.mkdir(parents=True, exist_ok=True)
            time.sleep(_NOTICE_SECONDS)
        with writing(self.log) as writer:
            check_not_refused(self.log.folder)
            yield writer

    def _has_ample_room(self, server: Status, keys: int) -> bool:
        """Whether the keys fit even if every key that the server has yet to apply is a new one."""
        if server.obstacle or server.version > self.log.version:
            return False
        for record in reversed(self.log.records):
            if record.version <= server.version:
                break
            keys += record.upserts
        return keys <= server.room

    def _check_servers_can_take(self, delta: Delta) -> None:
        keys = np.concatenate([delta.keys, delta.deleted])
        if all(self._has_ample_room(server, len(keys)) for server in self.servers()):
            return
        try:
            self._servers.wait_for_exactly(self.log.version)
        except HotrowError as error:
            raise HotrowError(
                f"the log is at version {self.log.version}, but {error}. Nothing was changed; "
                "--force logs the update anyway"
            ) from None
        room = min((server.room for server in self.servers()), default=None)
        if room is None or self.config.is_tiered or len(keys) <= room:
            return
        if (changed := len(np.unique(keys))) > room:
            raise HotrowError(
                f"table {self.config.name}: the delta changes {changed:,} keys, but a running "
                f"server has only {room:,} spare rows. Nothing was changed. Split the "
                "delta, or pass --force, which makes the server reload the table; "
                "spare_rows_per_table sets the room"
            )
