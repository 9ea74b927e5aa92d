"""The stages of `hotrow bench`: run a suite, then show its results and write them to files."""

from dataclasses import dataclass
from pathlib import Path

from hotrow.benchmarks.measure.report import print_table, write_json, write_plot
from hotrow.common.errors import require

_SUITES_WITH_INPUTS = ("quality", "serving", "text")


@dataclass(frozen=True)
class BenchOptions:
    """These mirror the command's options."""

    rows: int
    soak_seconds: float
    bundle: Path | None = None
    data: Path | None = None


def run_benchmarks(suite: str, options: BenchOptions, out: Path) -> list[Path]:
    """Print a table of the results, and return the files that were written into `out`."""
    require("torch", "bench")
    require("matplotlib", "bench")
    from hotrow.benchmarks.suites import describe_hardware, run_on_inputs, run_suite

    if options.bundle or options.data or suite in _SUITES_WITH_INPUTS:
        measurements = run_on_inputs(suite, options.bundle, options.data, options.rows)
    else:
        measurements = run_suite(suite, options.rows, options.soak_seconds)
    hardware, results = describe_hardware(), []
    try:
        for result in measurements:
            results.append(result)
    finally:
        if results:  # An interrupted run still shows what it measured.
            print_table(results, hardware)
    json_file, plot_file = out / "bench.json", out / "bench.png"
    write_json(results, hardware, json_file)
    write_plot(results, hardware, plot_file)
    return [json_file, plot_file]
