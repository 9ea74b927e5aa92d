"""Holds cells as spans of one buffer, so that compiled loops read many columns without a copy."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from hotrow.common.jit import compiled

Bytes = NDArray[np.uint8]
Offsets = NDArray[np.int32]
Problems = dict[tuple[int, int], str]
"""What is wrong with the cell at each (row, column)."""
NOT_UTF8 = "which is not UTF-8; name the file's encoding, as in --encoding cp1252"
_SPACE, _TAB, _RETURN = b" \t\r"
_QUOTED_CHARACTERS = 60


@compiled
def is_blank(byte: int) -> bool:
    """Tell whether a byte is ASCII white space."""
    return byte == _SPACE or _TAB <= byte <= _RETURN


@compiled
def trim(data: Bytes, start: int, end: int) -> tuple[int, int]:
    while start < end and is_blank(data[start]):
        start += 1
    while start < end and is_blank(data[end - 1]):
        end -= 1
    return start, end


@compiled
def _pack(data: Bytes, starts: Offsets, ends: Offsets, packed: Bytes) -> None:
    written = 0
    for cell in range(len(starts)):
        for at in range(starts[cell], ends[cell]):
            packed[written] = data[at]
            written += 1


def readonly_bytes(buffer: Any) -> Bytes:
    """View a buffer as read-only. Numba would compile each loop again for a writable array."""
    data = np.frombuffer(buffer, np.uint8)
    data.flags.writeable = False
    return data


@dataclass(frozen=True)
class Cells:
    data: Bytes
    starts: Offsets
    ends: Offsets
    """`starts` and `ends` are contiguous, and have the shape [rows, columns]."""

    @classmethod
    def of(cls, columns: Sequence[pa.Array]) -> Self:
        """Build cells from equally long arrays of strings or bytes. A null becomes empty."""
        joined = pa.concat_arrays([column.cast(pa.binary()) for column in columns]).fill_null(b"")
        _, offsets, data = joined.buffers()
        bounds = np.frombuffer(offsets, np.int32, len(joined) + 1)
        starts = bounds[:-1].reshape(len(columns), -1).T.copy()
        ends = bounds[1:].reshape(len(columns), -1).T.copy()
        return cls(readonly_bytes(data or b""), starts, ends)

    def select(self, columns: Sequence[int]) -> "Cells":
        return Cells(self.data, self.starts.take(columns, axis=1), self.ends.take(columns, axis=1))

    def binary(self, where: Any) -> pa.Array:
        """Copy some cells into an Arrow array. `where` is a NumPy index with a 1-D result."""
        starts, ends = self.starts[where].copy(), self.ends[where].copy()
        offsets = np.zeros(len(starts) + 1, np.int32)
        np.cumsum(ends - starts, out=offsets[1:])
        packed = np.empty(offsets[-1], np.uint8)
        _pack(self.data, starts, ends, packed)
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(packed)]
        return pa.Array.from_buffers(pa.binary(), len(starts), buffers)

    def parse_distinct(
        self, mask: NDArray[np.bool_], read: Callable[[str], Any]
    ) -> tuple[list[Any], NDArray[np.int32], Problems]:
        """Call `read` once on each distinct cell in `mask`. This is the compiled loops' slow path.

        `read` raises ValueError to say what it expected. This returns its results (None for a
        failure), each masked cell's index into those results, and the problems.
        """
        distinct = pc.dictionary_encode(self.binary(mask))
        results, failures = [], {}
        for number, cell in enumerate(distinct.dictionary.to_pylist()):
            try:
                results.append(read(cell.decode()))
            except ValueError as error:
                results.append(None)
                cause = NOT_UTF8 if isinstance(error, UnicodeDecodeError) else error
                failures[number] = f"found {quote(cell.decode(errors='replace'))}, {cause}"
        which = distinct.indices.to_numpy()
        failed = np.isin(which, list(failures))
        problems = {}
        if failures:
            places = np.argwhere(mask)[failed].tolist()
            for (row, column), number in zip(places, which[failed], strict=True):
                problems[row, column] = failures[number]
        return results, which, problems


def quote(text: str) -> str:
    return repr(text if len(text) <= _QUOTED_CHARACTERS else f"{text[:_QUOTED_CHARACTERS]}...")


def as_strings(values: pa.Array) -> pa.Array:
    """Decode cells for display. Bytes that are not UTF-8 become replacement characters."""
    try:
        return values.cast(pa.string())
    except pa.ArrowInvalid:
        cells = values.fill_null(b"").to_pylist()
        return pa.array([cell.decode(errors="replace") for cell in cells], pa.string())
