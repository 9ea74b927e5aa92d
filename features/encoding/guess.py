"""Guesses what a column is for, from its name and some of its cells."""

import itertools
import re
from collections import Counter
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa

from hotrow.common.errors import HotrowError
from hotrow.features.encoding.bags import split_bags
from hotrow.features.encoding.schema import LONGEST_BAG
from hotrow.features.readers.cells import as_strings
from hotrow.features.readers.names import canonical_name, declared_type
from hotrow.features.readers.numbers import (
    AMBIGUOUS_NUMBER,
    MISSING_WORDS,
    TRUTH_WORDS,
    DecimalMark,
    read_number,
)
from hotrow.features.readers.prices import currencies_of, split_price
from hotrow.features.readers.times import SERIAL_DAYS, looks_like_a_date

Role = Literal["id", "number", "bag", "vector", "ignore"]
IDENTIFIES_ROWS = "it identifies each row"
ANY_SEPARATOR = "|;,^ "

_ID_NAME = re.compile(
    r"(^|_)(IDS?|UU?ID|GUID|KEY|CODE|ZIP|SKU|HASH|TYPE|CAT(EGORY)?|AD|CAMPAIGN)$"
    r"|(USER|ITEM|MOVIE|PRODUCT|CUSTOMER|SESSION|REQUEST)(ID)?$"
)
# Logs number these things, and the numbers may be as distinct as amounts are.
_CODE_NAME = re.compile(
    r"(^|_)(BRAND|CATE|GENRE|SELLER|VENDOR|MERCHANT|SHOP|STORE|MAKER|MANUFACTURER|MODEL|AUTHOR"
    r"|ARTIST|ALBUM|PUBLISHER|ADVERTISER|CREATIVE|PLACEMENT|CHANNEL|SITE|APP|DEVICE|OS|IP|TAG"
    r"|CITY|PROVINCE|STATE|REGION|COUNTRY|POSTCODE|ZIPCODE|OCCUPATION|SEGMENT|GROUP|CLASS|PID)_?\d*$"
)
_QUANTITY_NAME = re.compile(
    r"(^|_)(COUNT|CNT|NUM|N|TOTAL|SUM|AVG|MEAN|AMOUNT|AMN?T|QUANTITY|QTY|PRICE|COST|AGE|SCORE"
    r"|DURATION|LENGTH|DISTANCE|DAYS|SECONDS|MS|CLICKS|VIEWS|VISITS)(_|$)"
)
_TIME_NAME = re.compile(r"(^|_)(TIME(STAMP)?|TS|DATE(TIME)?|AT)(_M?S)?$")
_DAY_NAME = re.compile(r"(^|_)(DAY|DT|CREATED|UPDATED)$")
_CODE = re.compile(r"0\d+|-?\d{16,}")
_NUMBER_WITH_A_UNIT = re.compile(r"-?\d[\d.,]*( ?%| [^\W\d]{1,4})")
_EARLIEST_STAMP = 1e7
_FEW_VALUES = 16
_VECTORS_TRIED = 200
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


def vector_length(name: str, cells: Counter[str], separators: str) -> int:
    """Return the number of items that nearly all cells have. The few others are then bad rows."""
    some = pa.array(itertools.islice(cells, _VECTORS_TRIED), pa.string())
    slots = split_bags(some, separators, LONGEST_BAG + 1)
    lengths = Counter(
        length for length in (slots.ends > slots.starts).sum(axis=1).tolist() if length
    )
    length, count = max(lengths.items(), key=lambda pair: pair[1], default=(0, 0))
    if not 0 < length <= LONGEST_BAG or count < 0.95 * lengths.total():
        raise HotrowError(
            f"column {name} has lists of {min(lengths, default=0)} to {max(lengths, default=0)} "
            f"numbers, but vectors need one length of at most {LONGEST_BAG:,}; give the column "
            'the role "ignore" in a --schema file, or "bag" if its items are ids'
        )
    return length


def _lists_fractions(cells: Counter[str]) -> bool:
    some = Counter(itertools.islice(cells, _VECTORS_TRIED))
    items, most = _items(some, bag_separators(some))
    if most < 2 and not _is_listed(some):
        return False
    values = _numbers(count_cells(pa.array(items, pa.string())), ".")
    return bool(values) and not all(value.is_integer() for value in values or ())


def _is_bag(cells: Counter[str]) -> bool:
    """A bag's items recur in other cells, unlike the words of a name such as New York."""
    if _is_listed(cells):
        return True
    separators = bag_separators(cells)
    if len(separators) > 1 or 10 * sum(separators in cell for cell in cells) < len(cells):
        return False
    items = _items(cells, separators)[0]
    if separators in ("|", "^") or all(re.search(r"\d$", item) for item in items):
        return True
    return len(set(items)) < len(cells) or (len(items) > 4 * len(cells) > 2 * cells.total())


def _numbers(cells: Counter[str], mark: DecimalMark) -> Counter[float] | None:
    """Count the values if nearly all cells are numbers. The few others are then bad rows."""
    values = Counter[float]()
    allowed = cells.total() // 50
    if cells.total() >= 20:
        allowed += 1
    for cell, count in cells.items():
        if _CODE.fullmatch(cell) or cell.lower() in TRUTH_WORDS:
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
    """Amounts such as 12 kg would otherwise pass for ids, and their sizes would be lost."""
    if len(cells) > _FEW_VALUES and all(_NUMBER_WITH_A_UNIT.fullmatch(cell) for cell in cells):
        raise HotrowError(
            f"column {name} has numbers with a unit, such as {next(iter(cells))!r}; remove the "
            'unit, or give the column the role "id" or "ignore" in a --schema file'
        )


def _are_prices(name: str, cells: Counter[str], mark: DecimalMark) -> bool:
    if not (currencies := currencies_of(cells)):
        return False
    amounts = Counter[str]()
    for cell, count in cells.items():
        amounts[split_price(cell)[0]] += count
    if not _numbers(amounts, mark):
        return False
    if len(currencies) > 1:
        raise HotrowError(
            f"column {name} has amounts in {' and '.join(currencies[:3])}; convert them to one "
            'currency, or give the column the role "id" or "ignore" in a --schema file'
        )
    return True


def _is_time(words: str, cells: Counter[str], values: Counter[float] | None) -> bool:
    if not values:
        return all(map(looks_like_a_date, cells))
    if SERIAL_DAYS[0] <= min(values) and max(values) < SERIAL_DAYS[1]:
        return bool(_TIME_NAME.search(words) or _DAY_NAME.search(words))
    return min(values) > _EARLIEST_STAMP and bool(_TIME_NAME.search(words))


def guess_role(name: str, cells: Counter[str], mark: DecimalMark) -> Guess:
    words = canonical_name(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name))
    declared = declared_type(name)
    if not cells:
        return Guess("ignore", "it is empty")
    if declared in ("token", "token_seq"):
        return Guess("id" if declared == "token" else "bag")
    values = _numbers(cells, mark)
    if _is_time(words, cells, values):
        return Guess("ignore", "it is a time; --time splits the rows by one")
    named_id = _ID_NAME.search(words)
    if not named_id and values is None:
        if _are_prices(name, cells, mark):
            return Guess("number")
        _check_has_no_units(name, cells)
    if values is None and _lists_fractions(cells):
        return Guess("vector")
    if values is None and _is_bag(cells):
        return Guess("bag")
    fractional = values and not all(value.is_integer() for value in values)
    # The mark in a code such as 123,456 separates its thousands.
    is_code = _CODE_NAME.search(words) and (
        not fractional or all(c.isdecimal() or AMBIGUOUS_NUMBER.fullmatch(c) for c in cells)
    )
    if values and is_code and not declared and not _QUANTITY_NAME.search(words):
        return Guess("id")
    if values and not named_id and (declared or fractional or _QUANTITY_NAME.search(words)):
        return Guess("number")
    is_row_number = values and max(values) - min(values) < 2 * len(values)
    if len(cells) == cells.total() > _FEW_VALUES and (values is None or named_id or is_row_number):
        return Guess("ignore", IDENTIFIES_ROWS)
    return Guess("number" if values and not named_id and _is_quantity(values) else "id")
