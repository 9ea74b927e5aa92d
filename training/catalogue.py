"""The item side of a ranking model: its columns, and the catalogue that the bundle keeps."""

import itertools
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as parquet

from hotrow.bundle.signature import Arrays
from hotrow.common.errors import HotrowError
from hotrow.features.encoding.catalogue import encode_items
from hotrow.features.encoding.encoder import Encoding
from hotrow.features.encoding.roles import ColumnOverride, SchemaOverrides
from hotrow.features.readers.files import open_file
from hotrow.features.readers.log import Log
from hotrow.features.readers.names import Header, canonical_name


def with_id_role(choices: SchemaOverrides, log: Log, candidate: str) -> SchemaOverrides:
    """The candidate is an id whatever its values look like, unless the schema says otherwise."""
    position = Header(f"--candidate: {log.path}", log.columns).position(candidate)
    name = next((n for n in choices.columns if log.header.position(n) == position), candidate)
    choice = choices.columns.get(name, ColumnOverride())
    if choice.role or choice.describes_a_bag:
        return choices
    columns = choices.columns | {name: choice.model_copy(update={"role": "id"})}
    return choices.model_copy(update={"columns": columns})


def _item_files(log: Log, candidate: str) -> tuple[list[Path], set[int]]:
    """Find the files joined on the candidate or on a column of one such, and their columns."""
    files, columns = [], {log.header.position(candidate)}
    for path in log.joins:
        key, *added = open_file(path, log.read_options).header.names
        if log.header.position(key) in columns:
            files.append(path)
            columns |= {log.header.position(name) for name in added if name in log.header}
    return files, columns


def with_sides(encoding: Encoding, log: Log, candidate: str) -> Encoding:
    position = log.header.position(candidate)
    name = next((n for n in encoding.id_columns if log.header.position(n) == position), None)
    if name is None:
        raise HotrowError(
            f"--candidate: found {candidate}, expected one of the model's columns of single ids: "
            f"{', '.join(encoding.id_columns)}"
        )
    _, joined = _item_files(log, candidate)
    columns = [n for n in encoding.feature_names if n != name and log.header.position(n) in joined]
    if encoding.candidate not in (None, name):
        raise HotrowError(
            f"--candidate cannot be {canonical_name(candidate)}, as the model ranks "
            f"{encoding.candidate}"
        )
    if encoding.candidate and columns != encoding.item_columns:
        raise HotrowError(
            f"--from: that model's catalogue has {', '.join(encoding.item_columns) or 'nothing'}, "
            f"but --join adds {', '.join(columns) or 'nothing'} to {name}"
        )
    return encoding.model_copy(update={"candidate": name, "item_columns": columns})


def _as_table(inputs: Arrays) -> pa.Table:
    return pa.table(
        {
            name: pa.FixedSizeListArray.from_arrays(a.ravel(), a.shape[1]) if a.ndim > 1 else a
            for name, a in inputs.items()
        }
    )


def write_catalogue(log: Log, encoding: Encoding, path: Path) -> None:
    """Write the item side's inputs for each row of the first file joined on the candidate."""
    first, *others = _item_files(log, encoding.candidate or "")[0]
    tables = map(_as_table, encode_items(Log.open(first, log.read_options, others), encoding))
    head = next(tables)
    with parquet.ParquetWriter(path, head.schema) as writer:
        for table in itertools.chain([head], tables):
            writer.write_table(table)
