"""Formats scores as lines of CSV."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from hotrow.bundle.signature import Arrays
from hotrow.common.csv_text import csv_cells
from hotrow.common.errors import HotrowError

SCORE = "score"


class Lines(NamedTuple):
    columns: list[str]
    text: pa.Buffer
    rows: int
    scores: NDArray[Any]
    """The first output column, for the readable rows only."""


def _output_columns(outputs: Arrays, renames: bool) -> dict[str, NDArray[Any]]:
    """A wide output gets numbered columns. With `renames`, the first one is named `score`."""
    columns = {}
    for position, (name, array) in enumerate(outputs.items()):
        stem = SCORE if renames and position == 0 else name
        array = np.atleast_1d(array)
        matrix = array.reshape(len(array), int(np.prod(array.shape[1:])))
        for i, column in enumerate(matrix.T):
            columns[f"{stem}_{i}" if i else stem] = column
    if len({len(column) for column in columns.values()}) > 1:
        raise HotrowError(
            f"the outputs {list(outputs)} have different numbers of rows, so they cannot be "
            "written to one CSV file"
        )
    return columns


def _cells(values: NDArray[Any], good: NDArray[np.bool_]) -> pa.Array:
    if len(values) != good.sum():
        raise HotrowError(f"the model gave {len(values)} rows of scores for {good.sum()} rows")
    if values.dtype.hasobject:
        texts = np.full(len(good), "", object)
        texts[good] = values
        return pc.replace_substring_regex(csv_cells(pa.array(texts, pa.string())), "^$", '""')
    spread = np.zeros(len(good), np.float32 if values.dtype == np.float16 else values.dtype)
    spread[good] = values
    # An empty score is quoted, because CSV readers skip a blank line.
    return pa.array(spread, mask=~good).cast(pa.string()).fill_null('""')


def as_lines(
    outputs: Arrays,
    good: NDArray[np.bool_] | None,
    kept: Mapping[str, pa.Array],
    renames: bool = True,
) -> Lines:
    """Rows that are not `good` get empty scores. The `kept` columns follow the scores."""
    columns = _output_columns(outputs, renames)
    first = next(iter(columns.values()))
    good = np.ones(len(first), bool) if good is None else good
    cells = [_cells(values, good) for values in columns.values()]
    cells += [csv_cells(column) for column in kept.values()]
    rows = pc.binary_join_element_wise(*cells, ",")
    rows = pc.binary_join_element_wise(rows, "", "\n")  # This ends each row with a line break.
    text = pc.binary_join(pa.ListArray.from_arrays([0, len(rows)], rows), "")[0].as_buffer()
    names = [*columns, *(f"input_{name}" if name in columns else name for name in kept)]
    return Lines(names, text, len(rows), first)
