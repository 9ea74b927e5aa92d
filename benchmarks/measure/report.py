"""Results, and the table, JSON and plot that show them."""

import dataclasses
import json
import sys
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from hotrow.common.atomic import replacing_file
from hotrow.common.errors import require


@dataclass(frozen=True)
class Result:
    """One measurement, usually with a baseline from the same run."""

    work: str
    value: float
    unit: str
    baseline: float | None = None
    baseline_name: str = ""
    _: KW_ONLY
    as_speedup: bool = False
    """If set, the ratio is baseline / value instead of value / baseline."""
    details: dict[str, float] = field(default_factory=dict)

    @property
    def ratio(self) -> float | None:
        if not self.baseline:
            return None
        return self.baseline / self.value if self.as_speedup else self.value / self.baseline


def _format_number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"


def print_table(results: list[Result], hardware: str) -> None:
    table = Table(
        "work", "hotrow", "baseline", "ratio", "details", title=hardware, box=box.MARKDOWN
    )
    for r in results:
        table.add_row(
            r.work,
            f"{_format_number(r.value)} {r.unit}",
            "" if r.baseline is None else f"{_format_number(r.baseline)} {r.baseline_name}",
            "" if r.ratio is None else f"{r.ratio:.2f}x{' faster' if r.as_speedup else ''}",
            ", ".join(f"{name} {_format_number(value)}" for name, value in r.details.items()),
        )
    Console(markup=False, width=None if sys.stdout.isatty() else 240).print(table)


def write_json(results: list[Result], hardware: str, path: Path) -> None:
    rows = [dataclasses.asdict(r) | {"ratio": r.ratio} for r in results]
    with replacing_file(path) as draft:
        report = {"format_version": 2, "hardware": hardware, "results": rows}
        draft.write_text(json.dumps(report, indent=2) + "\n")


def write_plot(results: list[Result], hardware: str, path: Path) -> None:
    """Plot each time as a fraction of its baseline's time."""
    timed = [(r, r.baseline) for r in reversed(results) if r.unit == "us" and r.baseline]
    figure = require("matplotlib.figure", "bench").Figure(
        (10, 1.3 + 0.34 * len(timed)), layout="constrained"
    )
    axes = figure.subplots()
    bars = axes.barh(
        [r.work for r, _ in timed], [r.value / baseline for r, baseline in timed], color="#c8502d"
    )
    labels = [
        f" {_format_number(r.value)} us; {r.baseline_name}: {_format_number(b)}" for r, b in timed
    ]
    axes.bar_label(
        bars, labels, fontsize=8, bbox={"facecolor": "white", "linewidth": 0, "pad": 1}, padding=2
    )
    axes.axvline(1, color="grey", linewidth=1, zorder=0)
    axes.set(xlabel="hotrow's time / the baseline's time (shorter is faster)", title=hardware)
    axes.margins(x=0.45)
    axes.spines[["top", "right"]].set_visible(False)
    with replacing_file(path) as draft:
        figure.savefig(draft, format="png", dpi=100)
