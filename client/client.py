"""`hotrow.Client`: checks a call's inputs, and splits it or coalesces it with others."""

import asyncio
import functools
import os
import weakref
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any, Self

from hotrow.bundle.outputs import Outputs
from hotrow.bundle.signature import Arrays, join_batches
from hotrow.client.coalescing import MAX_COALESCED_ROWS, Coalescer
from hotrow.client.executor import DaemonExecutor
from hotrow.client.ranking import RankCall, Ranking, Score
from hotrow.client.served import ServedModel, Statistics
from hotrow.client.session import MAX_TIMEOUT_SECONDS, Reply, Session, common_version
from hotrow.client.transports.base import Certificates, Endpoint, UnavailableError
from hotrow.common.errors import HotrowError

FilePath = str | os.PathLike[str]
_Encode = Callable[[ServedModel], Mapping[str, Any]]

_ENCODING_ATTEMPTS = 3
_MAPPINGS = (dict, Mapping)  # Checking for a dict first is much faster than the abstract class.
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
        allow_updates: bool = False,
        headers: Mapping[str, str] | None = None,
        ca_certificate: FilePath | None = None,
        client_certificate: FilePath | None = None,
        client_key: FilePath | None = None,
    ) -> None:
        if not 0 < timeout < MAX_TIMEOUT_SECONDS:
            raise HotrowError(f"timeout must be a positive number of seconds, not {timeout!r}")
        if retries < 0:
            raise HotrowError(f"retries must be 0 or more, not {retries!r}")
        if concurrency < 1:
            raise HotrowError(f"concurrency must be 1 or more, not {concurrency!r}")
        files = (ca_certificate, client_certificate, client_key)
        certificates = Certificates(*(Path(file) if file else None for file in files))
        endpoint = Endpoint.parse(url, headers, certificates)
        self.model = Session.choose_model(endpoint, model, timeout, retries)
        self._url, self._concurrency, self._joins_calls = endpoint.url, concurrency, join_calls
        self._session = Session(
            endpoint, self.model, timeout, retries, shared_memory, allow_updates
        )
        self._allows_updates = allow_updates
        self._served = self._session.describe()
        self._create_executors()
        _clients.add(self)
        weakref.finalize(self, self._session.close)

    @property
    def parameters(self) -> dict[str, str]:
        """The `parameters` of the model's config.pbtxt, as of the latest reply."""
        return self._served.parameters

    def predict(self, inputs: Any) -> Outputs:
        """Score any number of rows, keeping their order. The result's `version` gave them all.

        `inputs` maps the model's input names to arrays, or is an Arrow table or a DataFrame, whose
        columns are either those inputs or the raw columns that the model was trained on.
        """
        if isinstance(inputs, _MAPPINGS):
            return self._infer(inputs).outputs
        return self._infer_encoded(functools.partial(_encode, inputs), self._infer_rows).outputs

    async def predict_async(self, inputs: Any) -> Outputs:
        """The same as `predict`, but without blocking the event loop."""
        if isinstance(inputs, _MAPPINGS):
            return (await self._infer_async(inputs)).outputs
        encode = functools.partial(_encode, inputs)
        return (await self._infer_encoded_async(encode, self._infer_rows_async)).outputs

    def rank(
        self,
        shared: Mapping[str, Any],
        candidates: Any,
        top_k: int | None = None,
        *,
        score: Score = None,
    ) -> Ranking:
        """Score the candidates for one user, and return the `top_k` best, or all, best first.

        `shared` has the inputs that are the same for all candidates, or a trained model's raw
        columns. `candidates` are ids, or a dict or table of what differs between them. `score` is
        the output to sort by, the first by default, or a function that computes it from them all.
        Ties keep their order, and items that the server's catalogue lacks come last.
        """
        call = RankCall(shared, candidates, top_k, score)
        if not call.count:
            return call.nothing()
        return call.sort(*self._infer_encoded(call.request, self._infer))

    async def rank_async(
        self,
        shared: Mapping[str, Any],
        candidates: Any,
        top_k: int | None = None,
        *,
        score: Score = None,
    ) -> Ranking:
        """The same as `rank`, but without blocking the event loop."""
        call = RankCall(shared, candidates, top_k, score)
        if not call.count:
            return call.nothing()
        if call.is_raw(self._served):
            return call.sort(*await self._infer_encoded_async(call.request, self._infer_async))
        return call.sort(*await self._infer_async(call.request(self._served)))

    def statistics(self) -> Statistics:
        """Return the server's totals for this model. `mean_batch` shows how well it batches."""
        return self._session.statistics()

    def close(self) -> None:
        """Close the connections. A later call opens new ones."""
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)

    def _create_executors(self) -> None:
        self._executor = DaemonExecutor(self._concurrency, "hotrow-send")
        self._coalescer = Coalescer(self._session, self._served.max_batch)

    def _should_coalesce(self, rows: int) -> bool:
        return rows <= MAX_COALESCED_ROWS and self._joins_calls and self._served.can_coalesce

    def _infer_encoded(self, encode: _Encode, infer: Callable[[Any], Reply]) -> Reply:
        """If a new version answers that encodes raw columns differently, encode them again."""
        for _ in range(_ENCODING_ATTEMPTS):
            served = self._served
            reply = infer(encode(served))
            if reply.served.features == served.features:
                return reply
        raise UnavailableError(f"{self._url}: the model was replaced during each attempt")

    async def _infer_encoded_async(
        self, encode: _Encode, infer: Callable[[Any], Awaitable[Reply]]
    ) -> Reply:
        for _ in range(_ENCODING_ATTEMPTS):
            served = self._served
            reply = await infer(await asyncio.to_thread(encode, served))
            if reply.served.features == served.features:
                return reply
        raise UnavailableError(f"{self._url}: the model was replaced during each attempt")

    def _infer_rows(self, rows: Arrays) -> Reply:
        """A table has the shared inputs in each row, so it may stand for several requests."""
        if not self._served.signature.shared:
            return self._infer(rows)

        version = None

        def infer_all(requests: list[Arrays]) -> list[Arrays]:
            nonlocal version
            for _ in range(_ENCODING_ATTEMPTS):
                replies = self._executor.map(self._session.infer, requests)
                self._served = replies[-1].served
                if self._agree(replies):
                    version, _ = common_version(reply.outputs for reply in replies)
                    return [reply.outputs for reply in replies]
            raise UnavailableError(f"{self._url}: the model changed during each attempt")

        outputs = self._served.predict_rows(rows, infer_all)
        return Reply(Outputs.of(outputs, version), self._served)

    async def _infer_rows_async(self, rows: Arrays) -> Reply:
        if self._served.signature.shared:
            return await asyncio.to_thread(self._infer_rows, rows)
        return await self._infer_async(rows)

    def _infer(self, inputs: Mapping[str, Any]) -> Reply:
        arrays, rows = self._served.conform(inputs)
        if rows == 0:
            return Reply(Outputs(self._served.signature.empty_outputs()), self._served)
        if rows is not None and self._should_coalesce(rows):
            reply = self._coalescer.infer(arrays, rows)
        elif rows is None or rows <= self._served.max_batch:
            reply = self._session.infer(arrays)
        else:
            requests = self._served.requests(arrays, rows)
            replies = self._executor.map(self._session.infer, requests)
            reply = self._join(replies) or self._session.infer_serially(requests)
        self._served = reply.served
        return reply

    async def _infer_async(self, inputs: Mapping[str, Any]) -> Reply:
        arrays, rows = self._served.conform(inputs)
        if rows == 0:
            return Reply(Outputs(self._served.signature.empty_outputs()), self._served)
        if rows is not None and self._should_coalesce(rows):
            reply = await self._coalescer.infer_async(arrays, rows)
        else:
            requests = self._served.requests(arrays, rows)
            replies = await self._executor.map_async(self._session.infer, requests)
            reply = self._join(replies) or await asyncio.to_thread(
                self._session.infer_serially, requests
            )
        self._served = reply.served
        return reply

    def _agree(self, replies: list[Reply]) -> bool:
        """Whether one version of one model gave all the replies to a split call.

        An update or a new model may arrive during the call. Behind a load balancer, connections
        also lead to different servers.
        """
        _, is_mixed = common_version(reply.outputs for reply in replies)
        is_one_model = all(
            reply.served.identity == replies[-1].served.identity for reply in replies
        )
        return is_one_model and (self._allows_updates or not is_mixed)

    def _join(self, replies: list[Reply]) -> Reply | None:
        """Return None unless the replies agree, and the model that gave them allows splitting."""
        served, parts = replies[-1].served, [reply.outputs for reply in replies]
        if (len(replies) > 1 and not served.is_batched) or not self._agree(replies):
            return None
        return Reply(Outputs.of(join_batches(parts), common_version(parts)[0]), served)


def _encode(table: Any, served: ServedModel) -> Mapping[str, Any]:
    from hotrow.client.tables import inputs_of  # Callers who pass arrays need not load Arrow.

    return inputs_of(table, served)


def _reset_after_fork() -> None:
    """A forked child has none of its parent's threads, and must not use its parent's sockets."""
    for client in _clients:
        client._session.forget_connections()
        client._create_executors()


os.register_at_fork(after_in_child=_reset_after_fork)
