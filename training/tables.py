"""The embedding rows. They stay in host memory, and a step touches only the rows of its batch."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from hotrow.bundle.table_files import chunk_slices
from hotrow.features.readers.cells import compiled
from hotrow.training.settings import Settings
from hotrow.training.vocabulary import ABSENT_ROW, FIRST_ROW, Vocabulary

Floats = NDArray[np.float32]
Integers = NDArray[np.int64]

_INITIAL_SPREAD = 0.02
# Adagrad's starting sum of squares, against gradients summed over a batch. A rare id thereby moves
# in proportion to its evidence, rather than by a full step on first sight.
_INITIAL_SQUARES = 0.5
# Against the loss summed over an epoch, so their pull fades as an id's evidence grows.
_VECTOR_L2, _WEIGHT_L2 = 30.0, 8.0
# How many ids' worth of belief there is that a column needs just the usual penalty.
_PRIOR_IDS = 8.0


@compiled
def _adagrad(
    values: Floats,
    squares: Floats,
    rows: Integers,
    gradients: Floats,
    pulls: Floats,
    parts: NDArray[np.float64],
) -> None:
    """`parts` has the first column, end, rate and L2 penalty of each part of a row.

    A row pays `pulls` of that penalty each time it occurs, which adds up to all of it in an epoch.
    """
    order, total, first = np.argsort(rows, kind="mergesort"), np.empty_like(values[0]), 0
    while first < len(order):
        row, end = rows[order[first]], first
        total[:] = 0
        while end < len(order) and rows[order[end]] == row:
            for column in range(len(total)):
                total[column] += gradients[order[end], column]
            end += 1
        for part in range(len(parts) if row >= FIRST_ROW else 0):
            low, high, energy = int(parts[part, 0]), int(parts[part, 1]), 0.0
            for column in range(low, high):
                energy += total[column] ** 2
            squares[row, part] += energy / (high - low)
            step = parts[part, 2] / np.sqrt(squares[row, part])
            # Dividing, rather than adding the penalty's gradient, cannot overshoot zero.
            shrink = 1 / (1 + step * parts[part, 3] * pulls[order[first]] * (end - first))
            for column in range(low, high):
                values[row, column] = (values[row, column] - step * total[column]) * shrink
        first = end


@dataclass(frozen=True)
class Tables:
    settings: Settings
    counts: Floats
    """How often each row occurs."""
    spaces: Integers
    """The number of each key slot's key space: its column, or the one whose ids it shares."""
    values: Floats
    """A row is an id's vector and then, with a linear term, its weight."""
    squares: Floats
    owners: NDArray[np.int32]
    """Each row's key space, known once the row has been trained."""
    strictness: Floats
    """For each key space, a factor on the penalties."""
    fallback_rows: Integers
    """For each key slot, the row that its absent keys find while training."""

    @classmethod
    def start(
        cls,
        settings: Settings,
        vocabulary: Vocabulary,
        spaces: Integers,
        absences: Integers | None = None,
    ) -> Self:
        """Given how often each slot's key is absent, each key space gets one more row for those."""
        counts, fallback_rows = vocabulary.counts, np.full(len(spaces), ABSENT_ROW)
        random = np.random.default_rng([settings.seed, 0])
        unseen = np.flatnonzero(counts == 0)
        if absences is not None:
            counts, fallback_rows = (
                np.r_[counts, np.bincount(spaces, absences)],
                len(counts) + spaces,
            )
        values = random.standard_normal((len(counts), settings.row_width), np.float32)
        values *= _INITIAL_SPREAD
        values[unseen] = values[vocabulary.end :] = values[:, settings.width :] = 0
        return cls(
            settings,
            counts.clip(1).astype(np.float32),
            spaces,
            values,
            np.full((len(counts), 1 + settings.linear_term), _INITIAL_SQUARES, np.float32),
            np.full(len(counts), -1, np.int32),
            np.ones(spaces.max() + 1, np.float32),
            fallback_rows,
        )

    def fold_fallbacks(self) -> Floats:
        """Make each row a difference from its key space's fallback, as serving needs.

        Absent keys then find zeros. Returns what they found before, for each slot.
        """
        found: Floats = self.values[self.fallback_rows]
        by_space = np.zeros((len(self.strictness) + 1, self.values.shape[1]), np.float32)
        by_space[self.spaces] = found
        self.owners[:FIRST_ROW] = -1
        for part in chunk_slices(*self.values.shape):
            self.values[part] -= by_space[self.owners[part]]
        self.fallback_rows[:] = ABSENT_ROW
        return found

    def update(self, rows: Integers, gradients: Floats, pace: float) -> None:
        """`rows` is [batch, slots], `gradients` has a row for each, and `pace` scales the rates."""
        settings, width = self.settings, self.settings.width
        # Every column's weight moves the same logit, so more columns must each move it less.
        linear_rate = settings.linear_learning_rate / np.sqrt(len(self.strictness))
        parts = np.array(
            [
                [0, width, settings.table_learning_rate * pace, _VECTOR_L2],
                [width, width + 1, linear_rate * pace, _WEIGHT_L2],
            ]
        )
        self.owners[rows] = self.spaces
        pulls = self.strictness[self.spaces] * settings.regularisation / self.counts[rows]
        flat = gradients.reshape(rows.size, -1)
        used = parts[: 1 + settings.linear_term]
        _adagrad(self.values, self.squares, rows.ravel(), flat, pulls.ravel(), used)

    def adapt_strictness(self, click_rate: float) -> None:
        """Tighten the penalties of columns that have told little, and ease those of the others.

        This is MacKay's evidence update, on the linear weights: a column's penalty should be the
        number of its weights that the data have settled, over the sum of their squares.
        """
        if not self.settings.linear_term:
            return
        trained = np.flatnonzero(self.owners[FIRST_ROW:] >= 0) + FIRST_ROW
        owners, spaces = self.owners[trained], len(self.strictness)
        evidence = self.counts[trained] * click_rate * (1 - click_rate)
        penalty = self.strictness[owners] * self.settings.regularisation * _WEIGHT_L2
        settled = np.bincount(owners, evidence / (evidence + penalty), spaces)
        energy = np.bincount(owners, self.values[trained, -1] ** 2, spaces)
        self.strictness[:] = (settled + _PRIOR_IDS) / (energy * _WEIGHT_L2 + _PRIOR_IDS)
