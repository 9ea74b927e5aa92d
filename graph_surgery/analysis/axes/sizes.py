"""Symbolic sizes: polynomials with integer coefficients, over the sizes known only at run time."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple


class Symbol(NamedTuple):
    name: str
    minimum: float
    """A lower bound, which may be minus infinity."""


_Product = tuple[Symbol, ...]
_ROW_COUNT = Symbol("rows", 1)


@dataclass(frozen=True)
class Size:
    """Sizes that compare equal are equal at run time. Others may or may not be."""

    terms: frozenset[tuple[_Product, int]]
    """Each term is a sorted product of symbols with its nonzero coefficient."""

    @staticmethod
    def of(number: int) -> "Size":
        return _sum_of_terms([((), int(number))])

    @staticmethod
    def named(name: str, minimum: float = 0) -> "Size":
        """Make a size that does not depend on the number of rows."""
        return _sum_of_terms([((Symbol(f"<{name}>", minimum),), 1)])

    @property
    def number(self) -> int | None:
        """The size as an integer, or None if it is known only at run time."""
        if any(symbols for symbols, _ in self.terms):
            return None
        return sum(coefficient for _, coefficient in self.terms)

    @property
    def depends_on_rows(self) -> bool:
        return any(_ROW_COUNT in symbols for symbols, _ in self.terms)

    @property
    def minimum(self) -> float:
        """A lower bound, which may be minus infinity."""
        total: float = 0
        for symbols, coefficient in self.terms:
            if symbols and (coefficient < 0 or any(symbol.minimum < 0 for symbol in symbols)):
                return -math.inf
            total += coefficient * math.prod(symbol.minimum for symbol in symbols)
        return total

    def for_one_row(self) -> "Size":
        return _sum_of_terms(
            (tuple(symbol for symbol in symbols if symbol != _ROW_COUNT), coefficient)
            for symbols, coefficient in self.terms
        )

    def at(self, value: int) -> int:
        """Evaluate the size as if everything unknown in it had this value."""
        return int(sum(coefficient * value ** len(symbols) for symbols, coefficient in self.terms))

    def __add__(self, other: "Size") -> "Size":
        return _sum_of_terms([*self.terms, *other.terms])

    def __neg__(self) -> "Size":
        return _sum_of_terms((symbols, -coefficient) for symbols, coefficient in self.terms)

    def __sub__(self, other: "Size") -> "Size":
        return self + -other

    def __mul__(self, other: "Size") -> "Size":
        return _sum_of_terms(
            (tuple(sorted(left + right)), a * b)
            for left, a in self.terms
            for right, b in other.terms
        )

    def divided_by(self, divisor: "Size") -> "Size | None":
        """Return the exact quotient, or None unless the division provably leaves no remainder."""
        if not divisor.terms:
            return None
        # This is polynomial long division.
        divisor_symbols, divisor_coefficient = _leading_term(divisor)
        quotient, remainder = ZERO, self
        while remainder.terms:
            symbols, coefficient = _leading_term(remainder)
            if coefficient % divisor_coefficient or Counter(divisor_symbols) - Counter(symbols):
                return None
            left_over = tuple(sorted((Counter(symbols) - Counter(divisor_symbols)).elements()))
            step = _sum_of_terms([(left_over, coefficient // divisor_coefficient)])
            quotient += step
            remainder -= step * divisor
        return quotient

    def __str__(self) -> str:
        terms = []
        for symbols, coefficient in sorted(self.terms):
            factors = [symbol.name for symbol in symbols]
            if coefficient != 1 or not factors:
                factors.insert(0, str(coefficient))
            terms.append("*".join(factors))
        return " + ".join(terms) or "0"

    __repr__ = __str__


def _sum_of_terms(terms: Iterable[tuple[_Product, int]]) -> Size:
    totals: Counter[_Product] = Counter()
    for symbols, coefficient in terms:
        totals[symbols] += coefficient
    return Size(frozenset(term for term in totals.items() if term[1] != 0))


def _leading_term(size: Size) -> tuple[_Product, int]:
    return max(size.terms, key=lambda term: (len(term[0]), term[0]))


ZERO, ONE = Size.of(0), Size.of(1)
ROWS = _sum_of_terms([((_ROW_COUNT,), 1)])
"""The number of rows in the batch, which is at least 1."""


def product(sizes: Iterable[Size]) -> Size:
    result = ONE
    for size in sizes:
        result *= size
    return result
