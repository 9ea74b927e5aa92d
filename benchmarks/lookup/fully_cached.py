"""Uniform keys in a fully cached table, compared with a gather that is given the row numbers."""

from collections.abc import Iterator
from pathlib import Path

import torch

from hotrow.benchmarks.lookup.gpu_calls import HitMeter, gather_call, lookup_call, stream_waiter
from hotrow.benchmarks.measure.report import Result
from hotrow.benchmarks.measure.tables import (
    WIDTH,
    check_rows,
    keys_of,
    open_table,
    values_of,
    write_benchmark_table,
)
from hotrow.benchmarks.measure.timing import Call, Timing, summarise, time_each

ROWS = 260_000
_KEYS_PER_CALL = (26, 26_624, 262_144)
_ROUNDS, _CALLS = 5, 200


def _time_interleaved(calls: dict[str, Call]) -> dict[str, Timing]:
    """Time the calls in short alternating rounds, so that drift in speed affects all alike."""
    times: dict[str, list[int]] = {name: [] for name in calls}
    for round_number in range(_ROUNDS + 1):
        for name, call in calls.items():
            measured = time_each(call, _CALLS, stream_waiter())
            if round_number > 0:  # The first round is the warm-up.
                times[name] += measured
    return {name: summarise(measured) for name, measured in times.items()}


def fully_cached(scratch: Path) -> Iterator[Result]:
    write_benchmark_table(scratch / "fully_cached", ROWS)
    cache = open_table(scratch / "fully_cached", gpucacheper=1.0).cache(0)
    whole_table, meter = values_of(torch.arange(ROWS, device="cuda")), HitMeter(cache)
    for count in _KEYS_PER_CALL:
        rows = torch.randint(ROWS, (_CALLS, count), device="cuda")
        keys, out = keys_of(rows), torch.empty(1, count, WIDTH, device="cuda")
        batches, result = list(rows), out[0]
        calls: dict[str, Call] = {
            "hotrow": lookup_call(cache, keys, out),
            "kernel": gather_call(cache, whole_table, rows, out),
            "torch": lambda i, b=batches, r=result: torch.index_select(whole_table, 0, b[i], out=r),  # type: ignore[misc]
        }
        for call in calls.values():
            for number in range(_CALLS):
                out.fill_(torch.nan)
                call(number)
                check_rows(result, rows[number])
        timings = _time_interleaved(calls)
        yield Result(
            f"fully cached, {count:,} keys",
            timings["hotrow"].p50,
            "us",
            min(timings["kernel"].p50, timings["torch"].p50),
            "plain gather",
            details={
                "p99": timings["hotrow"].p99,
                "hit %": meter.read(),
                "gather kernel": timings["kernel"].p50,
                "index_select": timings["torch"].p50,
            },
        )
