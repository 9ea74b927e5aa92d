"""Parses numbers and labels.

A compiled loop reads the plain numbers, and leaves every other spelling to Python.
"""

import math
import re
import unicodedata
from collections.abc import Callable, Iterable
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from hotrow.common.jit import compiled
from hotrow.features.readers.cells import Bytes, Cells, Offsets, Problems, trim

DecimalMark = Literal[".", ","] | None
"""A file's decimal mark, or None if it is unknown."""

MISSING_WORDS = frozenset(
    ["", "na", "n/a", "nan", "null", "none", "nil", "\\n", "#n/a", "<na>", "(null)", "-", "?"]
)
TRUTH_WORDS = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}
AMBIGUOUS_NUMBER = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}", re.ASCII)
"""Matches a number such as 2.382, whose mark may be a decimal or a thousands separator."""
_NAME_THE_MARK = "pass --decimal point or --decimal comma to name the file's decimal mark"

_PLUS, _COMMA, _MINUS, _POINT, _ZERO, _NINE, _E = b"+,-.09e"
_POWERS_OF_TEN = 10.0 ** np.arange(23)
_MOST_DIGITS = 10**17


def _spelled_with(mark: str, thousands: str) -> re.Pattern[str]:
    # Indian grouping has pairs before the last three digits.
    grouped = rf"[1-9]\d{{0,2}}(?:[{thousands} ']\d{{2,3}})*[{thousands} ']\d{{3}}"
    return re.compile(
        rf"[+-]?(?:(?:{grouped}|\d+)(?:[{mark}]\d*)?|[{mark}]\d+)(?:e[+-]?\d+)?", re.ASCII
    )


_SPELLINGS = {".": _spelled_with(".", ","), ",": _spelled_with(",", ".")}


def _tidy(text: str) -> str:
    plain = unicodedata.normalize("NFKC", text).strip().lower()
    return plain.replace("\N{MINUS SIGN}", "-").replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")


def _readings(text: str) -> dict[str, float]:
    """Return the text's value under each decimal mark with which it is a valid number."""
    return {
        mark: float(re.sub(rf"[^\de+\-{mark}]", "", text).replace(",", "."))
        for mark, spelling in _SPELLINGS.items()
        if spelling.fullmatch(text)
    }


def looks_like_a_number(text: str) -> bool:
    return bool(_readings(_tidy(text)))


def decimal_mark(texts: Iterable[str]) -> DecimalMark:
    """Detect the decimal mark. The result is None if the numbers are ambiguous or disagree."""
    needed: set[str] = set()
    for text in texts:
        readings = _readings(_tidy(text))
        if len(readings) == 1:
            needed.update(readings)
    if len(needed) != 1:
        return None
    return "." if "." in needed else ","


def read_number(text: str, mark: DecimalMark) -> float:
    """Return NaN for a missing value, and raise ValueError for a wrong or ambiguous one."""
    text = _tidy(text)
    if text in MISSING_WORDS:
        return math.nan
    if text in TRUTH_WORDS:
        return TRUTH_WORDS[text]
    if not (readings := _readings(text)):
        raise ValueError("expected a number")
    if mark is None and len(set(readings.values())) > 1:
        raise ValueError(f"which may be {readings['.']:g} or {readings[',']:g}; {_NAME_THE_MARK}")
    if mark is not None and mark not in readings:
        raise ValueError(f"expected a number with {mark!r} as its decimal mark, like the others")
    value = readings[mark] if mark else next(iter(readings.values()))
    if math.isinf(value):
        raise ValueError("expected a finite number")
    return value


@compiled
def _plain_number(data: Bytes, at: int, end: int, mark: int) -> float:
    """Parse digits with an optional sign, decimal mark and exponent, or else return infinity.

    `mark` is 0 if the file's decimal mark is unknown.
    """
    sign = 1.0
    if data[at] == _MINUS:
        sign = -1.0
        at += 1
    first = at
    digits = power = 0
    marked = -1  # The position of the decimal mark, once it has been seen.
    while at < end:
        byte = data[at]
        if _ZERO <= byte <= _NINE:
            if digits < _MOST_DIGITS:
                digits = digits * 10 + (byte - _ZERO)
                if marked >= 0:
                    power -= 1
            elif marked < 0:
                power += 1
        elif marked < 0 and (byte == mark or (mark == 0 and byte in (_POINT, _COMMA))):
            marked = at
        else:
            break
        at += 1
    has_no_digits = at - first == (1 if marked >= 0 else 0)
    is_ambiguous = mark == 0 and at == end == marked + 4 and first < marked <= first + 3
    if has_no_digits or is_ambiguous:
        return np.inf
    if at < end:  # The rest must be an exponent such as e+03 or E-12.
        if end - at != 4 or data[at] | 32 != _E or data[at + 1] not in (_PLUS, _MINUS):
            return np.inf
        if not (_ZERO <= data[at + 2] <= _NINE and _ZERO <= data[at + 3] <= _NINE):
            return np.inf
        exponent = (data[at + 2] - _ZERO) * 10 + data[at + 3] - _ZERO
        power += exponent if data[at + 1] == _PLUS else -exponent
    if abs(power) >= len(_POWERS_OF_TEN):
        return np.inf
    scale: float = _POWERS_OF_TEN[abs(power)]
    return sign * (digits * scale if power >= 0 else digits / scale)


@compiled
def _plain_numbers(data: Bytes, starts: Offsets, ends: Offsets, mark: int) -> NDArray[np.float64]:
    values = np.empty(starts.shape, np.float64)
    for row in range(starts.shape[0]):
        for column in range(starts.shape[1]):
            start, end = trim(data, starts[row, column], ends[row, column])
            values[row, column] = _plain_number(data, start, end, mark) if start < end else np.nan
    return values


def read_numbers(
    cells: Cells, mark: DecimalMark, read: Callable[[str, DecimalMark], float] = read_number
) -> tuple[NDArray[np.float64], Problems]:
    """Parse cells, giving NaN where missing or wrong. `read` takes those that are not plain."""
    values = _plain_numbers(cells.data, cells.starts, cells.ends, ord(mark or "\0"))
    unusual = np.isinf(values)
    if not unusual.any():
        return values, {}
    results, which, problems = cells.parse_distinct(unusual, lambda text: read(text, mark))
    values[unusual] = np.array(results, np.float64)[which]
    return values, problems
