"""Splits multi-valued cells (bags) into a fixed number of slots for each row."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hotrow.common.jit import compiled
from hotrow.features.readers.cells import Bytes, Cells, Offsets, is_blank, trim
from hotrow.features.readers.typed import id_text, is_list

PADDING_KEY = 0
_OPEN, _CLOSE, _COMMA = b"[],"
_QUOTES = tuple(b"'\"")


@compiled
def _split_cell(
    data: Bytes, at: int, end: int, separates: NDArray[np.bool_], starts: Offsets, ends: Offsets
) -> None:
    # A cell in brackets is a list as JSON, Python or NumPy prints it.
    listed = end - at >= 2 and data[at] == _OPEN and data[end - 1] == _CLOSE
    if listed:
        at, end = at + 1, end - 1
    slot = 0
    while at < end and slot < len(starts):
        if listed and data[at] in _QUOTES:
            first = at = at + 1
            while at < end and data[at] != data[first - 1]:
                at += 1
        else:
            first = at
            while at < end and not (
                data[at] == _COMMA or is_blank(data[at]) if listed else separates[data[at]]
            ):
                at += 1
        starts[slot], ends[slot] = trim(data, first, at)
        if starts[slot] < ends[slot]:
            slot += 1
        at += 1


@compiled
def _split_cells(
    data: Bytes, starts: Offsets, ends: Offsets, separates: NDArray[np.bool_], slots: Offsets
) -> None:
    for row in range(len(starts)):
        start, end = trim(data, starts[row, 0], ends[row, 0])
        _split_cell(data, start, end, separates, slots[0, row], slots[1, row])


def split_bags(values: pa.Array, separators: str, length: int) -> Cells:
    """Return the first `length` items of each list, or of each text cut at any of `separators`."""
    slots = np.zeros((2, len(values), length), np.int32)
    if is_list(values):
        cells = Cells.of([id_text(values.flatten())])
        sizes = values.cast(pa.large_list(values.type.value_type)).value_lengths()
        counts = sizes.fill_null(0).to_numpy()[:, None]
        used = np.arange(length) < counts
        items = (np.cumsum(counts)[:, None] - counts + np.arange(length))[used]
        slots[0][used], slots[1][used] = cells.starts[items, 0], cells.ends[items, 0]
    else:
        cells, separates = Cells.of([id_text(values)]), np.zeros(256, np.bool_)
        separates[list(separators.encode())] = True
        _split_cells(cells.data, cells.starts, cells.ends, separates, slots)
    return Cells(cells.data, slots[0], slots[1])


def first_items(values: pa.Array, separators: str, length: int) -> tuple[Cells, NDArray[np.bool_]]:
    """Split as `split_bags` does, and also tell which rows have more than `length` items."""
    items = split_bags(values, separators, length + 1)
    return items.select(range(length)), items.ends[:, length] > items.starts[:, length]
