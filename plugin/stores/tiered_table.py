"""One table in the store process: its update log on top of its tiers.

Reads have snapshot isolation. A read takes a view of the log at one version, and gets from the log
every row that has changed since the version that all tiers hold. It gets the rest from the tiers.

Invariant: while a read is in progress, no change later than its version is written to a tier.

Why it holds: a read takes the latest view and registers its version in one step. The writer first
advances the latest view to the version that it will write, and then waits for a grace period, until
no read of an earlier version is left. Reads never wait for the writer.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import cast

import numpy as np

from hotrow.bundle.delta import Delta
from hotrow.common.errors import HotrowError
from hotrow.plugin.stores.log_index import LogIndex, LogView
from hotrow.plugin.stores.source import TableSource
from hotrow.plugin.stores.tier import Answer, LogPosition, Positions, Tier, rows_per_chunk
from hotrow.plugin.updates.log import Keys

LATEST = 2**64 - 1
"""As a minimum version, this asks for everything that has been logged so far."""

FoundRows = tuple[Positions, Sequence[bytes]]


class TieredTable:
    """`tiers` are in the order of reading. `promote` copies rows from lower ones into the first."""

    def __init__(
        self,
        source: TableSource,
        tiers: Sequence[Tier],
        promote: Callable[[Delta, LogPosition], None] | None = None,
    ) -> None:
        self.layout, self.tiers, self._promote = source.layout, tiers, promote
        self.log: LogIndex = source.log
        self._writing = threading.Lock()
        self._versions_being_read: list[int] = []
        self._reads_changed = threading.Condition()
        self._narrow_index()

    @contextmanager
    def reading(self, min_version: int) -> Iterator[LogView]:
        """Yield a view to `read` from. This waits only if `min_version` is not indexed yet."""
        if self.log.view.position.version < min_version:
            latest = self.log.refresh().position.version
            if min_version != LATEST and latest < min_version:
                raise HotrowError(f"the store cannot find version {min_version}; reload the model")
        with self._reads_changed:
            view = self.log.view
            self._versions_being_read.append(view.position.version)
        try:
            yield view
        finally:
            with self._reads_changed:
                self._versions_being_read.remove(view.position.version)
                self._reads_changed.notify_all()

    def read(self, keys: Keys, view: LogView) -> Iterator[FoundRows]:
        """Yield the positions and rows of the keys that exist."""
        updated, lacking = view.find(keys)
        for positions, vectors in updated:
            yield positions, self.layout.encode_rows(vectors)
        for tier in self.tiers:
            if lacking.size == 0:
                return
            is_found = np.zeros(len(lacking), bool)
            for answer in tier.read(keys[lacking], view.position):
                positions, rows = self._drop_misses(answer)
                is_found[positions] = True
                yield lacking[positions], rows
                if tier is not self.tiers[0]:
                    self._promote_rows(keys[lacking[positions]], rows, view)
            lacking = lacking[~is_found]

    def maintain(self) -> None:
        """Let the tiers repair themselves, and write new versions of the log to them."""
        with self._writing:
            try:
                for tier in self.tiers:
                    tier.maintain(self.log.view.position)
            finally:
                self._narrow_index()
            self._write_updates()

    def write_updates_if_quick(self, wait_seconds: float) -> None:
        """Write small updates at once, and leave large ones and failures to `maintain`.

        The host tier waits for this before it moves to the new version. Until it has, a lookup
        that misses there has to read all of its keys from the store.
        """
        unwritten_keys = sum(len(run.keys) for run in self.log.view.runs)
        if unwritten_keys > rows_per_chunk(self.layout.width):
            return
        if self._writing.acquire(timeout=wait_seconds):
            try:
                with suppress(HotrowError):
                    self._write_updates(wait_seconds)
            finally:
                self._writing.release()

    def _write_updates(self, wait_seconds: float | None = None) -> None:
        # The lowest tier goes first, so that a row is never only in a tier that may evict it.
        for tier in reversed(self.tiers):
            position = self.log.view.position
            if tier.version < position.version and tier.accepts_updates(position):
                deltas, position = self.log.changes_after(tier.version)
                if not self._wait_for_reads_before(position.version, wait_seconds):
                    return
                tier.write_updates(deltas, position)
                self._narrow_index()

    def _wait_for_reads_before(self, version: int, seconds: float | None) -> bool:
        def have_ended() -> bool:
            return all(each >= version for each in self._versions_being_read)

        with self._reads_changed:
            return self._reads_changed.wait_for(have_ended, seconds)

    def _narrow_index(self) -> None:
        self.log.set_required_version(min(tier.version for tier in self.tiers))

    def _drop_misses(self, answer: Answer) -> FoundRows:
        positions, rows = answer
        try:  # Usually nothing is missing, and then one pass over the rows is enough.
            found = cast(Sequence[bytes], rows)
            sizes = set(map(len, found))
        except TypeError:
            positions = positions[np.array([row is not None for row in rows])]
            found = [row for row in rows if row is not None]
            sizes = set(map(len, found))
        if wrong := sizes - {4 * self.layout.width}:
            raise HotrowError(
                f"{self.layout.tag}: found a stored row of {wrong.pop()} bytes, expected "
                f"{4 * self.layout.width}; embedding_vecsize_per_table is wrong"
            )
        return positions, found

    def _promote_rows(self, keys: Keys, rows: Sequence[bytes], view: LogView) -> None:
        # After a new version, the lower tier may have answered with rows that `view` does not know.
        if self._promote and rows and self.log.view.position.version == view.position.version:
            vectors = np.frombuffer(b"".join(rows), "<f4").reshape(len(keys), self.layout.width)
            self._promote(Delta.of(keys, vectors), view.position)
