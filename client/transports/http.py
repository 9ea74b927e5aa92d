"""Triton's HTTP protocol with binary tensors, over one keep-alive connection.

Requests are written to the socket here, and httptools parses the responses. At 512 rows of a DLRM
that scores 1.8 times as many rows for each second of the client's CPU as `http.client` does, and
1.2 to 1.4 times the rows a second when it shares two cores with the server (`hotrow bench client`).
"""

import functools
import json
import socket
import ssl
import struct
from typing import Any
from urllib.parse import quote

import httptools
import numpy as np

from hotrow.bundle.outputs import VERSION_PARAMETER, Outputs
from hotrow.bundle.signature import Arrays
from hotrow.client.transports.base import (
    Certificates,
    Connection,
    Endpoint,
    RejectedError,
    SharedInputs,
    UnavailableError,
    deserialize,
    is_model_down,
    serialize,
)
from hotrow.common.errors import HotrowError
from hotrow.common.triton_protocol import TRITON_TYPES, Json

Message = list[Any]
"""An HTTP request, as buffers to send one after another."""

_RETRYABLE = (429, 502, 503, 504)
_RECEIVE_BYTES = 1 << 18
_MAX_QUOTED_BYTES = 200
# A socket's timeout is set again only once it is this far from the time that is left.
_TIMEOUT_SLACK_SECONDS = 0.005
# Calls tend to repeat their shapes, and JSON would take a third of the client's time for each.
_CACHED_LAYOUTS = 256

_Layout = tuple[tuple[str, np.dtype[Any], tuple[int, ...], int], ...]
"""Each input's name, type, shape and size in bytes."""


@functools.lru_cache(_CACHED_LAYOUTS)
def _parse_reply(text: bytes) -> Json:
    """Callers share the result, and must not change it."""
    return dict(json.loads(text))


class Response:
    """One HTTP response, collected from the callbacks of an httptools parser."""

    def __init__(self) -> None:
        self.body = bytearray()
        self.json_bytes: int | None = None
        self.is_complete = self.closes_connection = False

    def on_header(self, name: bytes, value: bytes) -> None:
        name = name.lower()
        if name == b"inference-header-content-length":
            self.json_bytes = int(value)
        elif name == b"connection":
            self.closes_connection = value.lower() == b"close"

    def on_body(self, part: bytes) -> None:
        self.body += part

    def on_message_complete(self) -> None:
        self.is_complete = True

    def json(self) -> Any:
        return json.loads(self.body[: self.json_bytes].decode() or "null")

    def tensors(self) -> tuple[Outputs, str]:
        """Return the outputs, and Triton's version of the model that gave them."""
        reply = _parse_reply(bytes(self.body[: self.json_bytes]))
        outputs, offset = Outputs(), self.json_bytes or 0
        if parameters := reply.get("parameters"):
            outputs.version = parameters.get(VERSION_PARAMETER)
        for tensor in reply["outputs"]:
            outputs[tensor["name"]], offset = deserialize(
                tensor["datatype"], tensor["shape"], self.body, offset
            )
        return outputs, reply["model_version"]

    def error_message(self) -> str:
        try:
            return str(self.json()["error"])
        except (ValueError, TypeError, KeyError):
            return " ".join(self.body[:_MAX_QUOTED_BYTES].decode(errors="replace").split())


def _head(endpoint: Endpoint, method: str, path: str, text: str, tensor_bytes: int | None) -> bytes:
    """Return all of a request that comes before its tensors."""
    content = text.encode()
    head = (
        f"{method} {endpoint.prefix}/v2/{path} HTTP/1.1\r\n"
        f"Content-Length: {len(content) + (tensor_bytes or 0)}\r\n"
    )
    if not any(name.lower() == "host" for name in endpoint.headers):
        head += f"Host: {endpoint.host}:{endpoint.port}\r\n"
    if tensor_bytes is not None:
        head += f"Inference-Header-Content-Length: {len(content)}\r\n"
    head += "".join(f"{name}: {value}\r\n" for name, value in endpoint.headers.items())
    return head.encode() + b"\r\n" + content


def _infer_head(
    endpoint: Endpoint, model: str, layout: _Layout, shared: SharedInputs | None
) -> bytes:
    specs = []
    for position, (name, dtype, shape, size) in enumerate(layout):
        parameters: Json = {"binary_data_size": size}
        if shared:
            parameters = {
                "shared_memory_region": shared.region,
                "shared_memory_byte_size": size,
                "shared_memory_offset": shared.offsets[position],
            }
        specs.append(
            {
                "name": name,
                "datatype": TRITON_TYPES[dtype],
                "shape": shape,
                "parameters": parameters,
            }
        )
    text = json.dumps({"inputs": specs, "parameters": {"binary_data_output": True}})
    tensor_bytes = None if shared else sum(size for *_, size in layout)
    return _head(endpoint, "POST", f"models/{quote(model)}/infer", text, tensor_bytes)


def _lay_out(inputs: Arrays, shared: SharedInputs | None) -> tuple[_Layout, list[Any]]:
    """Also returns the tensors to send, which are none if they are in shared memory."""
    tensors = list(inputs.values()) if shared else [serialize(array) for array in inputs.values()]
    pairs = zip(inputs.items(), tensors, strict=True)
    layout = tuple([(name, a.dtype, a.shape, tensor.nbytes) for (name, a), tensor in pairs])
    return layout, [] if shared else tensors


def infer_message(endpoint: Endpoint, model: str, inputs: Arrays) -> Message:
    layout, tensors = _lay_out(inputs, None)
    return [_infer_head(endpoint, model, layout, None), *tensors]


def _tls_context(certificates: Certificates) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=certificates.authority)
        if certificates.client:
            context.load_cert_chain(certificates.client, certificates.client_key)
    except ssl.SSLError as error:
        files = ", ".join(str(path) for path in vars(certificates).values() if path)
        raise HotrowError(f"cannot load {files} as PEM certificates and a key: {error}") from None
    return context


class HttpConnection(Connection):
    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        self._socket: socket.socket | None = None
        self._received = memoryview(bytearray(_RECEIVE_BYTES))
        self._timeout = 0.0
        self._infer_head = functools.lru_cache(_CACHED_LAYOUTS)(
            functools.partial(_infer_head, endpoint)
        )

    def infer(self, model: str, inputs: Arrays, shared: SharedInputs | None) -> tuple[Outputs, str]:
        layout, tensors = _lay_out(inputs, shared)
        return self._exchange([self._infer_head(model, layout, shared), *tensors]).tensors()

    def index(self) -> list[Json]:
        return list(self._request("POST", "repository/index"))

    def metadata(self, model: str) -> Json:
        return dict(self._request("GET", f"models/{quote(model)}"))

    def config(self, model: str, version: str) -> Json:
        return dict(self._request("GET", f"models/{quote(model)}/versions/{version}/config"))

    def statistics(self, model: str) -> list[Json]:
        return list(self._request("GET", f"models/{quote(model)}/stats")["model_stats"])

    def regions(self) -> list[str]:
        return [region["name"] for region in self._request("GET", "systemsharedmemory/status")]

    def register(self, region: str, size: int) -> None:
        place = json.dumps({"key": f"/{region}", "offset": 0, "byte_size": size})
        self._request("POST", f"systemsharedmemory/region/{region}/register", place)

    def unregister(self, region: str) -> None:
        self._request("POST", f"systemsharedmemory/region/{region}/unregister")

    def close(self) -> None:
        if self._socket:
            self._socket.close()
            self._socket, self._timeout = None, 0.0

    def _request(self, method: str, path: str, text: str = "") -> Any:
        response = self._exchange([_head(self.endpoint, method, path, text, None)])
        try:
            return response.json()
        except ValueError:
            raise HotrowError(
                f"{self.endpoint.url} is not Triton; it answered {response.error_message()!r}"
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

    def _set_timeout(self, channel: socket.socket) -> None:
        """Let the kernel time out a plain socket. `settimeout` adds a poll to each operation."""
        left = self._seconds_left()
        if self._timeout and abs(left - self._timeout) < _TIMEOUT_SLACK_SECONDS:
            return
        self._timeout = left
        if self.endpoint.tls:
            channel.settimeout(left)
            return
        timeval = struct.pack("ll", *divmod(int(left * 1e6) + 1, 10**6))
        for direction in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):
            channel.setsockopt(socket.SOL_SOCKET, direction, timeval)

    def _send(self, channel: socket.socket, message: Message) -> None:
        self._set_timeout(channel)
        # A scatter-gather write does not copy the tensors. TLS sockets do not support it.
        sent = 0 if self.endpoint.tls else channel.sendmsg(message)
        if sent < len(message[0]) + sum(tensor.nbytes for tensor in message[1:]):
            rest = memoryview(b"".join(message))[sent:]
            while rest:
                self._set_timeout(channel)
                rest = rest[channel.send(rest) :]

    def _send_and_receive(self, message: Message) -> tuple[int, Response]:
        channel = self._socket = self._socket or self._connect()
        self._send(channel, message)
        response = Response()
        parser = httptools.HttpResponseParser(response)
        while not response.is_complete:
            self._set_timeout(channel)
            if not (count := channel.recv_into(self._received)):
                raise ConnectionError("the connection was closed")
            parser.feed_data(self._received[:count])
        return parser.get_status_code(), response

    def _exchange(self, message: Message) -> Response:
        url, reusable = self.endpoint.url, False
        try:
            status, response = self._send_and_receive(message)
            reusable = not response.closes_connection
        except (TimeoutError, BlockingIOError):
            raise self._timeout_error() from None
        except ssl.SSLCertVerificationError as error:
            raise HotrowError(
                f"{url}: cannot trust its certificate: {error.verify_message}"
            ) from None
        except (OSError, httptools.HttpParserError) as error:
            raise UnavailableError(
                f"{url}: no answer from Triton's HTTP service ({error}); "
                "is `hotrow serve` running with that --http-port?"
            ) from None
        finally:
            if not reusable:  # A late response must not be taken for the next request's.
                self.close()
        if status != 200:
            cause = response.error_message()
            may_pass = status in _RETRYABLE or is_model_down(cause)
            kind = UnavailableError if may_pass else RejectedError
            raise kind(f"{url}: {cause} (HTTP {status})")
        return response
