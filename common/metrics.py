"""How good a set of click scores is."""

import numpy as np
from numpy.typing import ArrayLike

# Keeps one confident mistake from making the mean infinite.
_SMALLEST_PROBABILITY = 1e-7


def auc(labels: ArrayLike, scores: ArrayLike) -> float | None:
    """The area under the ROC curve, ties counting half. None unless both classes occur."""
    clicked = np.ravel(labels) == 1
    positives, negatives = int(clicked.sum()), int((~clicked).sum())
    if positives == 0 or negatives == 0:
        return None
    _, group, sizes = np.unique(np.ravel(scores), return_inverse=True, return_counts=True)
    mean_ranks = np.cumsum(sizes) - (sizes - 1) / 2
    wins = mean_ranks[group[clicked]].sum() - positives * (positives + 1) / 2
    return float(wins / (positives * negatives))


def log_loss(labels: ArrayLike, scores: ArrayLike) -> float:
    predicted = np.ravel(scores).astype(np.float64)
    likelihood = np.where(np.ravel(labels) == 1, predicted, 1 - predicted)
    return float(-np.log(np.maximum(likelihood, _SMALLEST_PROBABILITY)).mean())


def describe_quality(area: float | None, loss: float) -> str:
    return f"AUC {'undefined' if area is None else f'{area:.4f}'}, log-loss {loss:.4f}"
