"""Keeping a bundle at the last release in its model's Kafka topic, and adding to that topic.

The releases of a bundle form a chain in the topic's first partition. Each has a number, and names
the digest of the one before it. Of those with the next number, the first that is whole and passes
the checks is applied, and the rest are ignored. Every reader therefore makes the same choices, and
what a dead sender leaves behind changes nothing.

A sender is a reader too: it catches up, sends, and then reads on to see whether its release was
the first. So all of a release's messages come after those of the one before it, and a restart may
resume from there. That position is committed together with the release, in releases.json.
"""

import logging
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

import numpy as np

from hotrow.bundle.bundle import Bundle, Manifest
from hotrow.bundle.file_names import MANIFEST
from hotrow.bundle.integrity import sha256_of
from hotrow.bundle.releases import KafkaPosition, read_releases
from hotrow.common.errors import HotrowError, require
from hotrow.hps_config.stores import UpdateSource
from hotrow.plugin import _native
from hotrow.plugin.stores.kafka import admin_client, offset_bounds
from hotrow.plugin.stores.kafka_consumer import ThrottledWarnings, new_consumer
from hotrow.plugin.stores.kafka_groups import TIMEOUT_SECONDS, GroupOffsets
from hotrow.plugin.stores.kafka_producer import Producer
from hotrow.plugin.stores.layout import Layout
from hotrow.plugin.stores.release_messages import Part, SentRelease, release_topic
from hotrow.plugin.updates.live_model import LiveModel

logger = logging.getLogger(__name__)

WriteWeights = Callable[[Bundle, SentRelease, Path], None]
"""Checks a release's weights, and writes the bundle's graph with them into a folder."""

_POLL_SECONDS, _RETRY_SECONDS = 0.1, 0.5
# By default, brokers forget the offsets of a group after a week without a commit.
_RECOMMIT_SECONDS = 3600


class ReleaseTopic:
    """`timeout` is how many seconds to wait for the brokers."""

    def __init__(
        self,
        source: UpdateSource,
        bundle: Bundle,
        tables: Sequence[_native.TableConfig],
        write_weights: WriteWeights,
        timeout: float = TIMEOUT_SECONDS,
    ) -> None:
        self.name = release_topic(bundle.manifest.model)
        self.table_topics = [Layout.of(table).tag for table in tables]
        self._source, self._bundle, self._tables = source, bundle, tables
        self._write_weights, self._timeout = write_weights, timeout
        self._kafka = require("confluent_kafka", "stores")
        self._warnings = ThrottledWarnings(source.brokers)
        self._consumer = new_consumer(source, self._warnings)
        self._admin = admin_client(source)
        self._groups = GroupOffsets(self._admin, self.name)
        # Its offset is the number of the last release, which retention cannot delete.
        self._group = f"hotrow.releases.{bundle.manifest.id}"
        self._model: LiveModel | None = None
        self._offset: int | None = None
        self._topic_is_absent = self._has_rewound = self._has_reported_others = False
        self._known_number = self._resumed_at = 0
        # What has arrived of each candidate for the next release, by its number and digest.
        self._received: dict[tuple[int, str], IO[bytes]] = {}
        # A release that is whole, and stays here until it has been applied or refused.
        self._whole: KafkaPosition | None = None

    @property
    def position(self) -> KafkaPosition:
        """This is read each time, because other processes on the volume apply releases too."""
        return read_releases(self._bundle.folder).latest.kafka

    def close(self) -> None:
        self._consumer.close()
        for file in self._received.values():
            file.close()

    def follow(self, stopping: threading.Event) -> None:
        next_check = 0.0
        while not stopping.is_set():
            try:
                if time.monotonic() < next_check:
                    self._step()
                elif self._exists():
                    self.catch_up(stopping)
                    next_check = time.monotonic() + _RECOMMIT_SECONDS
                else:
                    stopping.wait(_RETRY_SECONDS)
                if missing := self._what_is_missing():
                    self._warnings.warn(missing, kind="missing")
            except (self._kafka.KafkaException, HotrowError, OSError) as error:
                self._warnings.warn(str(error))
                stopping.wait(_RETRY_SECONDS)
        self.close()

    def lag(self) -> int | None:
        """The messages that have yet to be handled, or None if that does not tell the lag."""
        if self._offset is None:
            return 0 if self._topic_is_absent else None
        with suppress(self._kafka.KafkaException, HotrowError):
            if not self._what_is_missing():
                return max(0, self._bounds()[1] - self._offset) + (self._whole is not None)
        return None

    def catch_up(self, stopping: threading.Event | None = None) -> None:
        """Apply every release that has been sent so far. The topic must exist."""
        recorded = self._groups.fetch(self._group, [0]).get(0, 0)
        oldest, end = self._bounds()
        if self._offset is None or not oldest <= self._offset <= end:
            saved = self.position.offset
            self._resumed_at = saved if oldest <= saved <= end else oldest
            self._seek(self._resumed_at)
        deadline = time.monotonic() + self._timeout
        while self._whole or (self._offset or 0) < end:
            if stopping and stopping.is_set():
                return
            if self._step():
                deadline = time.monotonic() + self._timeout
            elif time.monotonic() > deadline:
                raise HotrowError(f"{self.name}: the brokers did not answer in time")
        self._known_number = max(self._known_number, recorded)
        if (number := self.position.number) >= max(recorded, 1):
            with suppress(self._kafka.KafkaException):  # The next reader records it.
                self._groups.commit(self._group, {0: number})

    def send(self, prepare: Callable[[], SentRelease | None]) -> tuple[int, int] | None:
        """Send the next release, and return its version and how many messages it took.

        `prepare` is called once the bundle is up to date, and again if another sender was quicker.
        """
        producer = Producer(self._source, self.name, self._timeout)
        with producer.translating_errors():
            producer.count_partitions()
            self.catch_up()
            while True:
                if missing := self._what_is_missing():
                    raise HotrowError(missing)
                after, sent_before = self.position, producer.messages_sent
                if (release := prepare()) is None:
                    return None
                digest, messages = release.encode(self._bundle.manifest.id, after)
                producer.send(((0, message) for message in messages), headers={})
                if (version := self._read_back(after.number + 1, digest)) is not None:
                    return version, producer.messages_sent - sent_before

    def _read_back(self, number: int, digest: str) -> int | None:
        """The version that a release has become, or None if another has taken its number."""
        try:
            self.catch_up()
        except (self._kafka.KafkaException, HotrowError, OSError) as error:
            raise HotrowError(
                f"the release was sent, but {self._bundle.folder} has not taken it: {error}. The "
                "next update with --kafka catches up, and sending this one again is harmless"
            ) from None
        for release in read_releases(self._bundle.folder).releases:
            if release.kafka.number == number:
                return release.version if release.kafka.digest == digest else None
        if self.position.number > number:  # So many have followed that it is no longer listed.
            return None
        raise HotrowError(
            f"{self.name}: the release could not be read back whole; let the topic retain more"
        )

    def _exists(self) -> bool:
        topic = self._consumer.list_topics(self.name, self._timeout).topics[self.name]
        self._topic_is_absent = not topic.partitions
        return not self._topic_is_absent

    def _bounds(self) -> tuple[int, int]:
        """The oldest offset and the next one. The consumer would make other threads wait."""
        return offset_bounds(self._admin, [(self.name, 0)], self._timeout)[self.name, 0]

    def _seek(self, offset: int) -> None:
        self._consumer.assign([self._kafka.TopicPartition(self.name, 0, offset)])
        self._offset = offset

    def _what_is_missing(self) -> str:
        if self._known_number and (number := self.position.number) < self._known_number:
            return (
                f"{self._bundle.folder} has {number} of the {self._known_number} releases that "
                f"were sent to {self.name}, and the topic lacks the next. Replace the bundle with "
                "a copy of one that is up to date"
            )
        return ""

    def _step(self) -> bool:
        """Apply a whole release or else read a message, and return whether there was either."""
        if self._whole:
            self._apply(self._whole)
            self._received.pop((self._whole.number, self._whole.digest)).close()
            self._whole = None
            return True
        if (message := self._consumer.poll(_POLL_SECONDS)) is None:
            return False
        if message.error():
            self._warnings.warn(message.error().str())
            return False
        try:
            part = Part.decode(message.value() or b"")
        except HotrowError as error:
            logger.warning("%s, offset %d: skipped: %s", self.name, message.offset(), error)
            part = None
        self._offset = message.offset() + 1
        try:
            if part and part.bundle_id == self._bundle.manifest.id:
                self._receive(part, message.offset())
            elif part and not self._has_reported_others:
                self._has_reported_others = True
                logger.info("%s: skipping the releases for other bundles", self.name)
        except (self._kafka.KafkaException, HotrowError, OSError):
            # A part may be half written, so the next release is read again from its start.
            self._received.clear()
            self._seek(self._resumed_at)
            raise
        return True

    def _receive(self, part: Part, offset: int) -> None:
        position = self.position
        self._resumed_at = position.offset
        for outdated in [key for key in self._received if key[0] <= position.number]:
            self._received.pop(outdated).close()
        if part.number <= position.number:
            return
        if (part.number, part.previous) != (position.number + 1, position.digest):
            if self._has_rewound:
                self._known_number = max(self._known_number, part.number - 1, position.number + 1)
            else:  # If the topic has been created again, the saved offset has passed over some.
                self._seek(self._bounds()[0])
                self._has_rewound = True
            return
        if (key := (part.number, part.digest)) not in self._received:
            # It has no name, so a kill leaves nothing behind.
            self._received[key] = tempfile.TemporaryFile()  # noqa: SIM115
        file = self._received[key]
        # Any other part is a repeat, or follows one that never arrived.
        if part.start == file.tell() and part.data:
            file.write(part.data)
            file.flush()
            if file.tell() >= part.total:
                self._whole = KafkaPosition(
                    number=part.number, digest=part.digest, offset=offset + 1
                )

    def _apply(self, position: KafkaPosition) -> None:
        """A fault of the release skips it, as it does everywhere. A local fault is raised."""
        if self.position.number >= position.number:
            return
        bundle = self._bundle.with_latest_weights()
        if Manifest.read(bundle.folder / MANIFEST).id != bundle.manifest.id:
            raise HotrowError(f"{bundle.folder} has been replaced; load the model again")
        model = self._model = self._model or LiveModel(bundle, tables=self._tables)
        data = np.memmap(self._received[position.number, position.digest], np.uint8, "r")
        with tempfile.TemporaryDirectory(prefix="hotrow-") as scratch:
            weights = None
            try:
                release = SentRelease.decode(data, position.digest)
                deltas = model.as_logged(release.deltas, release.weights is not None)
                if release.weights is not None:
                    self._write_weights(bundle, release, weights := Path(scratch))
            except HotrowError as error:
                if weights and sha256_of(bundle.graph_path) != bundle.graph_checksum:
                    raise HotrowError(f"{bundle.graph_path} is damaged; restore it") from None
                logger.warning("%s, offset %d: skipped: %s", self.name, position.offset - 1, error)
                return
            made = model.receive(position, deltas, release.snapshots, weights, release.source)
        if made and made.number != release.version:
            self._warnings.warn(
                f"{bundle.folder} has made version {made.number} of the sender's version "
                f"{release.version}, as one of them has had updates from outside {self.name}",
                kind="version",
            )
