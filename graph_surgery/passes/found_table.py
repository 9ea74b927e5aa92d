"""A table that was found in a graph, and the source of its keys and rows."""

import functools
import math
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx_graphsurgeon as gs
from numpy.typing import NDArray

from hotrow.bundle.narrow_rows import RowFormat, TableRows, encode_rows, part_of
from hotrow.bundle.table_files import (
    HOT_KEYS_FILE,
    LOG_FILE,
    chunk_slices,
    copy_table,
    count_rows,
    file_format,
    map_table,
    write_table_chunks,
)
from hotrow.common.errors import HotrowError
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
    chosen_storage: Storage | None = None
    chosen_offset: int | None = None
    is_linked: bool = False
    """Whether `folder` is another bundle's. Its files are shared, and its log is copied later."""

    @property
    def width(self) -> int:
        return math.prod(self.weights.shape[1:])

    @functools.cached_property
    def _updated_table(self) -> StoredTable | None:
        """If the folder has an update log, this is the table with those updates applied."""
        if self.folder and not self.is_linked and (self.folder / LOG_FILE).exists():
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
    def negative_offset(self) -> int:
        """Only row numbers count from the end. Elsewhere a negative key is a key like any other."""
        if self.chosen_offset is not None:
            return self.chosen_offset
        return 0 if self.folder or self.vocabulary else self.rows

    @property
    def _source_storage(self) -> Storage:
        if self.folder:
            return file_format(self.folder, self.width).storage
        return STORAGE_OF_TYPE[str(self.weights.dtype)]

    @property
    def storage(self) -> Storage:
        """Unless the user has chosen one, this is the source's own, which holds it exactly."""
        return self.chosen_storage or self._source_storage

    @property
    def is_rounded(self) -> bool:
        return not RowFormat(self.storage, self.width).holds_exactly(self._source_storage)

    @functools.cached_property
    def first_keys(self) -> NDArray[np.int64]:
        """The keys of the first chunk, which are enough to make up inputs from."""
        return next(self._chunks())[0]

    def source_rows(self, positions: NDArray[np.int64]) -> NDArray[np.float32]:
        """The source's own values for these rows of the table's files."""
        rows = self._rows_at(positions.ravel())[:]
        return np.asarray(rows, np.float32).reshape(*positions.shape, self.width)

    def write(self, folder: Path) -> None:
        if self.folder and not self._updated_table and self.storage == self._source_storage:
            copy_table(self.folder, folder, self.is_linked)
        else:
            try:
                write_table_chunks(folder, self._checked_chunks(), storage=self.storage)
            except HotrowError as error:
                raise HotrowError(f"table {self.name}: {error}") from None
        if self.folder and (self.folder / HOT_KEYS_FILE).is_file():
            shutil.copyfile(self.folder / HOT_KEYS_FILE, folder / HOT_KEYS_FILE)

    def _checked_chunks(self) -> Iterator[tuple[NDArray[np.int64], TableRows]]:
        for keys, rows in self._chunks():
            yield keys, rows
            if self.default_value == UNKNOWN_MARK and self.is_rounded:
                marked = (encode_rows(rows, self.storage)[:] == UNKNOWN_MARK).any(axis=1)
                if marked.any():
                    raise HotrowError(
                        f"key {keys[marked.argmax()]}: {self.storage} rounds a value to "
                        f"{UNKNOWN_MARK:.0f}, which marks an absent key; choose another storage"
                    )

    def _rows_at(self, positions: slice | NDArray[np.int64]) -> TableRows:
        if self._updated_table:
            return self._updated_table.encoded_rows(positions)
        if self.folder:
            return part_of(map_table(self.folder, self.width)[1], positions)
        rows = self.weights.values[
            self.vocabulary.rows[positions] if self.vocabulary else positions
        ]
        return np.reshape(rows, (-1, self.width))

    def _chunks(self) -> Iterator[tuple[NDArray[np.int64], TableRows]]:
        """Yield keys and their rows. Without a folder or a vocabulary, keys are row numbers."""
        for part in chunk_slices(self.rows, self.width):
            if self._updated_table:
                keys = self._updated_table.keys[part]
            elif self.folder:
                keys = map_table(self.folder, self.width)[0][part]
            elif self.vocabulary:
                keys = self.vocabulary.keys[part]
            else:
                keys = np.arange(part.start, part.stop)
            yield keys, self._rows_at(part)
