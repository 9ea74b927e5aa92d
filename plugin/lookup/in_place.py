"""Lookups whose rows go straight into a caller's memory on a GPU."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotrow.common.errors import HotrowError
from hotrow.plugin import _native
from hotrow.plugin.lookup.foreign_arrays import DEFAULT_STREAM, View
from hotrow.plugin.lookup.staging import using_device
from hotrow.plugin.lookup.table import Table


def look_up_in_place(table: Table, keys: View, out: View) -> None:
    """Both are on one GPU. Waits only where one of them names no stream, or another one."""
    assert out.device is not None
    if keys.dtype.kind not in "iu" or keys.dtype.itemsize < 4:
        raise HotrowError(f"keys: found {keys.dtype}, expected integers of 32 or 64 bits")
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
        keys.step("keys"),
        # The kernel reads 32 bits as signed.
        2**32 if keys.dtype == np.uint32 else 0,
    )
    if out.stream is not None and keys.stream == out.stream:
        _native.lookup_many_async([request], out.stream)
        return
    with using_device(out.device):
        _native.synchronize(keys.stream or DEFAULT_STREAM)
        _native.lookup_many_async([request], out.stream or DEFAULT_STREAM)
        _native.synchronize(out.stream or DEFAULT_STREAM)


def look_up_from_host(table: Table, keys: NDArray[np.int64], out: View) -> None:
    assert out.device is not None
    buffer = _native.DeviceBuffer(out.device, max(keys.nbytes, 1))
    buffer.upload(keys.ctypes.data, keys.nbytes, DEFAULT_STREAM)
    look_up_in_place(
        table, View(buffer, buffer.address, keys.shape, None, keys.dtype, out.device), out
    )


def on_host(keys: View) -> NDArray[Any]:
    """The keys themselves if they lie on the host, and otherwise a copy."""
    if keys.device is None:
        return keys.on_host()
    step = keys.step("keys")
    span = np.empty(abs(step) * (keys.size - 1) + 1 if keys.size else 0, keys.dtype)
    before = span.nbytes - keys.dtype.itemsize if step < 0 else 0
    with using_device(keys.device):
        _native.download(
            span.ctypes.data, keys.address - before, span.nbytes, keys.stream or DEFAULT_STREAM
        )
    return replace(keys, owner=span, address=span.ctypes.data + before, device=None).on_host()
