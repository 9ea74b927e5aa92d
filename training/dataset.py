"""A click log in memory, encoded and split in file order."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from hotrow.common.errors import HotrowError
from hotrow.common.progress import progress
from hotrow.features.criteo import DENSE_COLUMNS, ID_COLUMNS, read_rows
from hotrow.features.encoding import KEY_INPUT, Encoding, KeyType
from hotrow.hps_config.signature import Arrays, join_batches

_TEST_PERCENT = 20
_FEWEST_ROWS = 50


@dataclass(frozen=True)
class Examples:
    inputs: Arrays
    labels: NDArray[np.float32]

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: slice) -> "Examples":
        return Examples({name: a[rows] for name, a in self.inputs.items()}, self.labels[rows])


@dataclass(frozen=True)
class Dataset:
    encoding: Encoding
    train: Examples
    test: Examples
    """The last rows. Nothing that shapes the model may look at them."""

    @classmethod
    def read(cls, path: Path, key_type: KeyType = "int64") -> Self:
        with progress(f"read {path.name}") as report:
            blocks = list(read_rows(path, report))
        if blocks and blocks[0].labels is None:
            raise HotrowError(f"{path}: found no label column, expected one to train on")
        label_blocks = [block.labels for block in blocks if block.labels is not None]
        if (count := sum(map(len, label_blocks))) < _FEWEST_ROWS:
            raise HotrowError(f"{path}: found {count} rows, expected at least {_FEWEST_ROWS}")
        train_end = count - count * _TEST_PERCENT // 100
        numbers = {
            column: np.concatenate([block.numbers[column] for block in blocks])[:train_end]
            for column in DENSE_COLUMNS
        }
        encoding = Encoding.fit(ID_COLUMNS, numbers, key_type)
        rows = Examples(
            join_batches([encoding.encode(b) for b in blocks]), np.concatenate(label_blocks)
        )
        if np.ptp(rows.labels[:train_end]) == 0:
            raise HotrowError(
                f"{path}: found only label {rows.labels[0]:.0f} in the {train_end} training rows, "
                "expected both 0 and 1"
            )
        return cls(encoding, rows[:train_end], rows[train_end:])


class Vocabulary:
    """The keys that get a row, commonest first, so that a cache can start from the leading rows."""

    def __init__(self, examples: Examples, min_count: int) -> None:
        keys, counts = np.unique(examples.inputs[KEY_INPUT], return_counts=True)
        self._sorted, counts = keys[counts >= min_count], counts[counts >= min_count]
        if len(counts) == 0:
            raise HotrowError(
                f"found no id {min_count} times in the training rows; lower --min-count"
            )
        commonest_first = np.argsort(-counts, kind="stable")
        self.keys: NDArray[Any] = self._sorted[commonest_first]
        self._row_of_sorted = np.argsort(commonest_first)

    def __len__(self) -> int:
        return len(self.keys)

    def rows_of(self, keys: NDArray[Any]) -> NDArray[np.int64]:
        """Row numbers, with `len(self)` for a key that has no row."""
        position = np.searchsorted(self._sorted, keys).clip(max=len(self) - 1)
        return np.where(self._sorted[position] == keys, self._row_of_sorted[position], len(self))
