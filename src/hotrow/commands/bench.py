"""`hotrow bench`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

Suite = Literal[
    "all",
    "lookup",
    "dlrm",
    "zoo",
    "ranking",
    "pooled",
    "dlrm-v2",
    "backend",
    "host",
    "convert",
    "memory",
    "updates",
    "releases",
    "stores",
    "soak",
    "training",
    "quality",
    "serving",
    "client",
    "text",
]


def bench(
    suite: Annotated[Suite, typer.Argument(help="The benchmarks to run.")] = "all",
    out: Annotated[Path, typer.Option(help="The folder for bench.json and bench.png.")] = Path(
        "build/bench"
    ),
    rows: Annotated[
        int,
        typer.Option(
            min=1000, max=2**31 - 1, help="The rows of the large table, at 512 bytes each."
        ),
    ] = 2**25,
    bundle: Annotated[
        Path | None, typer.Option(help="Measure this bundle instead of a built-in model.")
    ] = None,
    data: Annotated[
        Path | None,
        typer.Option(help="The rows to score with --bundle, or the folder of logs for quality."),
    ] = None,
    seconds: Annotated[
        float, typer.Option(min=1, max=1e6, help="How long the soak suite runs.")
    ] = 600,
) -> None:
    """Measure hotrow beside its baselines, checking every answer."""
    from hotrow.pipelines.bench import BenchOptions, run_benchmarks

    for path in run_benchmarks(suite, BenchOptions(rows, seconds, bundle, data), out):
        print(f"wrote {path}")
