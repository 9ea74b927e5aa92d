"""Holds one way of scoring to another, and finds where they part."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotrow.bundle.signature import Arrays
from hotrow.common.errors import HotrowError


@dataclass(frozen=True)
class Scorer:
    name: str
    predict: Callable[[Arrays], Arrays]
    trace: Callable[[Arrays], Arrays] | None = None
    """Gives the tensors inside the model too, in the order in which they are made."""


@dataclass(frozen=True)
class Agreement:
    stage: str
    reference: str
    difference: float

    def __str__(self) -> str:
        return f"{self.stage}: within {self.difference:.1e} of {self.reference}"


def _gaps(found: NDArray[Any], expected: NDArray[Any], scale: Any) -> NDArray[np.float64]:
    got, wanted = found.astype(np.float64), expected.astype(np.float64)
    same = (got == wanted) | (np.isnan(got) & np.isnan(wanted))
    with np.errstate(invalid="ignore"):
        return np.where(same, 0, np.nan_to_num(np.abs(got - wanted) / scale, nan=np.inf))


def _worst(name: str, found: NDArray[Any], expected: NDArray[Any], gaps: NDArray[Any]) -> str:
    at = np.unravel_index(gaps.argmax(), gaps.shape)
    return f"{name}{list(map(int, at))}: found {found[at]:.7g}, expected {expected[at]:.7g}"


def compare(
    stage: str,
    found: Arrays,
    reference: str,
    expected: Arrays,
    tolerance: float,
    is_a_part: bool = False,
) -> Agreement:
    """Fails past `tolerance`, which is absolute up to 1 and relative above.

    A model may give NaN for some rows, such as the mean of an empty history, but not for all.
    """
    worst = 0.0
    for name, wanted in expected.items():
        if name not in found or found[name].shape != wanted.shape:
            shape = f"shape {list(found[name].shape)}" if name in found else "no such output"
            raise HotrowError(f"{stage}: {name}: found {shape}, expected {list(wanted.shape)}")
        if wanted.dtype == object:
            for at in np.argwhere(found[name] != wanted)[:1].tolist():
                raise HotrowError(
                    f"{stage} differs from {reference}: {name}{at}: found "
                    f"{found[name][*at]!r:.80}, expected {wanted[*at]!r:.80}"
                )
            continue
        gaps = _gaps(found[name], wanted, np.maximum(1, np.abs(wanted.astype(np.float64))))
        if not is_a_part and np.isnan(wanted).all():
            gaps = np.full(wanted.shape, np.inf)
        if (gaps > tolerance).any():
            raise HotrowError(
                f"{stage} differs from {reference}: {_worst(name, found[name], wanted, gaps)} "
                f"within {tolerance:g}"
            )
        worst = max(worst, float(gaps.max(initial=0)))
    return Agreement(stage, reference, worst)


def first_divergence(found: Arrays, expected: Arrays, tolerance: float) -> str | None:
    """Of the tensors that both traces have. Each is judged on the scale of its largest value."""
    for name, wanted in expected.items():
        got = found.get(name)
        if not isinstance(got, np.ndarray) or not isinstance(wanted, np.ndarray):
            continue
        if got.shape != wanted.shape:
            return f"{name}: found shape {list(got.shape)}, expected {list(wanted.shape)}"
        if wanted.dtype.kind in "biuf" and not np.isnan(wanted).all():
            sizes = np.abs(wanted.astype(np.float64))
            gaps = _gaps(got, wanted, sizes[np.isfinite(sizes)].max(initial=1))
            if (gaps > tolerance).any():
                return _worst(name, got, wanted, gaps)
    return None


def hold_to(
    scorer: Scorer, reference: Scorer, batches: list[Arrays], tolerance: float
) -> Agreement:
    """Fails at the first batch that differs, naming the first tensor that does.

    The first batch has the most variety, and the others may be a part of it.
    """
    worst = 0.0
    for number, inputs in enumerate(batches):
        found, expected = scorer.predict(inputs), reference.predict(inputs)
        try:
            agreement = compare(scorer.name, found, reference.name, expected, tolerance, number > 0)
        except HotrowError as error:
            if not scorer.trace or not reference.trace:
                raise
            first = first_divergence(scorer.trace(inputs), reference.trace(inputs), tolerance)
            where = f"\n  the first tensor to diverge is {first}" if first else ""
            raise HotrowError(f"{error}{where}") from None
        worst = max(worst, agreement.difference)
    return Agreement(scorer.name, reference.name, worst)
