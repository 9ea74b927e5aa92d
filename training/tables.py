"""The embedding rows. They stay in host memory, and a step touches only the rows of its batch."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from hotrow.bundle.table_files import chunk_slices
from hotrow.common.jit import compiled
from hotrow.training.settings import Settings
from hotrow.training.vocabulary import ABSENT_ROW, FIRST_ROW, Vocabulary

Floats = NDArray[np.float32]
Integers = NDArray[np.int64]

_INITIAL_SPREAD = 0.02
# Adagrad's initial accumulator, for gradients that are summed over a batch. It is large, so that a
# rare id moves in proportion to its gradient and does not take a full step when first seen.
_INITIAL_SQUARES = 0.5
# These weigh against the loss summed over an epoch, so they matter less for a frequent id.
_VECTOR_L2, _WEIGHT_L2 = 30.0, 8.0
# The strength, in pseudo-counts of ids, of the prior that a column needs the default penalty.
_PRIOR_IDS = 8.0


@compiled
def _adagrad(
    values: Floats,
    squares: Floats,
    rows: Integers,
    gradients: Floats,
    penalty_shares: Floats,
    parts: NDArray[np.float64],
) -> None:
    """Apply row-wise Adagrad with a proximal L2 step.

    `parts` has the first column, the end, the learning rate and the L2 penalty of each part of a
    row. Each occurrence of a row applies its share of the penalty, so an epoch applies all of it.
    """
    order, total, first = np.argsort(rows, kind="mergesort"), np.empty_like(values[0]), 0
    while first < len(order):
        row, end = rows[order[first]], first
        total[:] = 0
        while end < len(order) and rows[order[end]] == row:
            for column in range(len(total)):
                total[column] += gradients[order[end], column]
            end += 1
        trained_parts = len(parts) if row >= FIRST_ROW else 0  # The reserved rows stay zero.
        for part in range(trained_parts):
            low, high, squared = int(parts[part, 0]), int(parts[part, 1]), 0.0
            for column in range(low, high):
                squared += total[column] ** 2
            squares[row, part] += squared / (high - low)
            step = parts[part, 2] / np.sqrt(squares[row, part])
            # Dividing, rather than adding the penalty's gradient, cannot overshoot zero.
            shrink = 1 / (1 + step * parts[part, 3] * penalty_shares[order[first]] * (end - first))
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
    """Adagrad's accumulators: one for each row's vector, and one for its weight."""
    row_spaces: NDArray[np.int32]
    """Each row's key space, or -1 if this run has not trained the row."""
    penalty_factors: Floats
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
        """Initialise the rows at random.

        `absences` counts each slot's keys that have no row. If it is given, each key space gets one
        more row, its fallback, which those keys share.
        """
        counts, fallback_rows = vocabulary.counts, np.full(len(spaces), ABSENT_ROW)
        random = np.random.default_rng([settings.seed, 0])
        unseen = np.flatnonzero(counts == 0)
        if absences is not None:
            fallback_rows = len(counts) + spaces
            counts = np.concatenate([counts, np.bincount(spaces, absences)])
        values = random.standard_normal((len(counts), settings.row_width), np.float32)
        values *= _INITIAL_SPREAD
        # Rows that never occur, fallback rows and linear weights all start at zero.
        values[unseen] = 0
        values[vocabulary.end :] = 0
        values[:, settings.width :] = 0
        return cls(
            settings,
            counts.clip(1).astype(np.float32),
            spaces,
            values,
            np.full((len(counts), 2 if settings.linear_term else 1), _INITIAL_SQUARES, np.float32),
            np.full(len(counts), -1, np.int32),
            np.ones(spaces.max() + 1, np.float32),
            fallback_rows,
        )

    def fold_fallbacks(self) -> Floats:
        """Make each row a difference from its key space's fallback, as serving needs.

        Absent keys then find zeros. Returns what they found before, for each slot.
        """
        found: Floats = self.values[self.fallback_rows]
        # The extra last row stays zero. Untrained rows, whose key space is -1, read that one.
        by_space = np.zeros((len(self.penalty_factors) + 1, self.values.shape[1]), np.float32)
        by_space[self.spaces] = found
        self.row_spaces[:FIRST_ROW] = -1
        for part in chunk_slices(*self.values.shape):
            self.values[part] -= by_space[self.row_spaces[part]]
        self.fallback_rows[:] = ABSENT_ROW
        return found

    def update(self, rows: Integers, gradients: Floats, rate_factor: float) -> None:
        """Do one step. `rows` is [batch, slots], and `gradients` has a row for each of those."""
        settings, width = self.settings, self.settings.width
        # Every column's weight moves the same logit, so more columns must each move it less.
        linear_rate = settings.linear_learning_rate / np.sqrt(len(self.penalty_factors))
        parts = np.array(
            [
                [0, width, settings.table_learning_rate * rate_factor, _VECTOR_L2],
                [width, width + 1, linear_rate * rate_factor, _WEIGHT_L2],
            ]
        )
        self.row_spaces[rows] = self.spaces
        penalty_shares = (
            self.penalty_factors[self.spaces] * settings.regularisation / self.counts[rows]
        )
        flat = gradients.reshape(rows.size, -1)
        used = parts if settings.linear_term else parts[:1]
        _adagrad(self.values, self.squares, rows.ravel(), flat, penalty_shares.ravel(), used)

    def adapt_penalties(self, click_rate: float) -> None:
        """Raise the L2 penalties of uninformative columns, and lower those of the others.

        This is MacKay's evidence update, on the linear weights: a column's penalty should be the
        number of its well-determined weights, divided by the sum of their squares.
        """
        if not self.settings.linear_term:
            return
        trained = np.flatnonzero(self.row_spaces[FIRST_ROW:] >= 0) + FIRST_ROW
        row_spaces, spaces = self.row_spaces[trained], len(self.penalty_factors)
        evidence = self.counts[trained] * click_rate * (1 - click_rate)
        penalty = self.penalty_factors[row_spaces] * self.settings.regularisation * _WEIGHT_L2
        determined = np.bincount(row_spaces, evidence / (evidence + penalty), spaces)
        squared = np.bincount(row_spaces, self.values[trained, -1] ** 2, spaces)
        self.penalty_factors[:] = (determined + _PRIOR_IDS) / (squared * _WEIGHT_L2 + _PRIOR_IDS)
