"""A table that was found in a graph, and the source of its keys and rows."""

import functools
import math
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs
from numpy.typing import NDArray

from hotrow.bundle.table_files import (
    HOT_KEYS_FILE,
    LOG_FILE,
    chunk_slices,
    count_rows,
    map_table,
    write_table_chunks,
)
from hotrow.graph_surgery.analysis.vocabulary import EncodedIndices, Vocabulary
from hotrow.hps_config.config import Storage
from hotrow.plugin.updates.stored_table import StoredTable

STORAGE_OF_TYPE: dict[str, Storage] = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}
# A table's default is a single number. Where a vocabulary gives unknown ids a learned row, the
# default is this marker, which the graph replaces with that row. Every precision holds it exactly.
UNKNOWN_MARK = -32768.0


@dataclass(frozen=True)
class Use:
    """One Gather from a table."""

    scope: gs.Graph
    gather: gs.Node
    indices: gs.Tensor
    encoded: EncodedIndices | None = None


@dataclass
class FoundTable:
    name: str
    weights: gs.Constant
    uses: list[Use]
    default_value: float = 0.0
    vocabulary: Vocabulary | None = None
    folder: Path | None = None
    """The key/vector folder that holds the rows, if `weights` is only a stub."""
    notes: list[str] = field(default_factory=list)
    """What `convert` tells the user about this table."""

    @property
    def width(self) -> int:
        return math.prod(self.weights.shape[1:])

    @functools.cached_property
    def _updated_table(self) -> StoredTable | None:
        """If the folder has an update log, this is the table with those updates applied."""
        if self.folder and (self.folder / LOG_FILE).exists():
            return StoredTable.open(self.folder, self.width)
        return None

    @property
    def rows(self) -> int:
        if self._updated_table:
            return len(self._updated_table.keys)
        if self.folder:
            return count_rows(self.folder, self.width)
        return len(self.vocabulary.keys) if self.vocabulary else int(self.weights.shape[0])

    @property
    def storage(self) -> Storage:
        """The narrowest storage format that holds the rows exactly."""
        return "fp32" if self.folder else STORAGE_OF_TYPE[str(self.weights.dtype)]

    @functools.cached_property
    def first_keys(self) -> NDArray[np.int64]:
        """The keys of the first chunk, which are enough to make up inputs from."""
        return next(self.chunks())[0]

    def write(self, folder: Path) -> None:
        write_table_chunks(folder, self.chunks())
        if self.folder and (self.folder / HOT_KEYS_FILE).is_file():
            shutil.copyfile(self.folder / HOT_KEYS_FILE, folder / HOT_KEYS_FILE)

    def chunks(self) -> Iterator[tuple[NDArray[np.int64], NDArray[Any]]]:
        """Yield keys and their rows. Without a folder or a vocabulary, keys are row numbers."""
        if self._updated_table:
            yield from self._updated_table.chunks()
            return
        parts = chunk_slices(self.rows, self.width)
        if self.folder:
            keys, vectors = map_table(self.folder, self.width)
            for part in parts:
                yield keys[part], vectors[part]
        elif self.vocabulary:
            for part in parts:
                yield self.vocabulary.keys[part], self.weights.values[self.vocabulary.rows[part]]
        else:
            for part in parts:
                yield np.arange(part.start, part.stop), self.weights.values[part]
