"""Appending to a table's log, and compacting it. A kill at any step leaves a log that opens."""

import fcntl
import json
import os
import secrets
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any

import numpy as np

from hotrow.bundle.delta import Delta
from hotrow.bundle.table_files import LOG_DRAFT_FILE, LOG_FILE
from hotrow.common.errors import HotrowError
from hotrow.plugin import _native
from hotrow.plugin.updates.log import Keys, Rows, TableLog

FORMAT_VERSION = 1
# plugin/core/updates/update_log.cpp reads these. The first is followed by its checksum, and the
# second follows "DLTA" and its checksum.
_FILE_HEADER = struct.Struct("<7sBIIQ4x")
_RECORD_HEADER = struct.Struct("<QQQIII4x")
_FILE_HEADER_BYTES, _RECORD_HEADER_BYTES = _FILE_HEADER.size + 4, _RECORD_HEADER.size + 8
_ALIGNMENT = 8


def _as_bytes(data: Any) -> Any:
    return np.frombuffer(data.ravel() if isinstance(data, np.ndarray) else data, np.uint8)


def _checksum(data: bytes) -> bytes:
    return struct.pack("<I", _native.crc32c(_as_bytes(data), 0))


def _write(descriptor: int, offset: int, data: Any) -> int:
    """Returns the offset after it."""
    left = _as_bytes(data)
    while left.size:
        written = os.pwrite(descriptor, left, offset)
        left, offset = left[written:], offset + written
    return offset


def _write_record(
    descriptor: int,
    start: int,
    version: int,
    note: dict[str, Any],
    keys: Keys,
    deleted: Keys,
    row_chunks: Iterable[Rows],
) -> int:
    """The header goes last, once the rest is on the disk, so no server applies what a full disk
    could still take back. Returns the record's end; the caller makes the header durable."""
    text = json.dumps({"time": datetime.now(UTC).isoformat(timespec="seconds")} | note).encode()
    text += b" " * (-len(text) % _ALIGNMENT)
    offset = _write(descriptor, start, bytes(_RECORD_HEADER_BYTES))
    checksums = []
    for parts in ((text, keys, deleted), row_chunks):
        checksum = 0
        for part in map(_as_bytes, parts):
            checksum = _native.crc32c(part, checksum)
            offset = _write(descriptor, offset, part)
        checksums.append(checksum)
    end = _write(descriptor, offset, bytes(-offset % _ALIGNMENT))
    os.fsync(descriptor)
    fields = _RECORD_HEADER.pack(version, len(keys), len(deleted), len(text), *checksums)
    _write(descriptor, start, b"DLTA" + _checksum(fields) + fields)
    return end


class LogWriter:
    """The right to change a log, which one process has at a time. Get it from `writing`."""

    def __init__(self, log: TableLog, folder_descriptor: int) -> None:
        self._log, self._folder = log, folder_descriptor
        self._path = log.folder / LOG_FILE

    def append(self, delta: Delta, note: dict[str, Any]) -> int:
        """Returns the new version, once it would survive a power cut."""
        if not self._path.exists():
            with self._replacing(secrets.randbits(64)):
                pass
        records, version = self._log.records, self._log.version + 1
        start = records[-1].end if records else _FILE_HEADER_BYTES
        descriptor = os.open(self._path, os.O_WRONLY)
        try:
            try:
                os.ftruncate(descriptor, start)  # Drops a torn tail.
                _write_record(
                    descriptor, start, version, note, delta.keys, delta.deleted, [delta.vectors]
                )
            except OSError as error:
                os.ftruncate(descriptor, start)
                raise self._unchanged(error) from None
            try:
                os.fsync(descriptor)
            except OSError as error:
                raise HotrowError(
                    f"{self._path}: cannot write: {error.strerror}. Version {version} is in the "
                    "log, but may not survive a power cut; repeating the update is harmless"
                ) from None
        finally:
            os.close(descriptor)
        return version

    def compact(self, keep: int) -> None:
        """Merge all but the last `keep` versions into one. The table's files are not touched."""
        log = self._log
        count = len(log.records) - keep
        if count < 2:
            return
        net, kept = log.net(log.records[:count]), log.records[count:]
        note: dict[str, Any] = {"source": "compaction"}
        if log.has_32_bit_keys:
            note["key_bits"] = 32
        if offsets := log.offsets():
            note["offsets"] = offsets
        with self._replacing(log.lineage) as descriptor:
            version = log.records[count - 1].version
            end = _write_record(
                descriptor,
                _FILE_HEADER_BYTES,
                version,
                note,
                net.keys,
                net.deleted,
                net.row_chunks(),
            )
            if kept:
                _write(descriptor, end, log.raw(kept[0].start, kept[-1].end))

    @contextmanager
    def _replacing(self, lineage: int) -> Iterator[int]:
        """Yields a new log to add records to. A killed writer's draft is removed by the next."""
        draft = self._path.with_name(LOG_DRAFT_FILE)
        fingerprint = _native.fingerprint_files(str(self._log.folder))
        header = _FILE_HEADER.pack(
            b"HOTROWU", FORMAT_VERSION, self._log.width, fingerprint, lineage
        )
        try:
            draft.unlink(missing_ok=True)
            with draft.open("xb", buffering=0) as file:
                _write(file.fileno(), 0, header + _checksum(header))
                yield file.fileno()
                os.fsync(file.fileno())
            draft.replace(self._path)
            os.fsync(self._folder)
        except OSError as error:
            draft.unlink(missing_ok=True)
            raise self._unchanged(error) from None

    def _unchanged(self, error: OSError) -> HotrowError:
        return HotrowError(
            f"{self._path}: cannot write: {error.strerror}. "
            f"The table stays at version {self._log.version}"
        )


@contextmanager
def writing(log: TableLog) -> Iterator[LogWriter]:
    """Waits for other writers, and refreshes `log` before and after the block."""
    log.folder.mkdir(parents=True, exist_ok=True)  # A tiered table need not have one.
    descriptor = os.open(log.folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        log.refresh()
        log.check_tail()
        yield LogWriter(log, descriptor)
        log.refresh(after_own_write=True)
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)
