"""From raw rows to keys, numbers and labels: the one path that training and scoring share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from hotrow.features.encoding.bags import PADDING_KEY, split_bags
from hotrow.features.encoding.dialect import Habits, hex_widths_of, mark_of
from hotrow.features.encoding.keys import keys_of, missing_key, read_keys
from hotrow.features.encoding.schema import BagColumn, Schema
from hotrow.features.readers.bad_rows import BadRow, describe_row
from hotrow.features.readers.cells import Cells, Problems, quote
from hotrow.features.readers.names import Header
from hotrow.features.readers.numbers import (
    Mark,
    looks_like_a_number,
    read_number,
    read_numbers,
    read_time,
)
from hotrow.features.readers.rows import Rows
from hotrow.features.readers.typed import is_list, is_numeric

_ZERO_OR_ONE = "0 or 1; train on other values with a rule, as in --label 'rating>=4' or 'act=click'"


def _read_label(text: str, mark: Mark) -> float:
    try:
        return read_number(text, mark)
    except ValueError:
        if looks_like_a_number(text):
            raise
        raise ValueError(f"expected {_ZERO_OR_ONE}") from None


@dataclass(frozen=True)
class Parsed:
    """The good rows."""

    keys: NDArray[np.int64]
    bags: list[NDArray[np.int64]]
    numbers: NDArray[np.float64]
    labels: NDArray[np.float32] | None
    """Both are NaN where missing."""
    times: NDArray[np.float64] | None


class _Reading:
    """Reads some rows column by column, and remembers the first problem of each row."""

    def __init__(self, rows: Rows, habits: Habits, respell: bool) -> None:
        self.rows, self._habits, self._respell = rows, habits, respell
        self.problems = {row: ("", cause) for row, cause in rows.ragged().items()}

    def _note(self, problems: Problems, columns: list[int]) -> None:
        for (row, column), cause in problems.items():
            self.problems.setdefault(row, (self.rows.header.names[columns[column]], cause))

    def refuse(self, wrong: NDArray[np.bool_], column: int, expected: str) -> None:
        if wrong.any():
            found, rows = self.rows.strings(column).filter(wrong), np.flatnonzero(wrong).tolist()
            causes = (f"found {quote(text)}, expected {expected}" for text in found.to_pylist())
            self._note({(row, 0): cause for row, cause in zip(rows, causes, strict=True)}, [column])

    def _by_mark(
        self, columns: list[int], read: Callable[[list[int], Mark], NDArray[Any]]
    ) -> NDArray[Any]:
        """All the columns at once, unless their decimal marks differ."""
        marks = [self._habits.marks[column] for column in columns]
        if len(set(marks)) == 1:
            return read(columns, marks[0])
        return np.hstack([read([c], mark) for c, mark in zip(columns, marks, strict=True)])

    def _keys(
        self, cells: Cells, columns: list[int], spaces: list[str], mark: Mark
    ) -> NDArray[np.int64]:
        keys, problems = read_keys(cells, spaces, mark, respell=self._respell)
        self._note(problems, columns)
        return keys

    def bag(self, column: int, bag: BagColumn, space: str) -> NDArray[np.int64]:
        items = split_bags(self.rows.array(column), bag.separators, bag.length)
        # Items may be the words of a title, where 2.000 is no reason to refuse the row.
        keys = self._keys(items, [column] * bag.length, [space] * bag.length, ".")
        return np.where(keys == missing_key(space), PADDING_KEY, keys)

    def ids(self, columns: list[int], spaces: list[str]) -> NDArray[np.int64]:
        if not columns:
            return np.empty((len(self.rows), 0), np.int64)
        for column in columns:
            if (typed := self.rows.typed(column)) is not None and is_list(typed):
                self.refuse(np.ones(len(typed), np.bool_), column, "one id, not a list")
        space_of = dict(zip(columns, spaces, strict=True))

        def read(some: list[int], mark: Mark) -> NDArray[np.int64]:
            return self._keys(self.rows.cells(some), some, [space_of[c] for c in some], mark)

        keys = self._by_mark(columns, read)
        for column in columns:
            if width := self._habits.hex_widths.get(column):
                short = pc.match_substring_regex(
                    self.rows.strings(column), rf"^\d{{1,{width - 1}}}$"
                )
                expected = f"{width} hexadecimal digits; a spreadsheet dropped its leading zeros"
                self.refuse(short.to_numpy(zero_copy_only=False), column, expected)
        return keys

    def numbers(
        self, columns: list[int], read: Callable[[str, Mark], float] = read_number
    ) -> NDArray[np.float64]:
        values, spelled = np.empty((len(self.rows), len(columns))), {}
        for place, column in enumerate(columns):
            typed = self.rows.typed(column)
            if typed is None or not is_numeric(typed):
                spelled[place] = column
                continue
            values[:, place] = typed.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
            self.refuse(np.isinf(values[:, place]), column, "a finite number")
        if not spelled:
            return values

        def read_spelled(some: list[int], mark: Mark) -> NDArray[np.float64]:
            found, problems = read_numbers(self.rows.cells(some), mark, read)
            self._note(problems, some)
            return found

        found = self._by_mark([*spelled.values()], read_spelled)
        if len(spelled) == len(columns):
            return found
        values[:, list(spelled)] = found
        return values


class Parser:
    """A schema, bound to the columns of one file."""

    def __init__(
        self, schema: Schema, header: Header, *, label: bool | None, time: str | None = None
    ) -> None:
        """`label` is True if every row needs one, and None to read those that there are."""
        self._schema, self._needs_label = schema, bool(label)
        self._ids = [header.position(name) for name in schema.id_columns]
        self._bags = [header.position(bag.name) for bag in schema.bag_columns]
        self._numbers = [header.position(column.name) for column in schema.dense_columns]
        labelled = schema.label.name in header if label is None else label
        self._label = [header.position(schema.label.name)] if labelled else []
        self._time = [header.position(time)] if time else []
        self.columns = [*self._ids, *self._bags, *self._numbers, *self._label, *self._time]

    def habits(self, first_rows: Rows, mark: Mark) -> Habits:
        """`mark` is the user's word on the decimal mark, if any."""
        origin, numbers = first_rows.origin, [*self._numbers, *self._label, *self._time]
        marks = {
            file: mark or mark_of(first_rows, [c for c in numbers if origin(c) == file])
            for file in set(map(origin, self.columns))
        }
        return Habits(
            {column: marks[origin(column)] for column in self.columns},
            hex_widths_of(first_rows, self._ids),
        )

    def _labels(self, reading: _Reading) -> NDArray[np.float32]:
        rule, (column,) = self._schema.label, self._label
        if rule.equals is not None:
            keys = reading.ids([column], [""])[:, 0]
            wanted = keys_of("", pa.array([rule.equals]))[0]
            labels = np.where(keys == missing_key(""), np.nan, keys == wanted)
        else:
            labels = reading.numbers([column], _read_label)[:, 0]
            if rule.at_least is not None:
                labels = np.where(np.isnan(labels), np.nan, labels >= rule.at_least)
            wrong = (labels != 0) & (labels != 1) & ~np.isnan(labels)
            reading.refuse(wrong, column, _ZERO_OR_ONE)
        if self._needs_label:
            reading.refuse(np.isnan(labels), column, "a label")
        return labels.astype(np.float32)

    def parse(self, rows: Rows, habits: Habits) -> tuple[Parsed, NDArray[np.bool_], list[BadRow]]:
        """Also returns which rows are good, and what is wrong with the others."""
        schema = self._schema
        reading = _Reading(rows, habits, respell=schema.format_version > 1)
        labels = self._labels(reading) if self._label else None
        times = None
        if self._time:
            times = reading.numbers(self._time, read_time)[:, 0]
            reading.refuse(np.isnan(times), self._time[0], "a time")
        numbers = reading.numbers(self._numbers)
        keys = reading.ids(self._ids, [schema.key_space(name) for name in schema.id_columns])
        bags = [
            reading.bag(column, bag, schema.key_space(bag.name))
            for bag, column in zip(schema.bag_columns, self._bags, strict=True)
        ]

        good = np.ones(len(rows), np.bool_)
        good[list(reading.problems)] = False
        kept: Any = good if reading.problems else slice(None)
        parsed = Parsed(
            keys[kept],
            [bag[kept] for bag in bags],
            numbers[kept],
            None if labels is None else labels[kept],
            None if times is None else times[kept],
        )
        bad = [describe_row(rows, row, *why) for row, why in sorted(reading.problems.items())]
        return parsed, good, bad
