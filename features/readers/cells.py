"""Text as spans of one buffer, so that compiled loops read many columns without a copy."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar, cast

import numba
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Offsets = NDArray[np.int32]
Problems = dict[tuple[int, int], str]
"""What is wrong with the cell at each (row, column)."""
NOT_UTF8 = "expected UTF-8; name the file's encoding, as in --encoding cp1252"
_Function = TypeVar("_Function", bound=Callable[..., Any])


def compiled(function: _Function) -> _Function:
    """Compile a function to machine code that releases the GIL, and cache that code on disk."""
    try:
        return cast(_Function, numba.njit(nogil=True, cache=True)(function))
    except RuntimeError:
        # Numba found nowhere to write, as for a user with no home folder in a container.
        return cast(_Function, numba.njit(nogil=True)(function))


@compiled
def is_blank(byte: int) -> bool:
    return byte == 32 or 9 <= byte <= 13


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


def frozen_bytes(buffer: Any) -> Bytes:
    """Read-only, since a writable array would have every loop compiled a second time."""
    data = np.frombuffer(buffer, np.uint8)
    data.flags.writeable = False
    return data


@dataclass(frozen=True)
class Cells:
    data: Bytes
    starts: Offsets
    ends: Offsets
    """Both are [rows, columns], and contiguous."""

    @classmethod
    def of(cls, columns: Sequence[pa.Array]) -> Self:
        """From equally long arrays of strings or bytes. A null is empty."""
        joined = pa.concat_arrays([column.cast(pa.binary()) for column in columns]).fill_null(b"")
        _, offsets, data = joined.buffers()
        bounds = np.frombuffer(offsets, np.int32, len(joined) + 1)
        starts, ends = (b.reshape(len(columns), -1).T.copy() for b in (bounds[:-1], bounds[1:]))
        return cls(frozen_bytes(data or b""), starts, ends)

    def select(self, columns: Sequence[int]) -> "Cells":
        return Cells(self.data, self.starts.take(columns, axis=1), self.ends.take(columns, axis=1))

    def binary(self, where: Any) -> pa.Array:
        """A copy of the cells at a NumPy index that gives one dimension."""
        starts, ends = self.starts[where].copy(), self.ends[where].copy()
        offsets = np.zeros(len(starts) + 1, np.int32)
        np.cumsum(ends - starts, out=offsets[1:])
        packed = np.empty(offsets[-1], np.uint8)
        _pack(self.data, starts, ends, packed)
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(packed)]
        return pa.Array.from_buffers(pa.binary(), len(starts), buffers)

    def reread(
        self, odd: NDArray[np.bool_], read: Callable[[str], Any]
    ) -> tuple[list[Any], NDArray[np.int32], Problems]:
        """Call `read`, which raises ValueError to say what it expected, on each distinct odd cell.

        Returns its results (None for a failure), and which of them each odd cell has.
        """
        distinct = pc.dictionary_encode(self.binary(odd))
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
        places = np.argwhere(odd)[failed].tolist() if failures else []
        problems = {(r, c): failures[n] for (r, c), n in zip(places, which[failed], strict=True)}
        return results, which, problems


def quote(text: str) -> str:
    return repr(text if len(text) <= 60 else f"{text[:60]}...")


def as_strings(values: pa.Array) -> pa.Array:
    """For showing. Bytes that are not UTF-8 become replacement characters."""
    try:
        return values.cast(pa.string())
    except pa.ArrowInvalid:
        cells = values.fill_null(b"").to_pylist()
        return pa.array([cell.decode(errors="replace") for cell in cells], pa.string())
