"""`hotrow tune`."""

from pathlib import Path
from typing import Annotated

import typer

from hotrow.bundle.trust import granted
from hotrow.commands.options import BundleArgument, Runtime, TrustEngine, TrustStores
from hotrow.commands.serve_options import Gpus, parse_gpus

_CANDIDATES = 500


def tune(
    bundle: BundleArgument,
    p99_ms: Annotated[float, typer.Option(min=0.01, max=60_000, help="The latency budget.")] = 10,
    data: Annotated[
        Path | None,
        typer.Option(help="A log or an .npz to replay. By default, keys follow a power law."),
    ] = None,
    request_rows: Annotated[
        int | None,
        typer.Option(
            min=1,
            help="The rows in each request.",
            show_default=f"1, or {_CANDIDATES} with shared inputs",
        ),
    ] = None,
    hourly_price: Annotated[
        float, typer.Option(min=0, help="This machine's price, for the cost of a million rows.")
    ] = 1.0,
    tolerance: Annotated[
        float, typer.Option(min=0, help="How far a setting, such as fp16, may move a score.")
    ] = 0.005,
    seconds: Annotated[
        float, typer.Option(min=0.05, max=600, help="The length of each measurement.")
    ] = 2,
    gpus: Gpus = None,
    runtime: Runtime = "auto",
    out: Annotated[Path, typer.Option(help="The folder for the report.")] = Path("build/tune"),
    trust_engine: TrustEngine = False,
    trust_stores: TrustStores = False,
) -> None:
    """Find the settings that serve the most rows within a budget, and save them in the bundle."""
    from hotrow.bundle.bundle import Bundle
    from hotrow.bundle.file_names import SERVING
    from hotrow.pipelines.serving import serve_overrides
    from hotrow.pipelines.tuning import PERF_ANALYZER_DATA, REPORT, tune_bundle
    from hotrow.serving.tuning.report import headline
    from hotrow.serving.tuning.search import Budget
    from hotrow.serving.tuning.tune import Goal

    opened = Bundle.open(bundle, granted(engine=trust_engine, stores=trust_stores))
    overrides = serve_overrides(runtime, parse_gpus(gpus))
    rows = request_rows or (_CANDIDATES if opened.manifest.shared else 1)
    goal = Goal(Budget(p99_ms, seconds), rows, tolerance)
    outcome = tune_bundle(opened, overrides, goal, data, hourly_price, out)
    print(headline(outcome, hourly_price))
    if point := outcome.by_perf_analyzer:
        print(f"perf_analyzer: {point.rows_per_second:,.0f} rows/s at p99 {point.p99_ms:.2f} ms")
    print(f"wrote {bundle / SERVING}, {out / REPORT} and {out / PERF_ANALYZER_DATA}")
