"""Spreads rows over servers that hold the same model, and does without those that fail."""

import contextlib
import logging
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from hotrow.bundle.signature import Arrays, join_batches
from hotrow.client.served import ServedModel, Statistics
from hotrow.client.session import Session
from hotrow.client.transports.base import Endpoint, UnavailableError
from hotrow.common.errors import HotrowError
from hotrow.features.encoding.encoder import FEATURES_PARAMETER, Encoding
from hotrow.text.files import TextColumns

logger = logging.getLogger(__name__)

_RETRIES = 6


def _identity(served: ServedModel) -> list[str]:
    return [*served.identity, served.parameters.get(FEATURES_PARAMETER, "")]


def _named(served: ServedModel) -> str:
    return f"bundle {served.parameters.get('bundle_id', 'of unknown id')}"


@dataclass
class _Server:
    url: str
    session: Session
    at_start: Statistics
    in_flight: int = 0


@dataclass(frozen=True)
class Traffic:
    """Our own requests, and the servers' statistics over the same time, which count everyone's."""

    requests: int
    seconds: float
    on_servers: Statistics
    most_at_once: int


class Servers:
    """`concurrency` is the requests under way to each, on average."""

    def __init__(
        self, endpoints: Sequence[Endpoint], model: str | None, concurrency: int, timeout: float
    ) -> None:
        self._servers = []
        for endpoint in endpoints:
            name = Session.choose_model(endpoint, model, timeout, _RETRIES)
            session = Session(endpoint, name, timeout, _RETRIES, shares_memory=True)
            self._servers.append(_Server(endpoint.url, session, session.statistics()))
        described = [server.session.describe() for server in self._servers]
        self.served = min(described, key=lambda each: each.max_batch)
        for server, served in zip(self._servers, described, strict=True):
            self._check_same(server, served)
        self._most_at_once = concurrency * len(endpoints)
        self._pool = ThreadPoolExecutor(self._most_at_once, "hotrow-send")
        self._lock = threading.Lock()
        self._requests, self._seconds = 0, 0.0

    @property
    def model_id(self) -> str | None:
        return repr(_identity(self.served)) if "bundle_id" in self.served.parameters else None

    @property
    def encoding(self) -> Encoding | TextColumns | None:
        if all(spec.dtype == "string" for spec in self.served.signature.inputs):
            return TextColumns([spec.name for spec in self.served.signature.inputs])
        features = self.served.parameters.get(FEATURES_PARAMETER)
        return Encoding.parse(features, self._servers[0].url) if features else None

    def predict(self, inputs: Arrays) -> Arrays:
        arrays, rows = self.served.conform(inputs)
        if rows == 0:
            return self.served.signature.empty_outputs()
        pieces = self.served.requests(arrays, rows)
        return join_batches(list(self._pool.map(self._infer, pieces)))

    def traffic(self) -> Traffic:
        total = Statistics()
        for server in self._servers:
            with contextlib.suppress(HotrowError):  # The scores are in; this is only a report.
                total += server.session.statistics() - server.at_start
        return Traffic(self._requests, self._seconds, total, self._most_at_once)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        for server in self._servers:
            server.session.close()

    def _check_same(self, server: _Server, served: ServedModel) -> None:
        if _identity(served) != _identity(self.served):
            raise HotrowError(
                f"{server.url}: found {_named(served)}, expected {_named(self.served)}, so that "
                "one model scores the whole file"
            )

    def _infer(self, inputs: Arrays) -> Arrays:
        while True:
            with self._lock:
                server = min(self._servers, key=lambda each: each.in_flight)
                server.in_flight += 1
            started = time.monotonic()
            try:
                outputs, served = server.session.infer(inputs)
            except UnavailableError as error:
                self._do_without(server, error)
                continue
            finally:
                with self._lock:
                    server.in_flight -= 1
            with self._lock:
                self._requests += 1
                self._seconds += time.monotonic() - started
            self._check_same(server, served)
            return outputs

    def _do_without(self, server: _Server, error: UnavailableError) -> None:
        with self._lock:
            if self._servers == [server]:
                raise error
            if server in self._servers:
                self._servers.remove(server)
                logger.warning(f"going on without {error}")
