"""Writes scores as Parquet.

A Parquet file cannot be appended to, so it could not be resumed. The partial file therefore holds
one Arrow stream for each block, and becomes Parquet once it is complete.
"""

from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as parquet

from hotrow.common.atomic import replacing_file
from hotrow.features.readers.typed import id_text, in_one_type


def is_parquet(out: Path) -> bool:
    return out.suffix.lower() in (".parquet", ".pq")


def as_stream(table: pa.Table) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


def _tables(partial: Path) -> Iterator[pa.Table]:
    with pa.OSFile(str(partial)) as file:
        while file.tell() < file.size():
            yield pa.ipc.open_stream(file).read_all()


def _common_schema(partial: Path) -> pa.Schema:
    """A kept column may have another type in each of a log's files."""
    schemas = list(dict.fromkeys(table.schema for table in _tables(partial)))
    return pa.schema(
        (name, in_one_type([pa.array([], schema.types[i]) for schema in schemas])[0].type)
        for i, name in enumerate(schemas[0].names)
    )


def write_parquet(partial: Path, out: Path) -> None:
    schema = _common_schema(partial)
    with replacing_file(out) as draft, parquet.ParquetWriter(draft, schema) as writer:
        for table in _tables(partial):
            columns = [
                column if column.type == wanted else id_text(column).cast(wanted)
                for column, wanted in zip(table.columns, schema.types, strict=True)
            ]
            writer.write_table(pa.table(columns, schema=schema))
