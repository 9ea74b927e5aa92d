"""Writes a report as one HTML file with no script or external resource. It escapes all text."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hotrow.common.atomic import replacing_file

_COLOURS = ("#c8502d", "#2d6fc8", "#2a9168", "#8a56c2", "#b58a12", "#777777")
_WIDTH, _HEIGHT = 480, 300
_LEFT, _RIGHT, _TOP, _BOTTOM = 66, 456, 12, 254
_STYLE = """
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif }
main { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(26rem, 100%), 1fr));
  gap: 1rem 2.5rem; max-width: 64rem; margin: 2rem auto; padding: 0 1rem }
h1, main > p, .wide { grid-column: 1 / -1; margin: 0 }
h2 { font-size: 1.05rem; margin: .5rem 0 }
section { overflow-x: auto }
section p { font-size: .87rem; margin: .2rem 0; opacity: .85 }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: .15rem .8rem .15rem 0; border-bottom: 1px solid #8884 }
svg text { fill: currentColor; font-size: 12px }
"""


@dataclass(frozen=True)
class Series:
    name: str
    x: ArrayLike
    y: ArrayLike
    style: Literal["line", "dashed", "points"] = "line"


class _Axis:
    """Maps values onto the pixels from `first` to `last`, between round ticks."""

    def __init__(self, values: NDArray[np.float64], log: bool, first: int, last: int) -> None:
        self._log, self._pixels = log, (first, last)
        scaled = self._scaled(values) if len(values) else np.zeros(1)
        low, high = float(scaled.min()), float(scaled.max())
        rough = (high - low or abs(high) or 1) / 6
        unit = 10.0 ** math.floor(math.log10(rough))
        step = next(unit * n for n in (1, 2, 5, 10) if unit * n >= rough)
        step = max(step, 1.0) if log else step
        lowest = math.floor(low / step + 1e-9)
        self._ticks = np.arange(lowest, max(math.ceil(high / step - 1e-9), lowest + 1) + 1) * step

    def _scaled(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        return np.log10(values) if self._log else values

    def place(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        return np.interp(self._scaled(values), self._ticks[[0, -1]], self._pixels)

    def ticks(self) -> Iterable[tuple[float, str]]:
        values = np.asarray(10**self._ticks if self._log else self._ticks, np.float64)
        return zip(self.place(values), map(_short, values), strict=True)


def _short(value: float) -> str:
    for smallest, unit, suffix in ((1e9, 1e9, "G"), (1e6, 1e6, "M"), (1e4, 1e3, "k")):
        if abs(value) >= smallest:
            return f"{value / unit:g}{suffix}"
    return f"{value:g}"


def _drawable(series: Series, log_x: bool, log_y: bool) -> NDArray[np.float64]:
    points = np.array([series.x, series.y], np.float64)
    shown = np.isfinite(points) & ((points > 0) | ~np.array([[log_x], [log_y]]))
    return points[:, shown.all(axis=0)]


def _marks(style: str, points: Sequence[tuple[float, float]], colour: str) -> str:
    if style == "points" or len(points) == 1:
        return "".join(
            f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3.5" fill="{colour}"/>' for x, y in points
        )
    path = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    stroke = 'stroke-dasharray="5 4"' if style == "dashed" else 'stroke-width="2"'
    return f'<polyline points="{path}" fill="none" stroke="{colour}" {stroke}/>'


def line_chart(
    heading: str,
    series: Sequence[Series],
    x_label: str,
    y_label: str,
    *,
    log_x: bool = False,
    log_y: bool = False,
    note: str = "",
) -> str:
    """Points that an axis cannot show, such as zero on a logarithmic one, are left out."""
    drawn = [_drawable(one, log_x, log_y) for one in series]
    every_x, every_y = np.concatenate([np.empty((2, 0)), *drawn], axis=1)
    across, up = _Axis(every_x, log_x, _LEFT, _RIGHT), _Axis(every_y, log_y, _BOTTOM, _TOP)
    parts, legend = [], []
    for x, text in across.ticks():
        parts.append(f'<path d="M{x:.1f} {_TOP}V{_BOTTOM}" stroke="#8883"/>')
        parts.append(f'<text x="{x:.1f}" y="{_BOTTOM + 17}" text-anchor="middle">{text}</text>')
    for y, text in up.ticks():
        parts.append(f'<path d="M{_LEFT} {y:.1f}H{_RIGHT}" stroke="#8883"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{y + 4:.1f}" text-anchor="end">{text}</text>')
    for place, text in (
        (f"translate({(_LEFT + _RIGHT) / 2} {_HEIGHT - 8})", x_label),
        (f"translate(14 {(_TOP + _BOTTOM) / 2}) rotate(-90)", y_label),
    ):
        parts.append(f'<text transform="{place}" text-anchor="middle">{escape(text)}</text>')
    for number, (one, (xs, ys)) in enumerate(zip(series, drawn, strict=True)):
        colour = _COLOURS[number % len(_COLOURS)]
        points = list(zip(across.place(xs), up.place(ys), strict=True))
        parts.append(_marks(one.style, points, colour))
        legend.append(f'<span style="color:{colour}">&#9632;</span>&nbsp;{escape(one.name)}')
    return (
        f"<section><h2>{escape(heading)}</h2>"
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(heading)}">'
        f"{''.join(parts)}</svg><p>{' &ensp; '.join(legend)}</p>{paragraph(note)}</section>"
    )


def paragraph(text: str) -> str:
    return f"<p>{escape(text)}</p>" if text else ""


def table(heading: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def line(tag: str, cells: Sequence[object]) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(str(cell))}</{tag}>' for cell in cells)}</tr>"

    body = line("th", header) + "".join(line("td", row) for row in rows)
    opening = '<section class="wide">' if len(header) > 4 else "<section>"
    return f"{opening}<h2>{escape(heading)}</h2><table>{body}</table></section>"


def write_report(path: Path, title: str, sections: Iterable[str]) -> None:
    """`sections` come from `paragraph`, `table` and `line_chart`."""
    body = "\n".join(sections)
    with replacing_file(path) as draft:
        draft.write_text(
            '<!doctype html>\n<html lang="en"><meta charset="utf-8">'
            '<meta name="viewport" content="width=device-width, initial-scale=1">'
            f"<title>{escape(title)}</title><style>{_STYLE}</style>\n"
            f"<main><h1>{escape(title)}</h1>\n{body}\n</main></html>\n",
            encoding="utf-8",
        )
