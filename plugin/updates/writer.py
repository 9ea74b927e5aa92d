"""Appending to a table's log, and compacting it. A kill at any step leaves a log that opens.

plugin/core/updates/update_log.h explains why.
"""

import fcntl
import json
import os
import secrets
import stat
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotrow.bundle.delta import Delta
from hotrow.bundle.integrity import table_identity
from hotrow.bundle.table_files import LOG_DRAFT_FILE, LOG_FILE, chunk_slices, rows_path
from hotrow.common.atomic import set_permissions
from hotrow.common.errors import HotrowError, warn
from hotrow.plugin import _native
from hotrow.plugin.updates.log import Keys, Rows, TableLog

FORMAT_VERSION = 2
# These match the structs in plugin/core/updates/update_log.cpp. A checksum follows the file
# header's fields, and "DLTA" and a checksum precede a record header's.
_FILE_HEADER = struct.Struct("<7sBIIQI")
_RECORD_HEADER = struct.Struct("<QQQIII4x")
_FILE_HEADER_BYTES, _RECORD_HEADER_BYTES = _FILE_HEADER.size + 4, _RECORD_HEADER.size + 8
_ALIGNMENT = 8
KEPT_VERSIONS = 10
"""A log that compacts itself keeps this many versions to roll back to."""
_LEAST_BYTES_TO_MERGE = 1 << 20


def as_bytes(data: Any) -> NDArray[np.uint8]:
    return (
        data.ravel().view(np.uint8)
        if isinstance(data, np.ndarray)
        else np.frombuffer(data, np.uint8)
    )


def _checksum(data: bytes) -> bytes:
    return struct.pack("<I", _native.crc32c(as_bytes(data), 0))


def _write(descriptor: int, offset: int, data: Any) -> int:
    """Write all of `data`, and return the offset after it."""
    remaining = as_bytes(data)
    while remaining.size:
        written = os.pwrite(descriptor, remaining.data, offset)
        remaining, offset = remaining[written:], offset + written
    return offset


def _write_parts(descriptor: int, offset: int, parts: Iterable[Any]) -> tuple[int, int]:
    """Write the parts in a row, and return the offset after them and their joint checksum."""
    checksum = 0
    for part in parts:
        checksum = _native.crc32c(as_bytes(part), checksum)
        offset = _write(descriptor, offset, part)
    return offset, checksum


@dataclass(frozen=True)
class _Record:
    version: int
    note: dict[str, Any]
    keys: Keys
    deleted: Keys
    row_chunks: Iterable[Rows]

    def write_body(self, descriptor: int, start: int) -> tuple[bytes, int]:
        """Put all but the header on the disk, and return the header and the record's end.

        Writing the header over the zeros at `start` then commits the record.
        """
        now = datetime.now(UTC).isoformat(timespec="seconds")
        text = json.dumps({"time": now} | self.note).encode()
        text += b" " * (-len(text) % _ALIGNMENT)
        offset = _write(descriptor, start, bytes(_RECORD_HEADER_BYTES))
        offset, keys_checksum = _write_parts(descriptor, offset, [text, self.keys, self.deleted])
        offset, rows_checksum = _write_parts(descriptor, offset, self.row_chunks)
        end = _write(descriptor, offset, bytes(-offset % _ALIGNMENT))
        os.fsync(descriptor)
        fields = _RECORD_HEADER.pack(
            self.version, len(self.keys), len(self.deleted), len(text), keys_checksum, rows_checksum
        )
        return b"DLTA" + _checksum(fields) + fields, end


class LogWriter:
    """Changes a log. Only one process has a writer at a time, which it gets from `writing`."""

    def __init__(self, log: TableLog, folder_descriptor: int) -> None:
        self._log, self._folder = log, folder_descriptor
        self._path = log.folder / LOG_FILE

    def append(self, delta: Delta, note: dict[str, Any]) -> int:
        """Log a delta, and return its version once it would survive a power cut."""
        header, version = self.stage(delta, note), self._log.version + 1
        with self._opened() as descriptor:
            try:
                _write(descriptor, self._end, header)
            except OSError as error:
                self.discard_staged()
                raise self._unchanged(error) from None
            try:
                os.fsync(descriptor)
            except OSError as error:
                raise HotrowError(
                    f"{self._path}: cannot write: {error.strerror}. Version {version} is in the "
                    "log, but may not survive a power cut; repeating the update is harmless"
                ) from None
        return version

    def stage(self, delta: Delta, note: dict[str, Any]) -> bytes:
        """Write the next version without committing it, and return the header that would."""
        log = self._log
        if not log.has_current_format:
            with self._rewriting() as descriptor:
                self._copy_records(log.records, descriptor, _FILE_HEADER_BYTES)
            log.refresh(after_own_write=True)
        if log.files_stamp:
            note = note | {"files": log.files_stamp}
        record = _Record(log.version + 1, note, delta.keys, delta.deleted, [delta.vectors])
        with self._opened() as descriptor:
            try:
                os.ftruncate(descriptor, self._end)  # This drops a torn write, if there is one.
                return record.write_body(descriptor, self._end)[0]
            except OSError as error:
                self.discard_staged()
                raise self._unchanged(error) from None

    def discard_staged(self) -> None:
        os.truncate(self._path, self._end)

    def seal(self, *, flushes: bool = False) -> None:
        """If a release has committed the last record, copy its header from there into the log.

        With `flushes`, the header reaches the disk even if a writer that was killed has copied it.
        """
        if not self._log.records:
            return
        last = self._log.records[-1]
        is_sealed = self._log.raw(last.start, last.note_offset) == last.header
        if flushes or not is_sealed:
            with self._opened() as descriptor:
                if not is_sealed:
                    _write(descriptor, last.start, last.header)
                os.fsync(descriptor)

    @property
    def _end(self) -> int:
        return self._log.records[-1].end if self._log.records else _FILE_HEADER_BYTES

    @contextmanager
    def _opened(self) -> Iterator[int]:
        descriptor = os.open(self._path, os.O_WRONLY)
        try:
            yield descriptor
        finally:
            os.close(descriptor)

    def compact_if_long(self) -> None:
        """Compact once that would drop about as much as it has to copy.

        So each byte is copied a bounded number of times on average, and the log's size follows
        that of the table and of the versions that are kept.
        """
        records = self._log.records
        if len(records) <= KEPT_VERSIONS + 1:
            return
        first, last_merged = records[0], records[-KEPT_VERSIONS - 1]
        kept_bytes = first.end + records[-1].end - last_merged.end
        if last_merged.end - first.end < max(kept_bytes, _LEAST_BYTES_TO_MERGE):
            return
        try:
            self.compact(KEPT_VERSIONS)
        except HotrowError as error:  # The update itself is safe, and must not seem to have failed.
            warn(f"the log was not compacted: {error}")

    def compact(self, keep: int) -> None:
        """Merge all but the last `keep` versions into one. The table's files are not touched."""
        log = self._log
        count = len(log.records) - keep
        if count < 2:
            return
        version = log.records[count - 1].version
        net = log.replay(until=version)
        note: dict[str, Any] = {"source": "compaction", "snapshot": log.snapshot(version)}
        if log.has_32_bit_keys:
            note["key_bits"] = 32
        if offsets := log.offsets():
            note["offsets"] = offsets
        if log.files_stamp and log.has_current_format:
            note["files"] = log.files_stamp
        rows = (net.rows(part) for part in chunk_slices(len(net.keys), log.width))
        merged = _Record(version, note, net.keys, net.deleted, rows)
        with self._rewriting() as descriptor:
            header, end = merged.write_body(descriptor, _FILE_HEADER_BYTES)
            _write(descriptor, _FILE_HEADER_BYTES, header)
            self._copy_records(log.records[count:], descriptor, end)

    def _copy_records(self, records: list[_native.LogRecord], descriptor: int, start: int) -> None:
        if records:
            _write(descriptor, start, self._log.raw(records[0].start, records[-1].end))

    def _file_header(self) -> bytes:
        log = self._log
        lineage = log.lineage if self._path.exists() else secrets.randbits(64)
        digest = int(log.table_identity or table_identity(log.folder, log.width), 16)
        high, low = divmod(digest, 2**32)
        fields = _FILE_HEADER.pack(b"HOTROWU", FORMAT_VERSION, log.width, low, lineage, high)
        return fields + _checksum(fields)

    def _create_draft(self, draft: Path) -> int:
        """A rewritten log keeps its owner and mode, and a new one takes those of the table."""
        draft.unlink(missing_ok=True)  # A killed writer may have left one.
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        model = self._path if self._path.exists() else rows_path(self._log.folder)
        if not model.exists():  # A tiered table need not have files.
            return os.open(draft, flags, 0o666)
        status = model.stat()
        descriptor = os.open(draft, flags, 0o600)
        set_permissions(draft, status, (status.st_mode & 0o666) | stat.S_IWUSR)
        return descriptor

    @contextmanager
    def _rewriting(self) -> Iterator[int]:
        """Yield the descriptor of a new, empty log, which replaces the old one after the block."""
        draft = self._path.with_name(LOG_DRAFT_FILE)
        header = self._file_header()
        try:
            descriptor = self._create_draft(draft)
            try:
                _write(descriptor, 0, header)
                yield descriptor
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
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
    """Wait for other writers and yield a writer. `log` is refreshed before and after the block."""
    log.folder.mkdir(parents=True, exist_ok=True)  # A tiered table need not have a folder yet.
    descriptor = os.open(log.folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        log.refresh()
        log.check_tail()
        writer, version = LogWriter(log, descriptor), log.version
        writer.seal()
        yield writer
        log.refresh(after_own_write=True)
        if log.version != version:
            writer.seal()
            writer.compact_if_long()
            log.refresh(after_own_write=True)
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)
