"""Staging buffers on the GPU, for lookups whose keys and rows are NumPy arrays."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from numpy.typing import NDArray

from hotrow.plugin import _native

THREAD_STREAM = 2
"""The handle cudaStreamPerThread, which CUDA maps to a separate stream for each thread."""

_SMALLEST_BYTES = 256


@contextmanager
def using_device(device: int) -> Iterator[None]:
    """Make `device` the current GPU until the block ends."""
    previous = _native.exchange_device(device)
    try:
        yield
    finally:
        _native.exchange_device(previous)


def stay_on_device(device: int | None) -> None:
    """Make `device` this thread's current GPU for good.

    A thread starts on GPU 0. Switching back to it after each call would create a CUDA context
    there, which takes memory on a GPU that this process does not use.
    """
    if device:
        _native.exchange_device(device)


class Staging(threading.local):
    """Named buffers that grow as needed and are reused. Each thread sees its own."""

    def __init__(self, device: int) -> None:
        self._device = device
        self._buffers: dict[str, _native.DeviceBuffer] = {}
        self.misses = _native.MissBuffer()

    def reserve(self, name: str, size: int) -> int:
        if name not in self._buffers or self._buffers[name].bytes < size:
            self._buffers.pop(name, None)
            self._buffers[name] = _native.DeviceBuffer(self._device, max(size, _SMALLEST_BYTES))
        return self._buffers[name].address

    def upload(self, name: str, array: NDArray[Any]) -> int:
        address = self.reserve(name, array.nbytes)
        self._buffers[name].upload(array.ctypes.data, array.nbytes, THREAD_STREAM)
        return address

    def download(self, name: str, into: NDArray[Any]) -> None:
        """Copy a buffer to the host, after the work that is queued on this thread's stream."""
        self._buffers[name].download(into.ctypes.data, into.nbytes, THREAD_STREAM)
