"""Measures the quality of click scores: AUC, log-loss, ROC and calibration."""

import io
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

# This keeps one confident mistake from making the mean log-loss infinite.
_SMALLEST_PROBABILITY = 1e-7
# The histogram's bins are evenly spaced in the logit, so that they stay fine where clicks are rare.
_BINS, _WIDEST_LOGIT = 1 << 18, 16.0


def _area(negatives: NDArray[Any], positives: NDArray[Any]) -> float | None:
    """Compute the AUC from the counts of each class at each score, in ascending order."""
    pairs = float(negatives.sum()) * float(positives.sum())
    if not pairs:
        return None
    return float((positives * (np.cumsum(negatives) - negatives / 2)).sum() / pairs)


def auc(labels: ArrayLike, scores: ArrayLike) -> float | None:
    """Return the area under the ROC curve, or None unless both classes occur. Ties count half."""
    clicked = np.ravel(labels) == 1
    _, group, sizes = np.unique(np.ravel(scores), return_inverse=True, return_counts=True)
    positives = np.bincount(group[clicked], minlength=len(sizes))
    return _area(sizes - positives, positives)


def log_loss(labels: ArrayLike, scores: ArrayLike) -> float:
    predicted = np.ravel(scores).astype(np.float64)
    likelihood = np.where(np.ravel(labels) == 1, predicted, 1 - predicted)
    return float(-np.log(np.maximum(likelihood, _SMALLEST_PROBABILITY)).mean())


def describe_quality(area: float | None, loss: float) -> str:
    shown = "undefined" if area is None else f"{area:.4f}"
    return f"AUC {shown}, log-loss {loss:.4f}"


class ScoreHistogram:
    """Measures the quality of any number of scores in constant memory.

    Log-loss is exact. AUC counts scores within 0.00012 of each other in the logit as tied.
    """

    def __init__(self) -> None:
        self._counts = np.zeros((2, _BINS), np.int64)
        self._loss = 0.0

    def add(self, labels: ArrayLike, scores: ArrayLike) -> None:
        """Rows whose label is NaN are left out."""
        known = ~np.isnan(np.ravel(labels))
        if not known.any():
            return
        clicked, predicted = np.ravel(labels)[known] == 1, np.ravel(scores)[known].astype(float)
        self._loss += log_loss(clicked, predicted) * len(clicked)
        bounded = np.nan_to_num(predicted).clip(1e-12, 1 - 1e-12)
        place = (np.log(bounded / (1 - bounded)) / _WIDEST_LOGIT + 1) * (_BINS / 2)
        bins = place.clip(0, _BINS - 1).astype(np.intp)
        np.add.at(self._counts.reshape(-1), bins + clicked * _BINS, 1)

    @property
    def rows(self) -> int:
        return int(self._counts.sum())

    @property
    def log_loss(self) -> float:
        return self._loss / max(self.rows, 1)

    @property
    def auc(self) -> float | None:
        return _area(*self._counts)

    @property
    def auc_standard_error(self) -> float | None:
        """DeLong's estimate of how far the AUC would move on other rows of the same kind."""
        if self._counts.sum(axis=1).min() < 2:
            return None
        variance = 0.0
        for own, other in (self._counts, self._counts[::-1]):
            outranked = (np.cumsum(other) - other / 2) / other.sum()
            variance += float(np.cov(outranked, fweights=own)) / own.sum()
        return float(np.sqrt(variance))

    def roc(self, points: int = 200) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Return false and true positive rates, at thresholds that split the rows evenly."""
        above = np.pad(self._counts[:, ::-1].cumsum(axis=1), ((0, 0), (1, 0)))
        at = np.unique(np.searchsorted(above.sum(axis=0), np.linspace(0, self.rows, points)))
        false, true = above[:, at] / np.maximum(above[:, -1:], 1)
        return false, true

    def calibration(self, groups: int = 10) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Return the mean score and click rate of groups of about equal size, lowest first."""
        sizes = self._counts.sum(axis=0)
        scores = 1 / (1 + np.exp(-((np.arange(_BINS) + 0.5) / (_BINS / 2) - 1) * _WIDEST_LOGIT))
        group = (np.cumsum(sizes) - sizes) * groups // max(self.rows, 1)
        rows, predicted, clicks = (
            np.bincount(group, weights) for weights in (sizes, sizes * scores, self._counts[1])
        )
        used = rows > 0
        return predicted[used] / rows[used], clicks[used] / rows[used]

    def to_bytes(self) -> bytes:
        used, packed = np.flatnonzero(self._counts), io.BytesIO()
        np.savez(packed, used=used, counts=self._counts.reshape(-1)[used], loss=self._loss)
        return packed.getvalue()

    @classmethod
    def from_bytes(cls, packed: bytes) -> Self:
        histogram = cls()
        with np.load(io.BytesIO(packed)) as saved:
            histogram._counts.reshape(-1)[saved["used"]] = saved["counts"]
            histogram._loss = float(saved["loss"])
        return histogram
