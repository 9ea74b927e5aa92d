"""Measures how far a release moves the scores of the user's rows, before it is made."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotrow.bundle.bundle import Bundle
from hotrow.bundle.signature import Arrays
from hotrow.common.errors import HotrowError
from hotrow.common.metrics import auc
from hotrow.serving.runtimes.calibrating import Emulation, first_requests
from hotrow.serving.verify.quality import Sample
from hotrow.serving.verify.released_rows import ReleasedRows


@dataclass(frozen=True)
class ScoreChange:
    rows: int
    largest: float
    mean: float
    """The absolute differences, over all the outputs of floats. Without any, both are NaN."""
    changed_ids: float
    """The share of the integer outputs' values that differ."""
    aucs: dict[str, tuple[float, float]]
    """The AUC before and after, of each output that has one score for each label."""

    def __str__(self) -> str:
        changes = []
        if not np.isnan(self.largest):
            changes.append(
                f"the scores move by up to {self.largest:.3g}, and by {self.mean:.3g} on average"
            )
        if self.changed_ids or not changes:
            changes.append(f"{self.changed_ids:.1%} of the output ids change")
        lines = [f"on {self.rows:,} rows, {'; '.join(changes)}"]
        for name, (before, after) in self.aucs.items():
            lines.append(f"the AUC of {name} goes from {before:.4f} to {after:.4f}")
        return "\n".join(lines)

    def check(self, max_change: float | None, max_mean_change: float | None) -> None:
        if np.isinf(self.largest):
            raise HotrowError(
                "the release would turn some scores of --data into NaN or infinity. "
                "Nothing was changed"
            )
        for option, bound, found, measure in (
            ("--max-change", max_change, self.largest, "by up to"),
            ("--max-mean-change", max_mean_change, self.mean, "on average by"),
        ):
            if bound is not None and np.isnan(found):
                raise HotrowError(f"{option}: the model has no output of floats to compare")
            if bound is not None and found > bound:
                raise HotrowError(
                    f"the scores would move {measure} {found:.3g}, which is past {option} "
                    f"{bound:g}. Nothing was changed"
                )


def _joined(results: Sequence[Arrays], name: str) -> NDArray[Any]:
    return np.concatenate([outputs[name].ravel() for outputs in results])


def _moves(before: NDArray[Any], after: NDArray[Any]) -> NDArray[np.float64]:
    """Scores that were NaN already, such as the mean of an empty history, are left out."""
    was_finite = np.isfinite(before)
    moves = np.abs(after[was_finite].astype(np.float64) - before[was_finite])
    return np.where(np.isnan(moves), np.inf, moves)


def measure_change(old: Bundle, new: Bundle, rows: ReleasedRows, sample: Sample) -> ScoreChange:
    """Both versions run in FP32 on the CPU. `new` differs from `old` only in its weights."""
    requests, count = first_requests(old, sample.inputs)
    if not count:
        raise HotrowError("--data: found no rows to score")
    results = [
        Emulation(bundle, lookup_rows).scores({}, requests)
        for bundle, lookup_rows in ((old, rows.before), (new, rows.after))
    ]
    labels = None if sample.labels is None else sample.labels[:count]
    moves, changed, aucs = [np.empty(0)], [np.empty(0, bool)], {}
    for name in results[0][0]:
        before, after = (_joined(each, name) for each in results)
        if before.shape != after.shape:
            raise HotrowError(f"--data: the size of {name} changes, so it cannot be compared")
        if before.dtype.kind in "iu":
            changed.append(before != after)
        elif before.dtype.kind == "f":
            moves.append(_moves(before, after))
            if labels is not None and before.size == labels.size:
                first, second = auc(labels, before), auc(labels, after)
                if first is not None and second is not None:
                    aucs[name] = first, second
    moved, ids = np.concatenate(moves), np.concatenate(changed)
    largest, mean = (float(moved.max()), float(moved.mean())) if moved.size else (np.nan, np.nan)
    return ScoreChange(count, largest, mean, float(ids.mean()) if ids.size else 0.0, aucs)
