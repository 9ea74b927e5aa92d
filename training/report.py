"""Writes report.html: the loss curves, the model's quality, and the hit rates to expect."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray
from rich import filesize

from hotrow.common.metrics import ScoreHistogram
from hotrow.common.report import Series, line_chart, paragraph, table, write_report
from hotrow.training.checkpoint import Position
from hotrow.training.records import RecordRange
from hotrow.training.vocabulary import ABSENT_ROW, FIRST_ROW, Vocabulary

_CACHE_SHARES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.5, 0.75, 1.0)
_LISTED_SHARES = (0.01, 0.05, 0.1, 0.2, 0.5, 1.0)


@dataclass(frozen=True)
class HitRates:
    """The test rows' hit rates in a cache of each table's commonest training keys."""

    rates: NDArray[np.float64]
    """The hit rate at each of `_CACHE_SHARES`, counting only lookups of keys that have a row."""
    absent_share: float

    @classmethod
    def of(cls, test: RecordRange, vocabulary: Vocabulary) -> Self:
        uses = np.zeros(vocabulary.end, np.int64)
        for records in test.blocks():
            np.add.at(uses, vocabulary.rows_of(records["keys"]).ravel(), 1)
        hits = np.zeros(len(_CACHE_SHARES))
        for rows in vocabulary.rows:
            table_uses = uses[rows]
            hits += [table_uses[: int(share * len(table_uses))].sum() for share in _CACHE_SHARES]
        absent_share = uses[ABSENT_ROW] / max(uses[ABSENT_ROW:].sum(), 1)
        return cls(hits / max(uses[FIRST_ROW:].sum(), 1), float(absent_share))


def _losses(position: Position) -> str:
    epochs, best = np.arange(1, len(position.epochs) + 1), position.best_epoch
    series = [
        Series("training", epochs, [epoch.training_loss for epoch in position.epochs]),
        Series("validation", epochs, [epoch.validation_loss for epoch in position.epochs]),
        Series("kept", [best], [position.epochs[best - 1].validation_loss], "points"),
    ]
    note = "The training loss is the mean during each epoch, with dropout and before blending."
    return line_chart("Loss", series, "epoch", "log-loss", note=note)


def _quality(histogram: ScoreHistogram) -> list[str]:
    predicted, observed = histogram.calibration()
    top = max(predicted.max(), observed.max())
    roc = [Series("test rows", *histogram.roc()), Series("chance", [0, 1], [0, 1], "dashed")]
    tenths = Series("tenths of the test rows", predicted, observed, "points")
    calibration = [tenths, Series("exact", [0, top], [0, top], "dashed")]
    return [
        line_chart("ROC", roc, "false positive rate", "true positive rate"),
        line_chart("Calibration", calibration, "mean score", "click rate"),
    ]


def _keys(vocabulary: Vocabulary, cache: HitRates, row_bytes: int) -> list[str]:
    counts = np.sort(vocabulary.counts[FIRST_ROW:])[::-1]
    ranks = np.unique(np.geomspace(1, len(counts), 120).round().astype(int))
    skew = [Series("keys that have a row", ranks, counts[ranks - 1])]
    hits = [Series("test rows", np.array(_CACHE_SHARES) * 100, cache.rates * 100)]
    note = (
        f"With the commonest training keys cached. {cache.absent_share:.1%} of the test rows' "
        "lookups are of ids with no row; those read no memory, and are left out."
    )
    sizes = [
        (f"{share:g}", filesize.decimal(int(share * len(counts)) * row_bytes), f"{rate:.1%}")
        for share, rate in zip(_CACHE_SHARES, cache.rates, strict=True)
        if share in _LISTED_SHARES
    ]
    return [
        line_chart("Key frequency", skew, "rank", "occurrences", log_x=True, log_y=True),
        line_chart(
            "Cache hit rate", hits, "% of rows cached", "% of lookups", log_x=True, note=note
        ),
        table("Cache sizes", ("--cache-fraction", "rows on the GPU", "hit rate"), sizes),
    ]


def write_training_report(
    path: Path,
    title: str,
    summary: list[str],
    roles: list[tuple[str, str]],
    position: Position,
    histogram: ScoreHistogram,
    vocabulary: Vocabulary,
    cache: HitRates,
    row_bytes: int,
) -> None:
    sections = [*map(paragraph, summary), _losses(position), *_quality(histogram)]
    sections += _keys(vocabulary, cache, row_bytes)
    write_report(path, title, [*sections, table("Columns", ("column", "role"), roles)])
