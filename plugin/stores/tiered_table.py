"""One table across its outside tiers, kept equal to its files and its update log."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal, cast

import numpy as np
from numpy.typing import NDArray

from hotrow.bundle.delta import Delta
from hotrow.bundle.table_files import KEY_FILE, VECTOR_FILE, chunk_slices, map_table
from hotrow.common.document import Document
from hotrow.common.errors import HotrowError
from hotrow.common.progress import progress
from hotrow.plugin import _native
from hotrow.plugin.stores.tier import Layout, Tier
from hotrow.plugin.updates.live import as_logged
from hotrow.plugin.updates.log import Keys, TableLog

Found = tuple[NDArray[np.intp], Sequence[bytes]]


class Bookmark(Document):
    """Kept in a store, so that a restart neither fills it nor replays the log again."""

    NEWEST_VERSION: ClassVar[int] = 1

    format_version: Literal[1]
    files: str
    lineage: int
    version: int


@dataclass
class Level:
    tier: Tier
    filled_share: float | None
    """Of the files' leading rows, to start with. None leaves the tier as it is found."""
    keeps_missed_rows: bool = False
    files: str = ""
    version: int = 0


class TieredTable:
    def __init__(self, config: _native.TableConfig, levels: list[Level]) -> None:
        self.layout, self._config, self._levels = Layout.of(config), config, levels
        self._log = TableLog(config.folder, config.width)
        self._lineage = self._log.lineage
        self._lock = threading.Lock()
        # From the bottom, so that a row is never only in a tier that may lose it.
        for level in reversed(levels):
            self._resume(level)
        self.catch_up()

    def catch_up(self) -> int:
        """Write the log's new versions to every tier, and return the latest."""
        with self._lock:
            log = self._log
            log.refresh()
            if log.lineage != self._lineage and any(level.version for level in self._levels):
                raise HotrowError(f"{log.folder}: the log has been replaced; reload the model")
            self._lineage = log.lineage
            for level in reversed(self._levels):
                if level.version < log.version:
                    self._replay(level)
            return log.version

    def read(self, keys: Keys) -> Iterator[Found]:
        """The keys that any tier has, as positions and rows. Sees every version logged so far."""
        version, lacking = self.catch_up(), np.arange(len(keys))
        for level in self._levels:
            if lacking.size == 0:
                return
            answered = np.zeros(len(lacking), bool)
            for places, rows in level.tier.read(keys[lacking]):
                places, present = self._present(places, rows)
                answered[places] = True
                yield lacking[places], present
                if level is not self._levels[0] and self._levels[0].keeps_missed_rows:
                    self._promote(keys[lacking[places]], present, version)
            lacking = lacking[~answered]

    def _present(self, places: NDArray[np.intp], rows: Sequence[bytes | None]) -> Found:
        present = cast(Sequence[bytes], rows)
        try:
            sizes = set(map(len, present))
        except TypeError:
            places = places[np.array([row is not None for row in rows])]
            present = [row for row in rows if row is not None]
            sizes = set(map(len, present))
        if wrong := sizes - {4 * self.layout.width}:
            raise HotrowError(
                f"{self.layout.tag}: found a stored row of {wrong.pop()} bytes, expected "
                f"{4 * self.layout.width}; embedding_vecsize_per_table is wrong"
            )
        return places, present

    def _promote(self, keys: Keys, rows: Sequence[bytes], version: int) -> None:
        vectors = np.frombuffer(b"".join(rows), "<f4").reshape(len(keys), self.layout.width)
        with self._lock:
            if rows and self._log.version == version:  # Or the rows may be out of date.
                self._levels[0].tier.write(Delta.of(keys, vectors))

    def _resume(self, level: Level) -> None:
        if text := level.tier.read_bookmark():
            bookmark = Bookmark.parse(text, f"the bookmark of {self.layout.tag}")
            in_this_log = (
                bookmark.lineage == self._lineage and bookmark.version <= self._log.version
            )
            if in_this_log or bookmark.version == 0:
                level.files, level.version = bookmark.files, bookmark.version
        if level.filled_share is not None and level.files != (files := self._identify_files()):
            level.files, level.version = "", 0
            self._mark(level)  # In case the fill is cut short.
            self._fill(level.tier, level.filled_share)
            level.files = files
            self._mark(level)

    def _identify_files(self) -> str:
        folder = self._log.folder
        times = [(folder / name).stat().st_mtime_ns for name in (KEY_FILE, VECTOR_FILE)]
        return f"{_native.fingerprint_files(str(folder))} {times}"

    def _fill(self, tier: Tier, share: float) -> None:
        keys, vectors = map_table(Path(self._config.folder), self.layout.width)
        filled = round(len(keys) * share)
        with progress(f"fill {self._config.name}", only_if_slow=True) as report:
            for chunk in self._chunks(len(keys)):
                count = max(0, filled - chunk.start)
                tier.write(
                    as_logged(self._config, Delta.of(keys[chunk][:count], vectors[chunk][:count]))
                )
                # The tier may hold older rows for the keys that are left out.
                tier.write(Delta.of([], vectors[:0], keys[chunk][count:]))
                report(chunk.start, len(keys))

    def _replay(self, level: Level) -> None:
        for record in self._log.records:
            if record.version <= level.version:
                continue
            delta = self._log.delta(record)
            for chunk in self._chunks(len(delta.deleted)):
                level.tier.write(Delta.of([], delta.vectors[:0], delta.deleted[chunk]))
            for chunk in self._chunks(len(delta.keys)):
                level.tier.write(Delta.of(delta.keys[chunk], delta.vectors[chunk]))
            level.version = record.version
        self._mark(level)

    def _chunks(self, rows: int) -> list[slice]:
        """Short, since rows take far more memory as Python objects, and hold Redis up."""
        return chunk_slices(rows, 8 * self.layout.width + 512)

    def _mark(self, level: Level) -> None:
        bookmark = Bookmark(
            format_version=1, files=level.files, lineage=self._lineage, version=level.version
        )
        level.tier.write_bookmark(bookmark.model_dump_json().encode())
