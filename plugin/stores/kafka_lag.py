"""Tells the servers of a store how far its tables' logs are behind their Kafka topics.

The report is a text file beside the store's socket, which plugin/triton/metrics.cpp reads. It has
the Unix time of writing, and then a line with each topic and its lag. The lag is -1 if the brokers
did not answer, or have lost a release that the bundle lacks. The ends of the topics are asked for
here, and not taken from the consumer, so that a consumer that is stuck shows a lag that grows.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from hotrow.common.errors import require
from hotrow.hps_config.stores import UpdateSource
from hotrow.plugin.stores.kafka import Partition, admin_client, offset_bounds

_TIMEOUT_SECONDS = 2
_UNKNOWN = -1


class SharedTopic(Protocol):
    """A topic of releases, whose lag counts for each of the model's tables."""

    table_topics: list[str]

    def lag(self) -> int | None: ...


class LagReport:
    """`progress` returns the offset of the first message that each partition has yet to log."""

    def __init__(
        self,
        socket_path: str,
        source: UpdateSource,
        topics: Sequence[str],
        progress: Callable[[], Mapping[Partition, int]],
        releases: Sequence[SharedTopic] = (),
    ) -> None:
        self._path = Path(f"{socket_path}.lag")
        self._topics, self._progress, self._releases = topics, progress, releases
        self._kafka, self._admin = require("confluent_kafka", "stores"), admin_client(source)

    def write(self) -> None:
        try:
            lags = self._measure()
            for releases in self._releases:
                lag = releases.lag()
                for topic in lags.keys() & releases.table_topics:
                    lags[topic] = _UNKNOWN if lag is None else lags[topic] + lag
        except self._kafka.KafkaException:
            lags = dict.fromkeys(self._topics, _UNKNOWN)
        lines = [f"{time.time()}\n", *(f"{topic} {lag}\n" for topic, lag in lags.items())]
        # The report need not survive a crash, so it is not flushed. If it cannot be written, its
        # readers see that it is old.
        with suppress(OSError):
            draft = self._path.with_suffix(".lag-draft")
            draft.write_text("".join(lines), encoding="utf-8")
            draft.replace(self._path)

    def remove(self) -> None:
        self._path.unlink(missing_ok=True)

    def _measure(self) -> dict[str, int]:
        lags, reached = dict.fromkeys(self._topics, 0), self._progress()
        if not reached:  # Either the topics do not exist yet, or the brokers have never answered.
            self._admin.list_topics(timeout=_TIMEOUT_SECONDS)
            return lags
        bounds = offset_bounds(self._admin, reached, _TIMEOUT_SECONDS)
        for partition, (oldest, end) in bounds.items():
            lags[partition[0]] += max(0, end - max(reached[partition], oldest))
        return lags
