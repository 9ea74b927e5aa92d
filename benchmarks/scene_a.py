"""Scene A: uniform keys, all cached, against a plain gather with the row numbers given."""

from collections.abc import Iterator
from pathlib import Path

import torch

from hotrow.benchmarks.gpu_calls import HitMeter, gather_call, lookup_call, stream_waiter
from hotrow.benchmarks.report import Result
from hotrow.benchmarks.tables import (
    WIDTH,
    check_rows,
    keys_of,
    open_table,
    values_of,
    write_benchmark_table,
)
from hotrow.benchmarks.timing import Call, Timing, summarise, time_each

ROWS = 260_000
_TARGETS = {26: None, 26_624: 1.25, 262_144: 1.15}
_ROUNDS, _CALLS = 5, 200


def _take_turns(calls: dict[str, Call]) -> dict[str, Timing]:
    """Short turns, so that a drift in the machine's speed touches all alike."""
    times: dict[str, list[int]] = {name: [] for name in calls}
    for round_number in range(_ROUNDS + 1):
        for name, call in calls.items():
            measured = time_each(call, _CALLS, stream_waiter())
            times[name] += measured if round_number else []
    return {name: summarise(measured) for name, measured in times.items()}


def scene_a(scratch: Path) -> Iterator[Result]:
    write_benchmark_table(scratch / "scene_a", ROWS)
    cache = open_table(scratch / "scene_a", gpucacheper=1.0).cache(0)
    whole_table, meter = values_of(torch.arange(ROWS, device="cuda")), HitMeter(cache)
    for count, target in _TARGETS.items():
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
        timings = _take_turns(calls)
        yield Result(
            f"scene A, {count:,} keys",
            timings["hotrow"].p50,
            "us",
            min(timings["kernel"].p50, timings["torch"].p50),
            "plain gather",
            at_most=target,
            details={
                "p99": timings["hotrow"].p99,
                "hit %": meter.read(),
                "gather kernel": timings["kernel"].p50,
                "index_select": timings["torch"].p50,
            },
        )
