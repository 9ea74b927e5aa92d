"""How HPS names and encodes a table in Redis, RocksDB and Kafka."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from hotrow.common.errors import HotrowError
from hotrow.plugin import _native
from hotrow.plugin.updates.log import Keys, Rows


def _rotate_right(values: NDArray[np.uint64], bits: int) -> NDArray[np.uint64]:
    return values >> np.uint64(bits) | values << np.uint64(64 - bits)


def _mix(keys: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Pelle Evensen's hash function rrxmrrxmsx_0, by which HPS chooses a key's partition."""
    keys = keys ^ _rotate_right(keys, 25) ^ _rotate_right(keys, 50)
    keys = keys * np.uint64(0xA24BAED4963EE407)
    keys = keys ^ _rotate_right(keys, 24) ^ _rotate_right(keys, 49)
    keys = keys * np.uint64(0x9FB21C651E98DF25)
    return keys ^ keys >> np.uint64(28)


@dataclass(frozen=True)
class Layout:
    """Keys and rows are stored as their raw bytes. The tag is the table's name in every store."""

    tag: str
    key_type: np.dtype[np.integer]
    width: int

    @classmethod
    def of(cls, config: _native.TableConfig) -> Self:
        key_type = np.dtype("<u4" if config.keys_are_32_bit else "<i8")
        return cls(f"hps_et.{config.model}.{config.name}", key_type, config.width)

    def partitions(self, keys: Keys, count: int) -> NDArray[np.unsignedinteger]:
        """Each key's partition in Redis, or its key group in Kafka, out of `count`."""
        mixed = _mix(keys.astype(self.key_type).astype(np.uint64))
        return (mixed % np.uint64(count)).astype(np.min_scalar_type(count))

    def check_stored_key(self, key: bytes, store: str) -> None:
        """Keys of the other size would never be found, so every lookup would give the default."""
        if len(key) != self.key_type.itemsize:
            raise HotrowError(
                f"{store}: found a key of {len(key)} bytes in {self.tag}, expected "
                f"{self.key_type.itemsize}; set supportlonglong as it was when they were written"
            )

    def encode_keys(self, keys: Keys) -> list[bytes]:
        return list(keys.astype(self.key_type).view(f"V{self.key_type.itemsize}").tolist())

    def decode_keys(self, encoded: list[bytes]) -> Keys:
        """32-bit keys come back signed, as lookups and the update log have them."""
        return np.frombuffer(b"".join(encoded), f"<i{self.key_type.itemsize}").astype(np.int64)

    def encode_rows(self, rows: Rows) -> list[bytes]:
        return list(np.ascontiguousarray(rows, "<f4").view(f"V{4 * self.width}").ravel().tolist())
