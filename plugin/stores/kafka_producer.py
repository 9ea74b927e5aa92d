"""Sending a delta to its table's Kafka topic."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from hotrow.bundle.delta import Delta, DeltaBase
from hotrow.common.errors import HotrowError, require
from hotrow.hps_config.stores import UpdateSource
from hotrow.plugin import _native
from hotrow.plugin.stores.files import TableFiles
from hotrow.plugin.stores.kafka import (
    FILES_HEADER,
    MAX_MESSAGE_BYTES,
    admin_client,
    connection_settings,
    encode_messages,
)
from hotrow.plugin.stores.kafka_groups import GroupOffsets
from hotrow.plugin.stores.layout import Layout
from hotrow.plugin.updates.live import as_logged, check_base
from hotrow.plugin.updates.log import TableLog

_NEW_TOPIC_SECONDS = 0.1
_MAX_QUEUED_MESSAGES = 256


class Producer:
    def __init__(self, source: UpdateSource, topic: str, timeout: float) -> None:
        self._kafka = require("confluent_kafka", "stores")
        self._brokers, self._topic, self._timeout = source.brokers, topic, timeout
        self.messages_sent = 0
        failures: list[Any] = []
        settings = {
            "enable.idempotence": True,
            "message.timeout.ms": int(timeout * 1000) + 10,
            # A broker limits the size of a batch. This is HPS's size, so its topics accept ours.
            "message.max.bytes": MAX_MESSAGE_BYTES + 1024,
            "delivery.report.only.error": True,
            "on_delivery": lambda error, _: failures.append(error),
            "log_level": 0,
        }
        self._failures = failures
        self._producer = self._kafka.Producer(connection_settings(source) | settings)

    @contextmanager
    def translating_errors(self) -> Iterator[None]:
        try:
            yield
        except self._kafka.KafkaException as error:
            problem = f"Kafka at {self._brokers}, topic {self._topic}: {error.args[0].str()}"
            if self.messages_sent:
                problem += ". Some of the update may have been sent; sending it again is harmless"
            raise HotrowError(problem) from None

    def count_partitions(self) -> int:
        """A broker that creates a topic on demand first answers that it has no such topic."""
        codes, deadline = self._kafka.KafkaError, time.monotonic() + self._timeout
        transient = (codes.UNKNOWN_TOPIC_OR_PART, codes.LEADER_NOT_AVAILABLE)
        while True:
            topic = self._producer.list_topics(self._topic, self._timeout).topics[self._topic]
            if topic.partitions:
                return len(topic.partitions)
            error = topic.error or codes(codes.UNKNOWN_TOPIC_OR_PART)
            if error.code() not in transient or time.monotonic() >= deadline:
                raise self._kafka.KafkaException(error)
            time.sleep(_NEW_TOPIC_SECONDS)

    def send(self, messages: Iterable[tuple[int, bytes]], headers: dict[str, str]) -> None:
        """Send each message to its partition, and return once the brokers have them all."""
        for partition, message in messages:
            while len(self._producer) > _MAX_QUEUED_MESSAGES:
                self._producer.poll(0.01)
            if self._failures:  # Otherwise each full queue would wait for lost brokers again.
                break
            self._producer.produce(self._topic, message, partition=partition, headers=headers)
            self.messages_sent += 1
        self._producer.flush()
        if self._failures:
            raise self._kafka.KafkaException(self._failures[0])


def publish(
    source: UpdateSource,
    config: _native.TableConfig,
    delta: Delta,
    timeout: float,
    base: DeltaBase | None = None,
    force: bool = False,
) -> int:
    """Send a delta, and return the number of messages.

    Unless it is forced, a delta with a `base` must follow the last such delta that was sent for
    these files. That is recorded in Kafka, because no server need share the sender's volume.
    """
    if delta.deleted.size:
        raise HotrowError("the delta deletes keys, but HPS's Kafka messages can carry only upserts")
    layout, files = Layout.of(config), TableFiles.find(config)
    messages = encode_messages(layout, as_logged(config, delta))
    producer = Producer(source, layout.tag, timeout)
    groups = GroupOffsets(admin_client(source), layout.tag)
    snapshot_group = f"hotrow.snapshot.{files.identity}" if files else "hotrow.snapshot"
    with producer.translating_errors():
        partitions = producer.count_partitions()
        if base and not force:
            last_sent = groups.fetch_text(snapshot_group)
            current = last_sent or TableLog(config.folder, config.width).snapshot()
            check_base(base, current, f"the topic {layout.tag}")
        producer.send(
            ((key_group % partitions, message) for key_group, message in messages),
            headers={FILES_HEADER: files.identity} if files else {},
        )
        if base:
            groups.commit_text(snapshot_group, base.result)
    return producer.messages_sent
