"""Redis in HPS's layout: a table is several hashes from raw keys to raw rows.

Beside each is a hash of eviction data: 8 bytes of Unix time, or a decimal count of uses.
"""

import itertools
import time
from collections import deque
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from hotrow.bundle.delta import Delta
from hotrow.common.errors import HotrowError
from hotrow.hps_config.stores import NO_LIMIT
from hotrow.plugin.stores.redis_client import Command, RedisClient
from hotrow.plugin.stores.tier import Answer, Layout
from hotrow.plugin.updates.log import Keys

# Uses are only hints, so the oldest are dropped when Redis cannot keep up with them.
_MOST_PENDING_USES = 64
# Redis serves nobody else during a command.
_LONGEST_SCAN, _SCAN_BYTES, _LONGEST_LISTING = 10_000, 4 << 20, 250_000
_SAMPLED_KEYS = 50

Batch = tuple[int, NDArray[np.intp], list[bytes]]
"""A partition, positions of keys in it, and those keys as Redis has them."""


class RedisTier:
    """It evicts only if it `may_evict`, which is when a lower tier has every row."""

    def __init__(self, client: RedisClient, layout: Layout, may_evict: bool) -> None:
        self._client, self._layout, self._settings = client, layout, client.settings
        self._evicts = may_evict and self._settings.overflow_margin != NO_LIMIT
        self._policy = self._settings.overflow_policy if self._evicts else "evict_random"
        self._bookmark_key = f"hotrow{{{layout.tag}}}"
        self._uses: deque[Keys] = deque(maxlen=_MOST_PENDING_USES)

    def hash_name(self, partition: int, suffix: str = "v") -> str:
        return f"hps_et{{{self._layout.tag}/p{partition}}}{suffix}"

    def batches(self, keys: Keys, most: int) -> Iterator[Batch]:
        for partition, places in self._split(keys, most):
            yield partition, places, self._layout.encode_keys(keys[places])

    def _split(self, keys: Keys, most: int) -> Iterator[tuple[int, NDArray[np.intp]]]:
        partitions = self._layout.partitions(keys, self._settings.num_partitions)
        order = np.argsort(partitions, kind="stable")
        present, starts = np.unique(partitions[order], return_index=True)
        for partition, places in zip(present.tolist(), np.split(order, starts)[1:], strict=True):
            for first in range(0, len(places), most):
                yield partition, places[first : first + most]

    def read(self, keys: Keys) -> list[Answer]:
        batches = list(self._split(keys, self._settings.keys_per_read))
        fields = keys.astype(self._layout.key_type)
        replies = self._client.read_hashes([(self.hash_name(p), fields[at]) for p, at in batches])
        answers = [(places, rows) for (_, places), rows in zip(batches, replies, strict=True)]
        by_time = self._policy == "evict_oldest" and self._settings.refresh_time_after_fetch
        if by_time or self._policy == "evict_least_used":
            found = [
                places[np.array([row is not None for row in rows])] for places, rows in answers
            ]
            self._uses.append(keys[np.concatenate(found)])
        return list(answers)

    def record_uses(self) -> None:
        """Off the request path."""
        while self._uses:
            self._touch(self.batches(self._uses.popleft(), self._settings.keys_per_write))

    def write(self, delta: Delta) -> None:
        most = self._settings.keys_per_write
        commands: list[Command] = []
        for partition, _, fields in self.batches(delta.deleted, most):
            commands += self._deleting(partition, fields)
        batches = list(self.batches(delta.keys, most))
        for partition, places, fields in batches:
            pairs = zip(fields, self._layout.encode_rows(delta.vectors[places]), strict=True)
            commands.append(("HSET", self.hash_name(partition), *itertools.chain(*pairs)))
        self._client.run(commands)
        self._touch(batches)
        if self._evicts:
            partitions = {partition for partition, _, _ in batches}
            sizes = self._client.run([("HLEN", self.hash_name(p)) for p in partitions])
            for partition, size in zip(partitions, sizes, strict=True):
                if size > self._settings.overflow_margin:
                    self._evict(partition, size)

    def exists(self) -> bool:
        partitions = range(self._settings.num_partitions)
        return any(self._client.run([("HLEN", self.hash_name(p)) for p in partitions]))

    def check_layout(self) -> None:
        """Looks a sample of the stored keys up. With the wrong settings, they would seem absent."""
        store, count = f"Redis at {self._settings.address}", self._settings.num_partitions
        # One hash more than is configured, since those below it may all be right.
        for partition in range(count + 1):
            scan = self._scan(self.hash_name(partition), _SAMPLED_KEYS)
            fields = [field for field, _ in itertools.islice(scan, _SAMPLED_KEYS)]
            for field in fields:
                self._layout.check_stored_key(field, store)
            keys = np.frombuffer(b"".join(fields), self._layout.key_type).astype(np.int64)
            strays = keys[self._layout.partitions(keys, count) != partition]
            lacking = sum(rows.count(None) for _, rows in self.read(strays)) if strays.size else 0
            # A wrong count misplaces half of some hash or more. A few may be an older table's.
            if lacking > len(keys) / 4:
                raise HotrowError(
                    f"{store}: found keys in {self.hash_name(partition)} that num_partitions "
                    f"{count} looks for elsewhere, expected the number that they were written with"
                )

    def read_bookmark(self) -> bytes | None:
        bookmark: bytes | None = self._client.run([("GET", self._bookmark_key)])[0]
        return bookmark

    def write_bookmark(self, bookmark: bytes) -> None:
        self._client.run([("SET", self._bookmark_key, bookmark)])

    def _deleting(self, partition: int, fields: list[bytes]) -> list[Command]:
        return [("HDEL", self.hash_name(partition, suffix), *fields) for suffix in "vt"]

    def _touch(self, batches: Iterable[Batch]) -> None:
        if self._policy == "evict_random":
            return
        named = [(self.hash_name(partition, "t"), fields) for partition, _, fields in batches]
        if self._policy == "evict_oldest":
            now = int(time.time()).to_bytes(8, "little")
            self._client.run(
                [("HSET", name, *itertools.chain(*((f, now) for f in fs))) for name, fs in named]
            )
            return
        uses = [(name, field) for name, fields in named for field in fields]
        counts = self._client.run([("HINCRBY", *use, 1) for use in uses], keeps_refusals=True)
        # Redis cannot add to a time, which evict_oldest may have left there.
        refused = [use for use, n in zip(uses, counts, strict=True) if not isinstance(n, int)]
        self._client.run([("HSET", *use, 1) for use in refused])

    def _scan(self, name: str, step: int) -> Iterator[tuple[bytes, bytes]]:
        """A field may come twice."""
        cursor = None
        while cursor != 0:
            cursor, found = self._client.run([("HSCAN", name, cursor or 0, "COUNT", step)])[0]
            yield from found.items()

    def _fields(self, partition: int, size: int) -> list[bytes]:
        """HKEYS sends no rows, but on a long hash it outlasts the time-out at every try."""
        if size <= _LONGEST_LISTING:
            return list(self._client.run([("HKEYS", self.hash_name(partition))])[0])
        step = min(_LONGEST_SCAN, _SCAN_BYTES // (4 * self._layout.width))
        return list({field for field, _ in self._scan(self.hash_name(partition), step)})

    def _worths(self, partition: int) -> dict[bytes, int]:
        """What the other policy left counts for nothing. A time's bytes are never all digits."""
        found = self._scan(self.hash_name(partition, "t"), _LONGEST_SCAN)
        if self._policy == "evict_least_used":
            return {field: int(data) for field, data in found if data.isdigit()}
        if self._policy == "evict_oldest":
            return {f: int.from_bytes(data, "little") for f, data in found if not data.isdigit()}
        return {}

    def _evict(self, partition: int, size: int) -> None:
        settings, most = self._settings, self._settings.keys_per_write
        fields, worths = self._fields(partition, size), self._worths(partition)
        shuffled = [fields[i] for i in np.random.default_rng().permutation(len(fields))]
        shuffled.sort(key=lambda field: worths.get(field, 0), reverse=True)
        kept = int(settings.overflow_margin * settings.overflow_resolution_target)
        for first in range(kept, len(shuffled), most):
            self._client.run(self._deleting(partition, shuffled[first : first + most]))
        # Halved, so that what was popular long ago can leave.
        for first in range(0, kept if self._policy == "evict_least_used" else 0, most):
            halved = ((f, worths.get(f, 0) // 2) for f in shuffled[first : min(kept, first + most)])
            self._client.run([("HSET", self.hash_name(partition, "t"), *itertools.chain(*halved))])
