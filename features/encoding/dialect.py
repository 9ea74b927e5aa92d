"""Detects from a file's first rows how its numbers and ids are written."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

from hotrow.features.readers.ids import ROUNDED_ID
from hotrow.features.readers.numbers import DecimalMark, decimal_mark
from hotrow.features.readers.prices import CURRENCY, currencies_of, split_price
from hotrow.features.readers.rows import Rows
from hotrow.features.readers.typed import is_numeric

_NUMBERS_TRIED = 2000
_FEWEST_HEX_DIGITS = 6


@dataclass(frozen=True)
class FileDialect:
    marks: dict[int, DecimalMark] = field(default_factory=lambda: defaultdict(lambda: "."))
    """Each column's decimal mark. A joined file may use another than the log does."""
    hex_widths: dict[int, int] = field(default_factory=dict)
    """In a file that a spreadsheet has damaged, the length of each column's hexadecimal ids.

    A shorter id there has lost its leading zeros. In any other file it is just a short id.
    """
    currencies: dict[int, str] = field(default_factory=dict)
    """The currency of each column of numbers that has one."""


def _matching(text: pa.Array, pattern: str) -> pa.Array:
    return text.filter(pc.match_substring_regex(text, pattern))


def mark_of(rows: Rows, numbers: Sequence[int]) -> DecimalMark:
    """Detect the decimal mark from columns of numbers. A point or comma in an id says nothing."""
    marked = []
    for column in numbers:
        if not is_numeric(rows.array(column)):
            found = _matching(rows.strings(column), "[.,]").unique()
            marked += found[: _NUMBERS_TRIED // len(numbers) + 1].to_pylist()
    return decimal_mark(split_price(text)[0] for text in marked)


def currency_of_each(rows: Rows, numbers: Sequence[int]) -> dict[int, str]:
    currencies = {}
    for column in numbers:
        if not is_numeric(rows.array(column)):
            priced = _matching(rows.strings(column), CURRENCY)[:_NUMBERS_TRIED]
            if found := currencies_of(priced.to_pylist()):
                currencies[column] = found[0]
    return currencies


def hex_widths_of(rows: Rows, ids: Sequence[int]) -> dict[int, int]:
    """If a spreadsheet has rounded any id, return the width of each column of hexadecimal ids."""
    columns = {column: rows.strings(column).unique() for column in ids}
    if not any(len(_matching(text, f"^{ROUNDED_ID.pattern}$")) for text in columns.values()):
        return {}
    widths = {}
    for column, text in columns.items():
        lengths = pc.binary_length(_matching(text, "^[0-9a-f]*[a-f][0-9a-f]*$")).unique()
        if len(lengths) == 1 and (width := lengths[0].as_py()) >= _FEWEST_HEX_DIGITS:
            widths[column] = width
    return widths
