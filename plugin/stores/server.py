"""The store's end of the socket. plugin/core/tiers/store_client.cpp describes the protocol."""

import mmap
import os
import socket
import socketserver
import struct
from collections import deque
from collections.abc import Mapping

import numpy as np

from hotrow.common.errors import HotrowError
from hotrow.plugin.stores.tiered_table import TieredTable

_REQUEST = struct.Struct("<QII")
_LONGEST_REQUEST = 1024
# Rows are numbered in int32.
_MOST_KEYS = 2**31 - 1
# Bounds what the store itself allocates for a request.
_KEYS_AT_ONCE = 1 << 20


class RowServer(socketserver.ThreadingUnixStreamServer):
    daemon_threads = True
    request_queue_size = socket.SOMAXCONN

    def __init__(self, path: str, tables: Mapping[str, TieredTable]) -> None:
        self.tables = tables
        super().__init__(path, _Connection)


def _parse(message: bytes) -> tuple[int, int, str]:
    """The number of keys, the width and the tag."""
    if len(message) < _REQUEST.size:
        raise HotrowError(
            f"found a request of {len(message)} bytes, expected at least {_REQUEST.size}"
        )
    (count, width, tag_bytes), tag = _REQUEST.unpack_from(message), message[_REQUEST.size :]
    if len(tag) != tag_bytes:
        raise HotrowError(f"found a request with a tag of {len(tag)} bytes, expected {tag_bytes}")
    if count > _MOST_KEYS:
        raise HotrowError(f"found a request for {count} keys, expected at most {_MOST_KEYS}")
    return count, width, tag.decode(errors="replace")


class _Connection(socketserver.BaseRequestHandler):
    server: RowServer
    _buffer: mmap.mmap | None = None
    _mapped: tuple[int, int, int] | None = None

    def handle(self) -> None:
        try:
            while (received := socket.recv_fds(self.request, _LONGEST_REQUEST, 1))[0]:
                message, descriptors, *_ = received
                problem = b""
                try:
                    self._answer(message, descriptors)
                except (HotrowError, OSError, MemoryError) as error:
                    # Never empty, which would mean success.
                    problem = (str(error) or repr(error)).encode(errors="replace")
                finally:
                    for descriptor in descriptors:
                        os.close(descriptor)
                self.request.sendall(struct.pack("<I", len(problem)) + problem)
        except ConnectionError:
            pass  # The lookup has given up.

    def _map(self, descriptors: list[int], needed: int) -> mmap.mmap:
        if not descriptors:
            raise HotrowError(
                "found a request with no buffer, expected its descriptor; "
                "the store may be at its limit of open files"
            )
        status = os.fstat(descriptors[0])
        if status.st_size < needed:
            raise HotrowError(f"found a buffer of {status.st_size} bytes, expected {needed}")
        # Mapped once, because fresh pages cost more than the copy into them.
        identity = (status.st_dev, status.st_ino, status.st_size)
        if self._buffer is None or identity != self._mapped:
            self._buffer, self._mapped = mmap.mmap(descriptors[0], status.st_size), identity
        return self._buffer

    def _answer(self, message: bytes, descriptors: list[int]) -> None:
        count, width, tag = _parse(message)
        table = self.server.tables.get(tag)
        if table is None or table.layout.width != width:
            raise HotrowError(f"the store has no table {tag} of width {width}; reload the model")
        if count == 0:
            return
        buffer = self._map(descriptors, count * (8 + 4 + 4 * width))
        keys = np.frombuffer(buffer, "<i8", count)
        numbers = np.frombuffer(buffer, "<i4", count, keys.nbytes)
        buffer.seek(keys.nbytes + numbers.nbytes)
        written = 0
        for first in range(0, count, _KEYS_AT_ONCE):
            part = slice(first, first + _KEYS_AT_ONCE)
            numbers[part] = -1
            for places, rows in table.read(keys[part]):
                numbers[part][places] = np.arange(written, written + len(rows))
                written += len(rows)
                deque(map(buffer.write, rows), maxlen=0)
