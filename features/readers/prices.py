"""Parses amounts of money, such as `$1,234.50`, `12,50 €` or `(USD 3)`."""

import re
from collections import Counter
from collections.abc import Iterable

from hotrow.features.readers.numbers import DecimalMark, read_number

_CODES = "USD|EUR|GBP|JPY|CNY|RMB|INR|KRW|CHF|CAD|AUD|BRL|MXN|SEK|NOK|DKK|PLN|RUB|TRY"
CURRENCY = rf"[A-Z]{{0,2}}[$€£¥￥₹₩₽₺₪₫₱฿]|{_CODES}"
_SIGN, _DIGITS = "[-+\N{MINUS SIGN}]?", r"[.,]?\d(?:[\d.,'\s]*\d)?"
_PRICES = [
    re.compile(rf"(?P<sign>{_SIGN})\s*(?P<currency>{CURRENCY})\s*(?P<amount>{_SIGN}{_DIGITS})"),
    re.compile(rf"(?P<sign>{_SIGN})(?P<amount>{_DIGITS})\s*(?P<currency>{CURRENCY})"),
]


def split_price(text: str) -> tuple[str, str]:
    """Return the amount and its currency, or else the text and "". Brackets mean a negative."""
    text = text.strip()
    in_brackets = text.startswith("(") and text.endswith(")")
    for form in _PRICES:
        if price := form.fullmatch(text[1:-1] if in_brackets else text):
            return "-" * in_brackets + price["sign"] + price["amount"], price["currency"]
    return text, ""


def currencies_of(texts: Iterable[str]) -> list[str]:
    """List the currencies that these cells have, the commonest first."""
    counts = Counter(currency for _, currency in map(split_price, texts) if currency)
    return [currency for currency, _ in counts.most_common()]


def read_price(currency: str, text: str, mark: DecimalMark) -> float:
    """Read a plain number, or an amount in `currency`."""
    amount, found = split_price(text)
    if found not in ("", currency):
        raise ValueError(f"expected an amount in {currency}, like the others")
    return read_number(amount, mark)
