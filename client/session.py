"""Requests to one model: a pool of connections, deadlines and retries."""

import contextlib
import random
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from hotrow.bundle.signature import Arrays, join_batches, split
from hotrow.client.served import ServedModel, Statistics, is_step
from hotrow.client.shared_memory import Region, room_for
from hotrow.client.transports.base import (
    Connection,
    Endpoint,
    Placed,
    RejectedError,
    UnavailableError,
)
from hotrow.client.transports.http import HttpConnection
from hotrow.common.errors import HotrowError

T = TypeVar("T")

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.05, 2.0
_CLOSE_SECONDS = 1.0
# No server restarts within this time, so a connection that was used since still leads to ours.
_FRESH_SECONDS = 1.0
# Below this, the socket is as quick.
_SHARED_FROM_BYTES = 1 << 16


class Reply(NamedTuple):
    outputs: Arrays
    served: ServedModel
    """The version that answered."""


def connect(endpoint: Endpoint, seconds: float) -> Connection:
    """A connection with `seconds` until its deadline. It opens on first use."""
    connection: Connection
    if endpoint.is_grpc:
        from hotrow.client.transports.grpc import GrpcConnection

        connection = GrpcConnection(endpoint)
    else:
        connection = HttpConnection(endpoint)
    connection.deadline = time.monotonic() + seconds
    return connection


def _choose_model(connection: Connection, model: str | None) -> str:
    if model is not None:
        with contextlib.suppress(HotrowError):  # The index, if it is allowed, says more.
            return str(connection.metadata(model)["name"])
    names = {m["name"] for m in connection.index() if m.get("state") == "READY"}
    if model in names:
        return str(model)
    ready = sorted(name for name in names if not is_step(name))
    if model is not None or len(ready) != 1:
        wanted = "exactly one, or the name of one" if model is None else repr(model)
        raise HotrowError(f"{connection.endpoint.url}: found models {ready}, expected {wanted}")
    return str(ready[0])


class _Link:
    """A connection, with what is known of its far end. Behind a load balancer, ends differ."""

    def __init__(self, connection: Connection, model: str, shares_memory: bool) -> None:
        self.connection, self._model, self._shares_memory = connection, model, shares_memory
        self._served: ServedModel | None = None
        self._region: Region | None = None
        self._last_answer = 0.0

    def describe(self) -> ServedModel:
        try:
            self._served = ServedModel(self.connection, self._model)
        except RejectedError:  # A new version may have taken over between the two questions.
            self._served = ServedModel(self.connection, self._model)
        return self._served

    def infer(self, inputs: Arrays) -> Reply:
        served = self._served
        if served is None or (
            self.connection.RECONNECTS_UNSEEN
            and time.monotonic() - self._last_answer > _FRESH_SECONDS
        ):
            served = self.describe()
        try:
            outputs, versions = self._infer_within(served.max_batch, inputs)
        except RejectedError:
            # A new version may take smaller batches.
            if (newer := self.describe()).version == served.version:
                raise
            outputs, versions = self._infer_within(newer.max_batch, inputs)
        if versions != {served.version} and versions != {(served := self.describe()).version}:
            raise UnavailableError(f"{self.connection.endpoint.url}: the model keeps changing")
        self._last_answer = time.monotonic()
        return Reply(outputs, served)

    def close(self) -> None:
        """A region that cannot be released by the deadline goes when the next one is made."""
        with contextlib.suppress(HotrowError):
            self._release_region()
        self.connection.close()

    def _infer_within(self, limit: int, inputs: Arrays) -> tuple[Arrays, set[str]]:
        shape = next(iter(inputs.values())).shape
        pieces = split(inputs, shape[0], limit) if shape and shape[0] > limit else [inputs]
        replies = [self._send(piece) for piece in pieces]
        return join_batches([outputs for outputs, _ in replies]), {v for _, v in replies}

    def _send(self, inputs: Arrays) -> tuple[Arrays, str]:
        placed = self._place(inputs)
        try:
            return self.connection.infer(self._model, inputs, placed)
        except RejectedError as error:
            if not placed or "shared memory" not in str(error):
                raise
            self._shares_memory, self._region = False, None
            return self.connection.infer(self._model, inputs, None)

    def _place(self, inputs: Arrays) -> Placed | None:
        if not self._shares_memory or (size := room_for(inputs)) < _SHARED_FROM_BYTES:
            return None
        if any(array.dtype.hasobject for array in inputs.values()):
            return None
        if self._region is None or self._region.size < size:
            try:
                self._release_region()
                self._region = Region(self.connection, 1 << (size - 1).bit_length())
            except (OSError, RejectedError):  # Another host or container, or no room.
                self._shares_memory = False
                return None
        return self._region.place(inputs)

    def _release_region(self) -> None:
        if region := self._region:
            self._region = None
            self.connection.unregister(region.name)


class Session:
    """Threads may share one: each request borrows a connection of its own."""

    def __init__(
        self, endpoint: Endpoint, model: str, timeout: float, retries: int, shares_memory: bool
    ) -> None:
        self._endpoint, self._model, self._shares_memory = endpoint, model, shares_memory
        self._timeout, self._retries = timeout, retries
        self._idle: deque[_Link] = deque()

    @classmethod
    def choose_model(
        cls, endpoint: Endpoint, model: str | None, timeout: float, retries: int
    ) -> str:
        """The name of `model`, or else of the server's only one."""
        with contextlib.closing(cls(endpoint, "", timeout, retries, False)) as session:
            return session._retrying(lambda link: _choose_model(link.connection, model))

    def infer(self, inputs: Arrays, started: float | None = None) -> Reply:
        """`started` is when the caller began to wait, on the monotonic clock."""
        return self._retrying(lambda link: link.infer(inputs), started)

    def describe(self) -> ServedModel:
        return self._retrying(_Link.describe)

    def statistics(self) -> Statistics:
        return self._retrying(lambda link: link.describe().statistics(link.connection))

    def close(self) -> None:
        deadline = time.monotonic() + _CLOSE_SECONDS
        while link := self._take_idle():
            link.connection.deadline = deadline
            link.close()

    def forget_connections(self) -> None:
        """Without a word to the server, because they are another process's too."""
        self._idle.clear()

    def _take_idle(self) -> _Link | None:
        try:
            return self._idle.pop()
        except IndexError:
            return None

    def _retrying(self, action: Callable[[_Link], T], started: float | None = None) -> T:
        deadline = (started or time.monotonic()) + self._timeout
        link, failures = self._take_idle(), 0
        while True:
            link = link or _Link(connect(self._endpoint, 0), self._model, self._shares_memory)
            link.connection.deadline = deadline
            try:
                result = action(link)
            except UnavailableError:
                link.close()  # A new connection may reach a new server, or a less busy one.
                longest = min(_FIRST_PAUSE_SECONDS * 2**failures, _LONGEST_PAUSE_SECONDS)
                pause = random.uniform(longest / 2, longest)
                if failures == self._retries or time.monotonic() + pause >= deadline:
                    raise
                link, failures = None, failures + 1
                time.sleep(pause)
            except RejectedError:
                self._idle.append(link)
                raise
            except BaseException:
                link.connection.close()
                raise
            else:
                self._idle.append(link)
                return result
