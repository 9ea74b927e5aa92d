"""Power-law keys in a table ten times the size of the cache, compared with an oracle.

The oracle has the hottest rows placed in advance and is told each row's position.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from hotrow.benchmarks.lookup.gpu_calls import HitMeter, gather_call, lookup_call, stream_waiter
from hotrow.benchmarks.measure.report import Result
from hotrow.benchmarks.measure.tables import WIDTH, check_rows, keys_of, open_table, values_of
from hotrow.benchmarks.measure.timing import Timing, summarise, time_each
from hotrow.common.progress import progress
from hotrow.plugin import _native

EXPONENT, CACHED_SHARE = 1.05, 0.1
_SMALL, _LARGE = 26_624, 262_144
_WARMING_CALLS = 8000
_TIMED_CALLS = {26: 1000, _SMALL: 2000, _LARGE: 500}
# Calls run back to back in bursts of this many keys. Their answers are checked between bursts.
_BURST_KEYS = 50 * _LARGE
# A prime, so multiplying by it permutes the rows of any smaller table.
_SCATTER = 2_654_435_761


class Traffic:
    def __init__(self, rows: int) -> None:
        self.rows, self._shift = rows, 0
        weights = torch.arange(1, rows + 1, dtype=torch.float64, device="cuda") ** -EXPONENT
        self._cumulative = weights.cumsum(0) / weights.sum()

    def replace_hot_set(self) -> None:
        """Make the rows a third of the way down the ranking the hottest."""
        self._shift += self.rows // 3

    def draw_ranks(self, calls: int, count: int) -> torch.Tensor:
        draws = torch.rand(calls, count, dtype=torch.float64, device="cuda")
        return torch.searchsorted(self._cumulative, draws).clamp_(max=self.rows - 1)

    def rows_of(self, ranks: torch.Tensor) -> torch.Tensor:
        return (ranks + self._shift) % self.rows * _SCATTER % self.rows


@dataclass(frozen=True)
class Run:
    times: list[int]
    hit_rate: float
    admissions: int

    @property
    def timing(self) -> Timing:
        return summarise(self.times)


@dataclass(frozen=True)
class Driver:
    """Sends traffic through a cache, or through the oracle if it has `oracle_rows`."""

    traffic: Traffic
    cache: "_native.Cache"
    stored_as: torch.dtype = torch.float32
    oracle_rows: torch.Tensor | None = None

    def run(self, calls: int, count: int) -> Run:
        meter = HitMeter(self.cache)
        admitted = self.cache.counters().admissions
        times: list[int] = []
        oracle_hits = 0
        meter.read()
        dtype = torch.float32 if self.oracle_rows is None else self.stored_as
        burst = min(calls, _BURST_KEYS // count)
        for first in range(0, calls, burst):
            ranks = self.traffic.draw_ranks(min(burst, calls - first), count)
            rows = self.traffic.rows_of(ranks)
            out = torch.full((len(rows), count, WIDTH), torch.nan, dtype=dtype, device="cuda")
            if self.oracle_rows is None:
                inputs = keys_of(rows)
                call = lookup_call(self.cache, inputs, out)
            else:
                is_hot = ranks < len(self.oracle_rows)
                oracle_hits += int(is_hot.sum())
                inputs = torch.where(is_hot, ranks, rows + len(self.oracle_rows))
                call = gather_call(self.cache, self.oracle_rows, inputs, out)
            stream_waiter()()
            times += time_each(call, len(rows), stream_waiter())
            for part, expected in zip(
                out.view(-1, WIDTH).split(4 * _LARGE), rows.view(-1).split(4 * _LARGE), strict=True
            ):
                check_rows(part, expected, self.stored_as)
        hit_rate = meter.read() if self.oracle_rows is None else 100 * oracle_hits / (calls * count)
        return Run(times, hit_rate, self.cache.counters().admissions - admitted)

    def as_oracle(self) -> "Driver":
        """Return the oracle with as many rows as the cache has, in the same format."""
        ranks = torch.arange(self.cache.plan.capacity, device="cuda")
        return replace(self, oracle_rows=values_of(self.traffic.rows_of(ranks)).to(self.stored_as))

    def warm(self, description: str, calls: int) -> None:
        with progress(description) as report:
            for done in range(0, calls, 500):
                self.run(min(500, calls - done), _LARGE)
                report(done, calls)


def _compare_with_oracle(work: str, run: Run, oracle: Run) -> Result:
    details = {"p99": run.timing.p99, "hit %": run.hit_rate, "oracle hit %": oracle.hit_rate}
    return Result(work, run.timing.p50, "us", oracle.timing.p50, "oracle", details=details)


def _tail_latency(work: str, run: Run) -> Result:
    details = {"rows admitted meanwhile": float(run.admissions)}
    return Result(work, run.timing.p99, "us p99", run.timing.p50, "p50", details=details)


def _recovery(driver: Driver, earlier: float) -> Iterator[Result]:
    driver.traffic.replace_hot_set()
    calls, step, rate = 0, 50, 0.0
    with progress("replace the hot set"):
        while rate < earlier - 2 and calls < 2 * _WARMING_CALLS:
            rate, calls = driver.run(step, _LARGE).hit_rate, calls + step
    details = {"calls of 262,144 keys": calls, "hit % before": earlier, "hit % after": rate}
    yield Result("power law, new hot set", earlier - rate, "points lost", details=details)
    for count in (_SMALL, _LARGE):
        # Measure tail latency while the cache is still adapting to another change.
        driver.traffic.replace_hot_set()
        driver.run(300, _LARGE)
        yield _tail_latency(
            f"power law, new hot set, {count:,} keys", driver.run(_TIMED_CALLS[count] // 4, count)
        )


def power_law(folder: Path, rows: int) -> Iterator[Result]:
    traffic = Traffic(rows)
    table = open_table(folder, gpucacheper=CACHED_SHARE, init_ec=False)
    cache = table.cache(0)
    for place, size in (("host", table.host.index_bytes), ("GPU", cache.plan.index_bytes)):
        yield Result(f"index memory, {place}", size / rows, "bytes a key")
    driver = Driver(traffic, cache)
    oracle = driver.as_oracle()
    oracle_runs = {count: oracle.run(calls, count) for count, calls in _TIMED_CALLS.items()}

    # The timed calls also warm the cache, so they are deducted from the warm-up.
    warming_calls = (
        _WARMING_CALLS - sum(n * count for count, n in _TIMED_CALLS.items()) // _LARGE - 1
    )
    driver.warm("warm the FP32 cache", warming_calls)
    for count, calls in _TIMED_CALLS.items():
        run = driver.run(calls, count)
        work = f"power law, {count:,} keys"
        yield _compare_with_oracle(work, run, oracle_runs[count])
        if count >= _SMALL:
            yield _tail_latency(work, run)
    yield from _recovery(driver, run.hit_rate)

    budget = cache.plan.total_bytes
    del table, cache, oracle, driver
    fp16_table = open_table(
        folder,
        embedding_storage_per_table=["fp16"],
        gpucache_bytes_per_table=[budget],
        init_ec=False,
    )
    driver = Driver(traffic, fp16_table.cache(0), torch.float16)
    driver.warm("warm the FP16 cache", warming_calls)
    oracle = driver.as_oracle()
    for count in (_SMALL, _LARGE):
        run, fp16_oracle = (each.run(_TIMED_CALLS[count], count) for each in (driver, oracle))
        result = _compare_with_oracle(
            f"power law, FP16 rows, {count:,} keys", run, oracle_runs[count]
        )
        yield replace(
            result,
            baseline_name="FP32 oracle",
            as_speedup=True,
            details=result.details | {"FP16 oracle": fp16_oracle.timing.p50},
        )
