"""A release as Kafka messages. docs/formats.md has the format.

A release is one run of bytes, cut into messages. It holds only numbers: the graph that its weights
go into is the receiver's own.
"""

import hashlib
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from hotrow.bundle.delta import Delta
from hotrow.bundle.releases import KafkaPosition
from hotrow.common.document import Document
from hotrow.common.errors import HotrowError
from hotrow.plugin.stores.kafka import MAX_MESSAGE_BYTES
from hotrow.plugin.updates.writer import as_bytes

Bytes = NDArray[np.uint8]

_MAGIC, _FORMAT_VERSION = b"HOTROWR", 1
_HEADER = struct.Struct("<7sB32sQ32s32sQQ")
_LENGTH = struct.Struct("<Q")
_ALIGNMENT = 8
_Size = Annotated[int, Field(ge=0, lt=2**48)]


def release_topic(model: str) -> str:
    return f"hotrow.releases.{model}"


class Part(NamedTuple):
    """One message."""

    bundle_id: str
    number: int
    previous: str
    digest: str
    start: int
    total: int
    data: bytes

    @classmethod
    def decode(cls, message: bytes) -> Self:
        if len(message) < _HEADER.size or not message.startswith(_MAGIC):
            raise HotrowError(f"found a message that starts with {message[:8]!r}, expected HOTROWR")
        _, version, bundle_id, number, previous, digest, start, total = _HEADER.unpack_from(message)
        if version != _FORMAT_VERSION:
            raise HotrowError(f"found format {version}, expected {_FORMAT_VERSION}; upgrade hotrow")
        name, data = bundle_id.rstrip(b"\0").decode(errors="replace"), message[_HEADER.size :]
        return cls(name, number, previous.hex(), digest.hex(), start, total, data)


class _Table(Document):
    width: Annotated[int, Field(ge=1, lt=2**32)]
    upserts: _Size
    deletes: _Size
    snapshot: str | None = None


class _Description(Document):
    version: _Size
    source: str
    tables: dict[str, _Table]
    weights: dict[str, _Size] | None = None
    files: dict[Literal["fp8.json", "training.npz"], _Size]


@dataclass(frozen=True)
class SentRelease:
    version: int
    """The model's version that it makes in the sender's bundle."""
    source: str
    deltas: Mapping[str, Delta]
    snapshots: Mapping[str, str] = field(default_factory=dict)
    """The snapshot id that it gives a table, if it sets one."""
    weights: Mapping[str, Bytes] | None = None
    """The values of every dense weight, by its name in the graph. None if they stay."""
    files: Mapping[str, Bytes] = field(default_factory=dict)
    """The calibration and the training state that go with the weights."""

    def encode(self, bundle_id: str, after: KafkaPosition) -> tuple[str, Iterator[bytes]]:
        """Return the digest and the messages of the release that follows `after`."""
        sections = self._sections()
        digest, total = hashlib.sha256(), sum(map(len, sections))
        for section in sections:
            digest.update(section.data)
        identity = bundle_id.encode(), after.number + 1, bytes.fromhex(after.digest)

        def messages() -> Iterator[bytes]:
            step = MAX_MESSAGE_BYTES - _HEADER.size
            for index, data in enumerate(_cut(sections, step)):
                place = digest.digest(), index * step, total
                yield _HEADER.pack(_MAGIC, _FORMAT_VERSION, *identity, *place) + data

        return digest.hexdigest(), messages()

    def _sections(self) -> list[Bytes]:
        tables = {
            name: _Table(
                width=delta.vectors.shape[1],
                upserts=len(delta.keys),
                deletes=len(delta.deleted),
                snapshot=self.snapshots.get(name),
            )
            for name, delta in self.deltas.items()
        }
        sizes = {
            key: {name: len(data) for name, data in named.items()}
            for key, named in (("weights", self.weights), ("files", self.files))
            if named is not None
        }
        fields = {"version": self.version, "source": self.source, "tables": tables, **sizes}
        text = _Description.model_validate(fields).model_dump_json(exclude_none=True).encode()
        parts: list[bytes | NDArray[Any]] = [_LENGTH.pack(len(text)), text]
        for delta in self.deltas.values():
            parts += [delta.keys, delta.deleted, delta.vectors]
        parts += [*(self.weights or {}).values(), *self.files.values()]
        return [
            each
            for data in map(as_bytes, parts)
            for each in (data, np.zeros(-len(data) % _ALIGNMENT, np.uint8))
        ]

    @classmethod
    def decode(cls, data: Bytes, digest: str) -> Self:
        """The arrays are views of `data`."""
        if hashlib.sha256(data.data).hexdigest() != digest:
            raise HotrowError("the release does not match its checksum")
        position = 0

        def take(size: int) -> Bytes:
            nonlocal position
            start, position = position, position + size + -size % _ALIGNMENT
            if position > len(data):
                raise HotrowError(f"found {len(data)} bytes, expected at least {position}")
            return data[start : start + size]

        (length,) = _LENGTH.unpack(take(_LENGTH.size).tobytes())
        found = _Description.parse(take(length).tobytes(), "the release's description")
        deltas = {}
        for name, table in found.tables.items():
            keys, deleted = (take(8 * n).view("<i8") for n in (table.upserts, table.deletes))
            rows = take(4 * table.upserts * table.width).view("<f4")
            deltas[name] = Delta.of(keys, rows.reshape(table.upserts, table.width), deleted)
        weights = None if found.weights is None else {n: take(s) for n, s in found.weights.items()}
        files: dict[str, Bytes] = {name: take(size) for name, size in found.files.items()}
        if position != len(data):
            raise HotrowError(f"found {len(data)} bytes, expected {position}")
        snapshots = {name: table.snapshot for name, table in found.tables.items() if table.snapshot}
        return cls(found.version, found.source, deltas, snapshots, weights, files)


def _cut(sections: Sequence[Bytes], step: int) -> Iterator[bytes]:
    """Yield the sections' bytes, `step` at a time."""
    piece = b""
    for section in sections:
        rest = section
        while len(piece) + len(rest) >= step:
            taken = step - len(piece)
            yield piece + rest[:taken].tobytes()
            piece, rest = b"", rest[taken:]
        piece += rest.tobytes()
    if piece:
        yield piece
