"""Runs the search against a Triton of its own."""

import contextlib
import dataclasses
import logging
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hotrow.bundle.bundle import Bundle
from hotrow.bundle.signature import Arrays, count_rows, join_batches, split
from hotrow.client import Client
from hotrow.common.errors import HotrowError
from hotrow.serving.engine.record import plan_path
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
from hotrow.serving.tuning.search import Budget, Measure, Search, Trial, candidates
from hotrow.serving.tuning.workload import (
    cut_into_requests,
    export_for_perf_analyzer,
    export_requests_for_perf_analyzer,
)
from hotrow.serving.verify.comparison import compare

logger = logging.getLogger(__name__)

_WARM_UP_ROWS = 8192
_CHECKING_CALLERS = 32
# A request counts as queued until just after its reply, so a tight bound would refuse some callers.
# A trial far over the budget must be measured too, so no request is refused for its wait either.
_UNBOUNDED_QUEUE = {"max_queue": 1 << 20, "max_wait_ms": 1 << 30}


@dataclass(frozen=True)
class Goal:
    budget: Budget
    rows: int
    """The rows in each request."""
    tolerance: float
    """How far a setting may move a score."""


@dataclass(frozen=True)
class Outcome:
    served_as: Deployment
    goal: Goal
    trials: list[Trial]
    baseline: Trial
    winner: Trial
    by_perf_analyzer: Point | None
    """perf_analyzer's measurement of the winner, if it is installed."""
    perf_analyzer_command: list[str]


class _CheckedServer:
    """A server that takes one set of settings after another, and whose answers are checked."""

    def __init__(self, server: Server, bundle: Bundle, calls: list[Arrays], load: Load, goal: Goal):
        """Together, `calls` have the rows that `load` sends, in the same order."""
        self._server, self._bundle, self._calls = server, bundle, calls
        self._load, self._tolerance = load, goal.tolerance
        self._expected = self._score_all()

    def serve(self, settings: ServingSettings) -> Measure:
        (current,) = self._server.models.deployments.values()
        settings = settings.changed(**_UNBOUNDED_QUEUE)
        if settings.model_dump() != current.settings.model_dump():
            overrides = self._server.overrides.with_settings(**settings.model_dump())
            deployment = deploy_bundle(self._bundle, overrides, self._server.capabilities)
            self._server.models.load(deployment)
            # This also warms the new version's caches.
            self._check(self._score_all(), self._expected)
        return self._measure

    def _score_all(self) -> Arrays:
        # One caller would wait out the queue delay for each of many small calls.
        callers = _CHECKING_CALLERS if self._bundle.manifest.shared else 1
        with Client(self._server.address.url) as client, ThreadPoolExecutor(callers) as pool:
            return join_batches(list(pool.map(client.predict, self._calls)))

    def _measure(self, concurrency: int, seconds: float) -> Point:
        point, samples = self._load.measure(concurrency, seconds)
        if samples:
            rows = np.add.outer([first for first, _ in samples], range(self._load.rows)).ravel()
            expected = {name: array[rows] for name, array in self._expected.items()}
            self._check(join_batches([outputs for _, outputs in samples]), expected)
        return point

    def _check(self, found: Arrays, expected: Arrays) -> None:
        compare("this setting", found, "the default settings", expected, self._tolerance)


def _report(trial: Trial) -> None:
    if best := trial.best:
        found = (
            f"{best.rows_per_second:,.0f} rows/s from {best.concurrency} callers, "
            f"p99 {best.p99_ms:.2f} ms"
        )
    else:
        found = trial.failure or "over the budget"
    logger.info(f"{trial.label}: {found}")


def _default_settings(bundle: Bundle) -> ServingSettings:
    """Return the bundle's settings, with those that the search starts afresh at their defaults."""
    reset = {"dynamic_batching", "instances", "queue_delay_us", "preferred_batch_sizes"}
    if not plan_path(bundle).exists():  # An engine's precision is fixed when it is built.
        reset.add("precision")
    kept = ServingSettings.of(bundle).model_dump(exclude_unset=True, exclude=reset)
    return ServingSettings.model_validate(kept)


def tune(
    bundle: Bundle, overrides: ServeOverrides, inputs: Arrays, goal: Goal, exported: Path
) -> Outcome:
    """Search for the best settings, and write perf_analyzer's input data to `exported`."""
    defaults = _default_settings(bundle)
    overrides = overrides.with_settings(**defaults.changed(**_UNBOUNDED_QUEUE).model_dump())
    options = ServeOptions(Address.unused(), overrides, drain_seconds=0)
    shared = bundle.manifest.shared
    requests = cut_into_requests(inputs, shared, goal.rows)
    calls = requests if shared else split(inputs, count_rows(inputs), _WARM_UP_ROWS)
    with (
        tempfile.TemporaryDirectory(prefix="hotrow-") as scratch,
        serving([bundle], options) as server,
    ):
        (first,) = server.models.deployments.values()
        if first.max_batch and goal.rows > first.max_batch:
            raise HotrowError(
                f"--request-rows is {goal.rows}, but the model's batch limit is {first.max_batch}"
            )
        if shared:
            export_requests_for_perf_analyzer(requests, exported)
        else:
            export_for_perf_analyzer(inputs, exported, bool(first.max_batch))
        url = server.address.url
        with contextlib.closing(Load(url, first.name, requests, goal.rows, Path(scratch))) as load:
            checked = _CheckedServer(server, bundle, calls, load, goal)
            search = Search(checked.serve, goal.budget, _report)
            baseline, winner = search.run(defaults, candidates(first, goal.rows, goal.budget))
            if winner.best is None:
                least = min(point.p99_ms for trial in search.trials for point in trial.curve)
                raise HotrowError(
                    f"no setting meets --p99-ms {goal.budget.p99_ms:g}; the lowest p99 was "
                    f"{least:.2f} ms"
                )
            checked.serve(winner.settings)
        arguments = (
            first.name,
            exported,
            goal.rows if first.max_batch else 1,
            winner.best.concurrency,
        )
        by_perf_analyzer = None
        if has_perf_analyzer() and (first.max_batch or shared or goal.rows == 1):
            try:
                command = perf_analyzer_command(url, *arguments)
                by_perf_analyzer = run_perf_analyzer(command, goal.budget.seconds)
                if shared:  # It counts a whole request as one row.
                    rate = by_perf_analyzer.rows_per_second * goal.rows
                    by_perf_analyzer = dataclasses.replace(by_perf_analyzer, rows_per_second=rate)
            except HotrowError as error:
                logger.info(str(error))
    served_as = dataclasses.replace(first, settings=winner.settings)
    command = perf_analyzer_command(Address().url, *arguments)
    return Outcome(served_as, goal, search.trials, baseline, winner, by_perf_analyzer, command)
