"""Lookups whose rows go straight into a caller's memory on a GPU."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotrow.common.errors import HotrowError
from hotrow.plugin import _native
from hotrow.plugin.lookup.foreign_arrays import DEFAULT_STREAM, ArrayView
from hotrow.plugin.lookup.staging import using_device
from hotrow.plugin.lookup.table import Table


def look_up_in_place(table: Table, keys: ArrayView, out: ArrayView) -> None:
    """Both arrays must be on one GPU. The call is asynchronous if they have the same stream."""
    assert out.device is not None
    if keys.dtype.kind not in "iu" or keys.dtype.itemsize < 4:
        raise HotrowError(f"keys: found {keys.dtype}, expected integers of 32 or 64 bits")
    # The kernel reads 32-bit keys as signed, and adds this offset to negative ones.
    negative_offset = 2**32 if keys.dtype == np.uint32 else 0
    request = _native.LookupRequest(
        table.cache(out.device),
        keys.address,
        keys.dtype.itemsize == 8,
        keys.size,
        out.address,
        out.dtype == np.float16,
        _native.Pooling(),
        0,
        0,
        key_stride=keys.flat_stride("keys"),
        negative_offset=negative_offset,
    )
    if out.stream is not None and keys.stream == out.stream:
        _native.lookup_many_async([request], out.stream)
        return
    with using_device(out.device):
        _native.synchronize(keys.stream or DEFAULT_STREAM)
        _native.lookup_many_async([request], out.stream or DEFAULT_STREAM)
        _native.synchronize(out.stream or DEFAULT_STREAM)


def look_up_from_host(table: Table, keys: NDArray[np.int64], out: ArrayView) -> None:
    """Upload the keys, and write their rows to `out` on its GPU."""
    assert out.device is not None
    buffer = _native.DeviceBuffer(out.device, max(keys.nbytes, 1))
    buffer.upload(keys.ctypes.data, keys.nbytes, DEFAULT_STREAM)
    uploaded = ArrayView(buffer, buffer.address, keys.shape, None, keys.dtype, out.device)
    look_up_in_place(table, uploaded, out)


def to_numpy(keys: ArrayView) -> NDArray[Any]:
    """Return the keys as a NumPy array, which is a copy if they are on a GPU."""
    if keys.device is None:
        return keys.as_numpy()
    if keys.size == 0:
        return np.empty(keys.shape, keys.dtype)
    # Download the whole range that the keys span, and then pick them out of it.
    stride = keys.flat_stride("keys")
    span = np.empty(abs(stride) * (keys.size - 1) + 1, keys.dtype)
    first_key_offset = span.nbytes - keys.dtype.itemsize if stride < 0 else 0
    stream = keys.stream or DEFAULT_STREAM
    with using_device(keys.device):
        _native.download(span.ctypes.data, keys.address - first_key_offset, span.nbytes, stream)
    address = span.ctypes.data + first_key_offset
    return replace(keys, owner=span, address=address, device=None).as_numpy()
