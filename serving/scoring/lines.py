"""Scores as lines of CSV."""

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
    """Of the good rows."""


def _output_columns(outputs: Arrays, renames: bool) -> dict[str, NDArray[Any]]:
    """If `renames`, the first output is called `score`. Wide ones number their columns."""
    columns = {}
    for position, (name, array) in enumerate(outputs.items()):
        stem, array = SCORE if renames and not position else name, np.atleast_1d(array)
        matrix = array.reshape(len(array), int(np.prod(array.shape[1:])))
        for i, column in enumerate(matrix.T):
            columns[f"{stem}_{i}" if i else stem] = column
    if len({len(column) for column in columns.values()}) > 1:
        raise HotrowError(f"the outputs {list(outputs)} differ in their rows, so fit no CSV file")
    return columns


def _cells(values: NDArray[Any], good: NDArray[np.bool_]) -> pa.Array:
    if len(values) != good.sum():
        raise HotrowError(f"found {len(values)} rows of scores, expected {good.sum()}")
    if values.dtype.hasobject:
        texts = np.full(len(good), "", object)
        texts[good] = values
        return pc.replace_substring_regex(csv_cells(pa.array(texts, pa.string())), "^$", '""')
    spread = np.zeros(len(good), np.float32 if values.dtype == np.float16 else values.dtype)
    spread[good] = values
    # Quoted, because readers skip a line that holds nothing at all.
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
    cells = [*(_cells(values, good) for values in columns.values()), *map(csv_cells, kept.values())]
    rows = pc.binary_join_element_wise(pc.binary_join_element_wise(*cells, ","), "", "\n")
    text = pc.binary_join(pa.ListArray.from_arrays([0, len(rows)], rows), "")[0].as_buffer()
    names = [*columns, *(f"input_{name}" if name in columns else name for name in kept)]
    return Lines(names, text, len(rows), first)
