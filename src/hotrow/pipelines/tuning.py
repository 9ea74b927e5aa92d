"""The stages of `hotrow tune`: choose the traffic, search, and save the settings and a report."""

import os
from pathlib import Path

from hotrow.bundle.bundle import Bundle
from hotrow.bundle.file_names import SERVING
from hotrow.common.errors import HotrowError
from hotrow.pipelines.serving import stop_on_termination
from hotrow.serving.triton.repository.planning import ServeOverrides
from hotrow.serving.tuning.report import write_tuning_report
from hotrow.serving.tuning.tune import Goal, Outcome, tune
from hotrow.serving.tuning.workload import workload

REPORT, PERF_ANALYZER_DATA = "report.html", "perf_analyzer.json"


def tune_bundle(
    bundle: Bundle,
    overrides: ServeOverrides,
    goal: Goal,
    data: Path | None,
    hourly_price: float,
    out: Path,
) -> Outcome:
    if not os.access(bundle.folder, os.W_OK):
        raise HotrowError(f"{bundle.folder} is read-only, so {SERVING} cannot be saved in it")
    out.mkdir(parents=True, exist_ok=True)
    ensemble = overrides.ensemble_of(bundle)
    inputs = workload(bundle, data, ensemble)
    stop_on_termination()
    outcome = tune(bundle, overrides, inputs, goal, out / PERF_ANALYZER_DATA)
    outcome.winner.settings.write(bundle.folder / SERVING)
    if data:
        traffic = f"the rows of {data}"
    elif ensemble:
        traffic = "the built-in texts"
    else:
        traffic = "a set of generated rows, whose keys follow a power law"
    write_tuning_report(out / REPORT, outcome, hourly_price, traffic)
    return outcome
