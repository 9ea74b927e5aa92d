"""Numbers, labels and times, however a file spells them."""

import math
import re
import unicodedata
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from hotrow.features.readers.cells import Bytes, Cells, Offsets, Problems, compiled, trim

Mark = Literal[".", ","] | None
"""A file's decimal mark, or None where nothing shows it."""

MISSING_WORDS = frozenset(
    ["", "na", "n/a", "nan", "null", "none", "nil", "\\n", "#n/a", "<na>", "(null)", "-", "?"]
)
_TRUTH_WORDS = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}
EITHER_WAY = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}", re.ASCII)
"""A fraction to one reader, and thousands to another."""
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
    """The value under each decimal mark that fits."""
    return {
        mark: float(re.sub(rf"[^\de+\-{mark}]", "", text).replace(",", "."))
        for mark, spelling in _SPELLINGS.items()
        if spelling.fullmatch(text)
    }


def looks_like_a_number(text: str) -> bool:
    return bool(_readings(_tidy(text)))


def decimal_mark(texts: Iterable[str]) -> Mark:
    """The mark that some of these numbers need, unless others need the other."""
    needed = {next(iter(found)) for text in texts if len(found := _readings(_tidy(text))) == 1}
    return "." if needed == {"."} else "," if needed == {","} else None


def read_number(text: str, mark: Mark) -> float:
    """NaN if it is missing."""
    text = _tidy(text)
    if text in MISSING_WORDS:
        return math.nan
    if text in _TRUTH_WORDS:
        return _TRUTH_WORDS[text]
    if not (readings := _readings(text)):
        raise ValueError("expected a number")
    if mark is None and len(set(readings.values())) > 1:
        raise ValueError(f"which may be {readings['.']:g} or {readings[',']:g}; {_NAME_THE_MARK}")
    if mark is not None and mark not in readings:
        raise ValueError(f"expected a number with {mark!r} as its decimal mark, like the others")
    if math.isinf(value := readings[mark] if mark else readings.popitem()[1]):
        raise ValueError("expected a finite number")
    return value


def read_time(text: str, mark: Mark) -> float:
    """A number stays as it is, and a date becomes seconds. One without a zone is in UTC."""
    if looks_like_a_number(text) or _tidy(text) in MISSING_WORDS:
        return read_number(text, mark)
    try:
        moment = datetime.fromisoformat(text.strip().removesuffix(" UTC").replace("/", "-"))
    except ValueError:
        raise ValueError(
            "expected a number, or a date with the year first, such as 2024-03-01 12:30:00"
        ) from None
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()


@compiled
def _plain_number(data: Bytes, at: int, end: int, mark: int) -> float:
    """Digits with at most a sign, a mark and an exponent. Anything else gives infinity."""
    sign = -1.0 if data[at] == _MINUS else 1.0
    first = at = at + (data[at] == _MINUS)
    digits = power = 0
    marked = -1
    while at < end:
        byte = data[at]
        if _ZERO <= byte <= _NINE:
            if digits < _MOST_DIGITS:
                digits, power = digits * 10 + (byte - _ZERO), power - (marked >= 0)
            else:
                power += marked < 0
        elif marked < 0 and (byte == mark or (mark == 0 and byte in (_POINT, _COMMA))):
            marked = at
        else:
            break
        at += 1
    if at - first == (marked >= 0):
        return np.inf
    if mark == 0 and at == end == marked + 4 and first < marked <= first + 3:
        return np.inf
    if at < end:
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
    cells: Cells, mark: Mark, read: Callable[[str, Mark], float] = read_number
) -> tuple[NDArray[np.float64], Problems]:
    """NaN where missing or wrong. `read` takes the cells that are not plain numbers."""
    values = _plain_numbers(cells.data, cells.starts, cells.ends, ord(mark or "\0"))
    if not (odd := np.isinf(values)).any():
        return values, {}
    results, which, problems = cells.reread(odd, lambda text: read(text, mark))
    values[odd] = np.array(results, np.float64)[which]
    return values, problems
