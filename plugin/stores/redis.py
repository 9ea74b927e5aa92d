"""Redis as a tier: either a cache of a table's files, or data that is read in place.

Redis can lose rows or go back in time at any moment, by a restart, a failover or its own eviction.
So every read also fetches the bookmark of each partition, in the same pipeline, and uses the
partition's rows only if the bookmark shows that they are this table's and recent enough.
"""

import time
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from hotrow.bundle.delta import Delta
from hotrow.common.errors import HotrowError
from hotrow.plugin.stores.bookmark import Bookmark
from hotrow.plugin.stores.redis_catalog import RedisCatalog
from hotrow.plugin.stores.redis_client import Command
from hotrow.plugin.stores.redis_copy import Partition, RedisCopy, parse_bookmark
from hotrow.plugin.stores.redis_eviction import Eviction
from hotrow.plugin.stores.tier import UNUSED_COPY_SECONDS, Answer, LogPosition, Tier
from hotrow.plugin.updates.log import Keys

_INSPECTION_SECONDS = 2
_CLEANUP_SECONDS = 60


@dataclass(frozen=True)
class PartitionRead:
    """One batch of keys from one partition."""

    partition: int
    answer: Answer
    bookmarks: list[Bookmark | None]
    """As they were just after the rows were read and, where that matters, just before."""
    size: int | None


class RedisTier(Tier):
    """What the two uses of Redis have in common."""

    copy: RedisCopy

    def __init__(self, catalog: RedisCatalog, has_lower_tier: bool) -> None:
        self._catalog, self._has_lower_tier = catalog, has_lower_tier
        self._eviction = Eviction(catalog.client.settings, may_evict=has_lower_tier)
        self._partitions: list[Partition] = []
        self._is_only_reader = False
        self._next_inspection = 0.0
        self._next_cleanup = time.monotonic() + _CLEANUP_SECONDS

    @abstractmethod
    def _is_usable(self, copy: RedisCopy, read: PartitionRead, log: LogPosition) -> bool:
        """Whether the rows of this read may be served."""

    @abstractmethod
    def _repair(self, log: LogPosition) -> None:
        """Act on what the last inspection found."""

    def read(self, keys: Keys, log: LogPosition) -> list[Answer]:
        copy, answers = self.copy, []
        for read in self._read_partitions(copy, keys, log):
            if self._is_usable(copy, read, log):
                answers.append(read.answer)
            else:
                self._next_inspection = 0
        self._eviction.note_read(keys, answers)
        return answers

    def promote(self, rows: Delta, log: LogPosition) -> None:
        """Copy rows in from a lower tier, unless a partition is not at the position `log`."""
        copy, bookmarks = self.copy, self._own_bookmarks()
        if bookmarks and all(self._is_recent(b, log) and b.follows(log) for b in bookmarks):
            copy.write_promoted_rows(rows, bookmarks[0])
            self._eviction.after_write(copy, rows.keys)

    def write_updates(self, deltas: Iterable[Delta], log: LogPosition) -> None:
        def evicting_after_each() -> Iterator[Delta]:
            for delta in deltas:
                yield delta
                self._eviction.after_write(self.copy, delta.keys)

        # `deltas` start at `self.version`, which was taken from these same bookmarks.
        if bookmarks := self._own_bookmarks():
            try:
                self.copy.write_updates(evicting_after_each(), log, bookmarks)
            finally:
                self._next_inspection = 0
        self._inspect(log)

    def maintain(self, log: LogPosition) -> None:
        if time.monotonic() >= self._next_inspection:
            self._inspect(log)
            self._repair(log)
        self._eviction.record_reads(self.copy)
        if time.monotonic() >= self._next_cleanup:
            self._next_cleanup = time.monotonic() + _CLEANUP_SECONDS
            self._catalog.delete_unused(UNUSED_COPY_SECONDS, keep=self.copy)

    def renew_lease(self) -> None:
        self._is_only_reader = self._catalog.renew(self.copy)

    def close(self) -> None:
        with suppress(HotrowError):  # The lease then ends by itself.
            self._catalog.release(self.copy)

    def _confirm_only_reader(self) -> bool:
        """Another reader may have arrived since the lease was last renewed."""
        if self._is_only_reader:
            self.renew_lease()
        return self._is_only_reader

    def _inspect(self, log: LogPosition) -> None:
        self._next_inspection = time.monotonic() + _INSPECTION_SECONDS
        self._partitions = self.copy.inspect()
        self.version = min((each.version_of(log) for each in self._own_bookmarks()), default=0)

    def _own_bookmarks(self) -> list[Bookmark]:
        """The bookmarks at the last inspection, or none unless all partitions have this copy's."""
        partitions = self._partitions
        own = [p.bookmark for p in partitions if p.bookmark and self.copy.owns(p.bookmark)]
        return own if len(own) == len(partitions) else []

    @staticmethod
    def _is_recent(bookmark: Bookmark | None, log: LogPosition) -> bool:
        if log.required_version == 0:
            return True
        if bookmark is None or bookmark.log_id != log.log_id:
            return False
        return bookmark.version >= log.required_version

    def _read_partitions(
        self, copy: RedisCopy, keys: Keys, log: LogPosition
    ) -> Iterator[PartitionRead]:
        # A bookmark after the rows shows that the copy was not replaced before they were read. One
        # before them shows that the updates which it claims had already been written.
        needs_size = not self._has_lower_tier
        reads_bookmark_first = needs_size or log.required_version > 0
        batches = list(copy.split(keys, copy.client.settings.keys_per_read))
        fields, groups = keys.astype(copy.layout.key_type), []
        for partition, positions in batches:
            bookmark: Command = ("HGETALL", copy.bookmark_key(partition))
            group = [bookmark] if reads_bookmark_first else []
            group.append(("HMGET", copy.rows_key(partition), fields[positions]))
            if needs_size:
                group.append(("HLEN", copy.rows_key(partition)))
            groups.append([*group, bookmark])
        for (partition, positions), replies in zip(batches, copy.client.read(groups), strict=True):
            bookmarks = [parse_bookmark(replies.pop())]
            size = replies.pop() if needs_size else None
            rows = replies.pop()
            if reads_bookmark_first:
                bookmarks.append(parse_bookmark(replies.pop()))
            yield PartitionRead(partition, (positions, rows), bookmarks, size)
