"""How a caller waits for its answer, and how the callers of one request are woken."""

import asyncio
import contextlib
import os
import threading
from collections.abc import Iterable
from pathlib import Path
from types import BuiltinFunctionType
from typing import TypeAlias

from hotrow.client._turns import Turn, give

Waiter: TypeAlias = "Turn | threading.Event | asyncio.Future[None]"

_CGROUP = Path("/sys/fs/cgroup")
_QUOTA_FILES = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])
# One for the caller whose turn it is, and one for each that spins behind it.
_CORES_TO_SPIN = 5


def has_cores_to_spin() -> bool:
    """Spinning past a container's CPU quota would stop the whole process for a while."""
    cores: float = len(os.sched_getaffinity(0))
    for names in _QUOTA_FILES:
        with contextlib.suppress(OSError, ValueError):  # No limit is "max" in v2, and -1 in v1.
            quota, period = map(int, " ".join((_CGROUP / n).read_text() for n in names).split())
            cores = min(cores, quota / period) if quota > 0 else cores
    return cores >= _CORES_TO_SPIN


def thread_waiter() -> Turn | threading.Event:
    """Where gevent or eventlet has patched `threading`, a turn would block all their threads."""
    return Turn() if type(threading.get_ident) is BuiltinFunctionType else threading.Event()


def wake(waiters: Iterable[Waiter], may_spin: bool) -> None:
    """Returns when the threads among them have run, so that their next calls are in."""
    turns = []
    by_loop: dict[asyncio.AbstractEventLoop, list[asyncio.Future[None]]] = {}
    for waiter in waiters:
        if isinstance(waiter, Turn):
            turns.append(waiter)
        elif isinstance(waiter, threading.Event):
            waiter.set()
        else:
            by_loop.setdefault(waiter.get_loop(), []).append(waiter)
    for loop, futures in by_loop.items():
        with contextlib.suppress(RuntimeError):  # The loop has closed, so nobody waits.
            loop.call_soon_threadsafe(_resolve, futures)
    give(turns, may_spin)


def _resolve(futures: "list[asyncio.Future[None]]") -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)
