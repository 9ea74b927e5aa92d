"""Redis as a cache of known files, above RocksDB or above those files themselves.

Each version of the files has a copy of its own, so versions never overwrite each other. A version
gets HPS's names if nobody uses them, and otherwise names that are derived from its content. Updates
are written only to the copy with HPS's names, and only while it has a single reader.
"""

import logging
import time
from dataclasses import replace

import numpy as np

from hotrow.plugin.stores.bookmark import Bookmark
from hotrow.plugin.stores.redis import PartitionRead, RedisTier
from hotrow.plugin.stores.redis_catalog import RedisCatalog
from hotrow.plugin.stores.redis_copy import Partition, RedisCopy
from hotrow.plugin.stores.source import TableSource
from hotrow.plugin.stores.tier import LogPosition, rows_per_chunk

logger = logging.getLogger(__name__)

# If Redis keeps losing rows, say for lack of memory, repairs take at most a tenth of the time.
_PAUSE_PER_SECOND_OF_REPAIR = 9


class RedisCache(RedisTier):
    """It fills Redis with `share` of the files' rows, at the start and whenever rows are lost."""

    def __init__(
        self, catalog: RedisCatalog, source: TableSource, content: str, share: float
    ) -> None:
        super().__init__(catalog, has_lower_tier=True)
        self._source, self._content, self._share = source, content, share
        self._next_repair = 0.0
        self._open()

    def accepts_updates(self, log: LogPosition) -> bool:
        if not self.copy.has_hps_name or not self._has_own_rows(log):
            return False
        return self._confirm_only_reader()

    def _is_usable(self, copy: RedisCopy, read: PartitionRead, log: LogPosition) -> bool:
        return all(
            bookmark
            and copy.owns(bookmark)
            and bookmark.follows(log)
            and self._is_recent(bookmark, log)
            for bookmark in read.bookmarks
        )

    def _repair(self, log: LogPosition) -> None:
        started = time.monotonic()
        # A replica on the same volume may have written a version that is not indexed here yet.
        if not self._has_own_rows(log):
            log = self._source.log.refresh().position
        if (self._has_own_rows(log) and not self._needs_fill()) or started < self._next_repair:
            return
        logger.warning("%s: Redis has lost rows; writing them again", self.copy.layout.tag)
        previous, self.version = self.copy, 0
        self._source.log.set_required_version(0)
        try:
            self._open()
        finally:
            now = time.monotonic()
            self._next_repair = now + _PAUSE_PER_SECOND_OF_REPAIR * (now - started)
        if self.copy != previous:
            self._catalog.release(previous)

    def _has_own_rows(self, log: LogPosition) -> bool:
        bookmarks = self._own_bookmarks()
        return bool(bookmarks) and all(bookmark.follows(log) for bookmark in bookmarks)

    def _needs_fill(self) -> bool:
        if self._share == 0:
            return False
        return any(
            each.bookmark is None
            or each.bookmark.filled < self._share
            or (each.size < each.bookmark.rows and not self._eviction.is_enabled)
            for each in self._partitions
        )

    def _open(self) -> None:
        self.copy = self._choose_copy()
        self.renew_lease()
        self._inspect(self._source.log_position)
        if self._needs_fill():
            self._fill()
            self._inspect(self._source.log_position)

    def _choose_copy(self) -> RedisCopy:
        side = self._catalog.side_copy(self._content)
        if not any(partition.bookmark for partition in side.inspect()):
            if self._source.files and self._share:
                self._source.files.check()  # Damaged files must not cost a good copy its place.
            if hps_copy := self._claim_hps_names():
                return hps_copy
            # Making room first bounds the memory to the copies in use, plus the new one.
            self._catalog.delete_unused(for_seconds=0)
            if hps_copy := self._claim_hps_names(compares_rows=False):
                return hps_copy
        self._catalog.renew(side)
        bookmark = Bookmark(content=side.content, partitions=side.partitions)
        side.create_bookmarks(dict.fromkeys(range(side.partitions), bookmark))
        return side

    def _claim_hps_names(self, compares_rows: bool = True) -> RedisCopy | None:
        """They can be used if they hold nothing, or nothing but rows of this version."""
        found, settings = self._catalog.hps_copy(), self._catalog.client.settings
        copy = replace(found, content=self._content)
        if "num_partitions" in settings.model_fields_set:
            copy = replace(copy, partitions=settings.num_partitions)
        partitions = copy.inspect()
        log = self._source.log.refresh().position
        if not self._has_no_other_owner(copy, partitions, log):
            return None
        bookmark = Bookmark(content=copy.content, partitions=copy.partitions)
        unmarked = [number for number, each in enumerate(partitions) if each.bookmark is None]
        if occupied := [number for number in unmarked if partitions[number].size]:
            step = rows_per_chunk(copy.layout.width)
            chunks = (chunk for n in occupied for chunk in copy.scan(copy.rows_key(n), step))
            if not compares_rows or not self._source.agrees_with(chunks):
                return None
            earlier = self._catalog.version_1_bookmark()
            changes = {"log_id": log.log_id, "started_version": log.version}
            is_from_hps = earlier is None or not earlier.files
            bookmark = bookmark.model_copy(update=changes | {"pinned": is_from_hps})
        self._catalog.renew(copy)
        # One at a time and in order, so that of two versions that race here, the loser stops.
        for number in unmarked:
            if not copy.create_bookmarks({number: bookmark}) and not self._has_no_other_owner(
                copy, copy.inspect(), log
            ):
                self._catalog.release(copy)
                return None
        return copy

    @staticmethod
    def _has_no_other_owner(copy: RedisCopy, partitions: list[Partition], log: LogPosition) -> bool:
        bookmarks = [each.bookmark for each in partitions if each.bookmark]
        return all(copy.owns(bookmark) and bookmark.follows(log) for bookmark in bookmarks)

    def _fill(self) -> None:
        copy, files = self.copy, self._source.files
        assert files is not None
        files.check()
        sizes = np.zeros(copy.partitions, np.int64)
        # Lookups run meanwhile, so the earlier rows of a repeated key must never be written.
        for rows in files.chunks(files.leading_rows(self._share)):
            if not copy.write_file_rows(rows):
                return  # The copy has been lost again, which the next inspection finds.
            self._eviction.after_write(copy, rows.keys)
            self.renew_lease()
            partitions = copy.layout.partitions(rows.keys, copy.partitions)
            sizes += np.bincount(partitions, minlength=copy.partitions)
        is_complete = self._share == 1 and not self._eviction.is_enabled
        copy.update_bookmarks(
            {
                partition: {"filled": self._share, "complete": is_complete, "rows": size}
                for partition, size in enumerate(sizes.tolist())
            }
        )
