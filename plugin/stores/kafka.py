"""Updates through Kafka, in HPS's messages: "HCTR", a row's size, then keys and rows in turn."""

import logging
import re
import socket
import struct
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from hotrow.bundle.delta import Delta
from hotrow.common.errors import HotrowError, require
from hotrow.hps_config.stores import UpdateSource
from hotrow.plugin import _native
from hotrow.plugin.stores.tier import Layout
from hotrow.plugin.updates.live import as_logged
from hotrow.plugin.updates.log import TableLog, key_note
from hotrow.plugin.updates.writer import writing

logger = logging.getLogger(__name__)

_HEADER = struct.Struct("<4sI")
_MESSAGE_BYTES = 256 << 10
_KEY_GROUPS = 8
_METADATA_SECONDS, _NEW_TOPIC_SECONDS = 3, 0.1
_MOST_UNSENT = 256
_COMMIT_WAIT_MS, _QUIET_SECONDS = 2000, 60
# A stream's log is compacted when it has doubled and is at least this long.
_COMPACT_FROM_BYTES, _VERSIONS_KEPT = 1 << 30, 64


def _pair_type(layout: Layout) -> np.dtype[np.void]:
    return np.dtype([("key", layout.key_type), ("row", "<f4", (layout.width,))])


def encode_messages(layout: Layout, delta: Delta) -> Iterator[tuple[int, bytes]]:
    """With each message its key group. A key has the same one here as with HPS's producer, so its
    updates keep their order whichever sends them."""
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


def _connection(source: UpdateSource) -> dict[str, Any]:
    return {"bootstrap.servers": source.brokers.replace(";", ",")}


def _count_partitions(kafka: Any, producer: Any, tag: str, timeout: float) -> int:
    """A broker that creates a topic on demand first answers that it has no such topic."""
    deadline = time.monotonic() + timeout
    passing = (kafka.KafkaError.UNKNOWN_TOPIC_OR_PART, kafka.KafkaError.LEADER_NOT_AVAILABLE)
    while not (topic := producer.list_topics(tag, timeout).topics[tag]).partitions:
        error = topic.error or kafka.KafkaError(passing[0])
        if error.code() not in passing or time.monotonic() >= deadline:
            raise kafka.KafkaException(error)
        time.sleep(_NEW_TOPIC_SECONDS)
    return len(topic.partitions)


def publish(source: UpdateSource, config: _native.TableConfig, delta: Delta, timeout: float) -> int:
    """Returns the number of messages, once the brokers have them all."""
    if delta.deleted.size:
        raise HotrowError(
            "found keys to delete, expected only upserts: HPS's messages have no other"
        )
    kafka, layout = require("confluent_kafka", "stores"), Layout.of(config)
    messages, count = encode_messages(layout, as_logged(config, delta)), 0
    failures: list[Any] = []
    settings = {
        "enable.idempotence": True,
        "message.timeout.ms": int(timeout * 1000) + 10,
        # A broker's limit is on a batch of messages. This is HPS's, so its topics take ours.
        "message.max.bytes": _MESSAGE_BYTES + 1024,
        "delivery.report.only.error": True,
        "on_delivery": lambda error, _: failures.append(error),
        "log_level": 0,
    }
    producer = kafka.Producer(_connection(source) | settings)
    try:
        partitions = _count_partitions(kafka, producer, layout.tag, timeout)
        for group, message in messages:
            while len(producer) > _MOST_UNSENT:
                producer.poll(0.01)
            if failures:  # Or lost brokers would be waited for again with each queueful.
                break
            producer.produce(layout.tag, message, partition=group % partitions)
            count += 1
        producer.flush()
        if failures:
            raise kafka.KafkaException(failures[0])
    except kafka.KafkaException as error:
        sent = ". Some of the delta may have been sent; sending it again is harmless"
        raise HotrowError(
            f"Kafka at {source.brokers}, topic {layout.tag}: {error.args[0].str()}"
            + (sent if count else "")
        ) from None
    return count


class _Topic:
    def __init__(self, config: _native.TableConfig) -> None:
        self.config, self.layout = config, Layout.of(config)
        self.log = TableLog(config.folder, config.width)

    def batches(self, messages: Sequence[Any], rows: int) -> Iterator[tuple[Delta, dict[str, int]]]:
        """Whole messages, joined until they have enough rows, and the offsets that they reach."""
        deltas, offsets, held = [Delta.of([], np.empty((0, self.layout.width)))], {}, 0
        for message in messages:
            offsets[str(message.partition())] = message.offset() + 1
            try:
                deltas.append(
                    as_logged(self.config, decode_message(self.layout, message.value() or b""))
                )
                held += len(deltas[-1].keys)
            except HotrowError as error:
                place = f"partition {message.partition()}, offset {message.offset()}"
                logger.warning(f"{self.layout.tag}, {place}: skipped: {error}")
            if message is messages[-1] or held >= rows:
                keys = np.concatenate([delta.keys for delta in deltas])
                yield Delta.of(keys, np.concatenate([delta.vectors for delta in deltas])), offsets
                deltas, offsets, held = deltas[:1], {}, 0

    def append(self, delta: Delta, offsets: dict[str, int]) -> None:
        with writing(self.log) as writer:
            note = {"source": "kafka", "offsets": self.log.offsets() | offsets}
            writer.append(delta, note | key_note(self.config))

    def compact_if_long(self) -> None:
        records = self.log.records
        if len(records) <= 2 * _VERSIONS_KEPT:
            return
        if records[-1].end > max(_COMPACT_FROM_BYTES, 2 * records[0].end):
            with writing(self.log) as writer:
                writer.compact(_VERSIONS_KEPT)


class _Complaints(logging.Handler):
    """Ours and the library's, which while the brokers are away has twenty a second."""

    def __init__(self, brokers: str) -> None:
        super().__init__(logging.WARNING)
        self._brokers = brokers
        self._said: dict[str, float] = {}

    def say(self, problem: str, kind: str = "") -> None:
        now = time.monotonic()
        self._said = {k: at for k, at in self._said.items() if now - at < _QUIET_SECONDS}
        if (kind or problem) not in self._said:
            self._said[kind or problem] = now
            logger.warning(f"updates from Kafka at {self._brokers}: {problem}")

    def emit(self, record: logging.LogRecord) -> None:
        kind, _, rest = record.getMessage().partition(" ")
        # Each jump in the offsets tells of other lost updates.
        self.say(re.sub(r"^\[.*?\] \[thrd:.*?\]: ", "", rest), "" if kind == "OFFSET" else kind)


class Consumer:
    """Moves messages into the tables' logs. The logs hold the offsets to resume from, so rows and
    offsets cannot disagree; the commits to Kafka come afterwards, for those who watch the lag."""

    def __init__(self, source: UpdateSource, tables: Sequence[_native.TableConfig]) -> None:
        self._source, self._kafka = source, require("confluent_kafka", "stores")
        self._topics = {Layout.of(config).tag: _Topic(config) for config in tables}
        self._assigned: set[tuple[str, int]] = set()
        # Where the log left off, for each partition until its first message comes.
        self._resumed_at: dict[tuple[str, int], int] = {}
        self._complaints, logger = _Complaints(source.brokers), logging.Logger("kafka")
        logger.addHandler(self._complaints)
        settings = {
            "logger": logger,
            # The group is never joined, so this only limits how long a commit holds up the close.
            "session.timeout.ms": _COMMIT_WAIT_MS,
            "group.id": f"hotrow.{socket.gethostname()}",
            "enable.auto.commit": False,
            "auto.offset.reset": "earliest",
            "socket.receive.buffer.bytes": source.receive_buffer_size,
            "fetch.wait.max.ms": min(source.poll_timeout_ms, 100),
            "fetch.error.backoff.ms": min(source.failure_backoff_ms, 300_000),
        }
        self._consumer = self._kafka.Consumer(_connection(source) | settings)

    def run(self, stopping: threading.Event) -> None:
        source, next_discovery = self._source, 0.0
        while not stopping.is_set():
            try:
                if time.monotonic() >= next_discovery:
                    next_discovery = time.monotonic() + 2 * _METADATA_SECONDS  # If it fails.
                    next_discovery = self._discover() + time.monotonic()
                first = self._consumer.poll(min(source.poll_timeout_ms / 1000, 1))
                if first is not None:  # An empty message is false.
                    more = self._consumer.consume(source.max_commit_interval - 1, 0)
                    self._take([first, *more], stopping)
            except (self._kafka.KafkaException, HotrowError, OSError) as error:
                self._back_off(error, stopping)
        self._consumer.close()

    def _discover(self) -> float:
        """Returns the seconds until the next look: few, while a topic has yet to appear."""
        known = self._consumer.list_topics(timeout=_METADATA_SECONDS).topics
        for tag, topic in self._topics.items():
            for partition in known[tag].partitions if tag in known else ():
                if (tag, partition) not in self._assigned:
                    offset = topic.log.offsets().get(str(partition), self._kafka.OFFSET_BEGINNING)
                    start = self._kafka.TopicPartition(tag, partition, offset)
                    self._consumer.incremental_assign([start])
                    self._assigned.add((tag, partition))
                    self._resumed_at[tag, partition] = max(offset, 0)
        interval = self._source.metadata_refresh_interval_ms / 1000
        return interval if self._topics.keys() <= known.keys() else min(interval, 0.5)

    def _take(self, messages: list[Any], stopping: threading.Event) -> None:
        by_topic, reached = defaultdict(list), {}
        for message in messages:
            if message.error():
                self._complaints.say(message.error().str())
            else:
                self._check_start(message.topic(), message.partition(), message.offset())
                by_topic[message.topic()].append(message)
                reached[message.topic(), message.partition()] = message.offset() + 1
        for tag, own in by_topic.items():
            for delta, offsets in self._topics[tag].batches(own, self._source.rows_per_version):
                # These messages will not come again, so nothing goes on until they are logged.
                while delta.keys.size and not self._logged(tag, delta, offsets, stopping):
                    if stopping.is_set():
                        return
        if reached:
            places = [self._kafka.TopicPartition(*place, at) for place, at in reached.items()]
            self._consumer.commit(offsets=places, asynchronous=True)
        for tag in by_topic:
            self._topics[tag].compact_if_long()

    def _check_start(self, tag: str, partition: int, offset: int) -> None:
        """The library goes to a partition's oldest message if the one asked for is not there."""
        expected = self._resumed_at.pop((tag, partition), offset)
        found = f"warning: {tag}, partition {partition}: found offset {offset}, expected {expected}"
        if offset < expected:
            logger.warning(f"{found}; the topic seems to be a new one, and is read from its start")
        elif offset > expected:
            # A transaction's marker also leaves a gap, and loses nothing.
            place, oldest = self._kafka.TopicPartition(tag, partition), offset
            with suppress(self._kafka.KafkaException):
                oldest, _ = self._consumer.get_watermark_offsets(place, _METADATA_SECONDS)
            if oldest > expected:
                logger.warning(
                    f"{found}; the brokers have deleted those updates, so the table lacks them"
                )

    def _logged(
        self, tag: str, delta: Delta, offsets: dict[str, int], stopping: threading.Event
    ) -> bool:
        try:
            self._topics[tag].append(delta, offsets)
        except (HotrowError, OSError) as error:
            self._back_off(error, stopping)
            return False
        return True

    def _back_off(self, error: Exception, stopping: threading.Event) -> None:
        self._complaints.say(str(error))
        stopping.wait(self._source.failure_backoff_ms / 1000)
