"""The interface of a tier: one table in Redis, in RocksDB or in its own files."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hotrow.bundle.delta import Delta
from hotrow.plugin.updates.log import Keys

Positions = NDArray[np.intp]
Answer = tuple[Positions, Sequence[bytes | None]]
"""Positions among the requested keys, and for each its row, or None if the tier lacks it."""

UNUSED_COPY_SECONDS = 600
"""How long a copy of a table that nobody reads is kept, so that a rollback need not fill it."""


@dataclass(frozen=True)
class LogPosition:
    """How much of the update log a read expects from a tier."""

    log_id: str
    """Tells this log from every other one, including copies of it. Empty if there is no log."""
    lineage: int
    version: int
    """The latest version of the log."""
    required_version: int
    """The tier must hold the changes up to this version. Later ones are read from the log."""


class Tier(ABC):
    """Methods raise HotrowError when the store cannot answer.

    `read`, `problem` and `renew_lease` may be called at any time. The caller serialises the rest.
    """

    version = 0
    """The tier holds all changes up to this version of the log."""

    @abstractmethod
    def read(self, keys: Keys, log: LogPosition) -> list[Answer]:
        """A key that is in no answer counts as absent from this tier."""

    def accepts_updates(self, log: LogPosition) -> bool:
        """Whether updates can be written here without changing what another reader gets."""
        return False

    def write_updates(self, deltas: Iterable[Delta], log: LogPosition) -> None:
        """Write the changes between `self.version` and `log.version`."""
        raise NotImplementedError

    def maintain(self, log: LogPosition) -> None:  # noqa: B027
        """Do background work, such as repairing lost rows. This may take long."""

    def problem(self) -> str:
        """Why lookups may fail although the database answers, or an empty string."""
        return ""

    def renew_lease(self) -> None:  # noqa: B027
        """Tell other processes that this copy of the table is in use."""

    def close(self) -> None:  # noqa: B027
        """Give up the lease."""


def rows_per_chunk(width: int) -> int:
    """Bulk work goes in small chunks, because lookups wait for each, in Redis or on the GIL."""
    python_overhead_per_row = 512
    return (4 << 20) // (4 * width + python_overhead_per_row)
