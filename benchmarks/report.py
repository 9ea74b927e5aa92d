"""Results, and the table, JSON and plot that show them."""

import dataclasses
import json
import sys
from dataclasses import dataclass, field
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from hotrow.common.atomic import replacing_file
from hotrow.common.errors import require


@dataclass(frozen=True)
class Result:
    """A figure, mostly beside a baseline from the same run."""

    work: str
    value: float
    unit: str
    baseline: float | None = None
    baseline_name: str = ""
    at_most: float | None = None
    at_least: float | None = None
    """The targets bound the ratio, or the value if there is no baseline."""
    as_speedup: bool = False
    """The ratio is baseline / value, not value / baseline."""
    details: dict[str, float] = field(default_factory=dict)

    @property
    def ratio(self) -> float | None:
        if not self.baseline:
            return None
        return self.baseline / self.value if self.as_speedup else self.value / self.baseline

    @property
    def met(self) -> bool | None:
        figure = self.value if self.ratio is None else self.ratio
        if self.at_most is not None:
            return figure <= self.at_most
        return None if self.at_least is None else figure >= self.at_least


def _figure(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"


def print_table(results: list[Result], hardware: str) -> None:
    table = Table(
        "work", "hotrow", "baseline", "ratio", "target", "details", title=hardware, box=box.MARKDOWN
    )
    for r in results:
        target = f"<= {r.at_most:g}" if r.at_most is not None else f">= {r.at_least or 0:g}"
        table.add_row(
            r.work,
            f"{_figure(r.value)} {r.unit}",
            "" if r.baseline is None else f"{_figure(r.baseline)} {r.baseline_name}",
            "" if r.ratio is None else f"{r.ratio:.2f}x{' faster' if r.as_speedup else ''}",
            "" if r.met is None else f"{target} {'met' if r.met else 'MISSED'}",
            ", ".join(f"{name} {_figure(value)}" for name, value in r.details.items()),
        )
    Console(markup=False, width=None if sys.stdout.isatty() else 240).print(table)


def write_json(results: list[Result], hardware: str, path: Path) -> None:
    rows = [dataclasses.asdict(r) | {"ratio": r.ratio, "met": r.met} for r in results]
    with replacing_file(path) as draft:
        report = {"format_version": 1, "hardware": hardware, "results": rows}
        draft.write_text(json.dumps(report, indent=2) + "\n")


def write_plot(results: list[Result], hardware: str, path: Path) -> None:
    """Each time as a share of its baseline's."""
    timed = [(r, r.baseline) for r in reversed(results) if r.unit == "us" and r.baseline]
    figure = require("matplotlib.figure", "bench").Figure(
        (10, 1.3 + 0.34 * len(timed)), layout="constrained"
    )
    axes = figure.subplots()
    bars = axes.barh(
        [r.work for r, _ in timed], [r.value / baseline for r, baseline in timed], color="#c8502d"
    )
    labels = [f" {_figure(r.value)} us; {r.baseline_name}: {_figure(b)}" for r, b in timed]
    axes.bar_label(
        bars, labels, fontsize=8, bbox={"facecolor": "white", "linewidth": 0, "pad": 1}, padding=2
    )
    axes.axvline(1, color="grey", linewidth=1, zorder=0)
    axes.set(xlabel="hotrow's time / the baseline's time (shorter is faster)", title=hardware)
    axes.margins(x=0.45)
    axes.spines[["top", "right"]].set_visible(False)
    with replacing_file(path) as draft:
        figure.savefig(draft, format="png", dpi=100)
