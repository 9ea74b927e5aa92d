"""`hotrow bench`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from hotrow.common.errors import require

Suite = Literal[
    "all",
    "lookup",
    "dlrm",
    "host",
    "convert",
    "memory",
    "updates",
    "stores",
    "soak",
    "training",
    "quality",
    "serving",
    "client",
    "text",
]


def bench(
    suite: Annotated[Suite, typer.Argument()] = "all",
    out: Annotated[Path, typer.Option(help="The folder for bench.json and bench.png.")] = Path(
        "build/bench"
    ),
    rows: Annotated[
        int, typer.Option(min=1000, max=2**31 - 1, help="Scene B's table, at 512 bytes a row.")
    ] = 2**25,
    bundle: Annotated[Path | None, typer.Option(help="Measure this bundle instead.")] = None,
    data: Annotated[
        Path | None, typer.Option(help="Rows for --bundle, or the folder of logs for quality.")
    ] = None,
    seconds: Annotated[float, typer.Option(min=1, max=1e6, help="How long soak runs.")] = 600,
) -> None:
    """Measure hotrow beside its baselines, checking every answer."""
    require("torch", "bench")
    require("matplotlib", "bench")
    from hotrow.benchmarks.measure.report import print_table, write_json, write_plot
    from hotrow.benchmarks.suites import describe_hardware, run_on_inputs, run_suite

    hardware, results = describe_hardware(), []
    takes_inputs = bundle or data or suite in ("quality", "serving", "text")
    try:
        for result in (
            run_on_inputs(suite, bundle, data, rows)
            if takes_inputs
            else run_suite(suite, rows, seconds)
        ):
            results.append(result)
    finally:
        if results:  # An interrupted run still shows what it measured.
            print_table(results, hardware)
    write_json(results, hardware, out / "bench.json")
    write_plot(results, hardware, out / "bench.png")
    print(f"wrote {out / 'bench.json'} and {out / 'bench.png'}")
