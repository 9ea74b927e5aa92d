"""Appending the messages of one Kafka topic to its table's update log, each exactly once."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from hotrow.bundle.delta import Delta
from hotrow.common.errors import HotrowError
from hotrow.plugin import _native
from hotrow.plugin.stores.files import TableFiles
from hotrow.plugin.stores.kafka import FILES_HEADER, decode_message
from hotrow.plugin.stores.kafka_groups import GroupOffsets
from hotrow.plugin.stores.kafka_starts import TopicStarts
from hotrow.plugin.stores.layout import Layout
from hotrow.plugin.updates.live import as_logged
from hotrow.plugin.updates.log import TableLog, key_note
from hotrow.plugin.updates.writer import writing

logger = logging.getLogger(__name__)


class FilesReplacedError(HotrowError):
    """The log in the table's folder now belongs to another version of the table."""


@dataclass(frozen=True)
class Update:
    """A message. `delta` is None if the message is skipped."""

    partition: int
    offset: int
    delta: Delta | None


class Topic:
    def __init__(self, config: _native.TableConfig, admin_client: Any) -> None:
        self._config, self._layout = config, Layout.of(config)
        self.name = self._layout.tag
        self._log, self._files = TableLog(config.folder, config.width), TableFiles.find(config)
        # A table without files has no versions to tell apart, and takes every message.
        groups = GroupOffsets(admin_client, self.name)
        self.starts = TopicStarts(groups, self._files.identity) if self._files else None
        self._obsolete_offsets: dict[int, int] = {}
        self._has_reported_other_files = False

    def files_are_replaced(self) -> bool:
        return self._files is not None and self._files.are_replaced()

    def logged_offsets(self) -> dict[int, int]:
        """For each partition, the offset of the first message that the log lacks."""
        return {int(partition): offset for partition, offset in self._log.offsets().items()}

    def restart_partition(self, partition: int, reached_offset: int) -> None:
        """The topic has been created again, after it had been read up to `reached_offset`."""
        with suppress(HotrowError, OSError):  # Appending meets the same error, and retries.
            self._log.refresh()
        logged = self.logged_offsets().get(partition, 0)
        # A lower offset in the log comes from a replica that is already reading the new topic.
        if logged >= reached_offset:
            self._obsolete_offsets[partition] = logged
        if self.starts:
            self.starts.restart(partition)

    def batches(self, messages: Sequence[Any], rows_per_batch: int) -> Iterator[list[Update]]:
        """Group whole messages, until each group has enough rows for a version."""
        batch, rows = [], 0
        for message in messages:
            delta = self._decode(message)
            batch.append(Update(message.partition(), message.offset(), delta))
            rows += len(delta.keys) if delta else 0
            if rows >= rows_per_batch:
                yield batch
                batch, rows = [], 0
        if rows:
            yield batch

    def append(self, batch: Sequence[Update]) -> None:
        """Log the messages that no replica on the same volume has logged yet."""
        if self.files_are_replaced():
            raise FilesReplacedError(
                f"the files in {self._config.folder} have been replaced, so the loaded table "
                "cannot take updates; restore them, or load the model again"
            )
        with writing(self._log) as writer:
            offsets = self.logged_offsets()
            for partition, obsolete in self._obsolete_offsets.items():
                if offsets.get(partition) == obsolete:
                    offsets[partition] = 0
            new = [each for each in batch if each.offset >= offsets.get(each.partition, 0)]
            deltas = [each.delta for each in new if each.delta and each.delta.keys.size]
            if deltas:
                offsets |= {each.partition: each.offset + 1 for each in new}
                keys = np.concatenate([delta.keys for delta in deltas])
                rows = np.concatenate([delta.vectors for delta in deltas])
                note = {"source": "kafka", "offsets": {str(p): n for p, n in offsets.items()}}
                writer.append(Delta.of(keys, rows), note | key_note(self._config))
                self._obsolete_offsets.clear()

    def _is_for_these_files(self, message: Any) -> bool:
        if self._files is None or self.starts is None:
            return True
        if identity := dict(message.headers() or ()).get(FILES_HEADER):
            return bool(identity == self._files.identity.encode())
        return bool(message.offset() >= self.starts.offsets[message.partition()])

    def _decode(self, message: Any) -> Delta | None:
        if not self._is_for_these_files(message):
            if not self._has_reported_other_files:
                self._has_reported_other_files = True
                logger.info("%s: skipping the updates for other versions of the table", self.name)
            return None
        try:
            return as_logged(self._config, decode_message(self._layout, message.value() or b""))
        except HotrowError as error:
            place = f"partition {message.partition()}, offset {message.offset()}"
            logger.warning("%s, %s: skipped: %s", self.name, place, error)
            return None
