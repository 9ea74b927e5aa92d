"""The client's own threads."""

import functools
import itertools
import queue
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any, TypeVar

T = TypeVar("T")


class Senders(Executor):
    """Daemon threads, which start when needed and end when this is dropped.

    Once the main thread has ended, a ThreadPoolExecutor refuses the work of threads that go on, and
    keeps the process alive for that of daemons.
    """

    def __init__(self, most: int, name: str) -> None:
        self._most, self._name, self._submitted = most, name, itertools.count()
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()

    def submit(self, action: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        if next(self._submitted) < self._most:
            threading.Thread(target=_work, args=[self._jobs], name=self._name, daemon=True).start()
            weakref.finalize(self, self._jobs.put, None).atexit = False
        future: Future[T] = Future()
        self._jobs.put(functools.partial(_settle, future, lambda: action(*args, **kwargs)))
        return future


def _settle(future: Future[T], action: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(action())
        except BaseException as error:
            future.set_exception(error)


def _work(jobs: "queue.SimpleQueue[Callable[[], None] | None]") -> None:
    while job := jobs.get():
        job()
        del job  # It may hold the last reference to the senders.
