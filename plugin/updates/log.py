"""Reading a table's `updates.log` as arrays.

plugin/core/updates/update_log.h explains the log's design, and docs/formats.md has its format.
"""

import mmap
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from hotrow.bundle.delta import Delta
from hotrow.bundle.integrity import large_table_stamp, table_identity
from hotrow.bundle.table_files import LOG_FILE
from hotrow.common.document import Document
from hotrow.common.errors import HotrowError
from hotrow.plugin import _native

Keys = NDArray[np.int64]
Rows = NDArray[np.float32]


def signed_keys(keys: Keys) -> Keys:
    """Convert unsigned 32-bit keys to the signed form in which tables store them."""
    return np.where(keys >> 32 == 0, keys.astype(np.int32), keys)


def check_32_bit(keys: Keys) -> None:
    too_wide = keys[(keys < -(2**31)) | (keys >= 2**32)]
    if too_wide.size:
        raise HotrowError(
            f"keys: found {too_wide[0]}, expected 32-bit keys because supportlonglong is false"
        )


def key_note(config: _native.TableConfig) -> dict[str, int]:
    """The part of a note that gives the keys' width, for tools that have no configuration."""
    return {"key_bits": 32} if config.keys_are_32_bit else {}


def last_positions(keys: Keys) -> NDArray[np.intp]:
    """The position of each distinct key's last occurrence, in ascending order."""
    _, from_the_end = np.unique(keys[::-1], return_index=True)
    return np.sort(len(keys) - 1 - from_the_end)


class _Note(Document):
    """What a writer records about a version. docs/formats.md describes the keys."""

    time: str
    source: str = ""
    key_bits: int | None = None
    offsets: dict[str, int] | None = None
    files: str | None = None
    snapshot: str | None = None


@dataclass(frozen=True)
class NetChange:
    """The net effect of several versions. Each key appears once, and the rows stay in the log."""

    keys: Keys
    deleted: Keys
    row_starts: NDArray[np.intp]
    """For each of `keys`, the number of its row in `windows`."""
    windows: Rows
    """A view of the log, in which row i consists of the floats from position i on."""

    def rows(self, positions: slice | NDArray[np.intp]) -> Rows:
        """Copy the rows of `keys[positions]` out of the log."""
        return self.windows[self.row_starts[positions]]

    def chunks(self, rows: int) -> Iterator[Delta]:
        """Yield the deletions and then the upserts, as deltas of at most `rows` keys."""
        for first in range(0, len(self.deleted), rows):
            yield Delta(self.keys[:0], self.rows(slice(0)), self.deleted[first : first + rows])
        for first in range(0, len(self.keys), rows):
            part = slice(first, first + rows)
            yield Delta(self.keys[part], self.rows(part), self.deleted[:0])


class TableLog:
    """The versions that were committed at the last `refresh`. Without a log, the version is 0."""

    def __init__(self, folder: str | os.PathLike[str], width: int) -> None:
        self.folder, self.width = Path(folder), width
        self.records: list[_native.LogRecord] = []
        self.files_stamp: str | None = None
        """The `large_table_stamp` that the files had when the log was checked against them."""
        self._file: _native.UpdateLog | None = None
        self._mapped = memoryview(b"")
        self.refresh()
        self.check_tail()

    def refresh(self, after_own_write: bool = False) -> None:
        """Read the new records, or the whole log again if its file has been replaced."""
        is_reopened = self._file is None or not self._file.is_current
        if is_reopened:
            self._file = _native.UpdateLog.open(str(self.folder), self.width)
            self.records, self._mapped = [], memoryview(b"")
        if self._file is None:
            return
        try:
            added = self._file.read_new()
            if added and not after_own_write:
                self._file.check(added[-1])
            self.records.extend(added)
            if is_reopened:
                self._check_files(self._file)
        except HotrowError:
            self._file = None  # The next call starts over, and so fails too if nothing changed.
            raise

    def _check_files(self, file: _native.UpdateLog) -> None:
        """Fail if the log belongs to other table files than the ones beside it."""
        self.files_stamp = large_table_stamp(self.folder)
        if file.table_digest is None:
            file.check_is_for(0, _native.sample_checksum(str(self.folder)))
            return
        # Reading a large table again is unnecessary if the last writer checked these same files.
        last_checked = self.note(self.records[-1]).get("files") if self.records else None
        if self.files_stamp is None or self.files_stamp != last_checked:
            file.check_is_for(int(table_identity(self.folder, self.width), 16), 0)

    def check_tail(self) -> None:
        """Fail if what follows the last committed version is damage and not a torn write."""
        if self._file is not None:
            self._file.check_tail()

    @property
    def version(self) -> int:
        return self.records[-1].version if self.records else 0

    @property
    def lineage(self) -> int:
        """A random number that compaction keeps. Versions compare only within one lineage."""
        return self._file.lineage if self._file else 0

    @property
    def has_current_format(self) -> bool:
        return self._file is not None and self._file.table_digest is not None

    @property
    def table_identity(self) -> str:
        """The digest of the table files that the log belongs to, or "" if there is no log."""
        if self._file is None:
            return ""
        if self._file.table_digest is None:
            return table_identity(self.folder, self.width)
        return f"{self._file.table_digest:016x}"

    @property
    def has_32_bit_keys(self) -> bool:
        return bool(self.records) and self.note(self.records[-1]).get("key_bits") == 32

    def raw(self, start: int, end: int) -> memoryview:
        """A range of the file's committed bytes, through a memory mapping."""
        assert self._file is not None
        if len(self._mapped) < end:
            mapping = mmap.mmap(self._file.descriptor, self._file.end, access=mmap.ACCESS_READ)
            self._mapped = memoryview(mapping)
        return self._mapped[start:end]

    def note(self, record: _native.LogRecord) -> dict[str, Any]:
        """What the writer recorded about a version, such as its `time` and its `source`."""
        text = bytes(self.raw(record.note_offset, record.keys_offset))
        try:
            note = _Note.parse(text, f"{self.folder / LOG_FILE}: version {record.version}")
        except HotrowError:
            self.delta(record)  # If the cause is damage, this gives the better message.
            raise
        return note.model_dump(exclude_none=True)

    def delta(self, record: _native.LogRecord) -> Delta:
        """Check one record, and return its changes as views of the log."""
        assert self._file is not None
        self._file.check(record)
        keys = np.frombuffer(self.raw(record.keys_offset, record.rows_offset), "<i8")
        values = self.raw(record.rows_offset, record.end)
        rows = np.frombuffer(values, "<f4", record.upserts * self.width).reshape(-1, self.width)
        return Delta(keys[: record.upserts], rows, keys[record.upserts :])

    def _latest_in_notes(self, key: str, until: int) -> Any:
        for record in reversed(self.records):
            if record.version <= until and key in (note := self.note(record)):
                return note[key]
        return None

    def offsets(self) -> dict[str, int]:
        """For each Kafka partition, the offset of the first message that is not in the log."""
        return dict(self._latest_in_notes("offsets", self.version) or {})

    def snapshot(self, version: int | None = None) -> str:
        """Identify the trained table that a version amounts to. The default is the latest.

        It starts as the digest of the files, and a delta from `train --from` advances it to the
        digest of the table that training wrote. Other deltas leave it as it is.
        """
        logged = self._latest_in_notes("snapshot", self.version if version is None else version)
        return str(logged or self.table_identity or table_identity(self.folder, self.width))

    def replay(self, after: int = 0, until: int | None = None) -> NetChange:
        """The net effect of the versions after `after`, up to `until` or to the latest."""
        last = self.version if until is None else until
        records = [record for record in self.records if after < record.version <= last]
        no_rows = np.empty((0, self.width), np.float32)
        if not records:
            no_keys = np.empty(0, np.int64)
            return NetChange(no_keys, no_keys, np.empty(0, np.intp), no_rows)
        assert self._file is not None
        for record in records:
            self._file.check(record)
        keys, deleted, row_offsets = self._file.replay(records)
        floats = np.frombuffer(self.raw(0, records[-1].end), "<f4")
        windows = sliding_window_view(floats, self.width) if keys.size else no_rows
        return NetChange(keys, deleted, (row_offsets // floats.itemsize).astype(np.intp), windows)
