"""A coordinate search: it tries one setting at a time, and keeps each change that is faster."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from hotrow.common.errors import HotrowError
from hotrow.serving.triton.repository.deployment import Deployment
from hotrow.serving.triton.repository.settings import ServingSettings
from hotrow.serving.tuning.load import Point

Measure = Callable[[int, float], Point]
"""Measures the server at a concurrency, for a number of seconds."""
Serve = Callable[[ServingSettings], Measure]
"""Switches the server to these settings. Either function raises HotrowError if they do not work."""

# A smaller gain may be noise, and would not be worth a change.
_MIN_GAIN = 1.05
_MAX_CONCURRENCY = 512
_CONFIRMING_FACTOR = 3


@dataclass
class Trial:
    label: str
    settings: ServingSettings
    curve: list[Point] = field(default_factory=list)
    best: Point | None = None
    """The fastest point within the latency budget."""
    failure: str = ""

    @property
    def rate(self) -> float:
        return self.best.rows_per_second if self.best else 0.0


@dataclass(frozen=True)
class Budget:
    p99_ms: float
    seconds: float
    """The length of each measurement."""


def _ramp(measure: Measure, budget: Budget, start: int, limit: int) -> list[Point]:
    """Double the concurrency until the budget is passed or throughput levels off. Bisect once."""
    curve = [measure(min(start, limit), budget.seconds)]
    while curve[0].p99_ms > budget.p99_ms and curve[0].concurrency > 1:
        curve.insert(0, measure(curve[0].concurrency // 2, budget.seconds))
    while (last := curve[-1]).p99_ms <= budget.p99_ms and last.concurrency < limit:
        if len(curve) > 2 and last.rows_per_second < _MIN_GAIN * curve[-3].rows_per_second:
            return curve
        curve.append(measure(min(2 * last.concurrency, limit), budget.seconds))
    if len(curve) > 1 and curve[-1].p99_ms > budget.p99_ms:
        over = next(i for i, point in enumerate(curve) if point.p99_ms > budget.p99_ms)
        low, high = curve[max(0, over - 1)].concurrency, curve[over].concurrency
        if high - low > 1:
            curve.insert(over, measure((low + high) // 2, budget.seconds))
    return curve


def _fastest_within(curve: Sequence[Point], budget: Budget) -> Point | None:
    fitting = (point for point in curve if point.p99_ms <= budget.p99_ms)
    return max(fitting, key=lambda point: point.rows_per_second, default=None)


def candidates(first: Deployment, rows: int, budget: Budget) -> Iterator[tuple[str, Sequence[Any]]]:
    """Yield each setting, with the values to try for as long as each is better than the last."""
    cores = len(os.sched_getaffinity(0)) // max(1, len(first.gpus))
    yield "instances", [count for count in (2, 4, 8, 12, 16) if first.instances < count <= cores]
    if first.is_native:
        # Fewer workers take larger batches, and leave more cores to the server's other threads.
        yield "instances", [count for count in (2, 1) if count < first.instances]
    model, limit = first.served_config().models[0], first.max_batch
    if first.is_native and first.signature.shared:  # The backend joins these requests by itself.
        limit = model.max_batch_size
    if limit:
        yield "queue_delay_us", [round(budget.p99_ms * 1000 * share) for share in (0.02, 0.1, 0.25)]
        yield "max_batch", [size for size in (128 * rows, 32 * rows) if size < limit]
        # An engine's limit is fixed, and a larger batch helps only if the callers can fill it.
        if first.executor != "tensorrt_plan" and limit < rows * _MAX_CONCURRENCY:
            yield "max_batch", [4 * limit, 16 * limit]
    if first.gpus and first.executor == "torch":
        yield "precision", ["fp16"]
    if first.gpus and not model.gpucache_bytes_per_table:  # A budget in bytes is a limit.
        share = model.gpucacheper
        larger = {min(1.0, max(share, 0.01) * factor) for factor in (2, 4, 8)}
        yield "cache_fraction", sorted(larger - {share})


class Search:
    def __init__(self, serve: Serve, budget: Budget, report: Callable[[Trial], None]) -> None:
        self._serve, self._budget, self._report = serve, budget, report
        self.trials: list[Trial] = []

    def run(
        self, defaults: ServingSettings, steps: Iterator[tuple[str, Sequence[Any]]]
    ) -> tuple[Trial, Trial]:
        """Return the trial of the default settings and the winning one, both measured again."""
        baseline = leader = self._try("defaults", defaults, 1)
        if baseline.failure:
            raise HotrowError(baseline.failure)
        self._confirm(baseline)
        for key, values in steps:
            for value in values:
                start = max(1, leader.best.concurrency if leader.best else 1)
                trial = self._try(f"{key} {value}", leader.settings.changed(**{key: value}), start)
                if trial.failure or trial.rate <= _MIN_GAIN * leader.rate:
                    break
                leader = trial
        if leader is not baseline:
            self._confirm(leader)
        return baseline, leader if leader.rate >= baseline.rate else baseline

    def _try(self, label: str, settings: ServingSettings, start: int) -> Trial:
        trial = Trial(label, settings)
        try:
            limit = min(_MAX_CONCURRENCY, max(1, settings.max_queue // 2))
            trial.curve = _ramp(self._serve(settings), self._budget, start, limit)
            trial.best = _fastest_within(trial.curve, self._budget)
        except HotrowError as error:
            trial.failure = str(error)
        self.trials.append(trial)
        self._report(trial)
        return trial

    def _confirm(self, trial: Trial) -> None:
        """Measure again for longer, since the best of many short measurements is biased upwards."""
        if trial.best is None:
            return
        measure, seconds = self._serve(trial.settings), self._budget.seconds * _CONFIRMING_FACTOR
        concurrency, trial.best = trial.best.concurrency, None
        while concurrency and trial.best is None:
            trial.best = _fastest_within([measure(concurrency, seconds)], self._budget)
            concurrency = concurrency * 3 // 4
