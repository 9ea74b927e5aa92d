"""Runs the search against a Triton of its own."""

import contextlib
import dataclasses
import logging
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hotrow.bundle.bundle import PLAN, Bundle
from hotrow.bundle.signature import Arrays, join_batches, split
from hotrow.client import Client
from hotrow.common.errors import HotrowError
from hotrow.serving.triton.repository.deployment import Deployment
from hotrow.serving.triton.repository.planning import ServeOverrides, deploy_bundle
from hotrow.serving.triton.repository.settings import ServingSettings
from hotrow.serving.triton.server.process import Address
from hotrow.serving.triton.server.serve import ServeOptions, Server, serving
from hotrow.serving.tuning.load import Load, Point
from hotrow.serving.tuning.perf_analyzer import (
    has_perf_analyzer,
    perf_analyzer_command,
    run_perf_analyzer,
)
from hotrow.serving.tuning.search import UNTUNED, Budget, Measure, Search, Trial, ladders
from hotrow.serving.tuning.workload import count_rows, export_for_perf_analyzer
from hotrow.serving.verify.comparison import compare

logger = logging.getLogger(__name__)

_WARMING_ROWS = 8192
# A request counts until just after its answer, so a tight bound would refuse even a few callers.
_ROOMY = {"max_queue": 1 << 20}


@dataclass(frozen=True)
class Goal:
    budget: Budget
    rows: int
    """In each request."""
    tolerance: float
    """How far a setting may move a score."""


@dataclass(frozen=True)
class Outcome:
    served_as: Deployment
    goal: Goal
    trials: list[Trial]
    baseline: Trial
    winner: Trial
    second_opinion: Point | None
    """perf_analyzer's, of the winner."""
    perf_analyzer_command: list[str]


class _Bench:
    """A server that takes one set of settings after another, and whose answers are checked."""

    def __init__(self, server: Server, bundle: Bundle, inputs: Arrays, load: Load, goal: Goal):
        self._server, self._bundle, self._inputs = server, bundle, inputs
        self._load, self._tolerance = load, goal.tolerance
        self._expected = self._score_all()

    def serve(self, settings: ServingSettings) -> Measure:
        (current,), settings = self._server.models.deployments.values(), settings.changed(**_ROOMY)
        if settings.model_dump() != current.settings.model_dump():
            overrides = self._server.overrides.with_settings(**settings.model_dump())
            deployment = deploy_bundle(self._bundle, overrides, self._server.capabilities)
            self._server.models.load(deployment)
            # This also shows the new version's caches which rows are hot.
            self._check(self._score_all(), self._expected)
        return self._measure

    def _score_all(self) -> Arrays:
        with Client(self._server.address.url) as client:
            batches = split(self._inputs, count_rows(self._inputs), _WARMING_ROWS)
            return join_batches(list(map(client.predict, batches)))

    def _measure(self, concurrency: int, seconds: float) -> Point:
        point, samples = self._load.measure(concurrency, seconds)
        if samples:
            rows = np.add.outer([first for first, _ in samples], range(self._load.rows)).ravel()
            expected = {name: array[rows] for name, array in self._expected.items()}
            self._check(join_batches([outputs for _, outputs in samples]), expected)
        return point

    def _check(self, found: Arrays, expected: Arrays) -> None:
        compare("this setting", found, "the untuned server", expected, self._tolerance)


def _report(trial: Trial) -> None:
    if best := trial.best:
        found = (
            f"{best.rows_per_second:,.0f} rows/s from {best.concurrency} callers, "
            f"p99 {best.p99_ms:.2f} ms"
        )
    else:
        found = trial.failure or "over the budget"
    logger.info(f"{trial.label}: {found}")


def tune(
    bundle: Bundle, overrides: ServeOverrides, inputs: Arrays, goal: Goal, exported: Path
) -> Outcome:
    """Writes perf_analyzer's input data to `exported`."""
    searched: dict[str, object] = {"queue_delay_us": 0, "preferred_batch_sizes": []}
    if not (bundle.folder / PLAN).exists():  # An engine's precision is fixed when it is built.
        searched["precision"] = "fp32"
    untuned = ServingSettings.of(bundle).changed(**UNTUNED, **searched)
    overrides = overrides.with_settings(**untuned.changed(**_ROOMY).model_dump())
    options = ServeOptions(Address.unused(), overrides, drain_seconds=0)
    with (
        tempfile.TemporaryDirectory(prefix="hotrow-") as scratch,
        serving([bundle], options) as server,
    ):
        (first,) = server.models.deployments.values()
        if goal.rows > (first.max_batch or goal.rows):
            raise HotrowError(
                f"--request-rows: found {goal.rows}, expected at most the model's batch limit of "
                f"{first.max_batch}"
            )
        export_for_perf_analyzer(inputs, exported, bool(first.max_batch))
        url = server.address.url
        with contextlib.closing(Load(url, first.name, inputs, goal.rows, Path(scratch))) as load:
            bench = _Bench(server, bundle, inputs, load, goal)
            search = Search(bench.serve, goal.budget, _report)
            baseline, winner = search.run(untuned, ladders(first, goal.rows, goal.budget))
            if winner.best is None:
                least = min(point.p99_ms for trial in search.trials for point in trial.curve)
                raise HotrowError(
                    f"--p99-ms: found {goal.budget.p99_ms:g}, expected at least the {least:.2f} "
                    "that the quickest setting reached"
                )
            bench.serve(winner.settings)
        shape = (first.name, exported, goal.rows if first.max_batch else 1, winner.best.concurrency)
        second_opinion = None
        if has_perf_analyzer() and (first.max_batch or goal.rows == 1):
            try:
                command = perf_analyzer_command(url, *shape)
                second_opinion = run_perf_analyzer(command, goal.budget.seconds)
            except HotrowError as error:
                logger.info(str(error))
    served_as = dataclasses.replace(first, settings=winner.settings)
    command = perf_analyzer_command(Address().url, *shape)
    return Outcome(served_as, goal, search.trials, baseline, winner, second_opinion, command)
