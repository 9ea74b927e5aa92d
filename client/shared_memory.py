"""Hands inputs to a server on this host through shared memory, in place of the socket."""

import contextlib
import mmap
import os
import secrets
import weakref
from pathlib import Path

import numpy as np

from hotrow.bundle.signature import Arrays
from hotrow.client.transports.base import Connection, Placed, RejectedError

_FOLDER = Path("/dev/shm")
_ALIGNMENT = 64
_in_use: "weakref.WeakValueDictionary[str, Region]" = weakref.WeakValueDictionary()


def _padded(size: int) -> int:
    return size + -size % _ALIGNMENT


def room_for(inputs: Arrays) -> int:
    return sum(_padded(array.nbytes) for array in inputs.values())


def _prefix() -> str:
    """Process ids mean something only within their namespace."""
    return f"hotrow_{Path('/proc/self/ns/pid').stat().st_ino}_"


def _release_abandoned(connection: Connection) -> None:
    """Triton keeps a region until told otherwise, which a client that was killed never does."""
    prefix = _prefix()
    for name in connection.regions():
        if name.startswith(prefix) and name not in _in_use:
            owner = name.removeprefix(prefix).partition("_")[0]
            if owner == str(os.getpid()) or not Path("/proc", owner).exists():
                with contextlib.suppress(RejectedError):
                    connection.unregister(name)


class Region:
    """Raises OSError or RejectedError where the server cannot share memory with this process."""

    def __init__(self, connection: Connection, size: int) -> None:
        _release_abandoned(connection)
        self.name, self.size = f"{_prefix()}{os.getpid()}_{secrets.token_hex(8)}", size
        _in_use[self.name] = self
        descriptor = os.open(_FOLDER / self.name, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            # A full /dev/shm then fails here, and not with SIGBUS at the first write.
            os.posix_fallocate(descriptor, 0, size)
            self._memory = mmap.mmap(descriptor, size)
            connection.register(self.name, size)
        finally:
            # Both sides have mapped it by now, so no file need outlive a crash.
            (_FOLDER / self.name).unlink()
            os.close(descriptor)

    def place(self, inputs: Arrays) -> Placed:
        offsets, end = [], 0
        for array in inputs.values():
            np.ndarray(array.shape, array.dtype, self._memory, end)[...] = array
            offsets.append(end)
            end += _padded(array.nbytes)
        return Placed(self.name, tuple(offsets))
