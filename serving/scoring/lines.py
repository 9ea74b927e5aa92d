"""Formats scores as lines of CSV, or as a part of a Parquet file."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from hotrow.bundle.signature import Arrays
from hotrow.common.csv_text import csv_cells
from hotrow.common.errors import HotrowError
from hotrow.serving.scoring.parquet_output import as_stream

SCORE = "score"


class Lines(NamedTuple):
    columns: list[str]
    data: pa.Buffer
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
            "written to one file"
        )
    return columns


def _spread(values: NDArray[Any], good: NDArray[np.bool_]) -> pa.Array:
    """Give the rows that are not `good` a null."""
    if len(values) != good.sum():
        raise HotrowError(f"the model gave {len(values)} rows of scores for {good.sum()} rows")
    spread = np.zeros(len(good), np.float32 if values.dtype == np.float16 else values.dtype)
    spread[good] = values
    return pa.array(spread, pa.string() if values.dtype.hasobject else None, mask=~good)


def _score_cells(scores: pa.Array) -> pa.Array:
    """An empty score is quoted, because CSV readers skip a blank line."""
    if pa.types.is_string(scores.type):
        return pc.replace_substring_regex(csv_cells(scores), "^$", '""')
    return scores.cast(pa.string()).fill_null('""')


def _as_csv(scores: list[pa.Array], kept: Iterable[pa.Array]) -> pa.Buffer:
    rows = pc.binary_join_element_wise(*map(_score_cells, scores), *map(csv_cells, kept), ",")
    rows = pc.binary_join_element_wise(rows, "", "\n")  # This ends each row with a line break.
    return pc.binary_join(pa.ListArray.from_arrays([0, len(rows)], rows), "")[0].as_buffer()


def as_lines(
    outputs: Arrays,
    good: NDArray[np.bool_] | None,
    kept: Mapping[str, pa.Array],
    renames: bool = True,
    *,
    parquet: bool = False,
) -> Lines:
    """Rows that are not `good` get empty scores. The `kept` columns follow the scores."""
    columns = _output_columns(outputs, renames)
    first = next(iter(columns.values()))
    good = np.ones(len(first), bool) if good is None else good
    scores = [_spread(values, good) for values in columns.values()]
    names = [*columns, *(f"input_{name}" if name in columns else name for name in kept)]
    if parquet:
        data = as_stream(pa.table([*scores, *kept.values()], names))
    else:
        data = _as_csv(scores, kept.values())
    return Lines(names, data, len(good), first)
