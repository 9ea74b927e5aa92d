"""The store's end of the socket, which answers lookups and health checks."""

import mmap
import os
import socket
import socketserver
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from hotrow.common.errors import HotrowError
from hotrow.plugin.stores.log_index import LogView
from hotrow.plugin.stores.protocol import HEALTH_CHECK, REPLY, REQUEST, STUCK
from hotrow.plugin.stores.tier import LogPosition
from hotrow.plugin.stores.tiered_table import TieredTable

_MAX_REQUEST_BYTES = 1024
# Rows are numbered in int32.
_MAX_KEYS = 2**31 - 1
# This bounds the memory that the store itself allocates for a request.
_KEYS_PER_STEP = 1 << 20
_MIN_STUCK_SECONDS = 30
_WRITE_WAIT_SECONDS = 0.05


class RowServer(socketserver.ThreadingUnixStreamServer):
    """`database_problem` must not block. It returns an empty string while all is well."""

    daemon_threads = True
    request_queue_size = socket.SOMAXCONN

    def __init__(
        self,
        path: str,
        tables: Mapping[str, TieredTable],
        timeout_ms: int,
        database_problem: Callable[[], str],
    ) -> None:
        self.tables, self._database_problem = tables, database_problem
        self._stuck_seconds = max(_MIN_STUCK_SECONDS, 3 * timeout_ms / 1000)
        self._read_start_times: dict[int, float] = {}
        super().__init__(path, _Connection)

    @contextmanager
    def timing_read(self) -> Iterator[None]:
        """A read can hang, say on a failed disk, while the rest of the process still answers."""
        self._read_start_times[threading.get_ident()] = time.monotonic()
        try:
            yield
        finally:
            del self._read_start_times[threading.get_ident()]

    def problem(self) -> str:
        now = time.monotonic()
        oldest = min(self._read_start_times.copy().values(), default=now)
        return STUCK if now - oldest > self._stuck_seconds else self._database_problem()


@dataclass(frozen=True)
class _Request:
    key_count: int
    min_version: int
    width: int
    tag: str


def _parse(message: bytes) -> _Request:
    if len(message) < REQUEST.size:
        raise HotrowError(
            f"found a request of {len(message)} bytes, expected at least {REQUEST.size}"
        )
    key_count, min_version, width, tag_bytes = REQUEST.unpack_from(message)
    tag = message[REQUEST.size :]
    if len(tag) != tag_bytes:
        raise HotrowError(f"found a request with a tag of {len(tag)} bytes, expected {tag_bytes}")
    if key_count > _MAX_KEYS:
        raise HotrowError(f"found a request for {key_count} keys, expected at most {_MAX_KEYS}")
    return _Request(key_count, min_version, width, tag.decode(errors="replace"))


def _error_reply(problem: str) -> bytes:
    text = problem.encode(errors="replace")
    return REPLY.pack(0, 0, len(text)) + text


class _Connection(socketserver.BaseRequestHandler):
    server: RowServer
    _buffer: mmap.mmap | None = None
    _buffer_identity: tuple[int, int, int] | None = None

    def handle(self) -> None:
        try:
            while True:
                message, descriptors, *_ = socket.recv_fds(self.request, _MAX_REQUEST_BYTES, 1)
                if not message:
                    return
                self.request.sendall(self._reply_to(message, descriptors))
        except ConnectionError:
            pass  # The client has timed out and closed the connection.

    def _reply_to(self, message: bytes, descriptors: list[int]) -> bytes:
        try:
            if message == HEALTH_CHECK:
                return _error_reply(self.server.problem())
            position = self._answer(_parse(message), descriptors)
            return REPLY.pack(position.lineage, position.version, 0)
        except (HotrowError, OSError, MemoryError) as error:
            return _error_reply(str(error) or repr(error))  # An empty message would mean success.
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    def _answer(self, request: _Request, descriptors: list[int]) -> LogPosition:
        """Write the rows to the client's buffer, and return the version that they belong to."""
        table = self.server.tables.get(request.tag)
        if table is None or table.layout.width != request.width:
            raise HotrowError(
                f"the store has no table {request.tag} of width {request.width}; reload the model"
            )
        with table.reading(request.min_version) as view:
            if request.key_count:
                buffer = self._map(descriptors, request.key_count * (8 + 4 + 4 * request.width))
                self._write_rows(table, view, buffer, request.key_count)
        if request.key_count == 0:
            table.write_updates_if_quick(_WRITE_WAIT_SECONDS)
        return view.position

    def _write_rows(self, table: TieredTable, view: LogView, buffer: mmap.mmap, count: int) -> None:
        keys = np.frombuffer(buffer, "<i8", count)
        row_numbers = np.frombuffer(buffer, "<i4", count, keys.nbytes)
        buffer.seek(keys.nbytes + row_numbers.nbytes)
        written = 0
        for first in range(0, count, _KEYS_PER_STEP):
            step = slice(first, first + _KEYS_PER_STEP)
            row_numbers[step] = -1
            with self.server.timing_read():
                for positions, rows in table.read(keys[step], view):
                    row_numbers[step][positions] = np.arange(written, written + len(rows))
                    written += len(rows)
                    for row in rows:
                        buffer.write(row)

    def _map(self, descriptors: list[int], needed_bytes: int) -> mmap.mmap:
        if not descriptors:
            raise HotrowError(
                "the expected descriptor of the request's buffer did not arrive; "
                "the store may be at its limit of open files"
            )
        status = os.fstat(descriptors[0])
        if status.st_size < needed_bytes:
            raise HotrowError(f"found a buffer of {status.st_size} bytes, expected {needed_bytes}")
        # The mapping is reused, because faulting its pages in costs more than copying the rows.
        identity = (status.st_dev, status.st_ino, status.st_size)
        if self._buffer is None or identity != self._buffer_identity:
            self._buffer = mmap.mmap(descriptors[0], status.st_size)
            self._buffer_identity = identity
        return self._buffer
