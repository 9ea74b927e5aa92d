"""Compares two ways of scoring a model, and finds the first tensor in which they differ."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotrow.bundle.signature import Arrays
from hotrow.common.errors import HotrowError

Excuse = Callable[[Arrays, Arrays, Arrays, float], Arrays]
"""Takes a request, the found and the expected outputs and the tolerance; see NearTies.excuse."""


@dataclass(frozen=True)
class Scorer:
    name: str
    predict: Callable[[Arrays], Arrays]
    trace: Callable[[Arrays], Arrays] | None = None
    """Returns the model's intermediate tensors too, in the order in which they are computed."""


@dataclass(frozen=True)
class Agreement:
    stage: str
    reference: str
    difference: float

    def __str__(self) -> str:
        return f"{self.stage}: within {self.difference:.1e} of {self.reference}"


def _differences(found: NDArray[Any], expected: NDArray[Any], scale: Any) -> NDArray[np.float64]:
    """Two NaNs or equal infinities differ by 0, and a NaN differs infinitely from a number."""
    got, wanted = found.astype(np.float64), expected.astype(np.float64)
    same = (got == wanted) | (np.isnan(got) & np.isnan(wanted))
    with np.errstate(invalid="ignore"):
        return np.where(same, 0, np.nan_to_num(np.abs(got - wanted) / scale, nan=np.inf))


def scaled_differences(found: NDArray[Any], expected: NDArray[Any]) -> NDArray[np.float64]:
    """Return the differences relative to the largest finite expected value, if that exceeds 1."""
    if expected.dtype.kind != "f":
        return differences_of(found, expected)
    magnitudes = np.abs(expected.astype(np.float64))
    return _differences(found, expected, magnitudes[np.isfinite(magnitudes)].max(initial=1))


def differences_of(found: NDArray[Any], expected: NDArray[Any]) -> NDArray[np.float64]:
    """These are absolute up to 1 and relative above. An id, or any integer, is right or wrong."""
    if expected.dtype.kind != "f":
        return np.where(found == expected, 0, np.inf)
    return _differences(found, expected, np.maximum(1, np.abs(expected.astype(np.float64))))


def worst_element(
    name: str, found: NDArray[Any], expected: NDArray[Any], differences: NDArray[Any]
) -> str:
    at = np.unravel_index(differences.argmax(), differences.shape)
    digits = ".7g" if expected.dtype.kind == "f" else ""
    return (
        f"{name}{list(map(int, at))}: found {found[at]:{digits}}, expected {expected[at]:{digits}}"
    )


def compare(
    stage: str,
    found: Arrays,
    reference: str,
    expected: Arrays,
    tolerance: float,
    allow_all_nan: bool = False,
) -> Agreement:
    """Fail if a difference exceeds `tolerance`, which is absolute up to 1 and relative above.

    A model may give NaN for some rows, such as the mean of an empty history. An output that is all
    NaN fails unless `allow_all_nan`, because comparing it would check nothing.
    """
    largest = 0.0
    for name, wanted in expected.items():
        if name not in found or found[name].shape != wanted.shape:
            shape = f"shape {list(found[name].shape)}" if name in found else "no such output"
            raise HotrowError(f"{stage}: {name}: found {shape}, expected {list(wanted.shape)}")
        if wanted.dtype == object:
            unequal = np.argwhere(found[name] != wanted).tolist()
            if unequal:
                at = unequal[0]
                raise HotrowError(
                    f"{stage} differs from {reference}: {name}{at}: found "
                    f"{found[name][*at]!r:.80}, expected {wanted[*at]!r:.80}"
                )
            continue
        differences = differences_of(found[name], wanted)
        if not allow_all_nan and np.isnan(wanted).all():
            differences = np.full(wanted.shape, np.inf)
        if (differences > tolerance).any():
            worst = worst_element(name, found[name], wanted, differences)
            raise HotrowError(f"{stage} differs from {reference}: {worst} within {tolerance:g}")
        largest = max(largest, float(differences.max(initial=0)))
    return Agreement(stage, reference, largest)


def _first_divergence(found: Arrays, expected: Arrays, tolerance: float) -> str | None:
    """Describe the first tensor that both traces have and that differs between them."""
    for name, wanted in expected.items():
        got = found.get(name)
        if not isinstance(got, np.ndarray) or not isinstance(wanted, np.ndarray):
            continue
        if got.shape != wanted.shape:
            return f"{name}: found shape {list(got.shape)}, expected {list(wanted.shape)}"
        if wanted.dtype.kind in "biuf" and not np.isnan(wanted).all():
            differences = scaled_differences(got, wanted)
            if (differences > tolerance).any():
                return worst_element(name, got, wanted, differences)
    return None


def compare_scorers(
    scorer: Scorer, reference: Scorer, batches: Iterable[Arrays], tolerance: float, excuse: Excuse
) -> Agreement:
    """Fail at the first batch that differs, and name the first tensor that does.

    The first batch must have the most variety. Later ones may be so small that they are all NaN.
    """
    largest = 0.0
    for number, inputs in enumerate(batches):
        found, expected = scorer.predict(inputs), reference.predict(inputs)
        found = excuse(inputs, found, expected, tolerance)
        try:
            agreement = compare(
                scorer.name, found, reference.name, expected, tolerance, allow_all_nan=number > 0
            )
        except HotrowError as error:
            if not scorer.trace or not reference.trace:
                raise
            first = _first_divergence(scorer.trace(inputs), reference.trace(inputs), tolerance)
            where = f"\n  the first tensor to diverge is {first}" if first else ""
            raise HotrowError(f"{error}{where}") from None
        largest = max(largest, agreement.difference)
    return Agreement(scorer.name, reference.name, largest)
