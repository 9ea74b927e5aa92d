"""Recognises Criteo's layout, in which a row has an optional label, 13 numbers and 26 ids."""

import itertools
import math

from hotrow.features.readers.names import Header
from hotrow.features.readers.numbers import MISSING_WORDS, looks_like_a_number, read_number

DENSE_COLUMNS = [f"I{n}" for n in range(1, 14)]
ID_COLUMNS = [f"C{n}" for n in range(1, 27)]
_FEATURES = DENSE_COLUMNS + ID_COLUMNS
_MOST_TITLE_CELLS = 3


def has_criteo_columns(header: Header) -> bool:
    """A majority of the columns is enough, so that a missing one is reported and not ignored."""
    for names in (DENSE_COLUMNS, ID_COLUMNS):
        if sum(name in header for name in names) <= len(names) / 2:
            return False
    return True


def _is_numeric(cell: str) -> bool:
    return cell.isdecimal() or cell.lower() in MISSING_WORDS or looks_like_a_number(cell)


def _is_label(cell: str) -> bool:
    try:
        value = read_number(cell, None)
    except ValueError:
        return False
    return math.isnan(value) or value in (0, 1)


def _is_title(row: list[str]) -> bool:
    return sum(map(bool, row)) <= _MOST_TITLE_CELLS and not _is_numeric(row[0])


def headerless_columns(rows: list[list[str]], width: int) -> tuple[int, list[str]] | None:
    """If `rows` are Criteo's with no header, return the first data row and the columns' names.

    Besides the features, a row of `width` cells may have an id, a label and a trailing separator.
    """
    spare = width - len(_FEATURES)
    if not 0 <= spare <= 3:
        return None
    full = [row for row in rows if len(row) == width]
    # A row that has names where the numbers belong is a header.
    if any(sum(not _is_numeric(cell) for cell in row[2:13]) > 8 for row in rows[:30]):
        return None

    def misfits(leading: int) -> float:
        """Count the non-numbers in the dense columns, if `leading` columns come before them."""
        if spare - leading > 1 or any(any(row[leading + len(_FEATURES) :]) for row in full):
            return math.inf
        return sum(not _is_numeric(c) for row in full for c in row[leading:][: len(DENSE_COLUMNS)])

    leading = min(range(min(spare, 2), -1, -1), key=misfits)
    if misfits(leading) == math.inf:
        return None
    names = ["Id", "label"][2 - leading :]
    if leading == 1 and 2 * sum(_is_label(row[0]) for row in full) < len(full):
        names = ["Id"]
    names += _FEATURES
    if spare > leading:
        names.append("")
    return len(list(itertools.takewhile(_is_title, rows[:-1]))), names
