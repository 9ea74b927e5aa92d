"""Small records that are kept in Kafka, as the committed offsets of groups that nobody joins.

Every replica and every sender can read them, whether or not they share a volume.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from hotrow.common.errors import require

TIMEOUT_SECONDS = 3


class GroupOffsets:
    """Reads and writes the offsets that consumer groups have committed for one topic."""

    def __init__(self, admin_client: Any, topic: str) -> None:
        self._kafka = require("confluent_kafka", "stores")
        self._admin, self._topic = admin_client, topic

    def fetch(self, group: str, partitions: Sequence[int]) -> dict[int, int]:
        """The offsets of those partitions for which the group has one."""
        return {each.partition: each.offset for each in self._fetch(group, partitions)}

    def commit(self, group: str, offsets: Mapping[int, int]) -> None:
        self._commit(group, [self._position(*each) for each in offsets.items()])

    def fetch_text(self, group: str) -> str | None:
        found = self._fetch(group, [0])
        return found[0].metadata if found else None

    def commit_text(self, group: str, text: str) -> None:
        """The text is stored as the metadata of the first partition's offset."""
        self._commit(group, [self._position(0, 0, text)])

    def _position(self, partition: int, *offset_and_metadata: object) -> Any:
        return self._kafka.TopicPartition(self._topic, partition, *offset_and_metadata)

    def _fetch(self, group: str, partitions: Sequence[int]) -> list[Any]:
        positions = [self._position(partition) for partition in partitions]
        found = self._call(self._admin.list_consumer_group_offsets, group, positions)
        return [each for each in found if each.offset >= 0]

    def _commit(self, group: str, positions: list[Any]) -> None:
        self._call(self._admin.alter_consumer_group_offsets, group, positions)

    def _call(self, method: Any, group: str, positions: list[Any]) -> list[Any]:
        request = self._kafka.ConsumerGroupTopicPartitions(group, positions)
        future = method([request], request_timeout=TIMEOUT_SECONDS)[group]
        results = list(future.result().topic_partitions)
        for result in results:
            if result.error:
                raise self._kafka.KafkaException(result.error)
        return results
