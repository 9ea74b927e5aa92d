"""The threads on which the client sends requests."""

import asyncio
import functools
import itertools
import queue
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from typing import Any, TypeVar

Item = TypeVar("Item")
T = TypeVar("T")
_Jobs = queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]


class DaemonExecutor:
    """A pool of daemon threads, which start on demand and end when the pool is garbage collected.

    `ThreadPoolExecutor` cannot be used. Once the main thread has returned, it refuses work from
    the threads that are still running, as in a web server that serves from worker threads.
    """

    def __init__(self, max_workers: int, name: str) -> None:
        self._max_workers, self._name = max_workers, name
        self._submitted = itertools.count()
        self._jobs: _Jobs = queue.SimpleQueue()

    def submit(self, job: Callable[[], T]) -> Future[T]:
        if next(self._submitted) < self._max_workers:
            threading.Thread(target=_work, args=[self._jobs], name=self._name, daemon=True).start()
            stop_thread = weakref.finalize(self, self._jobs.put, None)
            stop_thread.atexit = False
        future: Future[T] = Future()
        self._jobs.put((future, job))
        return future

    def map(self, action: Callable[[Item], T], items: Sequence[Item]) -> list[T]:
        """Return the results in order. An error or an interrupt cancels the items still queued."""
        futures = [self.submit(functools.partial(action, item)) for item in items]
        try:
            # Waiting for all at once wakes this thread once, which leaves the GIL to the senders.
            done, _ = wait(futures, return_when=FIRST_EXCEPTION)
            return [future.result() for future in futures if future in done]
        finally:
            _cancel(futures)

    async def map_async(self, action: Callable[[Item], T], items: Sequence[Item]) -> list[T]:
        """The same as `map`, for a coroutine."""
        futures = [self.submit(functools.partial(action, item)) for item in items]
        try:
            return await asyncio.gather(*map(asyncio.wrap_future, futures))
        finally:
            _cancel(futures)


def _cancel(futures: Sequence[Future[Any]]) -> None:
    """The last goes first. Otherwise a thread could skip those cancelled and start a later one."""
    for future in reversed(futures):
        future.cancel()


def _work(jobs: _Jobs) -> None:
    while entry := jobs.get():
        _run(*entry)
        del entry  # The job may hold the last reference to the pool.


def _run(future: Future[T], job: Callable[[], T]) -> None:
    if not future.set_running_or_notify_cancel():
        return
    try:
        future.set_result(job())
    except BaseException as error:
        future.set_exception(error)
