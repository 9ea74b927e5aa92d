"""`hotrow bench`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from hotrow.common.errors import HotrowError, require


def bench(
    suite: Annotated[Literal["all", "lookup", "dlrm", "host"], typer.Argument()] = "all",
    out: Annotated[Path, typer.Option(help="The folder for bench.json and bench.png.")] = Path(
        "build/bench"
    ),
    rows: Annotated[
        int, typer.Option(min=1000, max=2**31 - 1, help="Scene B's table, at 512 bytes a row.")
    ] = 2**25,
    bundle: Annotated[Path | None, typer.Option(help="Measure this bundle instead.")] = None,
    data: Annotated[
        Path | None, typer.Option(help="With --bundle: a click log, or an .npz of its inputs.")
    ] = None,
) -> None:
    """Measure hotrow beside its baselines, checking every answer."""
    if (data and not bundle) or (bundle and suite != "all"):
        raise HotrowError("expected either a suite, or --bundle with an optional --data")
    require("torch", "bench")
    require("matplotlib", "bench")
    from hotrow.benchmarks.own_bundle import own_bundle
    from hotrow.benchmarks.report import print_table, write_json, write_plot
    from hotrow.benchmarks.suites import describe_hardware, run_suite
    from hotrow.hps_config.bundle import Bundle

    hardware, results = describe_hardware(), []
    try:
        for result in own_bundle(Bundle.open(bundle), data) if bundle else run_suite(suite, rows):
            results.append(result)
    finally:
        if results:  # An interrupted run still shows what it measured.
            print_table(results, hardware)
    write_json(results, hardware, out / "bench.json")
    write_plot(results, hardware, out / "bench.png")
    print(f"wrote {out / 'bench.json'} and {out / 'bench.png'}")
