import contextlib
import os
import signal
import time
from pathlib import Path


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return value


def freeze(process_id):
    """Returns when it has stopped. Its threads work on until one of them has taken the signal."""

    def has_stopped():
        with contextlib.suppress(OSError):  # A thread has just ended.
            threads = Path(f"/proc/{process_id}/task").glob("*/stat")
            return {stat.read_text().rpartition(")")[2].split()[0] for stat in threads} == {"T"}

    os.kill(process_id, signal.SIGSTOP)
    eventually(has_stopped)


def thaw(process_id):
    """Returns when the busy process has used more processor time, and so has moved on."""

    def ticks():
        return Path(f"/proc/{process_id}/stat").read_text().rpartition(")")[2].split()[11:13]

    before = ticks()
    os.kill(process_id, signal.SIGCONT)
    eventually(lambda: ticks() != before)


@contextlib.contextmanager
def frozen(process_id):
    freeze(process_id)
    try:
        yield
    finally:
        os.kill(process_id, signal.SIGCONT)
