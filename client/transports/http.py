"""Binary tensors over one kept-alive HTTP connection.

A general HTTP library spends longer on a request than a GPU does on a batch, so requests are
written by hand, and only the parsing is a library's.
"""

import json
import socket
import ssl
import struct
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote

import httptools

from hotrow.bundle.signature import Arrays
from hotrow.client.transports.base import (
    Certificates,
    Connection,
    Endpoint,
    Placed,
    RejectedError,
    UnavailableError,
    from_wire,
    to_wire,
)
from hotrow.common.errors import HotrowError
from hotrow.common.triton_protocol import TRITON_TYPES, Json

Message = list[Any]
"""Buffers to send one after another."""

_RETRYABLE = (429, 502, 503, 504)
_RECEIVE_BYTES = 1 << 18
_LONGEST_QUOTE = 200


class Response:
    """Collects one response from the parser's callbacks."""

    def __init__(self) -> None:
        self.body = bytearray()
        self.json_bytes: int | None = None
        self.is_complete = self.is_last = False

    def on_header(self, name: bytes, value: bytes) -> None:
        name = name.lower()
        if name == b"inference-header-content-length":
            self.json_bytes = int(value)
        elif name == b"connection":
            self.is_last = value.lower() == b"close"

    def on_body(self, part: bytes) -> None:
        self.body += part

    def on_message_complete(self) -> None:
        self.is_complete = True

    def json(self) -> Any:
        return json.loads(self.body[: self.json_bytes].decode() or "null")

    def tensors(self) -> tuple[Arrays, str]:
        reply, outputs, offset = self.json(), {}, self.json_bytes or 0
        for tensor in reply["outputs"]:
            outputs[tensor["name"]], offset = from_wire(
                tensor["datatype"], tensor["shape"], self.body, offset
            )
        return outputs, reply["model_version"]

    def complaint(self) -> str:
        try:
            return str(self.json()["error"])
        except (ValueError, TypeError, KeyError):
            return " ".join(self.body[:_LONGEST_QUOTE].decode(errors="replace").split())


def _message(
    endpoint: Endpoint, method: str, path: str, text: str = "", tensors: Sequence[Any] = ()
) -> Message:
    content = text.encode()
    head = (
        f"{method} {endpoint.prefix}/v2/{path} HTTP/1.1\r\n"
        f"Content-Length: {len(content) + sum(tensor.nbytes for tensor in tensors)}\r\n"
    )
    if not any(name.lower() == "host" for name in endpoint.headers):
        head += f"Host: {endpoint.host}:{endpoint.port}\r\n"
    if tensors:
        head += f"Inference-Header-Content-Length: {len(content)}\r\n"
    head += "".join(f"{name}: {value}\r\n" for name, value in endpoint.headers.items())
    return [head.encode() + b"\r\n" + content, *tensors]


def infer_message(
    endpoint: Endpoint, model: str, inputs: Arrays, placed: Placed | None = None
) -> Message:
    described, tensors = [], [] if placed else list(map(to_wire, inputs.values()))
    for position, (name, array) in enumerate(inputs.items()):
        where = (
            f'"shared_memory_region":"{placed.region}","shared_memory_byte_size":{array.nbytes},'
            f'"shared_memory_offset":{placed.offsets[position]}'
            if placed
            else f'"binary_data_size":{tensors[position].nbytes}'
        )
        described.append(
            f'{{"name":{json.dumps(name)},"datatype":"{TRITON_TYPES[array.dtype]}",'
            f'"shape":{list(array.shape)},"parameters":{{{where}}}}}'
        )
    text = f'{{"inputs":[{",".join(described)}],"parameters":{{"binary_data_output":true}}}}'
    return _message(endpoint, "POST", f"models/{quote(model)}/infer", text, tensors)


def _tls_context(certificates: Certificates) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=certificates.authority)
        if certificates.client:
            context.load_cert_chain(certificates.client, certificates.client_key)
    except ssl.SSLError as error:
        files = ", ".join(str(path) for path in vars(certificates).values() if path)
        raise HotrowError(f"{files}: expected certificates and a key as PEM: {error}") from None
    return context


class HttpConnection(Connection):
    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        self._socket: socket.socket | None = None
        self._received = memoryview(bytearray(_RECEIVE_BYTES))

    def infer(self, model: str, inputs: Arrays, placed: Placed | None) -> tuple[Arrays, str]:
        return self._exchange(infer_message(self.endpoint, model, inputs, placed)).tensors()

    def index(self) -> list[Json]:
        return list(self._ask("POST", "repository/index"))

    def metadata(self, model: str) -> Json:
        return dict(self._ask("GET", f"models/{quote(model)}"))

    def config(self, model: str, version: str) -> Json:
        return dict(self._ask("GET", f"models/{quote(model)}/versions/{version}/config"))

    def statistics(self, model: str) -> list[Json]:
        return list(self._ask("GET", f"models/{quote(model)}/stats")["model_stats"])

    def regions(self) -> list[str]:
        return [region["name"] for region in self._ask("GET", "systemsharedmemory/status")]

    def register(self, region: str, size: int) -> None:
        place = json.dumps({"key": f"/{region}", "offset": 0, "byte_size": size})
        self._ask("POST", f"systemsharedmemory/region/{region}/register", place)

    def unregister(self, region: str) -> None:
        self._ask("POST", f"systemsharedmemory/region/{region}/unregister")

    def close(self) -> None:
        if self._socket:
            self._socket.close()
            self._socket = None

    def _ask(self, method: str, path: str, text: str = "") -> Any:
        response = self._exchange(_message(self.endpoint, method, path, text))
        try:
            return response.json()
        except ValueError:
            raise HotrowError(
                f"{self.endpoint.url}: found {response.complaint()!r}, expected Triton's JSON"
            ) from None

    def _connect(self) -> socket.socket:
        host, tls = self.endpoint.host.strip("[]"), self.endpoint.tls
        context = _tls_context(tls) if tls else None
        plain = socket.create_connection((host, self.endpoint.port), self._seconds_left())
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if context:
            return context.wrap_socket(plain, server_hostname=host)
        plain.settimeout(None)
        return plain

    def _limit(self, channel: socket.socket, direction: int) -> None:
        """Python's own time-outs give up the GIL twice more a call, which busy threads feel."""
        if self.endpoint.tls:
            channel.settimeout(self._seconds_left())
        else:
            seconds_and_micros = divmod(int(self._seconds_left() * 1e6) + 1, 10**6)
            channel.setsockopt(socket.SOL_SOCKET, direction, struct.pack("ll", *seconds_and_micros))

    def _send(self, channel: socket.socket, message: Message) -> None:
        self._limit(channel, socket.SO_SNDTIMEO)
        sent = 0 if self.endpoint.tls else channel.sendmsg(message)
        if sent < len(message[0]) + sum(tensor.nbytes for tensor in message[1:]):
            rest = memoryview(b"".join(message))[sent:]
            while rest:
                self._limit(channel, socket.SO_SNDTIMEO)
                rest = rest[channel.send(rest) :]

    def _send_and_receive(self, message: Message) -> tuple[int, Response]:
        channel = self._socket = self._socket or self._connect()
        self._send(channel, message)
        response = Response()
        parser = httptools.HttpResponseParser(response)
        while not response.is_complete:
            self._limit(channel, socket.SO_RCVTIMEO)
            if not (count := channel.recv_into(self._received)):
                raise ConnectionError("the connection was closed")
            parser.feed_data(self._received[:count])
        return parser.get_status_code(), response

    def _exchange(self, message: Message) -> Response:
        url, reusable = self.endpoint.url, False
        try:
            status, response = self._send_and_receive(message)
            reusable = not response.is_last
        except (TimeoutError, BlockingIOError):
            raise self._too_late() from None
        except ssl.SSLCertVerificationError as error:
            raise HotrowError(
                f"{url}: cannot trust its certificate: {error.verify_message}"
            ) from None
        except (OSError, httptools.HttpParserError) as error:
            raise UnavailableError(
                f"{url}: found no answer from Triton's HTTP service ({error}); "
                "is `hotrow serve` running, with that --http-port?"
            ) from None
        finally:
            if not reusable:  # A late answer must never pass for the next request's.
                self.close()
        if status != 200:
            kind = UnavailableError if status in _RETRYABLE else RejectedError
            raise kind(f"{url}: {response.complaint()} (HTTP {status})")
        return response
