"""A table's `updates.log`, as arrays. docs/updates.md has the format."""

import mmap
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotrow.bundle.delta import Delta
from hotrow.bundle.table_files import LOG_FILE, chunk_slices
from hotrow.common.document import Document
from hotrow.common.errors import HotrowError
from hotrow.plugin import _native

_TOO_MANY_VERSIONS = 2**62

Keys = NDArray[np.int64]
Rows = NDArray[np.float32]


def signed_keys(keys: Keys) -> Keys:
    """32-bit keys in the spelling that tables hold them in."""
    return np.where(keys >> 32 == 0, keys.astype(np.int32), keys)


def check_32_bit(keys: Keys) -> None:
    if (wide := keys[(keys < -(2**31)) | (keys >= 2**32)]).size:
        raise HotrowError(
            f"keys: found {wide[0]}, expected 32-bit keys because supportlonglong is false"
        )


def key_note(config: _native.TableConfig) -> dict[str, int]:
    """For each version's note, since a reader of the folder alone has no configuration."""
    return {"key_bits": 32} if config.keys_are_32_bit else {}


def last_places(keys: Keys) -> NDArray[np.intp]:
    """Where each distinct key last appears, in order."""
    return np.sort(len(keys) - 1 - np.unique(keys[::-1], return_index=True)[1])


class _Note(Document):
    time: str
    source: str = ""
    key_bits: int | None = None
    offsets: dict[str, int] | None = None


@dataclass(frozen=True)
class NetChange:
    """Several deltas as one. Its rows stay in the log until they are asked for."""

    keys: Keys
    deleted: Keys
    sources: list[tuple[Rows, NDArray[np.intp]]]

    def row_chunks(self) -> Iterator[Rows]:
        for vectors, places in self.sources:
            for chunk in chunk_slices(len(places), vectors.shape[1]):
                yield vectors[places[chunk]]


class TableLog:
    """The versions that were whole at the last `refresh`. A table without a log is at version 0."""

    def __init__(self, folder: str | os.PathLike[str], width: int) -> None:
        self.folder, self.width = Path(folder), width
        self.records: list[_native.LogRecord] = []
        self._file: _native.UpdateLog | None = None
        self._mapped = memoryview(b"")
        self.refresh()
        self.check_tail()

    def refresh(self, after_own_write: bool = False) -> None:
        if self._file is None or not self._file.is_current:
            self._file = _native.UpdateLog.open(str(self.folder), self.width)
            self.records, self._mapped = [], memoryview(b"")
        if self._file is not None:
            for record in self._file.read_new(after_own_write):
                if not self.version < record.version < _TOO_MANY_VERSIONS:
                    raise HotrowError(
                        f"{self.folder / LOG_FILE}: byte {record.start}: found version "
                        f"{record.version}, expected one soon after {self.version}"
                    )
                self.records.append(record)

    def check_tail(self) -> None:
        """Fails if what follows the last whole version is damage, rather than a torn write."""
        if self._file is not None:
            self._file.check_tail()

    @property
    def version(self) -> int:
        return self.records[-1].version if self.records else 0

    @property
    def lineage(self) -> int:
        return self._file.lineage if self._file else 0

    @property
    def has_32_bit_keys(self) -> bool:
        return bool(self.records) and self.note(self.records[-1]).get("key_bits") == 32

    def raw(self, start: int, end: int) -> memoryview:
        assert self._file is not None
        if len(self._mapped) < end:
            mapping = mmap.mmap(self._file.descriptor, self._file.end, access=mmap.ACCESS_READ)
            self._mapped = memoryview(mapping)
        return self._mapped[start:end]

    def note(self, record: _native.LogRecord) -> dict[str, Any]:
        """What the writer said of a version: its `time`, its `source`, and any Kafka `offsets`."""
        text = bytes(self.raw(record.note_offset, record.keys_offset))
        try:
            note = _Note.parse(text, f"{self.folder / LOG_FILE}: version {record.version}")
        except HotrowError:
            self.delta(record)  # Names any damage.
            raise
        return note.model_dump(exclude_none=True)

    def delta(self, record: _native.LogRecord) -> Delta:
        assert self._file is not None
        self._file.check(record)
        keys = np.frombuffer(self.raw(record.keys_offset, record.rows_offset), "<i8")
        values = self.raw(record.rows_offset, record.end)
        rows = np.frombuffer(values, "<f4", record.upserts * self.width).reshape(-1, self.width)
        return Delta(keys[: record.upserts], rows, keys[record.upserts :])

    def offsets(self) -> dict[str, int]:
        """For each Kafka partition, the first message that the log lacks."""
        notes = (self.note(record) for record in reversed(self.records))
        return next((dict(note["offsets"]) for note in notes if "offsets" in note), {})

    def net(self, records: Sequence[_native.LogRecord]) -> NetChange:
        deltas = [self.delta(record) for record in records]
        parts = [part for delta in deltas for part in (delta.deleted, delta.keys)]
        keys = np.concatenate([np.empty(0, np.int64), *parts])
        places = last_places(keys)
        starts = np.cumsum([0, *map(len, parts)])
        bounds = np.searchsorted(places, starts)
        is_upsert = np.repeat(np.arange(len(parts)) % 2 == 1, np.diff(bounds))
        sources = [
            (delta.vectors, places[bounds[2 * i + 1] : bounds[2 * i + 2]] - starts[2 * i + 1])
            for i, delta in enumerate(deltas)
        ]
        return NetChange(keys[places[is_upsert]], keys[places[~is_upsert]], sources)

    def merged(self, version: int | None = None) -> Delta:
        """What to lay over the table's files to get `version`, by default the latest."""
        net = self.net([r for r in self.records if version is None or r.version <= version])
        rows = np.concatenate([np.empty((0, self.width), np.float32), *net.row_chunks()])
        return Delta(net.keys, rows, net.deleted)
