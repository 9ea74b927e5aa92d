"""Pretrained embeddings, such as a text model's, that the model reads and never trains."""

from pathlib import Path

import numpy as np

from hotrow.common.errors import HotrowError
from hotrow.features.encoding.encoder import Encoding
from hotrow.features.encoding.keys import fold_to_int32
from hotrow.features.readers.names import Header
from hotrow.plugin.updates.stored_table import StoredTable
from hotrow.training.settings import FrozenFeature
from hotrow.training.tables import Floats
from hotrow.training.vocabulary import FIRST_ROW, Group, Keys, Vocabulary, table_suffix


def describe_frozen(column: str, folder: Path, encoding: Encoding) -> FrozenFeature:
    """Read the whole table, so that a bad one is refused before training starts."""
    slot = Header("--frozen: among the columns of single ids", encoding.id_columns).position(column)
    table = StoredTable.open(folder)
    squares = sum(np.square(rows, dtype=float).sum() for _, rows in table.chunks())
    length = float(np.sqrt(squares / max(len(table.keys), 1)))
    if not 0 < length < np.inf:
        raise HotrowError(
            f"{folder}: the vectors must be finite and not all zero, but their norm is {length}"
        )
    return FrozenFeature(
        f"frozen-{table_suffix(encoding.id_columns[slot], slot)}", slot, table.width, length
    )


class FrozenTable:
    def __init__(self, feature: FrozenFeature, folder: Path, encoding: Encoding) -> None:
        self.feature = feature
        table = StoredTable.open(folder, feature.width)
        self.keys, self.vectors = np.array(table.keys), table.rows(slice(None))
        if encoding.key_type == "int32" and (self.keys != self.keys.astype(np.int32)).any():
            self.keys = fold_to_int32(self.keys).astype(np.int64)
        self._index = Vocabulary([Group(feature.table, [], self.keys, np.empty(0, np.int64))])

    def look_up(self, keys: Keys) -> Floats:
        """Return the vectors for some records' `keys`. An id that the table lacks gets zeros."""
        rows = self._index.find(0, keys[:, self.feature.slot]) - FIRST_ROW
        found: Floats = self.vectors[rows.clip(0)]
        found[rows < 0] = 0
        return found
