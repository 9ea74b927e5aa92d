"""Gives ids the keys that training and scoring use, in 64 or 32 bits."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hotrow.common.errors import HotrowError
from hotrow.features.readers.cells import Cells
from hotrow.features.readers.ids import column_seed, read_keys
from hotrow.features.readers.names import canonical_name
from hotrow.features.readers.typed import id_text


def missing_key(space: str) -> int:
    """Return the key of a missing id, which is hashed as the empty string."""
    return int(np.uint64(column_seed(space)).view(np.int64))


def keys_of(column: str, ids: pa.Array) -> NDArray[np.int64]:
    """Return the keys that training gives these ids, which may be strings or numbers."""
    keys, problems = read_keys(Cells.of([id_text(ids)]), [canonical_name(column)], ".")
    if problems:
        row, _ = first = min(problems)
        raise HotrowError(f"row {row + 1}, column {column}: {problems[first]}")
    return keys[:, 0]


def fold_to_int32(keys: NDArray[np.int64]) -> NDArray[np.int32]:
    """XOR each key's two halves. Collisions become likely at around 100,000 distinct ids."""
    return (keys ^ (keys >> 32)).astype(np.int32)
