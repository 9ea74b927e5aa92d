"""Where each version of a table's files starts in its Kafka topic.

HPS's messages do not say which model they are for, and a retrained model must not get the old one's
updates. So the first files that follow a topic read it from the beginning, and later files start at
the end that it had when they were first opened. The starts are kept in Kafka, as the offsets of a
consumer group for each version, so that replicas without a shared volume agree on them.
"""

import time
from collections.abc import Callable, Mapping, Sequence

from hotrow.plugin.stores.kafka_groups import GroupOffsets

_FOLLOWED_TOPICS_GROUP = "hotrow.topics"
# By default, brokers forget the offsets of a group after a week without a commit.
_RECOMMIT_SECONDS = 3600


class TopicStarts:
    def __init__(self, groups: GroupOffsets, files_identity: str) -> None:
        self._groups, self._group = groups, f"hotrow.files.{files_identity}"
        self.offsets: dict[int, int] = {}
        self._next_commit = 0.0

    def add_partitions(
        self, partitions: Sequence[int], end_of: Callable[[int], int], predates_us: bool
    ) -> None:
        """Look up these partitions' starts, or choose them.

        `predates_us` is false if all their messages are known to be meant for these files.
        """
        # A replica commits its own group first, so it is never mistaken for an earlier version.
        followed = self._groups.fetch(_FOLLOWED_TOPICS_GROUP, partitions)
        starts = self._groups.fetch(self._group, partitions)
        for partition in partitions:
            if partition not in starts:
                has_older_model = predates_us and partition in followed
                starts[partition] = end_of(partition) if has_older_model else 0
            elif starts[partition] and starts[partition] > end_of(partition):
                starts[partition] = 0  # The topic has been deleted and created again.
        self._commit(starts)
        self.offsets |= starts

    def restart(self, partition: int) -> None:
        """The topic has been created again, so its old offsets mean nothing."""
        self.offsets[partition], self._next_commit = 0, 0

    def keep_alive(self) -> None:
        if self.offsets and time.monotonic() >= self._next_commit:
            self._commit(self.offsets)

    def _commit(self, starts: Mapping[int, int]) -> None:
        for group in (self._group, _FOLLOWED_TOPICS_GROUP):
            self._groups.commit(group, starts)
        self._next_commit = time.monotonic() + _RECOMMIT_SECONDS
