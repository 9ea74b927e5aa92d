"""Following the tables' Kafka topics.

Each version in a log records the offsets that it reaches, so rows and offsets cannot disagree. The
offsets are committed to Kafka afterwards, and only so that the lag can be monitored.
"""

import logging
import re
import socket
import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from hotrow.common.errors import HotrowError, require
from hotrow.hps_config.stores import UpdateSource
from hotrow.plugin import _native
from hotrow.plugin.stores.kafka import admin_client, connection_settings
from hotrow.plugin.stores.kafka_groups import TIMEOUT_SECONDS
from hotrow.plugin.stores.kafka_lag import LagReport, SharedTopic
from hotrow.plugin.stores.kafka_topic import FilesReplacedError, Topic, Update

logger = logging.getLogger(__name__)

_COMMIT_WAIT_MS = 2000
_MISSING_TOPIC_SECONDS = 0.5
_REPEAT_WARNING_SECONDS = 60


class ThrottledWarnings(logging.Handler):
    """Logs each kind of problem once a minute. During an outage, librdkafka has 20 a second."""

    def __init__(self, brokers: str) -> None:
        super().__init__(logging.WARNING)
        self._brokers = brokers
        self._last_times: dict[str, float] = {}

    def warn(self, problem: str, kind: str = "") -> None:
        now, kind = time.monotonic(), kind or problem
        self._last_times = {
            earlier: at
            for earlier, at in self._last_times.items()
            if now - at < _REPEAT_WARNING_SECONDS
        }
        if kind not in self._last_times:
            self._last_times[kind] = now
            logger.warning("updates from Kafka at %s: %s", self._brokers, problem)

    def emit(self, record: logging.LogRecord) -> None:
        kind, _, rest = record.getMessage().partition(" ")
        problem = re.sub(r"^\[.*?\] \[thrd:.*?\]: ", "", rest)
        # Each jump in the offsets means that other updates were lost, so none is held back.
        self.warn(problem, "" if kind == "OFFSET" else kind)


def new_consumer(source: UpdateSource, warnings: ThrottledWarnings) -> Any:
    library_logger = logging.Logger("kafka")
    library_logger.addHandler(warnings)
    settings = {
        "logger": library_logger,
        # The group is never joined, so this only limits how long a commit delays the close.
        "session.timeout.ms": _COMMIT_WAIT_MS,
        "group.id": f"hotrow.{socket.gethostname()}",
        "enable.auto.commit": False,
        "auto.offset.reset": "earliest",
        "socket.receive.buffer.bytes": source.receive_buffer_size,
        "fetch.wait.max.ms": min(source.poll_timeout_ms, 100),
        "fetch.error.backoff.ms": min(source.failure_backoff_ms, 300_000),
    }
    return require("confluent_kafka", "stores").Consumer(connection_settings(source) | settings)


class Consumer:
    def __init__(self, source: UpdateSource, tables: Sequence[_native.TableConfig]) -> None:
        self._source, self._kafka = source, require("confluent_kafka", "stores")
        self._errors = (self._kafka.KafkaException, HotrowError, OSError)
        self._warnings = ThrottledWarnings(source.brokers)
        self._consumer = new_consumer(source, self._warnings)
        admin = admin_client(source)
        topics = [Topic(config, admin) for config in tables]
        self._topics = {topic.name: topic for topic in topics}
        # For each assigned partition of a topic, the offset of the message that should come next.
        self._next_offsets: dict[tuple[str, int], int] = {}
        # The same, but advanced only once the messages before it are in the log or skipped.
        self._handled_offsets: dict[tuple[str, int], int] = {}
        self._has_received: set[tuple[str, int]] = set()
        self._has_listed_topics = False
        self._next_discovery = 0.0
        # This fixes the starts before the table opens, so no later message is taken for an old one.
        try:
            self._discover_partitions()
        except self._errors as error:
            self._warnings.warn(str(error))

    def lag_report(self, socket_path: str, releases: Sequence[SharedTopic]) -> LagReport:
        progress = self._handled_offsets.copy
        return LagReport(socket_path, self._source, list(self._topics), progress, releases)

    def run(self, stopping: threading.Event) -> None:
        source = self._source
        while not stopping.is_set():
            try:
                if time.monotonic() >= self._next_discovery:
                    self._discover_partitions()
                first = self._consumer.poll(min(source.poll_timeout_ms / 1000, 1))
                if first is not None:  # A message without a value is falsy.
                    more = self._consumer.consume(source.max_commit_interval - 1, 0)
                    self._log_messages([first, *more], stopping)
            except self._errors as error:
                self._back_off(error, stopping)
        self._consumer.close()

    def _discover_partitions(self) -> None:
        self._next_discovery = time.monotonic() + 2 * TIMEOUT_SECONDS  # In case this fails.
        existing = self._consumer.list_topics(timeout=TIMEOUT_SECONDS).topics
        for name, topic in self._topics.items():
            partitions = existing[name].partitions if name in existing else {}
            new = [p for p in partitions if (name, p) not in self._next_offsets]
            if new and not topic.files_are_replaced():
                self._assign(topic, new)
            if topic.starts:
                topic.starts.keep_alive()
        self._has_listed_topics = True
        interval = self._source.metadata_refresh_interval_ms / 1000
        if not self._topics.keys() <= existing.keys():
            interval = min(interval, _MISSING_TOPIC_SECONDS)
        self._next_discovery = time.monotonic() + interval

    def _assign(self, topic: Topic, partitions: list[int]) -> None:
        logged = topic.logged_offsets()
        if topic.starts:
            # A log with offsets but no recorded start was begun by an earlier release, at zero.
            predates_us = not self._has_listed_topics and not logged
            topic.starts.add_partitions(
                partitions, lambda partition: self._bounds(topic.name, partition)[1], predates_us
            )
        for partition in partitions:
            offset = logged.get(partition, self._kafka.OFFSET_BEGINNING)
            position = self._kafka.TopicPartition(topic.name, partition, offset)
            self._consumer.incremental_assign([position])
            self._next_offsets[topic.name, partition] = max(offset, 0)
            self._handled_offsets[topic.name, partition] = max(offset, 0)

    def _unassign(self, topic: Topic) -> None:
        """A later discovery assigns the topic again, at the offsets that its log has reached."""
        keys = [key for key in self._next_offsets if key[0] == topic.name]
        self._consumer.incremental_unassign([self._kafka.TopicPartition(*key) for key in keys])
        for key in keys:
            del self._next_offsets[key]
            self._has_received.discard(key)

    def _bounds(self, topic: str, partition: int) -> tuple[int, int]:
        """The offset of the partition's oldest message, and that of its next one."""
        position = self._kafka.TopicPartition(topic, partition)
        bounds = self._consumer.get_watermark_offsets(position, TIMEOUT_SECONDS)
        if bounds is None:
            raise HotrowError(f"{topic}: the brokers did not answer in time")
        oldest, end = bounds
        return oldest, end

    def _log_messages(self, messages: list[Any], stopping: threading.Event) -> None:
        by_topic = defaultdict(list)
        for message in messages:
            if message.error():
                self._warnings.warn(message.error().str())
            else:
                self._check_offset(message.topic(), message.partition(), message.offset())
                by_topic[message.topic()].append(message)
        for name, topic_messages in by_topic.items():
            try:
                self._log_topic(self._topics[name], topic_messages, stopping)
            except FilesReplacedError as error:
                self._warnings.warn(str(error))
                self._unassign(self._topics[name])

    def _log_topic(self, topic: Topic, messages: list[Any], stopping: threading.Event) -> None:
        for batch in topic.batches(messages, self._source.rows_per_version):
            if not self._append_with_retries(topic, batch, stopping):
                return
        reached = {message.partition(): message.offset() + 1 for message in messages}
        self._handled_offsets |= {(topic.name, at): offset for at, offset in reached.items()}
        offsets = [self._kafka.TopicPartition(topic.name, *each) for each in reached.items()]
        # An exception from here would lose the other topics' messages, which are not logged yet.
        try:
            self._consumer.commit(offsets=offsets, asynchronous=True)
        except self._errors as error:
            self._warnings.warn(str(error))

    def _append_with_retries(
        self, topic: Topic, batch: list[Update], stopping: threading.Event
    ) -> bool:
        """These messages will not be delivered again, so this gives up only when stopping."""
        while True:
            try:
                topic.append(batch)
                return True
            except FilesReplacedError:
                raise
            except (HotrowError, OSError) as error:
                self._back_off(error, stopping)
            if stopping.is_set():
                return False

    def _check_offset(self, name: str, partition: int, offset: int) -> None:
        """librdkafka goes to a partition's oldest message if the one asked for does not exist."""
        key, topic = (name, partition), self._topics[name]
        expected, is_first = self._next_offsets[key], key not in self._has_received
        self._next_offsets[key] = offset + 1
        self._has_received.add(key)
        found = f"{name}, partition {partition}: found offset {offset}, expected {expected}"
        if offset < expected:
            logger.warning("%s; the topic seems to be a new one, and is read from its start", found)
            topic.restart_partition(partition, expected)
        elif offset > expected and is_first:
            # A transaction's marker also leaves a gap, so check whether anything is really gone.
            oldest = offset
            with suppress(*self._errors):
                oldest, _ = self._bounds(name, partition)
            start = topic.starts.offsets[partition] if topic.starts else 0
            if oldest > max(expected, start):
                logger.warning(
                    "%s; the brokers have deleted those updates, so they are lost", found
                )

    def _back_off(self, error: Exception, stopping: threading.Event) -> None:
        self._warnings.warn(str(error))
        stopping.wait(self._source.failure_backoff_ms / 1000)
