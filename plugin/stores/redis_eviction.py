"""Keeping each partition in Redis within `overflow_margin`, with HPS's eviction data.

That data is a hash from each key to 8 bytes of Unix time (LRU) or to a decimal count of uses (LFU).
"""

import itertools
import time
from collections import deque

import numpy as np

from hotrow.hps_config.stores import NO_LIMIT, VolatileDb
from hotrow.plugin.stores.redis_client import Command
from hotrow.plugin.stores.redis_copy import RedisCopy
from hotrow.plugin.stores.tier import Answer, rows_per_chunk
from hotrow.plugin.updates.log import Keys

# Reads are only hints for eviction, so the oldest are dropped when Redis cannot keep up with them.
_MAX_PENDING_READS = 64
# Redis serves nobody else during a command, so larger hashes are scanned rather than listed.
_MAX_LISTED_KEYS = 250_000
_SCAN_STEP = 10_000


class Eviction:
    """It is enabled only if `may_evict`, which needs a lower tier that has every row."""

    def __init__(self, settings: VolatileDb, may_evict: bool) -> None:
        self._settings = settings
        self.is_enabled = may_evict and settings.overflow_margin != NO_LIMIT
        self._policy = settings.overflow_policy if self.is_enabled else "evict_random"
        self._pending_reads: deque[Keys] = deque(maxlen=_MAX_PENDING_READS)

    def note_read(self, keys: Keys, answers: list[Answer]) -> None:
        """Remember the hits for `record_reads`, which runs outside the request."""
        is_lru = self._policy == "evict_oldest" and self._settings.refresh_time_after_fetch
        if answers and (is_lru or self._policy == "evict_least_used"):
            hits = [positions[[row is not None for row in rows]] for positions, rows in answers]
            self._pending_reads.append(keys[np.concatenate(hits)])

    def record_reads(self, copy: RedisCopy) -> None:
        while self._pending_reads:
            self._record_uses(copy, self._pending_reads.popleft())

    def after_write(self, copy: RedisCopy, keys: Keys) -> None:
        if not self.is_enabled:
            return
        self._record_uses(copy, keys)
        for number, partition in enumerate(copy.inspect()):
            if partition.size > self._settings.overflow_margin:
                self._evict(copy, number, partition.size)

    def _record_uses(self, copy: RedisCopy, keys: Keys) -> None:
        if self._policy == "evict_random":
            return
        batches = [
            (copy.eviction_key(partition), copy.layout.encode_keys(keys[positions]))
            for partition, positions in copy.split(keys, self._settings.keys_per_write)
        ]
        if self._policy == "evict_oldest":
            now = int(time.time()).to_bytes(8, "little")
            copy.client.run([_hset(key, dict.fromkeys(fields, now)) for key, fields in batches])
            return
        uses = [(key, field) for key, fields in batches for field in fields]
        counts = copy.client.run([("HINCRBY", *use, 1) for use in uses], raise_on_error=False)
        # Redis refuses to increment a time, which evict_oldest may have left there.
        refused = [use for use, n in zip(uses, counts, strict=True) if not isinstance(n, int)]
        copy.client.run([("HSET", *use, 1) for use in refused])

    def _priorities(self, copy: RedisCopy, partition: int) -> dict[bytes, int]:
        """Data that the other policy left is ignored. A time's bytes are never all digits."""
        if self._policy == "evict_random":
            return {}
        entries = itertools.chain.from_iterable(copy.scan(copy.eviction_key(partition), _SCAN_STEP))
        if self._policy == "evict_least_used":
            return {field: int(data) for field, data in entries if data.isdigit()}
        return {
            field: int.from_bytes(data, "little") for field, data in entries if not data.isdigit()
        }

    def _evict(self, copy: RedisCopy, partition: int, size: int) -> None:
        settings, step = self._settings, self._settings.keys_per_write
        fields, priorities = _list_fields(copy, partition, size), self._priorities(copy, partition)
        # The sort is stable, so shuffling first breaks ties at random.
        ranked = [fields[i] for i in np.random.default_rng().permutation(len(fields))]
        ranked.sort(key=lambda field: priorities.get(field, 0), reverse=True)
        target = int(settings.overflow_margin * settings.overflow_resolution_target)
        kept, evicted = ranked[:target], ranked[target:]
        for first in range(0, len(evicted), step):
            copy.evict(partition, evicted[first : first + step])
        if self._policy == "evict_least_used":
            # The counts decay, so that keys that were popular long ago can be evicted.
            for first in range(0, len(kept), step):
                halved = {key: priorities.get(key, 0) // 2 for key in kept[first : first + step]}
                copy.client.run([_hset(copy.eviction_key(partition), halved)])


def _hset(key: str, values: dict[bytes, bytes] | dict[bytes, int]) -> Command:
    return ("HSET", key, *itertools.chain(*values.items()))


def _list_fields(copy: RedisCopy, partition: int, size: int) -> list[bytes]:
    """HKEYS sends no rows, but on a large hash it would exceed the timeout at every attempt."""
    key = copy.rows_key(partition)
    if size <= _MAX_LISTED_KEYS:
        return list(copy.client.run([("HKEYS", key)])[0])
    chunks = copy.scan(key, rows_per_chunk(copy.layout.width))
    return list({field for chunk in chunks for field, _ in chunk})
