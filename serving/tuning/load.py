"""A closed-loop load generator, which keeps a fixed number of requests in flight.

`hotrow.Client` would coalesce small requests, and so spare the server the work that is being
measured. Here each request is sent alone, from processes that do little else.
"""

import functools
import itertools
import multiprocessing
import os
import select
import signal
import socket
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import httptools
import numpy as np
from numpy.typing import NDArray

from hotrow.bundle.signature import Arrays
from hotrow.client.transports.base import Endpoint
from hotrow.client.transports.http import Response, infer_message
from hotrow.common.errors import HotrowError

# One process sends some 40,000 requests a second, which keeps about four of Triton's cores busy.
_CORES_PER_SENDER = 4
_WARM_UP_SECONDS = 0.15
_TIMEOUT_SECONDS = 60
_CHECK_ONE_IN = 64


@dataclass(frozen=True)
class Point:
    concurrency: int
    rows_per_second: float
    p50_ms: float
    p99_ms: float


@dataclass
class _Replies:
    latencies: list[float] = field(default_factory=list)
    samples: list[tuple[int, Arrays]] = field(default_factory=list)
    """The numbers of a sample of the requests, with their outputs."""


class _Caller:
    def __init__(self, channel: socket.socket) -> None:
        self.channel = channel
        channel.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def send(self, number: int, message: bytes) -> None:
        self.number, self.response = number, Response()
        self.parser = httptools.HttpResponseParser(self.response)
        self.sent = time.monotonic()
        self.channel.sendall(message)

    def receive(self) -> bool:
        """Read what has arrived, and return whether the reply is now complete."""
        if not (data := self.channel.recv(1 << 16)):
            raise HotrowError("Triton closed a connection under load")
        self.parser.feed_data(data)
        if self.response.is_complete and self.parser.get_status_code() != 200:
            raise HotrowError(f"a request failed under load: {self.response.error_message()}")
        return self.response.is_complete


def _send_load(
    endpoint: Endpoint,
    file: Path,
    bounds: NDArray[np.int64],
    first: int,
    callers: int,
    begin: float,
    end: float,
) -> _Replies:
    """Send the requests in `file`, which `bounds` delimit. Count replies from `begin` to `end`."""
    messages, replies, waiting = np.memmap(file, np.uint8, "r").data, _Replies(), {}
    numbers = (n % (len(bounds) - 1) for n in itertools.count(first))

    def send(caller: _Caller) -> None:
        number = next(numbers)
        caller.send(number, bytes(messages[bounds[number] : bounds[number + 1]]))

    with ExitStack() as stack:
        poll = stack.enter_context(select.epoll())
        for _ in range(callers):
            channel = stack.enter_context(socket.create_connection((endpoint.host, endpoint.port)))
            poll.register(channel, select.EPOLLIN)
            waiting[channel.fileno()] = caller = _Caller(channel)
            send(caller)
        while waiting:
            if not (events := poll.poll(_TIMEOUT_SECONDS)):
                raise HotrowError("Triton stopped answering under load")
            for descriptor, _ in events:
                if not (caller := waiting[descriptor]).receive():
                    continue
                if begin <= (now := time.monotonic()) < end:
                    if len(replies.latencies) % _CHECK_ONE_IN == 0:
                        replies.samples.append((caller.number, caller.response.tensors()[0]))
                    replies.latencies.append(now - caller.sent)
                if now < end:
                    send(caller)
                else:
                    poll.unregister(descriptor)
                    del waiting[descriptor]
    return replies


class Load:
    """Sends `requests`, which have `rows` rows each, in a cycle."""

    def __init__(
        self, url: str, model: str, requests: Sequence[Arrays], rows: int, scratch: Path
    ) -> None:
        self._endpoint, self.rows, self._file = Endpoint.parse(url), rows, scratch / "requests"
        self._count, sizes = len(requests), [0]
        with self._file.open("wb") as file:
            for request in requests:
                sizes.append(file.write(b"".join(infer_message(self._endpoint, model, request))))
        self._bounds = np.cumsum(sizes)
        self._senders = max(1, len(os.sched_getaffinity(0)) // _CORES_PER_SENDER)
        # Ctrl-C reaches the senders too, but only this process should handle it.
        self._pool = ProcessPoolExecutor(
            self._senders,
            multiprocessing.get_context("spawn"),
            initializer=signal.signal,
            initargs=(signal.SIGINT, signal.SIG_IGN),
        )
        self._random = np.random.default_rng(0)
        # Every sender must have started, and imported this module, before the clock does.
        list(self._pool.map(_occupy_sender, range(self._senders)))

    def measure(self, concurrency: int, seconds: float) -> tuple[Point, list[tuple[int, Arrays]]]:
        """Return the measurement, and a sample of the outputs with the index of each first row."""
        begin = time.monotonic() + _WARM_UP_SECONDS
        shares = np.array_split(range(concurrency), min(concurrency, self._senders))
        send = functools.partial(_send_load, self._endpoint, self._file, self._bounds)
        firsts = self._random.integers(self._count, size=len(shares)).tolist()
        jobs = [
            self._pool.submit(send, first, len(share), begin, begin + seconds)
            for first, share in zip(firsts, shares, strict=True)
        ]
        results = [job.result() for job in jobs]
        latencies = np.concatenate([replies.latencies for replies in results])
        p50, p99 = np.percentile(latencies, [50, 99]) * 1000 if len(latencies) else [np.inf] * 2
        point = Point(concurrency, len(latencies) * self.rows / seconds, float(p50), float(p99))
        return point, [(n * self.rows, out) for replies in results for n, out in replies.samples]

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


def _occupy_sender(_: int) -> None:
    """Take long enough that the pool gives each sender one such call."""
    time.sleep(0.3)
