"""Parses times: numbers, dates with the year first, and dates with the month's English name."""

import re
from datetime import UTC, datetime

import numpy as np
from numpy.typing import NDArray

from hotrow.features.readers.numbers import (
    MISSING_WORDS,
    DecimalMark,
    looks_like_a_number,
    read_number,
)

SERIAL_DAYS = (25_569, 73_051)
"""The numbers that spreadsheets give the dates from 1970 to 2099."""
_EARLIEST_UNIX_TIME = 1e8
_MONTHS = (
    *("january", "february", "march", "april", "may", "june", "july", "august"),
    *("september", "october", "november", "december"),
)
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,?\s+)?"
_DAY, _MONTH = r"(?P<day>\d\d?)(?:st|nd|rd|th|\.)?", r"(?P<month>[a-z]{3,9})\.?"
_YEAR, _GAP, _REST = (
    r"(?P<year>\d{4}|\d\d)",
    r"[\s,/-]+",
    r"(?:(?:,?\s+(?:at\s+)?|:)(?P<clock>.+))?",
)
_NAMED_DATES = [
    re.compile(_WEEKDAY + _GAP.join(parts) + _REST)
    for parts in ((_DAY, _MONTH, _YEAR), (_MONTH, _DAY, _YEAR), (r"(?P<year>\d{4})", _MONTH, _DAY))
]
_CLOCK = re.compile(r"(\d\d?)(:\d\d(?::\d\d(?:\.\d+)?)?)\s*([ap]m)?\s*(?:utc|gmt|z)?([+-][\d:]+)?")
_NUMERIC_DATE = re.compile(r"\d{4}[-/]\d\d[-/]\d\d|\d\d?[-/.]\d\d?[-/.]\d{4}")
_LAST_SHORT_YEAR = 68


def _with_month_number(text: str) -> str | None:
    """Rewrite a date such as `1 Mar 2024 2:30 PM` in ISO 8601, or return None."""
    lower = text.lower()
    if not (date := next(filter(None, (form.fullmatch(lower) for form in _NAMED_DATES)), None)):
        return None
    months = [number for number, name in enumerate(_MONTHS, 1) if name.startswith(date["month"])]
    if not months or not (clock := _CLOCK.fullmatch(date["clock"] or "0:00")):
        return None
    year, hour = int(date["year"]), int(clock[1])
    if len(date["year"]) == 2:
        year += 2000 if year <= _LAST_SHORT_YEAR else 1900
    if clock[3] and hour <= 12:
        hour = hour % 12 + (12 if clock[3] == "pm" else 0)
    return f"{year:04}-{months[0]:02}-{date['day']:0>2}T{hour:02}{clock[2]}{clock[4] or ''}"


def looks_like_a_date(text: str) -> bool:
    return bool(_NUMERIC_DATE.match(text) or _with_month_number(text))


def read_time(text: str, mark: DecimalMark) -> float:
    """A number stays as it is, and a date becomes Unix time. A date without a zone is in UTC."""
    text = text.strip()
    if looks_like_a_number(text) or text.lower() in MISSING_WORDS:
        return read_number(text, mark)
    try:
        moment = datetime.fromisoformat(
            _with_month_number(text) or text.removesuffix(" UTC").replace("/", "-")
        )
    except ValueError:
        raise ValueError(
            "expected a number, or a date with the year first or the month's name, such as "
            "2024-03-01 12:30:00 or 1 Mar 2024"
        ) from None
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()


class TimeScales:
    """Finds a column in which a spreadsheet has turned only some of the dates into numbers.

    Those would all sort before the others. A column of such numbers alone has the right order.
    """

    def __init__(self) -> None:
        self._has_serials = self._has_dates = self._has_others = False

    def add(self, times: NDArray[np.float64]) -> None:
        is_serial = (times >= SERIAL_DAYS[0]) & (times < SERIAL_DAYS[1])
        is_date = times >= _EARLIEST_UNIX_TIME
        self._has_serials |= bool(is_serial.any())
        self._has_dates |= bool(is_date.any())
        self._has_others |= not (is_serial | is_date).all()

    @property
    def are_mixed(self) -> bool:
        return self._has_serials and self._has_dates and not self._has_others
