"""Keeps `hotrow.Client` busy from one process or several, and checks every answer."""

import functools
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hotrow.bundle.outputs import Outputs
from hotrow.bundle.signature import Arrays
from hotrow.client import Client
from hotrow.common.errors import HotrowError
from hotrow.common.isolation import run_isolated
from hotrow.serving.tuning.perf_analyzer import has_perf_analyzer

_START_SECONDS, _SETTLE_SECONDS, _SECONDS = 3.0, 0.3, 1.0


@dataclass(frozen=True)
class Calls:
    url: str
    model: str
    inputs: list[Arrays]
    expected: list[NDArray[np.float32]]
    tolerance: float


def require_perf_analyzer() -> None:
    if not has_perf_analyzer():
        raise HotrowError("this benchmark needs perf_analyzer on the PATH")


def _rows_in_window(calls: Calls, threads: int, start: float) -> int:
    """Every process counts the rows that were answered in the same window of time."""
    first, end = start + _SETTLE_SECONDS, start + _SETTLE_SECONDS + _SECONDS
    if time.monotonic() > first:
        raise HotrowError("a client process started too late, as the machine is busy")

    def keep_calling(number: int) -> list[tuple[int, Outputs, float]]:
        answers = []
        time.sleep(max(0, start - time.monotonic()))
        while time.monotonic() < end:
            number = (number + 1) % len(calls.inputs)
            answers.append((number, client.predict(calls.inputs[number]), time.monotonic()))
        return answers

    # Calls are not coalesced, so that the requests are the same as perf_analyzer's.
    client = Client(calls.url, calls.model, concurrency=threads, join_calls=False)
    with client, ThreadPoolExecutor(threads) as pool:
        answers = [answer for own in pool.map(keep_calling, range(threads)) for answer in own]
    rows = 0
    for number, outputs, at in answers:
        (scores,) = outputs.values()
        if not (error := np.abs(scores - calls.expected[number]).max()) <= calls.tolerance:
            raise HotrowError(f"the server's scores are off by {error:.2g}")
        rows += len(scores) if first <= at < end else 0
    return rows


def client_rate(calls: Calls, callers: int, processes: int) -> float:
    """Rows a second. The callers are divided among the processes."""
    if processes == 1:
        return _rows_in_window(calls, callers, time.monotonic()) / _SECONDS
    start = time.monotonic() + _START_SECONDS
    work = functools.partial(_rows_in_window, calls, callers // processes, start)
    with ThreadPoolExecutor(processes) as pool:
        rows = pool.map(lambda _: run_isolated(work, "a client"), range(processes))
        return sum(rows) / _SECONDS
