"""Finding the copies of a table in Redis, and deleting those that nobody reads any more.

Every store process holds a lease on the copy that it reads, and renews it every few seconds. The
leases only save work. If a copy is deleted under a reader whose lease has lapsed, that reader sees
that the bookmarks are gone, answers from a lower tier and fills the copy again.
"""

import logging
import socket
from dataclasses import dataclass, replace

from hotrow.plugin import _native
from hotrow.plugin.stores.bookmark import FOREIGN, BookmarkV1
from hotrow.plugin.stores.layout import Layout
from hotrow.plugin.stores.redis_client import RedisClient
from hotrow.plugin.stores.redis_copy import RedisCopy

logger = logging.getLogger(__name__)

_LEASE_SECONDS = 30
_SAMPLED_KEYS = 50
# The leases are a sorted set whose scores are expiry times by Redis's clock. This sets the lease
# ARGV[1], if there is one, to end in ARGV[2] seconds. It returns the time and all leases.
_LEASE_SCRIPT = """
local now = redis.call('TIME')[1]
if ARGV[1] then redis.call('ZADD', KEYS[1], now + ARGV[2], ARGV[1]) end
return {now, redis.call('ZRANGE', KEYS[1], 0, -1, 'WITHSCORES')}
"""


@dataclass(frozen=True)
class _Lease:
    member: bytes
    copy: RedisCopy
    reader: str
    seconds_left: int


class RedisCatalog:
    def __init__(self, client: RedisClient, config: _native.TableConfig) -> None:
        self.client, self.layout = client, Layout.of(config)
        self._key = f"hotrow{{{self.layout.tag}}}leases"
        # A store that is restarted has the same name, and so takes over its own lease.
        self._reader = f"{socket.gethostname()}:{_native.store_socket(config)}"

    def hps_copy(self) -> RedisCopy:
        """The copy under HPS's names, with the content that its bookmarks give, if any."""
        settings = self.client.settings
        copy = RedisCopy(
            self.client, self.layout, self.layout.tag, FOREIGN, settings.num_partitions
        )
        partitions = copy.inspect()
        bookmark = next((each.bookmark for each in partitions if each.bookmark), None)
        if bookmark and bookmark.content != FOREIGN:
            return replace(copy, content=bookmark.content, partitions=bookmark.partitions)
        if "num_partitions" in settings.model_fields_set:
            return copy
        if bookmark:
            return replace(copy, partitions=bookmark.partitions)
        used = [number for number, partition in enumerate(partitions) if partition.size]
        # HPS and earlier releases defaulted to the number of cores, so the data has to tell.
        for count in range(used[-1] + 1, copy.partitions) if used else ():
            if self._find_misplaced_keys(replace(copy, partitions=count)) is None:
                return replace(copy, partitions=count)
        return copy

    def side_copy(self, content: str) -> RedisCopy:
        """The copy for files that cannot have HPS's names. Only their own rows go into it."""
        partitions = self.client.settings.num_partitions
        name = f"{self.layout.tag}@{content}-{partitions}"
        return RedisCopy(self.client, self.layout, name, content, partitions)

    def copies(self) -> list[RedisCopy]:
        return list(dict.fromkeys(lease.copy for lease in self._leases()))

    def check_layout(self, copy: RedisCopy) -> None:
        """Fail if a sample of the keys was written with other settings, and would seem absent."""
        if (key := self._find_misplaced_keys(copy)) is not None:
            raise self.client.error(
                f"{key} holds keys that num_partitions {copy.partitions} looks for elsewhere; "
                "set num_partitions to the number that they were written with"
            )

    def version_1_bookmark(self) -> BookmarkV1 | None:
        (text,) = self.client.run([("GET", f"hotrow{{{self.layout.tag}}}")])
        return BookmarkV1.parse(text, f"the bookmark of {self.layout.tag}") if text else None

    def renew(self, copy: RedisCopy) -> bool:
        """Take or extend this process's lease. Returns whether nobody else reads the copy."""
        leases = self._leases(self._member(copy), _LEASE_SECONDS)
        return not any(
            lease.copy.name == copy.name and lease.reader != self._reader and lease.seconds_left > 0
            for lease in leases
        )

    def release(self, copy: RedisCopy) -> None:
        self._leases(self._member(copy), 0)

    def delete_unused(self, for_seconds: float, keep: RedisCopy | None = None) -> None:
        """Delete the copies whose last lease ended at least so long ago, unless they are pinned."""
        leases = self._leases()
        in_use = {lease.copy for lease in leases if lease.seconds_left > -for_seconds} | {keep}
        ended = [lease for lease in leases if lease.seconds_left <= -for_seconds]
        for copy in {lease.copy for lease in ended} - in_use:
            logger.debug("deleting %s (%s) from Redis unless it is pinned", copy.name, copy.content)
            copy.delete()
        for lease in ended:
            is_only_record = lease.copy not in in_use and self._exists(lease.copy)
            if lease.copy != keep and not is_only_record:
                self.client.run([("ZREM", self._key, lease.member)])

    @staticmethod
    def _exists(copy: RedisCopy) -> bool:
        return any(each.bookmark and copy.owns(each.bookmark) for each in copy.inspect())

    def _member(self, copy: RedisCopy) -> str:
        return f"{copy.name} {copy.content} {copy.partitions} {self._reader}"

    def _leases(self, *change: object) -> list[_Lease]:
        ((now, items),) = self.client.run([("EVAL", _LEASE_SCRIPT, 1, self._key, *change)])
        leases = []
        for member, expiry in zip(items[::2], items[1::2], strict=True):
            name, content, partitions, reader = member.decode().split(" ", 3)
            copy = RedisCopy(self.client, self.layout, name, content, int(partitions))
            leases.append(_Lease(member, copy, reader, int(expiry) - int(now)))
        return leases

    def _find_misplaced_keys(self, copy: RedisCopy) -> str | None:
        """The name of a hash that has many keys which a lookup in `copy` would not find."""
        store = f"Redis at {self.client.settings.address}"
        # One more hash than `copy` has is sampled, because all those below it may look right.
        for partition in range(copy.partitions + 1):
            sample = next(copy.scan(copy.rows_key(partition), _SAMPLED_KEYS), [])
            fields = [field for field, _ in sample[:_SAMPLED_KEYS]]
            for field in fields:
                self.layout.check_stored_key(field, store)
            homes = self.layout.partitions(self.layout.decode_keys(fields), copy.partitions)
            checks = [
                ("HEXISTS", copy.rows_key(home), field)
                for field, home in zip(fields, homes.tolist(), strict=True)
                if home != partition
            ]
            # A wrong count misplaces at least half of some hash. A few may be an older table's.
            if self.client.run(checks).count(False) > len(fields) / 4:
                return copy.rows_key(partition)
        return None
