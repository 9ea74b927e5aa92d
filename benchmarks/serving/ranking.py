"""The reference ranker through Triton: with shared inputs, and row by row."""

import itertools
from collections.abc import Iterator
from pathlib import Path

from hotrow.benchmarks.measure.report import Result
from hotrow.benchmarks.models.ranking import CANDIDATES, TOLERANCE, Ranker, ranker_in_process
from hotrow.benchmarks.models.reference_ranker import SHARED, repeated
from hotrow.benchmarks.serving.callers import Calls, client_rate, require_perf_analyzer
from hotrow.bundle.signature import Arrays
from hotrow.serving.triton.repository.planning import ServeOverrides
from hotrow.serving.triton.server.process import Address
from hotrow.serving.triton.server.serve import ServeOptions, serving
from hotrow.serving.tuning.load import Point
from hotrow.serving.tuning.perf_analyzer import (
    perf_analyzer_command,
    run_perf_analyzer,
)
from hotrow.serving.tuning.workload import export_requests_for_perf_analyzer

_P99_MS, _WINDOW_SECONDS = 10, 0.4
_CALLERS = (4, 8, 16, 32, 64, 128, 256)
_REQUESTS, _CHECKING_CALLERS = 16, 32


def _best_within_p99(address: Address, model: str, data: Path, shares_memory: bool) -> Point:
    """Add callers until the p99 is too long, and return the fastest load before that."""

    def measure(callers: int) -> Point:
        url = address.grpc_url if shares_memory else address.url
        command = perf_analyzer_command(url, model, data, 1, callers)
        command += ["--shared-memory", "system"] if shares_memory else []
        return run_perf_analyzer(command, _WINDOW_SECONDS)

    points = itertools.takewhile(lambda point: point.p99_ms <= _P99_MS, map(measure, _CALLERS))
    return max(points, key=lambda point: point.rows_per_second, default=Point(0, 0, 0, 0))


def _serve_and_measure(
    ranker: Ranker, address: Address, model: str, requests: list[Arrays], data: Path
) -> Point:
    """Repeating the user makes requests large, so that model also gets shared memory."""
    expected = [ranker.scores(request) for request in requests]
    is_repeated = model == "rows"
    sent = [repeated(request) for request in requests] if is_repeated else requests
    export_requests_for_perf_analyzer(sent, data)
    points = [_best_within_p99(address, model, data, shares) for shares in {False, is_repeated}]
    # perf_analyzer cannot check scores, so our client sends the same requests and checks them all.
    client_rate(Calls(address.url, model, sent, expected, TOLERANCE), _CHECKING_CALLERS, 1)
    return max(points, key=lambda point: point.rows_per_second)


def ranking(scratch: Path) -> Iterator[Result]:
    require_perf_analyzer()
    ranker = Ranker(scratch)
    bundles = [ranker.bundle("shared", SHARED), ranker.bundle("rows", ())]
    yield from ranker_in_process(ranker, bundles[0])
    requests = [ranker.request() for _ in range(_REQUESTS)]
    options = ServeOptions(
        Address.unused(), ServeOverrides(settings={"precision": "fp16"}), drain_seconds=0
    )
    with serving(bundles, options) as server:
        ours, by_row = (
            _serve_and_measure(ranker, server.address, name, requests, scratch / "requests.json")
            for name in ("shared", "rows")
        )
    yield Result(
        f"ranker, served, {CANDIDATES} candidates a request, p99 within {_P99_MS} ms",
        ours.rows_per_second * CANDIDATES,
        "candidates/s",
        by_row.rows_per_second * CANDIDATES,
        "row by row",
        details={
            "callers": ours.concurrency,
            "p99 ms": ours.p99_ms,
            "row by row, callers": by_row.concurrency,
        },
    )
