"""`hotrow.Client`."""

import asyncio
import os
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from hotrow.bundle.signature import Arrays, join_batches
from hotrow.client.joining import SMALL_ROWS, Joiner
from hotrow.client.senders import Senders
from hotrow.client.served import ServedModel, Statistics
from hotrow.client.session import Reply, Session
from hotrow.client.transports.base import Certificates, Endpoint, UnavailableError
from hotrow.common.errors import HotrowError

FilePath = str | os.PathLike[str]

_ENCODING_ATTEMPTS = 3
_MAPPINGS = (dict, Mapping)  # The first is much quicker to recognise.
_clients: "weakref.WeakSet[Client]" = weakref.WeakSet()


class Client:
    """Scores through a Triton server. Threads and asyncio tasks should share one client.

    `url` is HOST:PORT of the HTTP service, or starts with https://, grpc:// or grpcs://. `model`
    may be left out when the server has only one. docs/client.md explains the other arguments.
    """

    def __init__(
        self,
        url: str,
        model: str | None = None,
        *,
        timeout: float = 60.0,
        retries: int = 5,
        concurrency: int = 8,
        join_calls: bool = True,
        shared_memory: bool = True,
        headers: Mapping[str, str] | None = None,
        ca_certificate: FilePath | None = None,
        client_certificate: FilePath | None = None,
        client_key: FilePath | None = None,
    ) -> None:
        for name, value, is_valid, expected in (
            ("timeout", timeout, 0 < timeout < 2**31, "a positive number of seconds"),
            ("retries", retries, retries >= 0, "0 or more"),
            ("concurrency", concurrency, concurrency >= 1, "1 or more"),
        ):
            if not is_valid:
                raise HotrowError(f"{name}: found {value!r}, expected {expected}")
        files = (ca_certificate, client_certificate, client_key)
        certificates = Certificates(*(Path(file) if file else None for file in files))
        endpoint = Endpoint.parse(url, headers, certificates)
        self.model = Session.choose_model(endpoint, model, timeout, retries)
        self._url, self._concurrency, self._joins_calls = endpoint.url, concurrency, join_calls
        self._session = Session(endpoint, self.model, timeout, retries, shared_memory)
        self._served = self._session.describe()
        self._make_threads()
        _clients.add(self)
        weakref.finalize(self, self._session.close)

    @property
    def parameters(self) -> dict[str, str]:
        """The `parameters` of the model's config.pbtxt, as of the latest answer."""
        return self._served.parameters

    def predict(self, inputs: Any) -> Arrays:
        """Score any number of rows, keeping their order.

        `inputs` maps the model's input names to arrays, or is an Arrow table or a DataFrame, whose
        columns are either those inputs or the raw columns that the model was trained on.
        """
        if isinstance(inputs, _MAPPINGS):
            return _outputs(self._infer(inputs))
        for _ in range(_ENCODING_ATTEMPTS):
            served = self._served
            if outputs := _if_encoded_for(served, self._infer(_encode(inputs, served))):
                return outputs
        raise UnavailableError(f"{self._url}: the model keeps changing")

    async def predict_async(self, inputs: Any) -> Arrays:
        """As `predict`, without blocking the event loop."""
        if isinstance(inputs, _MAPPINGS):
            return _outputs(await self._infer_async(inputs))
        for _ in range(_ENCODING_ATTEMPTS):
            served = self._served
            arrays = await asyncio.to_thread(_encode, inputs, served)
            if outputs := _if_encoded_for(served, await self._infer_async(arrays)):
                return outputs
        raise UnavailableError(f"{self._url}: the model keeps changing")

    def statistics(self) -> Statistics:
        """The server's totals for this model. `mean_batch` tells whether batches form."""
        return self._session.statistics()

    def close(self) -> None:
        """Drop the connections. A later call would open new ones."""
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)

    def _make_threads(self) -> None:
        self._senders = Senders(self._concurrency, "hotrow-send")
        self._joiner = Joiner(self._session, self._served.max_batch)

    def _joins(self, rows: int) -> bool:
        return rows <= SMALL_ROWS and self._joins_calls and self._served.rows_are_alike

    def _noted(self, replies: list[Reply]) -> list[Reply]:
        """Keeps up with the version that is served. No rows need no request, and get this reply."""
        if replies:
            self._served = replies[-1].served
            return replies
        return [Reply(self._served.signature.empty_outputs(), self._served)]

    def _infer(self, inputs: Mapping[str, Any]) -> list[Reply]:
        arrays, rows = self._served.conform(inputs)
        if rows and self._joins(rows):
            return self._noted([self._joiner.infer(arrays, rows)])
        pieces = self._served.requests(arrays, rows)
        if len(pieces) == 1:
            return self._noted([self._session.infer(pieces[0])])
        replies = self._senders.map(self._session.infer, pieces)
        if stale := _superseded(replies):
            self._ask_again(pieces, replies, stale)
        return self._noted(replies)

    async def _infer_async(self, inputs: Mapping[str, Any]) -> list[Reply]:
        arrays, rows = self._served.conform(inputs)
        if rows and self._joins(rows):
            return self._noted([await self._joiner.infer_async(arrays, rows)])
        pieces = self._served.requests(arrays, rows)
        replies = await self._senders.map_async(self._session.infer, pieces)
        if stale := _superseded(replies):
            await asyncio.to_thread(self._ask_again, pieces, replies, stale)
        return self._noted(replies)

    def _ask_again(self, pieces: list[Arrays], replies: list[Reply], stale: list[int]) -> None:
        """Once only, since servers behind a load balancer may differ for a whole roll-out."""
        fresh = self._senders.map(self._session.infer, [pieces[position] for position in stale])
        for position, reply in zip(stale, fresh, strict=True):
            replies[position] = reply


def _outputs(replies: list[Reply]) -> Arrays:
    return join_batches([reply.outputs for reply in replies])


def _superseded(replies: list[Reply]) -> list[int]:
    """The pieces of a call that an earlier model answered, whose scores do not fit the rest."""
    if len(replies) < 2:
        return []
    newest = max((reply.served for reply in replies), key=lambda served: int(served.version))
    return [n for n, reply in enumerate(replies) if reply.served.identity != newest.identity]


def _encode(table: Any, served: ServedModel) -> Mapping[str, Any]:
    from hotrow.client.tables import inputs_of

    return inputs_of(table, served)


def _if_encoded_for(served: ServedModel, replies: list[Reply]) -> Arrays | None:
    """None if a version answered that encodes raw rows differently, so that the scores are void."""
    from hotrow.client.tables import features_of

    if any(features_of(reply.served) != features_of(served) for reply in replies):
        return None
    return _outputs(replies)


def _start_afresh() -> None:
    """A forked child, as of a web server, has no threads, and must not use its parent's sockets."""
    for client in _clients:
        client._session.forget_connections()
        client._make_threads()


os.register_at_fork(after_in_child=_start_afresh)
