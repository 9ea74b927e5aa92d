"""Reads a Parquet file a few thousand rows at a time, whatever the size of its row groups."""

import functools
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as parquet

from hotrow.common.errors import HotrowError
from hotrow.features.readers.names import Header
from hotrow.features.readers.rows import Chunk, TypedRows
from hotrow.features.readers.typed import as_array

SIGNATURE = b"PAR1"
_CHUNK_ROWS = 16384


class ParquetFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        with self._opened() as file:
            self.header = Header(path, file.schema_arrow.names)

    @contextmanager
    def _opened(self) -> Iterator[parquet.ParquetFile]:
        try:
            with parquet.ParquetFile(self.path, buffer_size=1 << 18, pre_buffer=False) as file:
                yield file
        except (OSError, pa.ArrowException) as error:
            raise HotrowError(f"{self.path}: cannot read as Parquet: {error}") from None

    def _load(self, batch: pa.RecordBatch, first_row: int) -> TypedRows:
        def fetch(column: int) -> pa.Array:
            name = self.header.names[column]
            if (count := self.header.names.count(name)) > 1:
                raise HotrowError(f"{self.path}: found {count} columns named {name!r}, expected 1")
            return as_array(batch[name])

        return TypedRows(self.header, batch.num_rows, fetch, first_row)

    def chunks(self, columns: Collection[int], scale: int = 1) -> Iterator[Chunk]:
        """Only `columns` are read."""
        names = [self.header.names[column] for column in columns]
        size, rows = self.path.stat().st_size, 0
        with self._opened() as file:
            for batch in file.iter_batches(_CHUNK_ROWS * scale, columns=names):
                load = functools.partial(self._load, batch, rows + 1)
                rows += batch.num_rows
                yield Chunk(load, size * rows // file.metadata.num_rows)
