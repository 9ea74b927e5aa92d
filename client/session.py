"""Sends requests to one model, with a connection pool, deadlines and retries."""

import contextlib
import random
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

from hotrow.bundle.outputs import Outputs
from hotrow.bundle.signature import Arrays, count_rows, join_batches, split
from hotrow.client.served import ServedModel, Statistics, is_ensemble_step
from hotrow.client.shared_memory import Region, region_size_for
from hotrow.client.transports.base import (
    Connection,
    Endpoint,
    RejectedError,
    SharedInputs,
    UnavailableError,
)
from hotrow.client.transports.http import HttpConnection
from hotrow.common.errors import HotrowError

T = TypeVar("T")

_INITIAL_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.05, 2.0
_CLOSE_SECONDS = 1.0
MAX_TIMEOUT_SECONDS = 2**31
# No server restarts this quickly, so a connection that was used within this time still leads to the
# same server, and the metadata from it is still good.
_METADATA_TTL_SECONDS = 1.0
# Below this size, the socket is as fast as shared memory.
_MIN_SHARED_BYTES = 1 << 16


class Reply(NamedTuple):
    outputs: Outputs
    served: ServedModel
    """The model that answered."""


def common_version(parts: Iterable[Outputs]) -> tuple[int | None, bool]:
    """The version that gave all the parts, or None, and whether several versions gave them."""
    versions = {part.version for part in parts}
    return (versions.pop(), False) if len(versions) == 1 else (None, True)


def connect(endpoint: Endpoint, seconds: float) -> Connection:
    """Return a connection whose deadline is `seconds` from now. It connects on first use."""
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
        # A gateway may forbid the index, so it is read only if it is needed for the error message.
        with contextlib.suppress(HotrowError):
            connection.metadata(model)
            return model
    names = {m["name"] for m in connection.index() if m.get("state") == "READY"}
    if model in names:
        return str(model)
    ready = sorted(name for name in names if not is_ensemble_step(name))
    url = connection.endpoint.url
    if model is not None:
        raise HotrowError(f"{url} has no model {model!r}; its models are {ready}")
    if not ready:
        raise HotrowError(f"{url} has no model that is ready")
    if len(ready) > 1:
        raise HotrowError(f"{url} has the models {ready}; name the one to use")
    return str(ready[0])


class _PooledConnection:
    """A connection with its own copy of the model's metadata, and its own shared memory.

    Neither can be shared, because behind a load balancer each connection may reach another server.
    """

    def __init__(
        self, connection: Connection, model: str, shares_memory: bool, allows_updates: bool
    ) -> None:
        self._allows_updates = allows_updates
        self.connection, self._model, self._shares_memory = connection, model, shares_memory
        self._served: ServedModel | None = None
        self._region: Region | None = None
        self._last_reply_time = 0.0

    def describe(self) -> ServedModel:
        try:
            self._served = ServedModel(self.connection, self._model)
        except RejectedError:  # A new version may have taken over between its requests.
            self._served = ServedModel(self.connection, self._model)
        return self._served

    def infer(self, inputs: Arrays) -> Reply:
        served = self._served
        if served is None or (
            self.connection.RECONNECTS_SILENTLY
            and time.monotonic() - self._last_reply_time > _METADATA_TTL_SECONDS
        ):
            served = self.describe()
        limit = served.max_batch
        try:
            outputs, versions = self._infer_within(limit, inputs)
        except RejectedError:
            # A new version may take smaller batches.
            if (newer := self.describe()).version == served.version:
                raise
            outputs, versions = self._infer_within(newer.max_batch, inputs)
        if versions != {served.version}:
            served = self.describe()
            if served.max_batch > limit:  # The new version may forbid splitting.
                outputs, versions = self._infer_within(served.max_batch, inputs)
        if versions != {served.version}:
            url = self.connection.endpoint.url
            raise UnavailableError(f"{url}: the model was replaced during the request")
        self._last_reply_time = time.monotonic()
        return Reply(outputs, served)

    def close(self) -> None:
        """If the region cannot be unregistered by the deadline, the next new region does that."""
        with contextlib.suppress(HotrowError):
            self._release_region()
        self.connection.close()

    def _infer_within(self, limit: int, inputs: Arrays) -> tuple[Outputs, set[str]]:
        """Send `limit` rows at a time. Return the outputs and the versions that gave them."""
        shared = self._served.signature.shared if self._served else ()
        rows = count_rows(inputs, shared)
        if rows <= limit:
            outputs, model_version = self._send(inputs)
            return outputs, {model_version}
        replies = [self._send(request) for request in split(inputs, rows, limit, shared)]
        parts = [outputs for outputs, _ in replies]
        version, is_mixed = common_version(parts)
        if is_mixed and not self._allows_updates:
            raise UnavailableError(
                f"{self.connection.endpoint.url}: the model was updated during each attempt to "
                f"score {rows} rows with one version; make calls of at most {limit} rows, or pass "
                "allow_updates=True to let the parts of a call see different versions"
            )
        return Outputs.of(join_batches(parts), version), {v for _, v in replies}

    def _send(self, inputs: Arrays) -> tuple[Outputs, str]:
        shared = self._copy_to_shared_memory(inputs)
        try:
            return self.connection.infer(self._model, inputs, shared)
        except RejectedError as error:
            if not shared or "shared memory" not in str(error):
                raise
            self._shares_memory, self._region = False, None
            return self.connection.infer(self._model, inputs, None)

    def _copy_to_shared_memory(self, inputs: Arrays) -> SharedInputs | None:
        if not self._shares_memory or (size := region_size_for(inputs)) < _MIN_SHARED_BYTES:
            return None
        if any(array.dtype.hasobject for array in inputs.values()):
            return None
        if self._region is None or self._region.size < size:
            next_power_of_two = 1 << (size - 1).bit_length()
            try:
                self._release_region()
                self._region = Region(self.connection, next_power_of_two)
            except (OSError, RejectedError):
                # The server is on another host or in another container, or /dev/shm is full.
                self._shares_memory = False
                return None
        return self._region.write(inputs)

    def _release_region(self) -> None:
        if region := self._region:
            self._region = None
            self.connection.unregister(region.name)


class Session:
    """Threads may share a session, because each request takes its own connection from the pool."""

    def __init__(
        self,
        endpoint: Endpoint,
        model: str,
        timeout: float,
        retries: int,
        shares_memory: bool,
        allows_updates: bool = False,
    ) -> None:
        self._allows_updates = allows_updates
        self._endpoint, self._model, self._shares_memory = endpoint, model, shares_memory
        self._timeout, self._retries = timeout, retries
        self._idle: deque[_PooledConnection] = deque()

    @classmethod
    def choose_model(
        cls, endpoint: Endpoint, model: str | None, timeout: float, retries: int
    ) -> str:
        """Check that the server has `model`. If that is None, return its only model's name."""
        with contextlib.closing(cls(endpoint, "", timeout, retries, False)) as session:
            return session._retrying(lambda pooled: _choose_model(pooled.connection, model))

    def infer(self, inputs: Arrays, started: float | None = None) -> Reply:
        """`started` is when the caller began to wait, on the monotonic clock."""
        deadline = (started or time.monotonic()) + self._timeout
        return self._retrying(lambda pooled: pooled.infer(inputs), deadline)

    def infer_serially(self, requests: Sequence[Arrays]) -> Reply:
        """Send the requests over one connection, so that one version of one server answers all."""
        inputs = join_batches(requests)
        deadline = time.monotonic() + min(self._timeout * len(requests), MAX_TIMEOUT_SECONDS)
        return self._retrying(lambda pooled: pooled.infer(inputs), deadline)

    def describe(self) -> ServedModel:
        return self._retrying(_PooledConnection.describe)

    def statistics(self) -> Statistics:
        return self._retrying(lambda pooled: pooled.describe().statistics(pooled.connection))

    def close(self) -> None:
        deadline = time.monotonic() + _CLOSE_SECONDS
        while pooled := self._take_idle():
            pooled.connection.deadline = deadline
            pooled.close()

    def forget_connections(self) -> None:
        """Drop the connections without telling the server, since a parent process shares them."""
        self._idle.clear()

    def _take_idle(self) -> _PooledConnection | None:
        try:
            return self._idle.pop()
        except IndexError:
            return None

    def _retrying(
        self, action: Callable[[_PooledConnection], T], deadline: float | None = None
    ) -> T:
        """Retry while the server is unavailable, with exponential backoff and jitter."""
        deadline = deadline or time.monotonic() + self._timeout
        pooled, failures = self._take_idle(), 0
        while True:
            if pooled is None:
                connection = connect(self._endpoint, 0)
                pooled = _PooledConnection(
                    connection, self._model, self._shares_memory, self._allows_updates
                )
            pooled.connection.deadline = deadline
            try:
                result = action(pooled)
            except UnavailableError:
                pooled.close()  # A new connection may reach a new server, or a less busy one.
                backoff = min(_INITIAL_BACKOFF_SECONDS * 2**failures, _MAX_BACKOFF_SECONDS)
                pause = random.uniform(backoff / 2, backoff)
                if failures == self._retries or time.monotonic() + pause >= deadline:
                    raise
                pooled, failures = None, failures + 1
                time.sleep(pause)
            except RejectedError:
                self._idle.append(pooled)
                raise
            except BaseException:
                pooled.connection.close()
                raise
            else:
                self._idle.append(pooled)
                return result
