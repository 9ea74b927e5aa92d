"""Gathers the reader's batches into blocks.

While every core is encoding, each NumPy or Arrow call waits for the GIL. A large block needs no
more such calls than a small one, and it fills the requests that it is split into.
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
from hotrow.features.readers.typed import in_one_type


@dataclass(frozen=True)
class Block:
    batches: list[Batch]

    def inputs(self) -> Arrays:
        return join_batches([batch.inputs for batch in self.batches])

    def good(self) -> NDArray[np.bool_] | None:
        """Return a mask of the readable rows, or None if all of them are."""
        return np.concatenate([batch.good for batch in self.batches]) if self.bad else None

    def kept(self) -> dict[str, pa.Array]:
        return {
            name: pa.concat_arrays(in_one_type([batch.kept[name] for batch in self.batches]))
            for name in self.batches[0].kept
        }

    def labels(self) -> NDArray[Any]:
        """Return the readable rows' labels, with NaN for those whose file has none."""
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
        rows += len(batch.good)
        if rows >= size:
            yield Block(gathered)
            gathered, rows = [], 0
    if gathered:
        yield Block(gathered)
