"""Parses rows that are in memory: an Arrow table, a DataFrame, or a dict of columns."""

from collections.abc import Iterator
from typing import Any

from hotrow.common.errors import HotrowError
from hotrow.features.encoding.dialect import FileDialect
from hotrow.features.encoding.parser import Parsed, Parser
from hotrow.features.encoding.schema import Schema
from hotrow.features.readers.names import Header
from hotrow.features.readers.rows import TypedRows
from hotrow.features.readers.typed import as_array

_SLICE_ROWS = 1 << 16


def parse_table(schema: Schema, table: Any) -> Iterator[Parsed]:
    """Yield at least one batch, even for no rows. Numbers in text must use a decimal point."""
    names = list(table.column_names if hasattr(table, "column_names") else table.keys())
    header = Header("the rows", [str(name) for name in names])
    parser, columns = Parser(schema, header, label=False), {}
    for column in parser.columns:
        values = table[names[column]]
        if isinstance(values, str | bytes) or not hasattr(values, "__len__"):
            raise HotrowError(f"column {names[column]}: found one value, expected one for each row")
        columns[column] = as_array(values)
    lengths = {len(values) for values in columns.values()}
    if len(lengths) > 1:
        raise HotrowError(f"the columns must be equally long, but have lengths {sorted(lengths)}")
    count = lengths.pop()
    for first in range(0, max(count, 1), _SLICE_ROWS):
        part = {column: values.slice(first, _SLICE_ROWS) for column, values in columns.items()}
        rows = TypedRows(header, min(count - first, _SLICE_ROWS), part.__getitem__, first + 1)
        parsed, _, bad = parser.parse(rows, FileDialect(currencies=parser.currencies(rows)))
        if bad:
            raise HotrowError(str(bad[0]))
        yield parsed
