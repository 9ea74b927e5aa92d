"""What a model in the caller's own process becomes: a file, and its scores for a few requests."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from hotrow.bundle.request_forms import VALUES, WEIGHTS, jagged_features, resize_rows
from hotrow.bundle.signature import Arrays
from hotrow.common.errors import HotrowError

Case = tuple[Arrays, Arrays]
"""A request, and the outputs that the model itself gave for it."""


@dataclass(frozen=True)
class Exported:
    path: Path
    subject: str
    """The model, as errors name it."""
    example: Arrays | None
    cases: Sequence[Case]
    tables: Mapping[str, Path] = field(default_factory=dict)
    """The table folder of each quantised table, by the name of the stub that stands for it."""


def check_free_axes(example: Arrays, free_axes: Mapping[str, Sequence[int]]) -> None:
    for name, axes in free_axes.items():
        if name not in example:
            raise HotrowError(f"free_axes: found {name!r}, expected one of {', '.join(example)}")
        valid = list(range(example[name].ndim))
        if not isinstance(axes, list | tuple) or not all(axis in valid for axis in axes):
            raise HotrowError(f"free_axes: {name}: found {axes!r}, expected a list from {valid}")


def inputs_with_rows(example: Arrays) -> tuple[list[str], int]:
    """Name the inputs whose first axis is the example's batch, and count its rows."""
    features = jagged_features(example)
    flat = {feature + part for feature in features for part in (VALUES, WEIGHTS)}
    sizes = {name: len(a) for name, a in example.items() if a.ndim and name not in flat}
    rows = max(sizes.values(), default=0)
    return [name for name, size in sizes.items() if size == rows], rows


def with_rows(example: Arrays, rows: int) -> Arrays:
    """Resize the batch. An input of another length, such as one user among items, stays."""
    names, _ = inputs_with_rows(example)
    features = [f for f in jagged_features(example) if any(n.startswith(f) for n in names)]
    resized = {*names, *(feature + part for feature in features for part in (VALUES, WEIGHTS))}
    return resize_rows(example, rows, example.keys() - resized)


def record_cases(
    subject: str, run: Callable[[Arrays], Arrays], example: Arrays, *, resizes: bool
) -> list[Case]:
    """Score the example, and it at other batch sizes, to catch a size that a trace has fixed."""
    outputs = run(example)
    for name, again in run(example).items():
        if not np.allclose(again, outputs[name], rtol=1e-3, atol=1e-5, equal_nan=True):
            raise HotrowError(
                f"{subject}: {name} differs between two calls with the same inputs, so the model "
                "draws random numbers or keeps state, and no bundle could give its scores"
            )
    cases = [(example, outputs)]
    for rows in (2 * inputs_with_rows(example)[1] + 3, 1) if resizes else ():
        inputs = with_rows(example, rows)
        with contextlib.suppress(HotrowError):  # The model itself may refuse that size.
            cases.append((inputs, run(inputs)))
    return cases
