"""The client's own threads."""

import asyncio
import functools
import itertools
import queue
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from hotrow.client.waking import Waiter, wake

Item = TypeVar("Item")
T = TypeVar("T")
Job = Callable[[], None]


class _Gathering(Generic[T]):
    """Wakes its caller only once: after the last result, or at the first error."""

    def __init__(self, count: int, waiter: Waiter) -> None:
        self._count, self._waiter, self._finished = count, waiter, itertools.count(1)
        self._results: dict[int, T] = {}
        self._errors: list[BaseException] = []
        self.is_wanted = True

    def compute(self, position: int, action: Callable[[Item], T], item: Item) -> None:
        if not self.is_wanted:
            return
        try:
            self._results[position] = action(item)
        except BaseException as error:
            self._errors.append(error)
            self.is_wanted, is_last = False, True
        else:
            is_last = next(self._finished) == self._count
        if is_last:
            wake([self._waiter], may_spin=False)

    def results(self) -> list[T]:
        if self._errors:
            raise self._errors[0]
        return [self._results[position] for position in range(self._count)]


class Senders:
    """Daemon threads, which start when needed and end when this is dropped.

    Once the main thread has ended, a ThreadPoolExecutor refuses the work of threads that go on, and
    keeps the process alive for that of daemons. It also wakes a caller for each result.
    """

    def __init__(self, most: int, name: str) -> None:
        self._most, self._name, self._started = most, name, itertools.count()
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()

    def start(self, job: Job) -> None:
        if next(self._started) < self._most:
            threading.Thread(target=_work, args=[self._jobs], name=self._name, daemon=True).start()
            weakref.finalize(self, self._jobs.put, None).atexit = False
        self._jobs.put(job)

    def map(self, action: Callable[[Item], T], items: Sequence[Item]) -> list[T]:
        """Items that have not begun are dropped when one fails, or when the caller leaves."""
        done = threading.Event()
        gathering = self._spread(action, items, done)
        try:
            if items:
                done.wait()
        finally:
            gathering.is_wanted = False
        return gathering.results()

    async def map_async(self, action: Callable[[Item], T], items: Sequence[Item]) -> list[T]:
        done = asyncio.get_running_loop().create_future()
        gathering = self._spread(action, items, done)
        try:
            if items:
                await done
        finally:
            gathering.is_wanted = False
        return gathering.results()

    def _spread(
        self, action: Callable[[Item], T], items: Sequence[Item], waiter: Waiter
    ) -> _Gathering[T]:
        gathering: _Gathering[T] = _Gathering(len(items), waiter)
        for position, item in enumerate(items):
            self.start(functools.partial(gathering.compute, position, action, item))
        return gathering


def _work(jobs: "queue.SimpleQueue[Job | None]") -> None:
    while job := jobs.get():
        job()
        del job  # It may hold the last reference to the senders.
