"""Passes inputs to a server on the same host through Triton's system shared memory extension."""

import contextlib
import mmap
import os
import secrets
import weakref
from pathlib import Path

import numpy as np

from hotrow.bundle.signature import Arrays
from hotrow.client.transports.base import (
    MIN_BYTES_TO_RELEASE_GIL,
    Connection,
    RejectedError,
    SharedInputs,
)

_FOLDER = Path("/dev/shm")
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_ALIGNMENT = 64
_in_use: "weakref.WeakValueDictionary[str, Region]" = weakref.WeakValueDictionary()


def _padded(size: int) -> int:
    return size + -size % _ALIGNMENT


def region_size_for(inputs: Arrays) -> int:
    return sum(_padded(array.nbytes) for array in inputs.values())


def _prefix() -> str:
    """A process id is unique only within one PID namespace of one running kernel.

    The namespace's number is not enough, since the first one has the same number on every machine.
    """
    return f"hotrow_{_BOOT_ID.read_text().strip()}_{Path('/proc/self/ns/pid').stat().st_ino}_"


def _release_abandoned(connection: Connection) -> None:
    """Unregister the regions of clients that were killed, which Triton would keep for ever."""
    prefix = _prefix()
    for name in connection.regions():
        if name.startswith(prefix) and name not in _in_use:
            owner = name.removeprefix(prefix).partition("_")[0]
            if owner == str(os.getpid()) or not Path("/proc", owner).exists():
                with contextlib.suppress(RejectedError):
                    connection.unregister(name)


class Region:
    """A region of shared memory that is registered with the server.

    Creating one raises OSError or RejectedError if the server cannot share this process's memory.
    """

    def __init__(self, connection: Connection, size: int) -> None:
        _release_abandoned(connection)
        self.name, self.size = f"{_prefix()}{os.getpid()}_{secrets.token_hex(8)}", size
        _in_use[self.name] = self
        descriptor = os.open(_FOLDER / self.name, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            # If /dev/shm is full, this fails now rather than with SIGBUS at the first write.
            os.posix_fallocate(descriptor, 0, size)
            self._memory = mmap.mmap(descriptor, size)
            connection.register(self.name, size)
        finally:
            # Both sides have mapped the file, so it can go now, and a crash leaves nothing behind.
            (_FOLDER / self.name).unlink()
            os.close(descriptor)

    def write(self, inputs: Arrays) -> SharedInputs:
        offsets, end = [], 0
        for array in inputs.values():
            if array.nbytes < MIN_BYTES_TO_RELEASE_GIL and array.flags.c_contiguous:
                self._memory[end : end + array.nbytes] = array.data
            else:
                np.ndarray(array.shape, array.dtype, self._memory, end)[...] = array
            offsets.append(end)
            end += _padded(array.nbytes)
        return SharedInputs(self.name, tuple(offsets))
