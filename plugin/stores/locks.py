"""File locks on paths that their holders may delete."""

import fcntl
import os
from pathlib import Path


def lock_path(path: Path, open_flags: int, operation: int) -> int:
    """Open and `flock` a path, and return the descriptor.

    Raises FileNotFoundError if the previous holder deleted the path after it was opened here,
    because a lock on the deleted file would exclude nobody.
    """
    descriptor = os.open(path, open_flags, 0o600)
    try:
        fcntl.flock(descriptor, operation)
        if not os.path.samestat(os.fstat(descriptor), path.stat()):
            raise FileNotFoundError(path)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


class SocketLock:
    """Only the process that holds this lock may run the store of a socket."""

    def __init__(self, socket_path: str) -> None:
        self._path = Path(f"{socket_path}.lock")
        self.descriptor: int | None = None

    def try_acquire(self) -> bool:
        if self.descriptor is None:
            try:
                flags, operation = os.O_RDWR | os.O_CREAT, fcntl.LOCK_EX | fcntl.LOCK_NB
                self.descriptor = lock_path(self._path, flags, operation)
            except (BlockingIOError, FileNotFoundError):
                return False
        return True

    def release(self) -> None:
        if self.descriptor is not None:
            self._path.unlink(missing_ok=True)
            os.close(self.descriptor)
            self.descriptor = None
