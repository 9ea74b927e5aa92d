"""The parts that the HTTP and gRPC transports share: URLs, errors, tensors and an interface."""

import re
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from hotrow.bundle.outputs import Outputs
from hotrow.bundle.signature import Arrays
from hotrow.common.errors import HotrowError
from hotrow.common.triton_protocol import NUMPY_TYPES, Json

_URL = re.compile(
    r"(?:(?P<protocol>http|grpc)(?P<tls>s?)://)?"
    r"(?P<host>[\w.-]+|\[[0-9a-fA-F:.]+\])(?::(?P<port>\d{1,5}))?(?P<prefix>/[\w./~%-]*)?",
    re.ASCII,
)
_HEADER = re.compile(r"[\w!#$%&'*+.^`|~-]+: [ -~]*", re.ASCII)
MIN_BYTES_TO_RELEASE_GIL = 1 << 18
"""Below this size, getting the GIL back would take longer than the copy."""


def serialize(array: NDArray[Any]) -> NDArray[Any]:
    """Return a tensor in Triton's binary format, where each string follows its 4-byte length."""
    if not array.dtype.hasobject:
        return np.ascontiguousarray(array)
    texts = (text.encode() for text in array.flat)
    data = b"".join(len(text).to_bytes(4, "little") + text for text in texts)
    return np.frombuffer(data, np.uint8)


def deserialize(
    datatype: str, shape: Sequence[int], data: Any, offset: int
) -> tuple[NDArray[Any], int]:
    """Copy out the tensor at `offset`, which may be unaligned. Return it and its end offset."""
    if datatype != "BYTES":
        view = np.ndarray(shape, NUMPY_TYPES[datatype], data, offset)
        # `view.copy()` would release the GIL, and getting it back takes longer than the copy.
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
    """The server refused the request, so sending it again would not help."""


def is_model_down(message: str) -> bool:
    """Triton answers "not found" for a model that it has, while that is loading or unloading."""
    return "has no available versions" in message


@dataclass(frozen=True)
class Certificates:
    """PEM files for TLS. Without an `authority`, the system's authorities are trusted."""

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
            # The URL is left out of the message, since it probably holds a secret.
            raise HotrowError("the URL must not have a login or a query; send a header instead")
        parts = _URL.fullmatch(url)
        if (
            not parts
            or not (parts["port"] or parts["protocol"])
            or int(parts["port"] or 0) > 65535
            or (parts["protocol"] == "grpc" and (parts["prefix"] or "").strip("/"))
        ):
            raise HotrowError(
                f"url: found {url!r}, expected HOST:PORT, such as localhost:8000, "
                "which may follow https://, grpc:// or grpcs://"
            )
        certificates = certificates or Certificates()
        if certificates != Certificates() and not parts["tls"]:
            raise HotrowError(f"certificates need a URL with https:// or grpcs://, not {url!r}")
        for path in vars(certificates).values():
            if path and not path.is_file():
                raise HotrowError(f"{path}: the certificate or key file is missing")
        for name, value in (headers or {}).items():
            if not _HEADER.fullmatch(f"{name}: {value}"):
                # The value is left out of the message, since it is probably a secret.
                raise HotrowError(f"header {name!r} must be a valid name with one line of ASCII")
        return cls(
            url.removeprefix("http://").rstrip("/"),
            parts["protocol"] == "grpc",
            parts["host"],
            int(parts["port"] or (443 if parts["tls"] else 80)),
            (parts["prefix"] or "").rstrip("/"),
            certificates if parts["tls"] else None,
            dict(headers or {}),
        )


class SharedInputs(NamedTuple):
    """Where a request's inputs are in a registered region of shared memory."""

    region: str
    offsets: tuple[int, ...]


class Connection(ABC):
    """It takes one caller at a time, who first sets `deadline` on the monotonic clock."""

    RECONNECTS_SILENTLY: ClassVar[bool] = False
    """Whether the next request may reach another server without any error."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.deadline = 0.0

    def _timeout_error(self) -> UnavailableError:
        return UnavailableError(f"{self.endpoint.url} did not answer within the timeout")

    def _seconds_left(self) -> float:
        if (left := self.deadline - time.monotonic()) <= 0:
            raise self._timeout_error()
        return left

    @abstractmethod
    def infer(self, model: str, inputs: Arrays, shared: SharedInputs | None) -> tuple[Outputs, str]:
        """Return the outputs, and Triton's version of the model that gave them."""

    @abstractmethod
    def index(self) -> list[Json]:
        """List each version of each model, with its `name`, `version`, `state` and `reason`."""

    @abstractmethod
    def metadata(self, model: str) -> Json: ...

    @abstractmethod
    def config(self, model: str, version: str) -> Json: ...

    @abstractmethod
    def statistics(self, model: str) -> list[Json]:
        """Return one entry for each version that is served."""

    @abstractmethod
    def regions(self) -> list[str]: ...

    @abstractmethod
    def register(self, region: str, size: int) -> None:
        """Register the file /dev/shm/`region` as a region of the same name."""

    @abstractmethod
    def unregister(self, region: str) -> None: ...

    @abstractmethod
    def close(self) -> None: ...
