"""HPS's Kafka messages, and the settings that all Kafka clients share.

A message is "HCTR", the size of a row in bytes, and then pairs of a key and its row.
"""

import struct
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from hotrow.bundle.delta import Delta
from hotrow.common.errors import HotrowError, require
from hotrow.hps_config.stores import UpdateSource
from hotrow.plugin.stores.layout import Layout

Partition = tuple[str, int]

FILES_HEADER = "hotrow-files"
"""A Kafka header with the identity of the table files that a message is meant for."""

_HEADER = struct.Struct("<4sI")
MAX_MESSAGE_BYTES = 256 << 10
_KEY_GROUPS = 8


def _pair_type(layout: Layout) -> np.dtype[np.void]:
    return np.dtype([("key", layout.key_type), ("row", "<f4", (layout.width,))])


def encode_messages(layout: Layout, delta: Delta) -> Iterator[tuple[int, bytes]]:
    """Yield each message with its key group.

    A key is in the same group as with HPS's producer, so its updates stay in order whichever of
    the two sends them.
    """
    pair_type, keys = _pair_type(layout), delta.keys.astype(layout.key_type)
    groups = layout.partitions(delta.keys, _KEY_GROUPS)
    step = (MAX_MESSAGE_BYTES - _HEADER.size) // pair_type.itemsize
    for group in range(_KEY_GROUPS):
        members = np.flatnonzero(groups == group)
        for first in range(0, len(members), step):
            chosen = members[first : first + step]
            pairs = np.empty(len(chosen), pair_type)
            pairs["key"], pairs["row"] = keys[chosen], delta.vectors[chosen]
            yield group, _HEADER.pack(b"HCTR", 4 * layout.width) + pairs.tobytes()


def decode_message(layout: Layout, message: bytes) -> Delta:
    pair_type, body = _pair_type(layout), memoryview(message)[_HEADER.size :]
    if len(message) < _HEADER.size or not message.startswith(b"HCTR"):
        raise HotrowError(f"found a message that starts with {message[:8]!r}, expected HCTR")
    # HPS announces a topic with a message that has no rows.
    if body and (size := _HEADER.unpack_from(message)[1]) != 4 * layout.width:
        raise HotrowError(f"found rows of {size} bytes, expected {4 * layout.width}")
    if len(body) % pair_type.itemsize:
        raise HotrowError(
            f"found {len(body)} bytes of keys and rows, expected a multiple of {pair_type.itemsize}"
        )
    pairs = np.frombuffer(body, pair_type)
    return Delta.of(pairs["key"], pairs["row"])


def connection_settings(source: UpdateSource) -> dict[str, Any]:
    return {"bootstrap.servers": source.brokers.replace(";", ",")}


def admin_client(source: UpdateSource) -> Any:
    library = require("confluent_kafka.admin", "stores")
    return library.AdminClient(connection_settings(source) | {"log_level": 0})


def offset_bounds(
    admin: Any, partitions: Collection[Partition], timeout: float
) -> dict[Partition, tuple[int, int]]:
    """The oldest offset of each partition, and the next one."""
    kafka = require("confluent_kafka", "stores")
    spec = require("confluent_kafka.admin", "stores").OffsetSpec

    def offsets(which: Any) -> dict[Partition, int]:
        wanted = {kafka.TopicPartition(*each): which for each in partitions}
        futures = admin.list_offsets(wanted, request_timeout=timeout)
        return {(at.topic, at.partition): found.result().offset for at, found in futures.items()}

    oldest, ends = offsets(spec.earliest()), offsets(spec.latest())
    return {each: (oldest[each], ends[each]) for each in partitions}
