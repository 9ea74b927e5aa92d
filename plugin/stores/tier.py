"""What the stores have in common, and HPS's names for what they hold."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from hotrow.bundle.delta import Delta
from hotrow.common.errors import HotrowError
from hotrow.plugin import _native
from hotrow.plugin.updates.log import Keys, Rows

Answer = tuple[NDArray[np.intp], Sequence[bytes | None]]
"""Positions among the keys asked for, and for each its row, or None if the tier lacks it."""


def _mix(keys: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Pelle Evensen's rrxmrrxmsx_0, by which HPS chooses a key's partition."""

    def rotated(values: NDArray[np.uint64], bits: int) -> NDArray[np.uint64]:
        return values >> np.uint64(bits) | values << np.uint64(64 - bits)

    keys = (keys ^ rotated(keys, 25) ^ rotated(keys, 50)) * np.uint64(0xA24BAED4963EE407)
    keys = (keys ^ rotated(keys, 24) ^ rotated(keys, 49)) * np.uint64(0x9FB21C651E98DF25)
    return keys ^ keys >> np.uint64(28)


@dataclass(frozen=True)
class Layout:
    """How HPS spells one table in Redis, RocksDB and Kafka."""

    tag: str
    key_type: np.dtype[np.integer]
    width: int

    @classmethod
    def of(cls, config: _native.TableConfig) -> "Layout":
        key_type = np.dtype("<u4" if config.keys_are_32_bit else "<i8")
        return cls(f"hps_et.{config.model}.{config.name}", key_type, config.width)

    def partitions(self, keys: Keys, count: int) -> NDArray[np.unsignedinteger]:
        """Each key's hash in Redis, or its group in Kafka, out of `count`."""
        mixed = _mix(keys.astype(self.key_type).astype(np.uint64))
        return (mixed % np.uint64(count)).astype(np.min_scalar_type(count))

    def check_stored_key(self, key: bytes, store: str) -> None:
        """Keys of the other size would never be found, and every row would be the default."""
        if len(key) != self.key_type.itemsize:
            raise HotrowError(
                f"{store}: found a key of {len(key)} bytes in {self.tag}, expected "
                f"{self.key_type.itemsize}; set supportlonglong as it was when they were written"
            )

    def encode_keys(self, keys: Keys) -> list[bytes]:
        return list(keys.astype(self.key_type).view(f"V{self.key_type.itemsize}").tolist())

    def encode_rows(self, rows: Rows) -> list[bytes]:
        return list(np.ascontiguousarray(rows, "<f4").view(f"V{4 * self.width}").ravel().tolist())


class Tier(Protocol):
    """One table in one store. Methods raise HotrowError when the store cannot answer."""

    def read(self, keys: Keys) -> list[Answer]: ...

    def write(self, delta: Delta) -> None: ...

    def read_bookmark(self) -> bytes | None:
        """What hotrow noted of the files and the log that it last wrote here."""

    def write_bookmark(self, bookmark: bytes) -> None: ...
