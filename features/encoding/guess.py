"""Guesses what a column is for, from its name and some of its cells."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa

from hotrow.common.errors import HotrowError
from hotrow.features.encoding.bags import split_bags
from hotrow.features.readers.cells import as_strings
from hotrow.features.readers.names import canonical_name, declared_type
from hotrow.features.readers.numbers import MISSING_WORDS, DecimalMark, read_number

Role = Literal["id", "number", "bag", "ignore"]
IDENTIFIES_ROWS = "it identifies each row"
ANY_SEPARATOR = "|;, "

_ID_NAME = re.compile(
    r"(^|_)(IDS?|UU?ID|GUID|KEY|CODE|ZIP|SKU|HASH|TYPE|CAT(EGORY)?|AD|CAMPAIGN)$"
    r"|(USER|ITEM|MOVIE|PRODUCT|CUSTOMER|SESSION|REQUEST)(ID)?$"
)
_QUANTITY_NAME = re.compile(
    r"(^|_)(COUNT|CNT|NUM|N|TOTAL|SUM|AVG|MEAN|AMOUNT|AMN?T|QUANTITY|QTY|PRICE|COST|AGE|SCORE"
    r"|DURATION|LENGTH|DISTANCE|DAYS|SECONDS|MS|CLICKS|VIEWS|VISITS)(_|$)"
)
_TIME_NAME = re.compile(r"(^|_)(TIME(STAMP)?|TS|DATE(TIME)?|AT)(_M?S)?$")
_DATE = re.compile(r"\d{4}[-/]\d\d[-/]\d\d|\d\d?[-/.]\d\d?[-/.]\d{4}")
_CODE = re.compile(r"0\d+|-?\d{16,}")
_NUMBER_WITH_A_UNIT = re.compile(r"-?[$€£¥₹] ?-?\d[\d.,]*|-?\d[\d.,]*( ?[$€£¥₹%]| [^\W\d]{1,4})")
_EARLIEST_STAMP = 1e7
_FEW_VALUES = 16
_SHORTEST_GUESSED_BAG, _LONGEST_GUESSED_BAG = 4, 64


@dataclass(frozen=True)
class Guess:
    role: Role
    why: str = ""


def count_cells(text: pa.Array) -> Counter[str]:
    """Count how often each value occurs, ignoring missing ones."""
    cells = Counter(cell.strip() for cell in text.to_pylist())
    return Counter({cell: n for cell, n in cells.items() if cell.lower() not in MISSING_WORDS})


def _items(cells: Counter[str], separators: str) -> tuple[list[str], int]:
    """Return the items of the distinct cells, and the largest number of items in one cell."""
    slots = split_bags(pa.array(list(cells), pa.string()), separators, _LONGEST_GUESSED_BAG)
    used = slots.ends > slots.starts
    return as_strings(slots.binary(used)).to_pylist(), int(used.sum(axis=1).max(initial=0))


def _is_listed(cells: Counter[str]) -> bool:
    return bool(cells) and all(cell[0] + cell[-1] == "[]" for cell in cells)


def bag_separators(cells: Counter[str]) -> str:
    if _is_listed(cells):
        # Accept every usual separator, so that the same lists read alike when they come joined.
        inside = "".join(_items(cells, "|")[0])
        return "".join(s for s in ANY_SEPARATOR if s not in inside) or "|"
    holding = {s: sum(s in cell for cell in cells) for s in ANY_SEPARATOR}
    # Spaces also occur inside items and after commas, so they count only where little else does.
    holding[" "] = (holding[" "] + 2) // 3
    commonest = max(holding, key=holding.__getitem__)
    return commonest if holding[commonest] else ANY_SEPARATOR


def bag_length(cells: Counter[str], separators: str) -> int:
    """Round the longest bag up to a power of two, which leaves room for longer ones."""
    longest = max(_items(cells, separators)[1], _SHORTEST_GUESSED_BAG)
    return 1 << (longest - 1).bit_length()


def _is_bag(cells: Counter[str]) -> bool:
    """A bag's items recur in other cells, unlike the words of a name such as New York."""
    if _is_listed(cells):
        return True
    separators = bag_separators(cells)
    if len(separators) > 1 or 10 * sum(separators in cell for cell in cells) < len(cells):
        return False
    items = _items(cells, separators)[0]
    if separators == "|" or all(re.search(r"\d$", item) for item in items):
        return True
    return len(set(items)) < len(cells) or (len(items) > 4 * len(cells) > 2 * cells.total())


def _numbers(cells: Counter[str], mark: DecimalMark) -> Counter[float] | None:
    """Count the values if nearly all cells are numbers. The few others are then bad rows."""
    values = Counter[float]()
    allowed = cells.total() // 50
    if cells.total() >= 20:
        allowed += 1
    for cell, count in cells.items():
        if _CODE.fullmatch(cell) or cell.lower() in ("true", "false", "yes", "no"):
            return None
        try:
            values[read_number(cell, mark or ("," if re.search(r",\d*$", cell) else "."))] += count
        except ValueError:
            allowed -= count
            if allowed < 0:
                return None
    return values


def _is_quantity(values: Counter[float]) -> bool:
    """Neighbouring amounts are about as common as each other, and neighbouring codes are not."""
    if len(values) <= _FEW_VALUES:
        return False
    if 3 * len(values) > values.total():
        return True
    ordered, counts = np.array(sorted(values.items())).T
    low, high = np.searchsorted(np.cumsum(counts), np.array([0.1, 0.75]) * counts.sum())
    if 2 * (high - low) < ordered[high] - ordered[low]:
        return False
    # The test is whether the log-counts of neighbouring values have a correlation above 0.5.
    level = np.log(counts) - np.log(counts).mean()
    return bool(2 * level[1:] @ level[:-1] > level @ level + 1e-9)


def _check_has_no_units(name: str, cells: Counter[str]) -> None:
    """Amounts such as $12.50 would otherwise pass for ids, and their sizes would be lost."""
    if len(cells) > _FEW_VALUES and all(_NUMBER_WITH_A_UNIT.fullmatch(cell) for cell in cells):
        raise HotrowError(
            f"column {name} has numbers with a unit, such as {next(iter(cells))!r}; remove the "
            'unit, or give the column the role "id" or "ignore" in a --schema file'
        )


def guess_role(name: str, cells: Counter[str], mark: DecimalMark) -> Guess:
    words = canonical_name(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name))
    declared = declared_type(name)
    if not cells:
        return Guess("ignore", "it is empty")
    if declared in ("token", "token_seq"):
        return Guess("id" if declared == "token" else "bag")
    values = _numbers(cells, mark)
    is_timestamp = values and min(values) > _EARLIEST_STAMP and _TIME_NAME.search(words)
    if is_timestamp or all(_DATE.match(cell) for cell in cells):
        return Guess("ignore", "it is a time; --time splits the rows by one")
    named_id = _ID_NAME.search(words)
    if not named_id:
        _check_has_no_units(name, cells)
    if values is None and _is_bag(cells):
        return Guess("bag")
    fractional = values and not all(value.is_integer() for value in values)
    if values and not named_id and (declared or fractional or _QUANTITY_NAME.search(words)):
        return Guess("number")
    is_row_number = values and max(values) - min(values) < 2 * len(values)
    if len(cells) == cells.total() > _FEW_VALUES and (values is None or named_id or is_row_number):
        return Guess("ignore", IDENTIFIES_ROWS)
    return Guess("number" if values and not named_id and _is_quantity(values) else "id")
