"""Measures the wall time of calls, including the wait for their results."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

Call = Callable[[int], object]
"""Takes the call's number, which picks its inputs."""

WARM_UP_CALLS = 20


@dataclass(frozen=True)
class Timing:
    """Percentiles of a call's time, in microseconds."""

    p50: float
    p99: float


def summarise(nanoseconds: Sequence[int]) -> Timing:
    p50, p99 = np.percentile(nanoseconds, [50, 99]) / 1000
    return Timing(float(p50), float(p99))


def time_each(
    call: Call,
    calls: int,
    wait: Callable[[], object] = lambda: None,
    prepare: Call = lambda _: None,
) -> list[int]:
    """Return each call's time in nanoseconds. `prepare` runs before it, and is not timed."""
    times = []
    for number in range(calls):
        prepare(number)
        started = time.perf_counter_ns()
        call(number)
        wait()
        times.append(time.perf_counter_ns() - started)
    return times


def time_calls(
    call: Call,
    calls: int,
    wait: Callable[[], object] = lambda: None,
    prepare: Call = lambda _: None,
) -> Timing:
    """Time the calls, and summarise all but the first few, which are a warm-up."""
    warm_up = min(WARM_UP_CALLS, calls // 4)
    return summarise(time_each(call, calls, wait, prepare)[warm_up:])
