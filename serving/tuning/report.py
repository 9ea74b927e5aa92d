"""Reports the result of tuning, in one line and as an HTML page."""

import shlex
from pathlib import Path

from hotrow.common.report import Series, line_chart, paragraph, table, write_report
from hotrow.serving.tuning.load import Point
from hotrow.serving.tuning.search import Trial
from hotrow.serving.tuning.tune import Outcome

_FIGURES = ["rows/s", "callers", "p50 ms", "p99 ms", "cost per million rows"]


def cost_per_million(point: Point, hourly_price: float) -> float:
    return hourly_price / (point.rows_per_second * 3600) * 1e6


def _figures(point: Point | None, hourly_price: float) -> list[str]:
    if point is None:
        return [""] * len(_FIGURES)
    return [
        f"{point.rows_per_second:,.0f}",
        str(point.concurrency),
        f"{point.p50_ms:.2f}",
        f"{point.p99_ms:.2f}",
        f"{cost_per_million(point, hourly_price):.3g}",
    ]


def _curve(name: str, trial: Trial) -> Series:
    return Series(name, [p.rows_per_second for p in trial.curve], [p.p99_ms for p in trial.curve])


def headline(outcome: Outcome, hourly_price: float) -> str:
    best, default_rate = outcome.winner.best, outcome.baseline.rate
    assert best is not None
    gain = "which the default settings cannot meet"
    if default_rate:
        gain = f"{best.rows_per_second / default_rate:.2f} times the default settings"
    return (
        f"{best.rows_per_second:,.0f} rows/s at p99 {best.p99_ms:.2f} ms from {best.concurrency} "
        f"callers, {gain}; {cost_per_million(best, hourly_price):.3g} for a "
        f"million rows at {hourly_price:g} an hour"
    )


def write_tuning_report(path: Path, outcome: Outcome, hourly_price: float, traffic: str) -> None:
    goal, winner, baseline = outcome.goal, outcome.winner, outcome.baseline
    points = [point for trial in outcome.trials for point in trial.curve]
    rates, latencies = [p.rows_per_second for p in points], [p.p99_ms for p in points]
    series = [
        _curve("tuned", winner),
        _curve("defaults", baseline),
        Series("all measurements", rates, latencies, "points"),
        Series("budget", [0, max(rates)], [goal.budget.p99_ms] * 2, "dashed"),
    ]
    compared = {"defaults": baseline.best, "tuned": winner.best}
    if outcome.by_perf_analyzer:
        compared["tuned, by perf_analyzer"] = outcome.by_perf_analyzer
    sections = [
        paragraph(f"{headline(outcome, hourly_price)}."),
        paragraph(
            f"Served by {outcome.served_as.describe()}. Each request has {goal.rows:,} of "
            f"{traffic}, and each caller sends its next request when it gets a reply. The defaults "
            "are one instance with dynamic batching and no queue delay. Every setting's scores "
            f"stayed within {goal.tolerance:g} of theirs."
        ),
        table(
            f"Within a p99 of {goal.budget.p99_ms:g} ms",
            ["server", *_FIGURES],
            [[name, *_figures(point, hourly_price)] for name, point in compared.items()],
        ),
        line_chart("Throughput and latency", series, "rows a second", "p99, ms", log_y=True),
        table(
            "The winning settings",
            ["key of serving.json", "value"],
            list(winner.settings.model_dump(exclude_unset=True, exclude_none=True).items()),
        ),
        table(
            "Each change, tried on the best settings until then",
            ["change", *_FIGURES, "note"],
            [
                [
                    t.label,
                    *_figures(t.best, hourly_price),
                    "" if t.best else t.failure or "too slow",
                ]
                for t in outcome.trials
            ],
        ),
        paragraph(f"To measure a running server: {shlex.join(outcome.perf_analyzer_command)}"),
    ]
    write_report(path, f"Tuning {outcome.served_as.name}", sections)
