"""Criteo's click logs: an optional label, 13 numbers and 26 ids a row; empty means missing."""

import itertools
import math

from hotrow.features.readers.names import Header
from hotrow.features.readers.numbers import MISSING_WORDS, looks_like_a_number, read_number

DENSE_COLUMNS = [f"I{n}" for n in range(1, 14)]
ID_COLUMNS = [f"C{n}" for n in range(1, 27)]
_FEATURES = DENSE_COLUMNS + ID_COLUMNS
_LONGEST_TITLE = 3


def has_criteo_columns(header: Header) -> bool:
    """Most of them is enough, so that a missing one is reported rather than trained without."""
    return all(2 * sum(n in header for n in ns) > len(ns) for ns in (DENSE_COLUMNS, ID_COLUMNS))


def _is_numeric(cell: str) -> bool:
    return cell.isdecimal() or cell.lower() in MISSING_WORDS or looks_like_a_number(cell)


def _is_label(cell: str) -> bool:
    try:
        return math.isnan(value := read_number(cell, None)) or value in (0, 1)
    except ValueError:
        return False


def headerless_columns(rows: list[list[str]], width: int) -> tuple[int, list[str]] | None:
    """The first data row and the columns' names, if `rows` are Criteo's with no header.

    Beside the features, a row of `width` cells may have an id, a label and a last separator.
    """
    if not 0 <= (spare := width - len(_FEATURES)) <= 3:
        return None
    full = [row for row in rows if len(row) == width]
    # Names where the numbers belong are a header.
    if any(sum(not _is_numeric(cell) for cell in row[2:13]) > 8 for row in rows[:30]):
        return None

    def misfits(leading: int) -> float:
        if spare - leading > 1 or any(any(row[leading + len(_FEATURES) :]) for row in full):
            return math.inf
        return sum(not _is_numeric(c) for row in full for c in row[leading:][: len(DENSE_COLUMNS)])

    leading = min(range(min(spare, 2), -1, -1), key=misfits)
    if misfits(leading) == math.inf:
        return None
    names = ["Id", "label"][2 - leading :]
    if leading == 1 and 2 * sum(_is_label(row[0]) for row in full) < len(full):
        names = ["Id"]
    titles = itertools.takewhile(
        lambda row: sum(map(bool, row)) <= _LONGEST_TITLE and not _is_numeric(row[0]), rows[:-1]
    )
    return len(list(titles)), [*names, *_FEATURES, *[""] * (spare - leading)]
