"""Spreads rows over servers that hold the same model, and drops the servers that fail."""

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
from hotrow.serving.scoring.table_versions import TableVersions, local_bundle_of, updated_during_run

logger = logging.getLogger(__name__)

_RETRIES = 6


def _identity(served: ServedModel) -> list[str]:
    """Servers give the same scores only if they agree on all of this."""
    return [*served.identity, served.features, served.parameters.get("precision", "fp32")]


def _describe(served: ServedModel) -> str:
    bundle_id = served.parameters.get("bundle_id", "of unknown id")
    return f"bundle {bundle_id} in {served.parameters.get('precision', 'fp32')}"


@dataclass
class _Server:
    url: str
    session: Session
    at_start: Statistics
    in_flight: int = 0
    version: int | None = None
    """The version that its first reply named."""


@dataclass(frozen=True)
class Traffic:
    """This run's requests, and the servers' statistics, which include other clients' requests."""

    requests: int
    seconds: float
    on_servers: Statistics
    max_in_flight: int


class Servers:
    """`concurrency` is the average number of requests in flight to each server."""

    def __init__(
        self,
        endpoints: Sequence[Endpoint],
        model: str | None,
        concurrency: int,
        timeout: float,
        allow_updates: bool = False,
    ) -> None:
        self._allows_updates = allow_updates
        self._servers = []
        for endpoint in endpoints:
            name = Session.choose_model(endpoint, model, timeout, _RETRIES)
            session = Session(endpoint, name, timeout, _RETRIES, shares_memory=True)
            self._servers.append(_Server(endpoint.url, session, session.statistics()))
        described = [server.session.describe() for server in self._servers]
        self.served = min(described, key=lambda each: each.max_batch)
        for server, served in zip(self._servers, described, strict=True):
            self._check_same(server, served)
        self._bundles = list(map(local_bundle_of, endpoints, described))
        self._max_in_flight = concurrency * len(endpoints)
        self._pool = ThreadPoolExecutor(self._max_in_flight, "hotrow-send")
        self._lock = threading.Lock()
        self._requests, self._seconds = 0, 0.0

    @property
    def model_id(self) -> str | None:
        """Identifies the model across runs. It is None for a model that is not a bundle."""
        return repr(_identity(self.served)) if "bundle_id" in self.served.parameters else None

    def table_versions(self) -> TableVersions | None:
        """Only on a server's host can its updates be followed from one run to the next."""
        bundles = [bundle for bundle in self._bundles if bundle]
        if len(bundles) < len(self._bundles):
            return None
        try:
            return TableVersions(bundles)
        except PermissionError:
            return None

    def predict(self, inputs: Arrays) -> Arrays:
        def infer_all(requests: list[Arrays]) -> list[Arrays]:
            return list(self._pool.map(self._infer, requests))

        if self.served.signature.shared:
            return self.served.predict_rows(inputs, infer_all)
        arrays, rows = self.served.conform(inputs)
        if rows == 0:
            return self.served.signature.empty_outputs()
        return join_batches(infer_all(self.served.requests(arrays, rows)))

    def traffic(self) -> Traffic:
        total = Statistics()
        for server in self._servers:
            with contextlib.suppress(HotrowError):  # A missing report must not fail the run.
                total += server.session.statistics() - server.at_start
        return Traffic(self._requests, self._seconds, total, self._max_in_flight)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        for server in self._servers:
            server.session.close()

    def _check_same(self, server: _Server, served: ServedModel) -> None:
        if _identity(served) != _identity(self.served):
            raise HotrowError(
                f"{server.url} serves {_describe(served)}, but the run began with "
                f"{_describe(self.served)}, and one model must score the whole file"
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
                self._drop(server, error)
                continue
            finally:
                with self._lock:
                    server.in_flight -= 1
            with self._lock:
                self._requests += 1
                self._seconds += time.monotonic() - started
                if server.version is None:
                    server.version = outputs.version
            if outputs.version != server.version and not self._allows_updates:
                raise updated_during_run()
            self._check_same(server, served)
            return outputs

    def _drop(self, server: _Server, error: UnavailableError) -> None:
        with self._lock:
            if self._servers == [server]:
                raise error
            if server in self._servers:
                self._servers.remove(server)
                logger.warning(f"continuing without {error}")
