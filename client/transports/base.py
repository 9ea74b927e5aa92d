"""What a connection to Triton offers, whichever protocol it speaks."""

import re
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from hotrow.bundle.signature import Arrays
from hotrow.common.errors import HotrowError
from hotrow.common.triton_protocol import NUMPY_TYPES, Json

_URL = re.compile(
    r"(?:(?P<protocol>http|grpc)(?P<tls>s?)://)?"
    r"(?P<host>[\w.-]+|\[[0-9a-fA-F:.]+\])(?::(?P<port>\d{1,5}))?(?P<prefix>/[\w./~%-]*)?",
    re.ASCII,
)
_HEADER = re.compile(r"[\w!#$%&'*+.^`|~-]+: [ -~]*", re.ASCII)


def to_wire(array: NDArray[Any]) -> NDArray[Any]:
    """Contiguous bytes. Each string comes after its length."""
    if not array.dtype.hasobject:
        return np.ascontiguousarray(array)
    items = (text.encode() for text in array.flat)
    return np.frombuffer(b"".join(len(x).to_bytes(4, "little") + x for x in items), np.uint8)


def from_wire(
    datatype: str, shape: Sequence[int], data: Any, offset: int
) -> tuple[NDArray[Any], int]:
    """A copy of the tensor at `offset`, where it may be unaligned, and the offset after it."""
    if datatype != "BYTES":
        view = np.ndarray(shape, NUMPY_TYPES[datatype], data, offset)
        # NumPy's own copy would give up the GIL, and to get it back takes longer than the copy.
        return np.ndarray(shape, view.dtype, bytearray(view.data)), offset + view.nbytes
    texts = np.empty(shape, object)
    for position in range(texts.size):
        first = offset + 4
        offset = first + int.from_bytes(data[offset:first], "little")
        texts.flat[position] = data[first:offset].decode(errors="replace")
    return texts, offset


class UnavailableError(HotrowError):
    """The server is overloaded, out of reach or too slow. The same call may succeed later."""


class RejectedError(HotrowError):
    """The server answered, and refused."""


@dataclass(frozen=True)
class Certificates:
    """PEM files. Without an `authority`, the system's are trusted."""

    authority: Path | None = None
    client: Path | None = None
    client_key: Path | None = None


@dataclass(frozen=True)
class Endpoint:
    url: str
    is_grpc: bool
    host: str
    port: int
    prefix: str = ""
    tls: Certificates | None = None
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)

    @classmethod
    def parse(
        cls,
        url: str,
        headers: Mapping[str, str] | None = None,
        certificates: Certificates | None = None,
    ) -> Self:
        if "@" in url or "?" in url:
            raise HotrowError("url: found a login or a query, expected neither; send a header")
        parts = _URL.fullmatch(url)
        if (
            not parts
            or not (parts["port"] or parts["protocol"])
            or int(parts["port"] or 0) > 65535
            or (parts["protocol"] == "grpc" and (parts["prefix"] or "").strip("/"))
        ):
            raise HotrowError(
                f"url: found {url!r}, expected HOST:PORT, such as localhost:8000, "
                "perhaps after https://, grpc:// or grpcs://"
            )
        certificates = certificates or Certificates()
        if certificates != Certificates() and not parts["tls"]:
            raise HotrowError(f"url: found {url!r}, expected https:// or grpcs:// for certificates")
        for path in vars(certificates).values():
            if path and not path.is_file():
                raise HotrowError(f"{path}: found no file, expected a certificate or key as PEM")
        for name, value in (headers or {}).items():
            if not _HEADER.fullmatch(f"{name}: {value}"):
                # The value is likely a secret, so it stays out of the message.
                raise HotrowError(f"header {name!r}: expected a name and one line of ASCII")
        return cls(
            url.removeprefix("http://").rstrip("/"),
            parts["protocol"] == "grpc",
            parts["host"],
            int(parts["port"] or (443 if parts["tls"] else 80)),
            (parts["prefix"] or "").rstrip("/"),
            certificates if parts["tls"] else None,
            dict(headers or {}),
        )


@dataclass(frozen=True)
class Placed:
    """Inputs that already lie in a registered region of shared memory."""

    region: str
    offsets: tuple[int, ...]


class Connection(ABC):
    """One caller at a time, who sets `deadline` on the monotonic clock before asking."""

    RECONNECTS_UNSEEN: ClassVar[bool] = False

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.deadline = 0.0

    def _too_late(self) -> UnavailableError:
        return UnavailableError(f"{self.endpoint.url}: found no answer within the time-out")

    def _seconds_left(self) -> float:
        if (left := self.deadline - time.monotonic()) <= 0:
            raise self._too_late()
        return left

    @abstractmethod
    def infer(self, model: str, inputs: Arrays, placed: Placed | None) -> tuple[Arrays, str]:
        """The outputs, and the version of the model that gave them."""

    @abstractmethod
    def index(self) -> list[Json]:
        """Each version of each model: its `name`, `version`, `state` and `reason`."""

    @abstractmethod
    def metadata(self, model: str) -> Json: ...

    @abstractmethod
    def config(self, model: str, version: str) -> Json: ...

    @abstractmethod
    def statistics(self, model: str) -> list[Json]:
        """One entry for each version that is served."""

    @abstractmethod
    def regions(self) -> list[str]: ...

    @abstractmethod
    def register(self, region: str, size: int) -> None:
        """`region` is also its file's name in /dev/shm."""

    @abstractmethod
    def unregister(self, region: str) -> None: ...

    @abstractmethod
    def close(self) -> None: ...
