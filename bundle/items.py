"""How a bundle keeps its items' features in a table of float32 rows, without rounding any.

The columns are grouped by type into blocks. A value that float32 cannot hold is cut into several
limbs, and a block has the first limb of all its values, then the second, and so on. The last number
in a row is 1. The table's default is 0, so an unknown item has only zeros, that last one included.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from hotrow.bundle.signature import Arrays, TensorSpec
from hotrow.common.document import Document

ITEM_TABLE = "hotrow_items"
"""plugin/core/config/config.cpp keeps the table of this name in FP32, whatever hps.json says."""
ITEM_FOUND = "item_found"
"""The output that says, for each candidate, whether the catalogue has it."""
LIMB_BASE = 2**22
_LIMBS = {"int32": 2, "int64": 3, "float64": 3}


def _split(values: NDArray[Any], count: int) -> list[NDArray[Any]]:
    """Integers become digits, of which the first is signed. Floats become terms of a sum."""
    limbs: list[NDArray[Any]] = []
    for _ in range(count - 1):
        if values.dtype.kind == "f":
            limbs.append(values.astype(np.float32))
            values = values - limbs[-1]
        else:
            values, digit = np.divmod(values, LIMB_BASE)
            limbs.append(digit)
    return [values, *reversed(limbs)]


def _join(limbs: list[NDArray[np.float32]], dtype: np.dtype[Any]) -> NDArray[Any]:
    values = limbs[0].astype(dtype)
    for limb in limbs[1:]:
        values = (values if dtype.kind == "f" else values * LIMB_BASE) + limb.astype(dtype)
    return values


@dataclass(frozen=True)
class Block:
    """The columns of one type, which lie side by side in a row from `start` on."""

    columns: list[TensorSpec]
    start: int

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.columns[0].numpy_dtype

    @property
    def size(self) -> int:
        return sum(math.prod(column.shape) for column in self.columns)

    @property
    def limbs(self) -> list[slice]:
        """The range of a row that holds each limb of the block's values."""
        starts = (self.start + n * self.size for n in range(_LIMBS.get(self.dtype.name, 1)))
        return [slice(start, start + self.size) for start in starts]

    def places(self) -> Iterator[tuple[TensorSpec, slice]]:
        """Yield each column with its range of the block's values."""
        start = 0
        for column in self.columns:
            yield column, slice(start, start := start + math.prod(column.shape))


class Items(Document):
    key: str
    """The input that holds the candidates' ids, which are the table's keys."""
    columns: Annotated[list[TensorSpec], Field(min_length=1)]
    """The source model's inputs that the table replaces. Each shape is that of one item's value."""

    @property
    def blocks(self) -> list[Block]:
        blocks: list[Block] = []
        for dtype in dict.fromkeys(column.dtype for column in self.columns):
            start = blocks[-1].limbs[-1].stop if blocks else 0
            blocks.append(Block([c for c in self.columns if c.dtype == dtype], start))
        return blocks

    @property
    def width(self) -> int:
        return 1 + sum(block.size * len(block.limbs) for block in self.blocks)

    def encode(self, items: Arrays) -> NDArray[np.float32]:
        """`items` has each column, in the column's type, with an entry for each item."""
        count = len(items[self.columns[0].name])
        rows = np.ones((count, self.width), np.float32)
        for block in self.blocks:
            parts = [items[c.name].reshape(count, math.prod(c.shape)) for c in block.columns]
            limbs = _split(np.concatenate(parts, axis=1), len(block.limbs))
            for place, limb in zip(block.limbs, limbs, strict=True):
                rows[:, place] = limb
        return rows

    def decode(self, rows: NDArray[np.float32]) -> Arrays:
        """Return the columns of `rows`, which may have any leading axes."""
        columns = {}
        for block in self.blocks:
            values = _join([rows[..., place] for place in block.limbs], block.dtype)
            for column, place in block.places():
                columns[column.name] = values[..., place].reshape(*rows.shape[:-1], *column.shape)
        return columns


def candidate_axes(key_shape: list[int]) -> int:
    """Count the key's axes that index candidates. Ids of shape [N, 1] have one, like [N]."""
    return max((axis + 1 for axis, size in enumerate(key_shape) if size != 1), default=1)
