"""How `hotrow models` reaches `hotrow serve`: one line of JSON each way, on a Unix socket.

The socket is abstract, so it needs no file and ends with its process. It is named after the
server's HTTP address, and each side checks the other's user.
"""

import contextlib
import json
import os
import select
import socket
import struct
from collections.abc import Callable
from typing import Any, Self

from hotrow.common.errors import HotrowError
from hotrow.common.triton_protocol import Json

_ANY_HOST = "0.0.0.0"
_REQUEST_SECONDS = 5
_CREDENTIALS = struct.Struct("iII")


def _socket_name(host: str, port: int) -> str:
    return f"\0hotrow-serve-{host}:{port}"


def _user_of(peer: socket.socket) -> int:
    packed = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return int(_CREDENTIALS.unpack(packed)[1])


def _send(peer: socket.socket, message: Json) -> None:
    peer.sendall(json.dumps(message).encode() + b"\n")


def _receive(peer: socket.socket) -> Any:
    with peer.makefile("rb") as lines:
        return json.loads(lines.readline())


class Listener:
    def __init__(self, host: str, port: int) -> None:
        name = _socket_name(socket.gethostbyname(host), port)
        self._socket = socket.create_server(name, family=socket.AF_UNIX)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._socket.close()

    def answer_one(self, perform: Callable[[Json], str], seconds: float) -> None:
        """Wait this long for a request. Whatever goes wrong with it, the server goes on."""
        if not select.select([self._socket], [], [], seconds)[0]:
            return
        with contextlib.suppress(OSError, ValueError), self._socket.accept()[0] as peer:
            peer.settimeout(_REQUEST_SECONDS)
            request = _receive(peer)
            try:
                if _user_of(peer) not in (0, os.geteuid()):
                    raise HotrowError("only root and the server's own user may change its models")
                answer = {"result": perform(request)}
            except Exception as error:
                expected = isinstance(error, HotrowError | OSError)
                answer = {"error": str(error) if expected else repr(error)}
            _send(peer, answer)


def _connect(hostname: str, port: int) -> socket.socket:
    with contextlib.suppress(OSError):
        host = socket.gethostbyname(hostname)
        with socket.socket() as probe:
            probe.bind((host, 0))  # Fails for another machine's address.
        for listening_on in (host, _ANY_HOST):
            peer = socket.socket(socket.AF_UNIX)
            if peer.connect_ex(_socket_name(listening_on, port)) == 0:
                return peer
            peer.close()
    raise HotrowError(
        f"{hostname}:{port}: found no `hotrow serve` with that HTTP address on this machine; "
        "run this where the server runs"
    )


def ask(host: str, port: int, request: Json) -> str:
    """Send a request to the server with this HTTP address, and return what it reports."""
    url = f"{host}:{port}"
    with _connect(host, port) as peer:
        if os.geteuid() not in (0, _user_of(peer)):
            raise HotrowError(f"{url}: the server belongs to user {_user_of(peer)}, not to you")
        _send(peer, request)
        try:
            answer = _receive(peer)
        except ValueError:
            raise HotrowError(f"{url}: the server stopped before it had finished") from None
    if "error" in answer:
        raise HotrowError(answer["error"])
    return str(answer["result"])
