"""The key of a (column, id) pair. Stored tables depend on this function never changing."""

import numba
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

_FNV_OFFSET, _FNV_PRIME = np.uint64(0xCBF29CE484222325), np.uint64(0x100000001B3)


@numba.njit(nogil=True, cache=True)  # type: ignore[untyped-decorator]
def _hash_all(
    prefix: NDArray[np.uint8], text: NDArray[np.uint8], bounds: NDArray[np.int64]
) -> NDArray[np.uint64]:
    start = _FNV_OFFSET
    for byte in prefix:
        start = (start ^ byte) * _FNV_PRIME
    hashes = np.empty(len(bounds) - 1, np.uint64)
    for i in range(len(hashes)):
        value = start
        for byte in text[bounds[i] : bounds[i + 1]]:
            value = (value ^ byte) * _FNV_PRIME
        hashes[i] = value
    return hashes


def keys_of(column: str, ids: pa.Array) -> NDArray[np.int64]:
    """64-bit FNV-1a of the column's name, a zero byte and the id, in UTF-8, read as signed.

    A missing id is the empty string, so it has a key of its own in each column.
    """
    strings = ids.fill_null("").cast(pa.large_string())
    _, offsets, text = strings.buffers()
    bounds = np.frombuffer(offsets, np.int64, len(strings) + 1, strings.offset * 8)
    prefix = np.frombuffer(column.encode() + b"\0", np.uint8)
    hashes: NDArray[np.uint64] = _hash_all(prefix, np.frombuffer(text, np.uint8), bounds)
    return hashes.view(np.int64)


def fold_to_int32(keys: NDArray[np.int64]) -> NDArray[np.int32]:
    """The two halves XORed. Ids then start to share keys at around 100,000 distinct ones."""
    return (keys ^ (keys >> 32)).astype(np.int32)
