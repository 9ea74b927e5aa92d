"""`hotrow tune`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from hotrow.bundle.trust import granted
from hotrow.commands.options import BundleArgument, Runtime, TrustEngine, TrustStores
from hotrow.commands.serve_options import Gpus, parse_gpus
from hotrow.common.errors import HotrowError


def tune(
    bundle: BundleArgument,
    p99_ms: Annotated[float, typer.Option(min=0.01, max=60_000, help="The latency budget.")] = 10,
    data: Annotated[
        Path | None,
        typer.Option(help="Recorded rows, as a log or an .npz. By default, keys by a power law."),
    ] = None,
    request_rows: Annotated[int, typer.Option(min=1, help="The rows in each request.")] = 1,
    hourly_price: Annotated[
        float, typer.Option(min=0, help="Of this machine, for the cost of a million rows.")
    ] = 1.0,
    tolerance: Annotated[
        float, typer.Option(min=0, help="How far a setting, such as fp16, may move a score.")
    ] = 0.005,
    seconds: Annotated[float, typer.Option(min=0.05, max=600, help="For each measurement.")] = 2,
    gpus: Gpus = None,
    runtime: Runtime = "auto",
    out: Annotated[Path, typer.Option(help="The folder for the report.")] = Path("build/tune"),
    trust_engine: TrustEngine = False,
    trust_stores: TrustStores = False,
) -> None:
    """Find the settings that serve the most rows within a budget, and save them in the bundle."""
    from hotrow.bundle.bundle import SERVING, Bundle
    from hotrow.pipelines.serving import serve_overrides, stop_on_termination
    from hotrow.serving.tuning.report import headline, write_tuning_report
    from hotrow.serving.tuning.search import Budget
    from hotrow.serving.tuning.tune import Goal
    from hotrow.serving.tuning.tune import tune as search
    from hotrow.serving.tuning.workload import workload

    opened = Bundle.open(bundle, granted(engine=trust_engine, stores=trust_stores))
    overrides = serve_overrides(runtime, parse_gpus(gpus))
    if not os.access(bundle, os.W_OK):
        raise HotrowError(f"{bundle}: found a read-only folder, expected one to take {SERVING}")
    out.mkdir(parents=True, exist_ok=True)
    inputs, goal = workload(opened, data), Goal(Budget(p99_ms, seconds), request_rows, tolerance)
    stop_on_termination()
    outcome = search(opened, overrides, inputs, goal, out / "perf_analyzer.json")
    outcome.winner.settings.write(bundle / SERVING)
    drawn = (
        "the built-in texts"
        if outcome.served_as.ensemble
        else "the rows drawn, whose keys follow a power law"
    )
    keys = f"the rows of {data}" if data else drawn
    write_tuning_report(out / "report.html", outcome, hourly_price, keys)
    print(headline(outcome, hourly_price))
    if checked := outcome.second_opinion:
        print(
            f"perf_analyzer: {checked.rows_per_second:,.0f} rows/s at p99 {checked.p99_ms:.2f} ms"
        )
    print(f"wrote {bundle / SERVING}, {out / 'report.html'} and {out / 'perf_analyzer.json'}")
