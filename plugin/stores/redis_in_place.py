"""Reading a table that is already in Redis, with no files to fill it from.

Updates that Redis loses are written again from the log. Other lost rows cannot be repaired, so a
key that a partition lacks counts as absent only while that partition is known to be whole.
"""

from contextlib import suppress

from hotrow.common.errors import HotrowError
from hotrow.plugin.stores.bookmark import FOREIGN, Bookmark
from hotrow.plugin.stores.redis import PartitionRead, RedisTier
from hotrow.plugin.stores.redis_catalog import RedisCatalog
from hotrow.plugin.stores.redis_copy import Fields, Partition, RedisCopy
from hotrow.plugin.stores.source import TableSource
from hotrow.plugin.stores.tier import LogPosition


def _choose_copy(catalog: RedisCatalog, source: TableSource, has_lower_tier: bool) -> RedisCopy:
    client, tag, copy = catalog.client, source.layout.tag, catalog.hps_copy()
    partitions = copy.inspect()
    has_rows = any(partition.size for partition in partitions)
    is_pinned = any(each.bookmark and each.bookmark.pinned for each in partitions)
    if copy.content == FOREIGN and (has_rows or has_lower_tier):
        if not has_lower_tier:
            catalog.check_layout(copy)
        return copy
    candidates = [copy] if has_rows else []
    if not (has_rows and is_pinned):
        candidates += [each for each in catalog.copies() if not each.has_hps_name]
    if not candidates:  # A mistyped path must not give a table of defaults.
        raise client.error(
            f"it has none of the table's hashes, such as {copy.rows_key(0)}, and "
            f"{source.config.folder} has no files to fill them from"
        )
    if source.files:
        raise client.error(
            f"{tag} was filled from other files than those in {source.config.folder}; "
            "set initialize_after_startup to true"
        )
    if len(candidates) > 1:
        raise client.error(
            f"it holds {len(candidates)} versions of {tag}, and {source.config.folder} has no "
            "files to choose one by; restore the files"
        )
    (copy,) = candidates
    if not copy.content.endswith(f"-{8 * source.layout.key_type.itemsize}"):
        raise client.error(f"{tag} was filled with another supportlonglong")
    if not has_lower_tier and any(p.bookmark and not p.bookmark.complete for p in copy.inspect()):
        raise client.error(f"it holds only a part of {tag}; restore {source.config.folder}")
    return copy


class RedisInPlace(RedisTier):
    """`others_may_delete` is for data that another program is known to change."""

    def __init__(
        self,
        catalog: RedisCatalog,
        source: TableSource,
        has_lower_tier: bool,
        others_may_delete: bool,
    ) -> None:
        super().__init__(catalog, has_lower_tier)
        self._others_may_delete = others_may_delete
        self.copy, log = _choose_copy(catalog, source, has_lower_tier), source.log_position
        self._inspect(log)
        # The last state in which each partition was whole. It outlives a Redis that is emptied.
        self._last_whole = [self._initial_bookmark(each, log) for each in self._partitions]
        with suppress(HotrowError):  # The user may have no right to write, and reads need none.
            self._create_first_bookmarks()
            self._repair(log)
            self.renew_lease()

    def accepts_updates(self, log: LogPosition) -> bool:
        bookmarks = self._own_bookmarks()
        if not self.copy.has_hps_name or not bookmarks:
            return False
        # Updates would make a partition that has lost rows look fuller than it is.
        if not all(self._is_whole(n, [p.bookmark], p.size) for n, p in enumerate(self._partitions)):
            return False
        return all(bookmark.follows(log) for bookmark in bookmarks) or self._confirm_only_reader()

    def _is_usable(self, copy: RedisCopy, read: PartitionRead, log: LogPosition) -> bool:
        is_usable = all(
            self._is_recent(bookmark, log) and (bookmark is None or copy.owns(bookmark))
            for bookmark in read.bookmarks
        )
        if self._has_lower_tier:
            return is_usable
        assert read.size is not None
        _, rows = read.answer
        if is_usable and (self._is_whole(read.partition, read.bookmarks, read.size) or all(rows)):
            return True
        self._next_inspection = 0
        raise self._lost(read.partition)

    def problem(self) -> str:
        for number, partition in enumerate(self._partitions):
            if not self._is_whole(number, [partition.bookmark], partition.size):
                return str(self._lost(number))
        return ""

    def _lost(self, partition: int) -> HotrowError:
        return self.copy.client.error(
            f"{self.copy.rows_key(partition)} has lost rows, and the table has no files to repair "
            "it from; write the rows to Redis again"
        )

    def _is_whole(self, partition: int, bookmarks: list[Bookmark | None], size: int) -> bool:
        if self._has_lower_tier:
            return True
        if any(bookmark and not self.copy.owns(bookmark) for bookmark in bookmarks):
            return False
        expected = min(self._expected_rows(partition, bookmark) for bookmark in bookmarks)
        return size >= (min(expected, 1) if self._others_may_delete else expected)

    def _expected_rows(self, partition: int, bookmark: Bookmark | None) -> int:
        last = self._last_whole[partition]
        if bookmark is None:
            return last.rows
        # Updates may delete rows, so sizes can be compared only at the same version.
        is_same_version = bookmark.version == bookmark.started_version == last.version
        return max(bookmark.rows, last.rows) if is_same_version else bookmark.rows

    def _initial_bookmark(self, partition: Partition, log: LogPosition) -> Bookmark:
        if partition.bookmark:
            return partition.bookmark
        bookmark = self._new_bookmark(partition.size)
        if any(each.bookmark for each in self._partitions):
            # All partitions get a bookmark together, so this one has lost its own.
            return self._new_bookmark(max(partition.size, 1))
        earlier = self._catalog.version_1_bookmark()
        if earlier and (version := earlier.version_of(log)):
            changes = {"log_id": log.log_id, "started_version": version, "version": version}
            return bookmark.model_copy(update=changes)
        return bookmark

    def _new_bookmark(self, rows: int) -> Bookmark:
        content, partitions = self.copy.content, self.copy.partitions
        return Bookmark(
            content=content, partitions=partitions, rows=rows, pinned=True, complete=True
        )

    def _create_first_bookmarks(self) -> None:
        if not any(partition.bookmark for partition in self._partitions):
            self.copy.create_bookmarks(dict(enumerate(self._last_whole)))
            self._partitions = self.copy.inspect()

    def _repair(self, log: LogPosition) -> None:
        """Record the sizes of the whole partitions, and bookmark those that were written anew."""
        created: dict[int, Bookmark] = {}
        changed: dict[int, Fields] = {}
        for number, partition in enumerate(self._partitions):
            bookmark, size = partition.bookmark, partition.size
            if not self._is_whole(number, [bookmark], size):
                continue
            if bookmark is None:
                created[number] = self._new_bookmark(size)
                self._last_whole[number] = self._last_whole[number].model_copy(
                    update={"rows": size}
                )
                continue
            if bookmark.started_version != bookmark.version:
                continue  # An update is being written, so the size is about to change.
            if bookmark.version >= self._last_whole[number].version:
                self._last_whole[number] = bookmark.model_copy(update={"rows": size})
            if bookmark.rows != size or not bookmark.pinned:
                changed[number] = {"rows": size, "pinned": True}
        self.copy.create_bookmarks(created)
        self.copy.update_bookmarks(changed, [partition.bookmark for partition in self._partitions])
        self._inspect(log)
