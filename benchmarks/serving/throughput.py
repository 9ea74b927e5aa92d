"""Through Triton: the client beside perf_analyzer, a file of raw rows, and tuning."""

import asyncio
import itertools
import logging
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow.csv as arrow_csv

from hotrow.benchmarks.measure.report import Result
from hotrow.benchmarks.serving.memory import instance_memory, reload_memory
from hotrow.bundle.bundle import Bundle
from hotrow.bundle.file_names import TEXT
from hotrow.bundle.signature import Arrays, join_batches
from hotrow.client import Client
from hotrow.common.errors import HotrowError
from hotrow.serving.runtimes.choice import open_runtime
from hotrow.serving.triton.repository.planning import ServeOverrides
from hotrow.serving.triton.server.process import Address
from hotrow.serving.triton.server.serve import ServeOptions, serving
from hotrow.serving.tuning.perf_analyzer import (
    has_perf_analyzer,
    perf_analyzer_command,
    run_perf_analyzer,
)
from hotrow.serving.tuning.search import Budget
from hotrow.serving.tuning.tune import Goal, tune
from hotrow.serving.tuning.workload import count_rows, export_for_perf_analyzer, workload
from hotrow.serving.verify.checks import GPU_TOLERANCE
from hotrow.serving.verify.comparison import compare
from hotrow.text.triton.ensemble import text_ensemble_of

logger = logging.getLogger(__name__)

_SETTLE_SECONDS, _SECONDS = 0.3, 1.5
_SCORED_BYTES = 8 << 30
_MAX_BATCH = 4096
_SETTINGS = {"instances": 4, "max_batch": _MAX_BATCH, "precision": "fp32", "dynamic_batching": True}
_DISTINCT_CALLS = 2048
_REQUESTS_A_CALL = 64

Answered = list[tuple[int, Arrays, float]]
"""Each call's number, its answer, and when that came."""
Drive = Callable[[Client, list[Arrays], int, float], Answered]
"""Keeps that many callers busy until that time."""


def _from_threads(client: Client, calls: list[Arrays], callers: int, end: float) -> Answered:
    answered: Answered = []
    all_started = threading.Barrier(callers)

    def work(number: int) -> None:
        all_started.wait()
        while time.monotonic() < end:
            number = (number + callers) % len(calls)
            answered.append((number, client.predict(calls[number]), time.monotonic()))

    with ThreadPoolExecutor(callers) as pool:
        list(pool.map(work, range(callers)))
    return answered


def _from_tasks(client: Client, calls: list[Arrays], callers: int, end: float) -> Answered:
    answered: Answered = []

    async def work(number: int) -> None:
        while time.monotonic() < end:
            number = (number + callers) % len(calls)
            answered.append((number, await client.predict_async(calls[number]), time.monotonic()))

    async def together() -> None:
        await asyncio.gather(*map(work, range(callers)))

    asyncio.run(together())
    return answered


class _Rows:
    def __init__(self, bundle: Bundle, data: Path) -> None:
        self.inputs = workload(bundle, data)
        self.expected = open_runtime(bundle, "onnxruntime", None, "fp32").predict(self.inputs)

    def rate(self, client: Client, drive: Drive, rows: int, callers: int, first: int) -> float:
        """Rows a second, going round the `first` few, once every answer has been checked."""
        count = max(2, _DISTINCT_CALLS // rows)
        picks = np.arange(count * rows).reshape(count, rows) % first
        calls = [{name: array[pick] for name, array in self.inputs.items()} for pick in picks]
        end = time.monotonic() + _SETTLE_SECONDS + _SECONDS
        answered = drive(client, calls, callers, end)
        sent = picks[[number for number, _, _ in answered]].ravel()
        expected = {name: array[sent] for name, array in self.expected.items()}
        found = join_batches([outputs for _, outputs, _ in answered])
        compare("the client", found, "onnxruntime", expected, GPU_TOLERANCE)
        times = [at for _, _, at in answered if end - _SECONDS <= at < end]
        if len(times) < 2:
            raise HotrowError("the server is too slow for this benchmark, which needs a GPU")
        return rows * (len(times) - 1) / (max(times) - min(times))


def client_rates(address: Address, model: str, rows: _Rows, scratch: Path) -> Iterator[Result]:
    """Both sides send the same requests over one transport, so calls are not coalesced."""
    for label, url, batch, callers, shares_memory in (
        ("HTTP", address.url, _MAX_BATCH, 8, False),
        ("HTTP and shared memory", address.url, _MAX_BATCH, 8, True),
        ("gRPC", address.grpc_url, _MAX_BATCH, 8, False),
        ("gRPC and shared memory", address.grpc_url, _MAX_BATCH, 8, True),
        ("HTTP", address.url, 1, 64, False),
        ("HTTP", address.url, 1, 256, False),
    ):
        # It prepares a whole batch from each row that it is given, so large ones get few rows.
        # An odd number of them makes each request differ from the next.
        steps = min(17 if batch > 1 else _DISTINCT_CALLS, count_rows(rows.inputs))
        given = {name: array[:steps] for name, array in rows.inputs.items()}
        export_for_perf_analyzer(given, scratch / "rows.json")
        command = perf_analyzer_command(url, model, scratch / "rows.json", batch, callers)
        command += ["--shared-memory", "system"] * shares_memory
        baseline = run_perf_analyzer(command, _SECONDS / 3).rows_per_second
        ways = [
            (f"{callers} threads", _from_threads, batch, callers),
            (f"{callers} tasks", _from_tasks, batch, callers),
        ]
        if batch > 1:
            ways.append(("one call, split", _from_threads, batch * _REQUESTS_A_CALL, 1))
        for kind, drive, rows_a_call, calls_at_once in ways:
            with Client(
                url, model, concurrency=callers, join_calls=False, shared_memory=shares_memory
            ) as client:
                rate = rows.rate(client, drive, rows_a_call, calls_at_once, steps)
            work = f"client, {label}, batch {batch:,}, {kind}"
            yield Result(work, rate, "rows/s", baseline, "perf_analyzer")


def scoring_rate(address: Address, data: Path, rows: _Rows, scratch: Path) -> Result:
    """The whole command, start-up included, on copies of `data`, which must have no header."""
    log, out, text = scratch / f"log{data.suffix}", scratch / "scores.csv", data.read_bytes()
    with log.open("wb") as file:
        file.writelines(itertools.repeat(text, -(-_SCORED_BYTES // len(text))))
    command = [sys.executable, "-m", "hotrow", "score", log, "--url", address.url, "--out", out]
    started = time.monotonic()
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    seconds = time.monotonic() - started
    if done.returncode != 0:
        raise HotrowError(f"`hotrow score` failed: {done.stderr.strip()}")
    logger.info(done.stdout)
    expected = next(iter(rows.expected.values()))[:, 0]
    scores = arrow_csv.read_csv(out)["score"].to_numpy().reshape(-1, text.count(b"\n"))
    found = scores[:, : len(expected)]
    wanted = np.broadcast_to(expected, found.shape)
    compare("`hotrow score`", {"score": found}, "onnxruntime", {"score": wanted}, GPU_TOLERANCE)
    details = {"rows": scores.size, "seconds": seconds}
    return Result("score, file to file", scores.size / seconds, "rows/s", details=details)


def tuning_gain(bundle: Bundle, scratch: Path, data: Path | None = None) -> Result:
    p99_ms = 50 if (bundle.folder / TEXT).exists() else 10
    goal = Goal(Budget(p99_ms, seconds=0.5), rows=1, tolerance=0.005)
    overrides = ServeOverrides(ensemble_of=text_ensemble_of)
    inputs = workload(bundle, data, text_ensemble_of(bundle))
    outcome = tune(bundle, overrides, inputs, goal, scratch / "rows.json")
    best, settings = outcome.winner.best, outcome.winner.settings
    assert best is not None
    details = {"p99 ms": best.p99_ms, "callers": best.concurrency, "instances": settings.instances}
    if outcome.baseline.best:
        details["default p99 ms"] = outcome.baseline.best.p99_ms
    if outcome.by_perf_analyzer:
        details["by perf_analyzer"] = outcome.by_perf_analyzer.rows_per_second
    work, baseline = f"tuned, single rows, p99 within {p99_ms} ms", outcome.baseline.rate
    return Result(work, best.rows_per_second, "rows/s", baseline, "defaults", details=details)


def _rates(bundle: Bundle, data: Path, scratch: Path) -> Iterator[Result]:
    rows, options = (
        _Rows(bundle, data),
        ServeOptions(Address.unused(), ServeOverrides(settings=_SETTINGS)),
    )
    with serving([bundle], options) as server:
        if has_perf_analyzer():
            (model,) = server.models.deployments
            yield from client_rates(server.address, model, rows, scratch)
        else:
            logger.info("skipping the client's benchmark, as perf_analyzer is not on the PATH")
        yield scoring_rate(server.address, data, rows, scratch)
    yield tuning_gain(bundle, scratch)


def serving_suite(bundle: Bundle, data: Path, table_rows: int) -> Iterator[Result]:
    """`bundle` was trained on rows like those of `data`, which is text with no header."""
    with tempfile.TemporaryDirectory(prefix="hotrow-bench-") as scratch:
        yield from _rates(bundle, data, Path(scratch))
        yield instance_memory(bundle, table_rows, Path(scratch))
    yield reload_memory(bundle)
