"""HPS's Kafka messages, and sending a delta as such messages.

A message is "HCTR", the size of a row in bytes, and then pairs of a key and its row.
"""

import struct
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from hotrow.bundle.delta import Delta
from hotrow.common.errors import HotrowError, require
from hotrow.hps_config.stores import UpdateSource
from hotrow.plugin import _native
from hotrow.plugin.stores.files import TableFiles
from hotrow.plugin.stores.layout import Layout
from hotrow.plugin.updates.live import as_logged

FILES_HEADER = "hotrow-files"
"""A Kafka header with the identity of the table files that a message is meant for."""

_HEADER = struct.Struct("<4sI")
_MESSAGE_BYTES = 256 << 10
_KEY_GROUPS = 8
_NEW_TOPIC_SECONDS = 0.1
_MAX_QUEUED_MESSAGES = 256


def _pair_type(layout: Layout) -> np.dtype[np.void]:
    return np.dtype([("key", layout.key_type), ("row", "<f4", (layout.width,))])


def encode_messages(layout: Layout, delta: Delta) -> Iterator[tuple[int, bytes]]:
    """Yield each message with its key group.

    A key is in the same group as with HPS's producer, so its updates stay in order whichever of
    the two sends them.
    """
    pair_type, keys = _pair_type(layout), delta.keys.astype(layout.key_type)
    groups = layout.partitions(delta.keys, _KEY_GROUPS)
    step = (_MESSAGE_BYTES - _HEADER.size) // pair_type.itemsize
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
        raise HotrowError(f"found a message that starts {message[:8]!r}, expected HCTR")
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


def _count_partitions(kafka: Any, producer: Any, tag: str, timeout: float) -> int:
    """A broker that creates a topic on demand first answers that it has no such topic."""
    deadline = time.monotonic() + timeout
    transient = (kafka.KafkaError.UNKNOWN_TOPIC_OR_PART, kafka.KafkaError.LEADER_NOT_AVAILABLE)
    while not (topic := producer.list_topics(tag, timeout).topics[tag]).partitions:
        error = topic.error or kafka.KafkaError(transient[0])
        if error.code() not in transient or time.monotonic() >= deadline:
            raise kafka.KafkaException(error)
        time.sleep(_NEW_TOPIC_SECONDS)
    return len(topic.partitions)


def publish(source: UpdateSource, config: _native.TableConfig, delta: Delta, timeout: float) -> int:
    """Send a delta, and return the number of messages once the brokers have them all."""
    if delta.deleted.size:
        raise HotrowError("the delta deletes keys, but HPS's Kafka messages can carry only upserts")
    kafka, layout = require("confluent_kafka", "stores"), Layout.of(config)
    messages, count = encode_messages(layout, as_logged(config, delta)), 0
    files = TableFiles.find(config)
    headers = {FILES_HEADER: files.identity} if files else {}
    failures: list[Any] = []
    settings = {
        "enable.idempotence": True,
        "message.timeout.ms": int(timeout * 1000) + 10,
        # A broker limits the size of a batch. This is HPS's size, so its topics accept our batches.
        "message.max.bytes": _MESSAGE_BYTES + 1024,
        "delivery.report.only.error": True,
        "on_delivery": lambda error, _: failures.append(error),
        "log_level": 0,
    }
    producer = kafka.Producer(connection_settings(source) | settings)
    try:
        partitions = _count_partitions(kafka, producer, layout.tag, timeout)
        for group, message in messages:
            while len(producer) > _MAX_QUEUED_MESSAGES:
                producer.poll(0.01)
            if failures:  # Otherwise each full queue would wait for lost brokers again.
                break
            producer.produce(layout.tag, message, partition=group % partitions, headers=headers)
            count += 1
        producer.flush()
        if failures:
            raise kafka.KafkaException(failures[0])
    except kafka.KafkaException as error:
        problem = f"Kafka at {source.brokers}, topic {layout.tag}: {error.args[0].str()}"
        if count:
            problem += ". Some of the delta may have been sent; sending it again is harmless"
        raise HotrowError(problem) from None
    return count
