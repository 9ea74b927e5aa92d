"""Criteo's click logs: an optional label, 13 numbers and 26 ids a row; empty means missing."""

import csv
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv
from numpy.typing import NDArray

from hotrow.common.errors import HotrowError
from hotrow.common.progress import Report

DENSE_COLUMNS = [f"I{n}" for n in range(1, 14)]
ID_COLUMNS = [f"C{n}" for n in range(1, 27)]
_FEATURES = DENSE_COLUMNS + ID_COLUMNS
_LABEL = "LABEL"
_BLOCK_BYTES = 4 << 20
_LONGEST_LINE = 1 << 16


@dataclass(frozen=True)
class Rows:
    labels: NDArray[np.float32] | None
    numbers: dict[str, NDArray[np.float64]]
    """NaN where missing."""
    ids: dict[str, pa.Array]


@dataclass(frozen=True)
class _Layout:
    separator: str
    columns: list[str]
    has_header: bool


def _recognise(path: Path) -> _Layout:
    try:
        with path.open("rb") as file:
            line = file.readline(_LONGEST_LINE).decode("utf-8-sig").rstrip("\r\n")
    except OSError as error:
        raise HotrowError(f"{path}: cannot open: {error.strerror}") from None
    except UnicodeDecodeError:
        raise HotrowError(f"{path}: found other bytes, expected uncompressed UTF-8 text") from None
    separator = max("\t,;|", key=line.count)
    fields = next(csv.reader([line.split("\r")[0]], delimiter=separator), [])
    names = [field.strip().upper() for field in fields]
    if len(set(names) & set(_FEATURES)) > len(_FEATURES) // 2:
        for column in (*_FEATURES, _LABEL):
            if (count := names.count(column)) > 1 or (count == 0 and column != _LABEL):
                raise HotrowError(
                    f"{path}: line 1: found {count} columns named {column}, expected 1"
                )
        return _Layout(separator, names, has_header=True)
    if len(fields) not in (len(_FEATURES), len(_FEATURES) + 1):
        raise HotrowError(
            f"{path}: line 1: found {len(fields)} fields, expected Criteo's 40 "
            "(a label, 13 numbers, 26 ids), or 39 without the label"
        )
    return _Layout(separator, [_LABEL, *_FEATURES][-len(fields) :], has_header=False)


def _is_number(text: pa.Array) -> bool:
    try:
        text.cast(pa.float64())
    except pa.ArrowInvalid:
        return False
    return True


def _parse(batch: pa.RecordBatch, path: Path, rows_before: int) -> Rows:
    def reject(column: str, row: int, expected: str) -> NoReturn:
        raise HotrowError(
            f"{path}: data row {rows_before + row + 1}, column {column}: "
            f"found {text[column][row].as_py() or ''!r}, expected {expected}"
        )

    def numbers(column: str) -> NDArray[np.float64]:
        cells = pc.if_else(pc.equal(text[column], ""), None, text[column])
        try:
            values: NDArray[np.float64] = cells.cast(pa.float64()).to_numpy(zero_copy_only=False)
        except pa.ArrowInvalid:
            row = next(i for i in range(len(cells)) if not _is_number(cells[i : i + 1]))
            reject(column, row, "a number")
        if (infinite := np.isinf(values)).any():
            reject(column, int(infinite.argmax()), "a finite number")
        return values

    text = {name: pc.utf8_trim_whitespace(batch[name]) for name in batch.schema.names}
    labels = None
    if _LABEL in text:
        labels = numbers(_LABEL).astype(np.float32)
        if (wrong := (labels != 0) & (labels != 1)).any():
            reject(_LABEL, int(wrong.argmax()), "0 or 1")
    return Rows(labels, {c: numbers(c) for c in DENSE_COLUMNS}, {c: text[c] for c in ID_COLUMNS})


def read_rows(path: Path, report: Report | None = None) -> Iterator[Rows]:
    """Yield the file's rows in order, a few thousand at a time."""
    layout = _recognise(path)
    wanted = [column for column in (_LABEL, *_FEATURES) if column in layout.columns]
    ragged = []

    def note_ragged(row: arrow_csv.InvalidRow) -> str:
        if not row.text.strip():
            return "skip"
        ragged.append(row)
        return "error"

    size, rows_read = path.stat().st_size, 0
    try:
        reader = arrow_csv.open_csv(
            pa.OSFile(str(path)),
            # One thread, so that Arrow knows the line number of a bad row.
            arrow_csv.ReadOptions(
                column_names=layout.columns,
                skip_rows=int(layout.has_header),
                block_size=_BLOCK_BYTES,
                use_threads=False,
            ),
            arrow_csv.ParseOptions(delimiter=layout.separator, invalid_row_handler=note_ragged),
            arrow_csv.ConvertOptions(
                include_columns=wanted, column_types=dict.fromkeys(wanted, pa.string())
            ),
        )
        for blocks, batch in enumerate(reader, start=1):
            yield _parse(batch, path, rows_read)
            rows_read += batch.num_rows
            if report:
                report(min(blocks * _BLOCK_BYTES, size), size)
    except pa.ArrowInvalid as error:
        if not ragged:
            raise HotrowError(f"{path}: {error}") from None
        raise HotrowError(
            f"{path}: line {ragged[0].number}: found {ragged[0].actual_columns} fields, "
            f"expected {ragged[0].expected_columns}"
        ) from None
