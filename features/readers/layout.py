"""Detects a text file's separator, title rows and header from its first lines."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from hotrow.common.errors import HotrowError
from hotrow.features.readers.cells import NOT_UTF8, as_strings
from hotrow.features.readers.criteo import headerless_columns
from hotrow.features.readers.delimited import split
from hotrow.features.readers.numbers import looks_like_a_number

_SEPARATORS = "\t,;|\x01"
_SAMPLE_LINES, _MOST_TITLE_ROWS = 200, 30


@dataclass(frozen=True)
class Layout:
    separator: str
    names: list[str]
    data_start: int
    """The number of bytes that the title and the header take."""


def _commonest_width(fields: list[int]) -> int:
    """Return the row width that covers the most cells, so that a short table outvotes its title."""
    rows = Counter(fields)
    return max(rows, key=lambda width: width * rows[width], default=0)


def _likeliest_separator(sample: bytes) -> str:
    def evenness(separator: str) -> tuple[bool, int, int]:
        """A separator is likelier if it cuts most rows into one number of fields."""
        fields = split(sample, separator, 1).fields.tolist()
        width = _commonest_width(fields)
        even = fields.count(width)
        return width > 1 and even * width * 2 > sum(fields), even, width

    if declared := re.match(rb'"?sep=([ -~\t])"?\r?\n', sample):
        return declared[1].decode()
    return max(_SEPARATORS, key=evenness)


def _name_count(row: list[str]) -> int:
    """Count the distinct cells that could be column names."""
    names = {cell for cell in row if cell and not looks_like_a_number(cell)}
    has_pandas_index = row[0] == "" and all(row[1:])  # pandas gives its index no name.
    return len(names) + 1 if has_pandas_index else len(names)


def detect_layout(path: Path, head: bytes, separator: str | None) -> Layout:
    """`head` is the start of the file in UTF-8, up to the end of a line."""
    sample = b"\n".join(head.split(b"\n", _SAMPLE_LINES)[:_SAMPLE_LINES]) + b"\n"
    separator = separator or _likeliest_separator(sample)
    fields = split(sample, separator, 1).fields.tolist()
    if not fields:
        raise HotrowError(f"{path}: found no rows")
    records, width = split(sample, separator, max(fields)), _commonest_width(fields)
    rows = [
        [cell.strip() for cell in as_strings(records.cells.binary((n, slice(count)))).to_pylist()]
        for n, count in enumerate(fields)
    ]

    if criteo := headerless_columns(rows, width):
        first, names = criteo
        return Layout(separator, names, int(records.spans[first, 0]))

    candidates = [n for n, count in enumerate(fields[:_MOST_TITLE_ROWS]) if count <= width + 1]
    header = max(candidates or [0], key=lambda n: _name_count(rows[n]))
    names, below = rows[header], rows[header + 1 :]
    place = f"{path}: line {records.lines[header] + 1}"
    if any("\N{REPLACEMENT CHARACTER}" in name for name in names):
        raise HotrowError(f"{place}: the header has text {NOT_UTF8}")
    if 2 * _name_count(names) <= sum(map(bool, names)) or _is_data(names, below):
        raise HotrowError(
            f"{place}: found {len(names)} fields that look like data, expected a header, or "
            "Criteo's 40 fields (a label, 13 numbers, 26 ids) or 39 without the label"
        )
    # A separator may end every line but the header's, or only the header's.
    if width == len(names) + 1 and not any(row[-1] for row in below if len(row) == width):
        names = [*names, ""]
    elif not names[-1] and _commonest_width([len(row) for row in below]) == len(names) - 1:
        names = names[:-1]
    return Layout(separator, names, int(records.spans[header, 1]) + 1)


def _is_data(names: list[str], below: list[list[str]]) -> bool:
    """Tell whether most of `names` recur in their own columns, as a real header's do not."""
    others = [row for row in below if row != names and len(row) == len(names)]
    repeated = sum(bool(n) and any(row[i] == n for row in others) for i, n in enumerate(names))
    return 2 * repeated > len(names)
