"""Splits delimited text into cells.

We do not use pyarrow's CSV reader. With this splitter, a Criteo log is read and encoded 1.5 times
as fast (`hotrow bench training`), because the cells stay in one buffer and are never copied into
columns. It also keeps a ragged row in its place, which scoring needs.

A quote opens a cell only if another closes it just before a separator or the end of a line. Any
other quote is an ordinary character, as tab-separated logs intend.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hotrow.common.jit import compiled
from hotrow.features.readers.cells import Bytes, Cells, Offsets, is_blank, readonly_bytes

LONGEST_CELL = 1 << 20
_NEWLINE, _RETURN, _SPACE, _QUOTE = b'\n\r "'
_UNQUOTED, _UNDECIDED = -1, -2
# The columns of the array in which `_split` describes each row.
_FIELDS, _LINE, _FIRST_BYTE, _END_BYTE = range(4)


@dataclass(frozen=True)
class Records:
    """The rows of a chunk, except those that have only white space and separators."""

    cells: Cells
    """A row's missing cells are empty, and its extra ones are left out."""
    fields: Offsets
    """How many cells each row has in the file."""
    lines: Offsets
    """The line that each row starts on, from 0."""
    spans: Offsets
    """Each row's first byte and the one after its last."""
    blank_rows: int


@compiled
def count_lines(data: Bytes) -> int:
    count = 0
    for at in range(len(data)):
        count += data[at] == _NEWLINE
    return count


@compiled
def _quotes(data: Bytes, start: int, separator: int) -> tuple[int, int]:
    """Find the opening and closing quotes of the cell at `start`.

    The second result is `_UNQUOTED` if there are none, or `_UNDECIDED` if the data ends too soon.
    """
    size, opening = len(data), start
    while opening < size and data[opening] == _SPACE and separator != _SPACE:
        opening += 1
    if opening == size or data[opening] != _QUOTE:
        return opening, _UNQUOTED
    at = opening + 1
    while at < size:
        if at - opening > LONGEST_CELL:
            return opening, _UNQUOTED
        if data[at] != _QUOTE:
            at += 1
        elif at + 1 < size and data[at + 1] == _QUOTE:
            at += 2
        else:
            for after in range(at + 1, size):
                if data[after] == separator or data[after] == _NEWLINE:
                    return opening, at
                if not is_blank(data[after]):
                    return opening, _UNQUOTED
            break
    return opening, _UNDECIDED


@compiled
def whole_rows(data: Bytes, separator: int) -> int:
    """Count the leading bytes that hold only whole rows. A quoted cell may span lines."""
    at = whole = 0
    while at < len(data):
        closing = _quotes(data, at, separator)[1]
        if closing == _UNDECIDED:
            break
        at = max(at, closing)
        while at < len(data) and data[at] != separator and data[at] != _NEWLINE:
            at += 1
        if at < len(data) and data[at] == _NEWLINE:
            whole = at + 1
        at += 1
    return whole


@compiled
def _unescape(data: Bytes, opening: int, closing: int, text: Bytes) -> int:
    """Copy a quoted cell to the same place in `text`, undoubling its quotes, and return its end."""
    end = at = opening + 1
    while at < closing:
        text[end] = data[at]
        end += 1
        at += 2 if data[at] == _QUOTE else 1
    return end


@compiled
def _split(
    data: Bytes, separator: int, text: Bytes, starts: Offsets, ends: Offsets, facts: Offsets
) -> tuple[int, int]:
    """Fill `starts`, `ends` and `facts`, and return the numbers of rows and of blank rows."""
    # With unsigned positions, Numba omits the test for a negative index from the inner loop.
    size, at, one = np.uint64(len(data)), np.uint64(0), np.uint64(1)
    row = line = blank = 0
    while at < size:
        facts[row, _LINE], facts[row, _FIRST_BYTE] = line, at
        fields, filled, ended = 0, False, False
        while not ended:
            start, end = int(np.int64(at)), -1
            if data[at] == _QUOTE or data[at] == _SPACE:
                opening, closing = _quotes(data, start, separator)
                if closing >= 0:
                    line += count_lines(data[opening:closing])
                    start, end = opening + 1, _unescape(data, opening, closing, text)
                    at = np.uint64(closing)
            while data[at] != separator and data[at] != _NEWLINE:
                at += one
            ended = data[at] == _NEWLINE
            if end < 0:
                end = int(np.int64(at))
                if ended and end > start and data[end - 1] == _RETURN:
                    end -= 1
            if fields < starts.shape[1]:
                starts[row, fields], ends[row, fields] = start, end
            while not filled and start < end:
                filled = not is_blank(text[start])
                start += 1
            fields += 1
            at += one
        line += 1
        if filled:
            starts[row, fields:] = ends[row, fields:] = 0
            facts[row, _FIELDS], facts[row, _END_BYTE] = fields, at - one
            row += 1
        else:
            blank += 1
    return row, blank


def split(chunk: bytes, separator: str, columns: int) -> Records:
    # The loops have no bounds checks, and rely on a final newline to stop them.
    data = readonly_bytes(chunk if chunk.endswith(b"\n") else chunk + b"\n")
    text, most = data.copy(), count_lines(data)
    starts, ends = np.empty((2, most, columns), np.int32)
    facts: NDArray[np.int32] = np.empty((most, 4), np.int32)
    rows, blank = _split(data, ord(separator), text, starts, ends, facts)
    cells = Cells(readonly_bytes(text), starts[:rows], ends[:rows])
    facts = facts[:rows]
    return Records(cells, facts[:, _FIELDS], facts[:, _LINE], facts[:, _FIRST_BYTE:], blank)
