"""Splits delimited text into cells.

Arrow's CSV reader takes twice as long for this step alone as all of our encoding may, and it drops
a ragged row where scoring must keep its place.

A quote opens a cell only if another closes it just before a separator or the end of a line. Any
other quote is an ordinary character, as tab-separated logs intend.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hotrow.features.readers.cells import Bytes, Cells, Offsets, compiled, frozen_bytes, is_blank

LONGEST_CELL = 1 << 20
_NEWLINE, _RETURN, _SPACE, _QUOTE = b'\n\r "'
_UNQUOTED, _UNDECIDED = -1, -2


@dataclass(frozen=True)
class Records:
    """The rows that hold anything but blanks and separators."""

    cells: Cells
    """A row's missing cells are empty, and its extra ones are left out."""
    fields: Offsets
    lines: Offsets
    """The line that each row starts on, from 0."""
    spans: Offsets
    """Each row's first byte and the one after its last."""


@compiled
def count_lines(data: Bytes) -> int:
    count = 0
    for at in range(len(data)):
        count += data[at] == _NEWLINE
    return count


@compiled
def _quotes(data: Bytes, start: int, separator: int) -> tuple[int, int]:
    """Where the quotes around the cell at `start` are. `_UNDECIDED` needs more of the file."""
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
    """How many leading bytes hold only whole rows, given that a quoted cell may span lines."""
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
    """Copy a quoted cell to the same place in `text`, less doubled quotes. Returns its end."""
    end = at = opening + 1
    while at < closing:
        text[end] = data[at]
        end += 1
        at += 2 if data[at] == _QUOTE else 1
    return end


@compiled
def _split(
    data: Bytes, separator: int, text: Bytes, starts: Offsets, ends: Offsets, facts: Offsets
) -> int:
    # Unsigned positions spare the inner loop NumPy's test for a negative index.
    size, at, one = np.uint64(len(data)), np.uint64(0), np.uint64(1)
    row = line = 0
    while at < size:
        facts[row, 1], facts[row, 2] = line, at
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
            facts[row, 0], facts[row, 3] = fields, at - one
            row += 1
    return row


def split(chunk: bytes, separator: str, columns: int) -> Records:
    # The loops rely on a last line end to stop them.
    data = frozen_bytes(chunk if chunk.endswith(b"\n") else chunk + b"\n")
    text, most = data.copy(), count_lines(data)
    starts, ends = np.empty((2, most, columns), np.int32)
    facts: NDArray[np.int32] = np.empty((most, 4), np.int32)
    rows = _split(data, ord(separator), text, starts, ends, facts)
    cells = Cells(frozen_bytes(text), starts[:rows], ends[:rows])
    return Records(cells, facts[:rows, 0], facts[:rows, 1], facts[:rows, 2:])
