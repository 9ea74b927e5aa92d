"""One copy of a table in Redis, in HPS's layout: a hash from keys to rows for each partition.

Each partition also has a hash of eviction data and a bookmark, in the same hash slot. Rows are
written by a Lua script that first checks the bookmark. So a process that was paused cannot write
into a copy that has since been given to other files, or has gone back to a snapshot.
"""

import functools
import itertools
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hotrow.bundle.delta import Delta
from hotrow.plugin.stores.bookmark import Bookmark
from hotrow.plugin.stores.layout import Layout
from hotrow.plugin.stores.redis_client import Command, RedisClient
from hotrow.plugin.stores.tier import LogPosition, Positions
from hotrow.plugin.updates.log import Keys

Fields = Mapping[str, str | int | float]

# KEYS are the bookmark, the rows and the eviction data. ARGV holds three lists, each after its
# length: fields that the bookmark must have, fields to set in it, and keys to delete. Pairs of
# keys and rows follow. It returns 1, or 0 if the bookmark differs.
_WRITE_SCRIPT = """
local next_argument = 1
local function next_list()
  local first = next_argument + 1
  next_argument = first + tonumber(ARGV[next_argument])
  return first, next_argument - 1
end
local function call_in_chunks(command, key, first, last)
  for start = first, last, 2000 do
    redis.call(command, key, unpack(ARGV, start, math.min(start + 1999, last)))
  end
end

local first, last = next_list()
for i = first, last, 2 do
  if (redis.call('HGET', KEYS[1], ARGV[i]) or '') ~= ARGV[i + 1] then return 0 end
end
call_in_chunks('HSET', KEYS[1], next_list())
local size = redis.call('HLEN', KEYS[2])
first, last = next_list()
call_in_chunks('HDEL', KEYS[2], first, last)
call_in_chunks('HDEL', KEYS[3], first, last)
call_in_chunks('HSET', KEYS[2], next_argument, #ARGV)
local growth = redis.call('HLEN', KEYS[2]) - size
if growth ~= 0 then redis.call('HINCRBY', KEYS[1], 'rows', growth) end
return 1
"""
_DELETE_SCRIPT = """
local bookmark = redis.call('HMGET', KEYS[1], 'content', 'pinned')
if bookmark[1] == ARGV[1] and bookmark[2] ~= '1' then redis.call('UNLINK', unpack(KEYS)) end
"""


def _flatten(fields: Fields) -> list[str | int | float]:
    """Redis has no booleans, so they become 0 and 1."""
    items: list[str | int | float] = []
    for name, value in fields.items():
        items += [name, int(value) if isinstance(value, bool) else value]
    return items


@functools.lru_cache(maxsize=1 << 14)
def _parse_bookmark(items: tuple[bytes, ...]) -> Bookmark:
    fields: dict[str, Any] = {
        name.decode(): value.decode() for name, value in zip(items[::2], items[1::2], strict=True)
    }
    fields["format_version"] = int(fields.get("format_version", 2))
    return Bookmark.model_validate(fields, strict=False)


def parse_bookmark(reply: list[bytes] | dict[bytes, bytes]) -> Bookmark | None:
    """Take a reply to HGETALL, either raw or as redis-py's pipeline returns it."""
    items = tuple(itertools.chain(*reply.items()) if isinstance(reply, dict) else reply)
    return _parse_bookmark(items) if items else None


@dataclass(frozen=True)
class Partition:
    """The state of a partition at one moment."""

    bookmark: Bookmark | None
    size: int


@dataclass(frozen=True)
class RedisCopy:
    client: RedisClient
    layout: Layout
    name: str
    """The table's tag for the copy that HPS can read. Other copies add a suffix to it."""
    content: str
    partitions: int

    @property
    def has_hps_name(self) -> bool:
        return self.name == self.layout.tag

    def rows_key(self, partition: int) -> str:
        return f"hps_et{{{self.name}/p{partition}}}v"

    def eviction_key(self, partition: int) -> str:
        return f"hps_et{{{self.name}/p{partition}}}t"

    def bookmark_key(self, partition: int) -> str:
        return f"hotrow{{{self.name}/p{partition}}}"

    def owns(self, bookmark: Bookmark) -> bool:
        return (bookmark.content, bookmark.partitions) == (self.content, self.partitions)

    def split(self, keys: Keys, batch_size: int) -> Iterator[tuple[int, Positions]]:
        """Yield batches of keys that share a partition, as the partition and their positions."""
        partitions = self.layout.partitions(keys, self.partitions)
        order = np.argsort(partitions, kind="stable")
        present, starts = np.unique(partitions[order], return_index=True)
        for partition, positions in zip(present.tolist(), np.split(order, starts)[1:], strict=True):
            for first in range(0, len(positions), batch_size):
                yield partition, positions[first : first + batch_size]

    def inspect(self) -> list[Partition]:
        replies = self.client.read(
            [
                [("HGETALL", self.bookmark_key(partition)), ("HLEN", self.rows_key(partition))]
                for partition in range(self.partitions)
            ]
        )
        return [Partition(parse_bookmark(bookmark), size) for bookmark, size in replies]

    def scan(self, key: str, step: int) -> Iterator[list[tuple[bytes, bytes]]]:
        """Yield a hash's fields and values, about `step` at a time. A field may come twice."""
        cursor = 0
        while True:
            ((cursor, found),) = self.client.run([("HSCAN", key, cursor, "COUNT", step)])
            if found:
                yield list(found.items())
            if cursor == 0:
                return

    def create_bookmarks(self, bookmarks: Mapping[int, Bookmark]) -> bool:
        """Give these partitions a bookmark if they have none, and return whether all had none."""
        return self._run_all(
            self._write_command(partition, {"content": ""}, bookmark.model_dump())
            for partition, bookmark in bookmarks.items()
        )

    def update_bookmarks(
        self, changes: Mapping[int, Fields], before: Sequence[Bookmark | None] = ()
    ) -> bool:
        """Set fields in these partitions' bookmarks, unless updates were written since `before`."""
        return self._run_all(
            self._write_command(number, self._state(before[number] if before else None), fields)
            for number, fields in changes.items()
        )

    def write_file_rows(self, rows: Delta) -> bool:
        """These may overwrite updates, so the log has to be written again from its start."""
        changes: Fields = {"version": 0, "step": ""}
        return self._run_all(self._write_commands(rows, self._state(), changes))

    def write_promoted_rows(self, rows: Delta, bookmark: Bookmark) -> bool:
        """Write rows from a lower tier, unless an update has begun since `bookmark` was read."""
        return self._run_all(self._write_commands(rows, self._state(bookmark), {}))

    def write_updates(
        self, deltas: Iterable[Delta], log: LogPosition, before: Sequence[Bookmark]
    ) -> bool:
        """Write a net change over partitions that have the bookmarks `before`.

        Each write checks and replaces the `step` that the one before it left in the bookmark. So
        the version advances only if no write was lost in a failover, or crossed by another one.
        """
        steps = [secrets.token_hex(8) for _ in before]
        starts = []
        for partition, bookmark in enumerate(before):
            changes: Fields = {
                "log_id": log.log_id,
                "started_version": log.version,
                "version": bookmark.version_of(log),
                "step": steps[partition],
            }
            starts.append(self._write_command(partition, self._state(bookmark), changes))
        if not self._run_all(starts):
            return False
        for delta in deltas:
            commands = []
            for partition, deleted, pairs in self._batches(delta):
                previous, steps[partition] = steps[partition], secrets.token_hex(8)
                commands.append(
                    self._write_command(
                        partition, {"step": previous}, {"step": steps[partition]}, deleted, pairs
                    )
                )
            if not self._run_all(commands):
                return False
        return self._run_all(
            self._write_command(partition, {"step": step}, {"version": log.version})
            for partition, step in enumerate(steps)
        )

    def evict(self, partition: int, fields: list[bytes]) -> None:
        self.client.run([self._write_command(partition, self._state(), {}, fields)])

    def delete(self) -> None:
        """Delete each partition that still has this content and is not pinned."""
        self.client.run(
            [
                ("EVAL", _DELETE_SCRIPT, 3, *self._keys(partition), self.content)
                for partition in range(self.partitions)
            ]
        )

    def _write_command(
        self,
        partition: int,
        expected: Fields,
        changes: Fields,
        deleted: Sequence[bytes] = (),
        pairs: Sequence[bytes] = (),
    ) -> Command:
        arguments: list[object] = []
        for items in (_flatten(expected), _flatten(changes), deleted):
            arguments += [len(items), *items]
        return ("EVAL", _WRITE_SCRIPT, 3, *self._keys(partition), *arguments, *pairs)

    def _state(self, bookmark: Bookmark | None = None) -> Fields:
        """The fields that identify this copy and, with a bookmark, its position in the log."""
        fields: dict[str, str | int] = {"content": self.content, "partitions": self.partitions}
        if bookmark:
            fields |= bookmark.model_dump(include={"log_id", "started_version", "version"})
        return fields

    def _keys(self, partition: int) -> tuple[str, str, str]:
        return self.bookmark_key(partition), self.rows_key(partition), self.eviction_key(partition)

    def _batches(self, delta: Delta) -> Iterator[tuple[int, list[bytes], list[bytes]]]:
        """Yield a partition, keys to delete from it, and alternating keys and rows to write."""
        layout, batch_size = self.layout, self.client.settings.keys_per_write
        for partition, positions in self.split(delta.deleted, batch_size):
            yield partition, layout.encode_keys(delta.deleted[positions]), []
        for partition, positions in self.split(delta.keys, batch_size):
            keys, rows = delta.keys[positions], delta.vectors[positions]
            pairs = zip(layout.encode_keys(keys), layout.encode_rows(rows), strict=True)
            yield partition, [], list(itertools.chain(*pairs))

    def _write_commands(self, delta: Delta, expected: Fields, changes: Fields) -> list[Command]:
        return [
            self._write_command(partition, expected, changes, deleted, pairs)
            for partition, deleted, pairs in self._batches(delta)
        ]

    def _run_all(self, commands: Iterable[Command]) -> bool:
        return all(self.client.run(list(commands)))
