"""Gathers the reader's batches into blocks.

With every core encoding, each NumPy or Arrow call must queue for the GIL. The later stages make
the same calls for a large block as for a small one, and its requests go out full.
"""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hotrow.bundle.signature import Arrays, join_batches
from hotrow.features.encoding.batches import Batch
from hotrow.features.readers.bad_rows import BadRow


@dataclass(frozen=True)
class Block:
    batches: list[Batch]

    def inputs(self) -> Arrays:
        return join_batches([batch.inputs for batch in self.batches])

    def good(self) -> NDArray[np.bool_] | None:
        """None where every row is."""
        return np.concatenate([batch.good for batch in self.batches]) if self.bad else None

    def kept(self) -> dict[str, pa.Array]:
        return {
            name: pa.concat_arrays([batch.kept[name] for batch in self.batches])
            for name in self.batches[0].kept
        }

    def labels(self) -> NDArray[Any]:
        """Of the good rows, with NaN for those whose file has no labels."""
        return np.concatenate(
            [
                np.full(len(b.good) - len(b.bad), np.nan, np.float32)
                if b.labels is None
                else b.labels
                for b in self.batches
            ]
        )

    @cached_property
    def bad(self) -> list[BadRow]:
        return list(itertools.chain.from_iterable(batch.bad for batch in self.batches))


def gather(batches: Iterable[Batch], size: int) -> Iterator[Block]:
    gathered, rows = [], 0
    for batch in batches:
        gathered.append(batch)
        if (rows := rows + len(batch.good)) >= size:
            yield Block(gathered)
            gathered, rows = [], 0
    if gathered:
        yield Block(gathered)
