"""Detects a text file's separator, title rows and header from its first lines."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from hotrow.common.errors import HotrowError
from hotrow.features.readers.cells import NOT_UTF8, as_strings
from hotrow.features.readers.criteo import headerless_columns
from hotrow.features.readers.delimited import split
from hotrow.features.readers.numbers import MISSING_WORDS, TRUTH_WORDS, looks_like_a_number

_SEPARATORS = "\t,;|\x01"
_SAMPLE_LINES, _MOST_TITLE_ROWS = 200, 30
_ROWS_COMPARED = 30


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


def _is_value(cell: str) -> bool:
    return cell.lower() in TRUTH_WORDS or looks_like_a_number(cell)


def _columns_of_numbers(row: list[str], below: list[list[str]]) -> list[int]:
    """List the columns that have nearly only numbers in the rows below `row`."""
    alike = [other for other in below if len(other) >= len(row)][:_ROWS_COMPARED]
    columns = []
    for column in range(len(row)):
        cells = [other[column] for other in alike if other[column].lower() not in MISSING_WORDS]
        if cells and sum(map(_is_value, cells)) >= 0.9 * len(cells):
            columns.append(column)
    return columns


def _heads_numbers(row: list[str], below: list[list[str]]) -> bool:
    """Tell whether a row that has numbers is a header all the same.

    Its cells must all differ, and have a word above a column of numbers or be pandas's 0, 1, 2.
    """
    names = row[:-1] if not row[-1] else row
    if (
        len(set(names)) < len(names)
        or not all(names[1:])
        or not any(map(looks_like_a_number, names))
    ):
        return False
    if len(names) > 2 and names == [str(n) for n in range(len(names))]:
        return row not in below
    words = [c for c, n in enumerate(names) if not _is_value(n) and n.lower() not in MISSING_WORDS]
    return bool(words and set(words) & set(_columns_of_numbers(names, below)))


def _continues_numbers(row: list[str], below: list[list[str]]) -> bool:
    """Tell whether every column of numbers has a number in `row` too, and one that recurs there."""
    columns = _columns_of_numbers(row, below)
    recurs = any(row[c] == other[c] != "" for c in columns for other in below if len(other) > c)
    return recurs and all(_is_value(row[c]) or row[c].lower() in MISSING_WORDS for c in columns)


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
    numbered = {
        n for n in candidates if fields[n] >= width - 1 and _heads_numbers(rows[n], rows[n + 1 :])
    }

    def name_counts(n: int) -> tuple[int, int]:
        """Numbers count as names in a row that heads numbers, but words settle a tie."""
        words = _name_count(rows[n])
        return max(words, sum(map(bool, rows[n])) if n in numbered else 0), words

    header = max(candidates or [0], key=name_counts)
    names, below = rows[header], rows[header + 1 :]
    place = f"{path}: line {records.lines[header] + 1}"
    if any("\N{REPLACEMENT CHARACTER}" in name for name in names):
        raise HotrowError(f"{place}: the header has text {NOT_UTF8}")
    if header not in numbered and _is_data(names, below):
        raise HotrowError(
            f"{place}: found {len(names)} fields that look like data, expected a header, or "
            "Criteo's 40 fields (a label, 13 numbers, 26 ids) or 39 without the label; the header "
            "is missing, or needs a name that is not a number above a column of numbers"
        )
    # A separator may end every line but the header's, or only the header's.
    if width == len(names) + 1 and not any(row[-1] for row in below if len(row) == width):
        names = [*names, ""]
    elif not names[-1] and _commonest_width([len(row) for row in below]) == len(names) - 1:
        names = names[:-1]
    return Layout(separator, names, int(records.spans[header, 1]) + 1)


def _is_data(names: list[str], below: list[list[str]]) -> bool:
    """A header's names are seldom numbers, and seldom recur in their own columns."""
    if 2 * _name_count(names) <= sum(map(bool, names)) or _continues_numbers(names, below):
        return True
    others = [row for row in below if row != names and len(row) == len(names)]
    repeated = sum(bool(n) and any(row[i] == n for row in others) for i, n in enumerate(names))
    return 2 * repeated > len(names)
