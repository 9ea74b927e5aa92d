"""Parses raw rows into keys, numbers and labels. Training and scoring share this code."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from hotrow.features.encoding.bags import PADDING_KEY, first_items
from hotrow.features.encoding.dialect import FileDialect, currency_of_each, hex_widths_of, mark_of
from hotrow.features.encoding.keys import keys_of, missing_key
from hotrow.features.encoding.schema import BagColumn, Schema
from hotrow.features.readers.bad_rows import BadRow, describe_row
from hotrow.features.readers.cells import Cells, Problems, quote
from hotrow.features.readers.ids import read_keys
from hotrow.features.readers.names import Header
from hotrow.features.readers.numbers import (
    DecimalMark,
    looks_like_a_number,
    read_number,
    read_numbers,
)
from hotrow.features.readers.prices import read_price
from hotrow.features.readers.rows import Rows
from hotrow.features.readers.times import read_time
from hotrow.features.readers.typed import is_list, is_numeric

_Mask = NDArray[np.bool_]
_ZERO_OR_ONE = "0 or 1; train on other values with a rule, as in --label 'rating>=4' or 'act=click'"


def _read_label(text: str, mark: DecimalMark) -> float:
    try:
        return read_number(text, mark)
    except ValueError:
        if looks_like_a_number(text):
            raise
        raise ValueError(f"expected {_ZERO_OR_ONE}") from None


@dataclass(frozen=True)
class Parsed:
    """The values of the rows that had no problem."""

    keys: NDArray[np.int64]
    bags: list[NDArray[np.int64]]
    numbers: NDArray[np.float64]
    labels: NDArray[np.float32] | None
    """`numbers` and `labels` are NaN where a value is missing."""
    times: NDArray[np.float64] | None
    cut_bags: dict[str, int] = field(default_factory=dict)
    """For each column of bags, how many had more items than the model reads."""


class _ColumnReader:
    """Reads some rows column by column, and remembers the first problem of each row."""

    def __init__(self, rows: Rows, dialect: FileDialect, respell: bool) -> None:
        self.rows, self._dialect, self._respell = rows, dialect, respell
        self.problems = {row: ("", cause) for row, cause in rows.ragged().items()}

    def _note(self, problems: Problems, columns: list[int]) -> None:
        for (row, column), cause in problems.items():
            self.problems.setdefault(row, (self.rows.header.names[columns[column]], cause))

    def refuse(self, wrong: NDArray[np.bool_], column: int, expected: str) -> None:
        """Mark the `wrong` rows as bad because of their cell in `column`."""
        if not wrong.any():
            return
        name, texts = self.rows.header.names[column], self.rows.strings(column).filter(wrong)
        for row, text in zip(np.flatnonzero(wrong).tolist(), texts.to_pylist(), strict=True):
            self.problems.setdefault(row, (name, f"found {quote(text)}, expected {expected}"))

    def _by_mark(
        self, columns: list[int], read: Callable[[list[int], DecimalMark], NDArray[Any]]
    ) -> NDArray[Any]:
        """Read all the columns in one call, unless their decimal marks differ."""
        marks = [self._dialect.marks[column] for column in columns]
        if len(set(marks)) == 1:
            return read(columns, marks[0])
        return np.hstack([read([c], mark) for c, mark in zip(columns, marks, strict=True)])

    def _keys(
        self, cells: Cells, columns: list[int], spaces: list[str], mark: DecimalMark
    ) -> NDArray[np.int64]:
        keys, problems = read_keys(cells, spaces, mark, respell=self._respell)
        self._note(problems, columns)
        return keys

    def bag(self, column: int, bag: BagColumn, space: str) -> tuple[NDArray[np.int64], _Mask]:
        """Return the keys, and which rows have more items than those."""
        items, is_cut = first_items(self.rows.array(column), bag.separators, bag.length)
        # Items may be the words of a title, where 2.000 is no reason to refuse the row.
        keys = self._keys(items, [column] * bag.length, [space] * bag.length, ".")
        return np.where(keys == missing_key(space), PADDING_KEY, keys), is_cut

    def vectors(self, column: int, separators: str, length: int) -> NDArray[np.float64]:
        """An empty cell is a vector of missing numbers."""
        items, is_long = first_items(self.rows.array(column), separators, length)
        is_filled = items.ends > items.starts
        is_short = is_filled.any(axis=1) & ~is_filled[:, -1]
        self.refuse(is_long | is_short, column, f"a vector of {length} numbers")
        values, problems = read_numbers(items, ".")
        self._note(problems, [column] * length)
        return values

    def ids(self, columns: list[int], spaces: list[str]) -> NDArray[np.int64]:
        if not columns:
            return np.empty((len(self.rows), 0), np.int64)
        for column in columns:
            if (typed := self.rows.typed(column)) is not None and is_list(typed):
                self.refuse(np.ones(len(typed), np.bool_), column, "one id, not a list")
        space_of = dict(zip(columns, spaces, strict=True))

        def read(some: list[int], mark: DecimalMark) -> NDArray[np.int64]:
            return self._keys(self.rows.cells(some), some, [space_of[c] for c in some], mark)

        keys = self._by_mark(columns, read)
        for column in columns:
            if width := self._dialect.hex_widths.get(column):
                short = pc.match_substring_regex(
                    self.rows.strings(column), rf"^\d{{1,{width - 1}}}$"
                )
                expected = f"{width} hexadecimal digits; a spreadsheet dropped its leading zeros"
                self.refuse(short.to_numpy(zero_copy_only=False), column, expected)
        return keys

    def numbers(
        self, columns: list[int], read: Callable[[str, DecimalMark], float] = read_number
    ) -> NDArray[np.float64]:
        values, spelled = np.empty((len(self.rows), len(columns))), {}
        for place, column in enumerate(columns):
            typed = self.rows.typed(column)
            if currency := self._dialect.currencies.get(column):
                price, mark = functools.partial(read_price, currency), self._dialect.marks[column]
                values[:, place : place + 1], problems = read_numbers(
                    self.rows.cells([column]), mark, price
                )
                self._note(problems, [column])
                continue
            if typed is None or not is_numeric(typed):
                spelled[place] = column
                continue
            values[:, place] = typed.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
            self.refuse(np.isinf(values[:, place]), column, "a finite number")
        if not spelled:
            return values

        def read_spelled(some: list[int], mark: DecimalMark) -> NDArray[np.float64]:
            found, problems = read_numbers(self.rows.cells(some), mark, read)
            self._note(problems, some)
            return found

        found = self._by_mark([*spelled.values()], read_spelled)
        if len(spelled) == len(columns):
            return found
        values[:, list(spelled)] = found
        return values


class Parser:
    """Parses the rows of one file, whose header says where the schema's columns are."""

    def __init__(
        self, schema: Schema, header: Header, *, label: bool | None, time: str | None = None
    ) -> None:
        """`label` is True to require labels, False to ignore them, and None to read any present."""
        self._schema, self._needs_label = schema, bool(label)
        self._ids = [header.position(name) for name in schema.id_columns]
        self._bags = [header.position(bag.name) for bag in schema.bag_columns]
        dense = schema.dense_columns
        self._numbers = [header.position(c.name) for c in dense if c.position is None]
        self._vectors = {c.name: header.position(c.name) for c in dense if c.position is not None}
        labelled = schema.label.name in header if label is None else label
        self._label = [header.position(schema.label.name)] if labelled else []
        self._time = [header.position(time)] if time else []
        self.columns = [*self._ids, *self._bags, *self._numbers, *self._vectors.values()]
        self.columns += [*self._label, *self._time]

    def currencies(self, first_rows: Rows) -> dict[int, str]:
        return currency_of_each(first_rows, self._numbers)

    def detect_dialect(self, first_rows: Rows, mark: DecimalMark) -> FileDialect:
        """`mark` is the decimal mark that the user gave, if any."""
        origin, numbers = first_rows.origin, [*self._numbers, *self._label, *self._time]
        marks = {
            file: mark or mark_of(first_rows, [c for c in numbers if origin(c) == file])
            for file in set(map(origin, self.columns))
        }
        return FileDialect(
            {column: marks[origin(column)] for column in self.columns},
            hex_widths_of(first_rows, self._ids),
            self.currencies(first_rows),
        )

    def _dense(self, reader: _ColumnReader) -> NDArray[np.float64]:
        numbers, columns = reader.numbers(self._numbers), self._schema.dense_columns
        if not self._vectors:
            return numbers
        dense = np.empty((len(numbers), len(columns)))
        dense[:, [column.position is None for column in columns]] = numbers
        for name, length in self._schema.vector_lengths.items():
            places = [place for place, column in enumerate(columns) if column.name == name]
            separators = columns[places[0]].separators or ","
            dense[:, places] = reader.vectors(self._vectors[name], separators, length)
        return dense

    def _labels(self, reader: _ColumnReader) -> NDArray[np.float32]:
        rule, (column,) = self._schema.label, self._label
        if rule.equals is not None:
            keys = reader.ids([column], [""])[:, 0]
            wanted = keys_of("", pa.array([rule.equals]))[0]
            labels = np.where(keys == missing_key(""), np.nan, keys == wanted)
        else:
            labels = reader.numbers([column], _read_label)[:, 0]
            if rule.at_least is not None:
                labels = np.where(np.isnan(labels), np.nan, labels >= rule.at_least)
            wrong = (labels != 0) & (labels != 1) & ~np.isnan(labels)
            reader.refuse(wrong, column, _ZERO_OR_ONE)
        if self._needs_label:
            reader.refuse(np.isnan(labels), column, "a label")
        return labels.astype(np.float32)

    def parse(
        self, rows: Rows, dialect: FileDialect
    ) -> tuple[Parsed, NDArray[np.bool_], list[BadRow]]:
        """Return the good rows' values, a mask of those rows, and the bad rows."""
        schema = self._schema
        reader = _ColumnReader(rows, dialect, respell=schema.format_version > 1)
        labels = self._labels(reader) if self._label else None
        times = None
        if self._time:
            times = reader.numbers(self._time, read_time)[:, 0]
            reader.refuse(np.isnan(times), self._time[0], "a time")
        numbers = self._dense(reader)
        keys = reader.ids(self._ids, [schema.key_space(name) for name in schema.id_columns])
        bags = [
            reader.bag(column, bag, schema.key_space(bag.name))
            for bag, column in zip(schema.bag_columns, self._bags, strict=True)
        ]

        good = np.ones(len(rows), np.bool_)
        good[list(reader.problems)] = False
        kept: Any = good if reader.problems else slice(None)
        parsed = Parsed(
            keys[kept],
            [keys[kept] for keys, _ in bags],
            numbers[kept],
            None if labels is None else labels[kept],
            None if times is None else times[kept],
            {
                bag.name: int(is_cut[kept].sum())
                for bag, (_, is_cut) in zip(schema.bag_columns, bags, strict=True)
            },
        )
        bad = [describe_row(rows, row, *why) for row, why in sorted(reader.problems.items())]
        return parsed, good, bad
