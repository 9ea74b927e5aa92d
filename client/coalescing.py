"""Request coalescing: the small calls of many threads or tasks are sent as a few requests.

A request costs the client and the server far more than a row does. So at most `_MAX_IN_FLIGHT`
requests of small calls are in flight, and the calls that arrive meanwhile are sent together in the
next one. There is no timer, and a lone caller sends its own request at once.

The invariant is that a call is queued only while some sender holds a slot, and a sender frees its
slot only when the queue is empty. One lock guards both, so no call is left behind.
"""

import asyncio
import contextlib
import math
import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterable

from hotrow.bundle.outputs import Outputs
from hotrow.bundle.signature import Arrays, join_batches
from hotrow.client.executor import DaemonExecutor
from hotrow.client.session import Reply, Session
from hotrow.client.transports.base import RejectedError

MAX_COALESCED_ROWS = 32
"""A call with more rows than this gets a request of its own."""
_MAX_IN_FLIGHT = 2
_MAX_WAKE_SECONDS = 0.02


class _Call:
    __slots__ = ("inputs", "outcome", "rows", "started", "waiter", "wake_queue")
    outcome: Reply | Exception
    wake_queue: deque[threading.Lock]
    """The locks of the threads that are still to be woken for the same reply."""

    def __init__(
        self, inputs: Arrays, rows: int, waiter: "threading.Lock | asyncio.Future[None]"
    ) -> None:
        """`waiter` is a held lock for a thread, and a future for a task."""
        self.inputs, self.rows, self.waiter = inputs, rows, waiter
        self.started = time.monotonic()

    def reply(self) -> Reply:
        if isinstance(self.outcome, Exception):
            raise self.outcome
        return self.outcome


class Coalescer:
    def __init__(self, session: Session, max_batch: int) -> None:
        self._session, self._max_batch = session, max_batch
        self._executor = DaemonExecutor(_MAX_IN_FLIGHT, "hotrow-coalesce")
        self._lock = threading.Lock()
        self._queue: deque[_Call] = deque()
        self._free_slots = _MAX_IN_FLIGHT
        self._calls_in_flight = 0

    def infer(self, inputs: Arrays, rows: int) -> Reply:
        answered = threading.Lock()
        answered.acquire()
        call = _Call(inputs, rows, answered)
        with self._lock:
            has_slot = self._take_slot()
            if not has_slot:
                self._queue.append(call)
        if not has_slot:
            answered.acquire()
            _wake_next(call.wake_queue)
            return call.reply()
        try:
            return self._session.infer(inputs)
        finally:
            # The slot passes to a background thread, so that this caller can return.
            if calls := self._next_calls(finished=0):
                self._executor.submit(lambda: self._send_until_idle(calls))

    async def infer_async(self, inputs: Arrays, rows: int) -> Reply:
        answered = asyncio.get_running_loop().create_future()
        call = _Call(inputs, rows, answered)
        with self._lock:
            self._queue.append(call)
            has_slot = self._take_slot()
        if has_slot:
            self._executor.submit(lambda: self._send_until_idle(self._next_calls(finished=0)))
        await answered
        return call.reply()

    def _take_slot(self) -> bool:
        if self._free_slots == 0:
            return False
        self._free_slots -= 1
        return True

    def _next_calls(self, finished: int) -> list[_Call]:
        """Dequeue the calls for a slot's next request, or free the slot if there are none.

        A slot takes only its share of all the callers, so that some of them prepare their next
        calls while the server scores the others.
        """
        calls: list[_Call] = []
        rows = 0
        with self._lock:
            self._calls_in_flight -= finished
            share = math.ceil((len(self._queue) + self._calls_in_flight) / _MAX_IN_FLIGHT)
            while self._queue and len(calls) < share:
                rows += self._queue[0].rows
                if calls and rows > self._max_batch:
                    break
                calls.append(self._queue.popleft())
            self._calls_in_flight += len(calls)
            if not calls:
                self._free_slots += 1
        return calls

    def _send_until_idle(self, calls: list[_Call]) -> None:
        while calls:
            self._send(calls)
            _wake_tasks(calls)
            _wake_threads(calls)
            calls = self._next_calls(finished=len(calls))

    def _send(self, calls: list[_Call]) -> None:
        """Send the calls as one request, and set the outcome of each."""
        try:
            inputs = join_batches([call.inputs for call in calls])
            outputs, served = self._session.infer(inputs, calls[0].started)
        except Exception as error:
            if isinstance(error, RejectedError) and len(calls) > 1:
                # Bisect, so that only the calls at fault fail.
                self._send(calls[: len(calls) // 2])
                self._send(calls[len(calls) // 2 :])
            else:
                for call in calls:
                    call.outcome = error
            return
        if len(calls) > 1 and not served.can_coalesce:
            # A new version has taken over whose rows may affect each other.
            for call in calls:
                self._send([call])
            return
        if len(calls) == 1:
            calls[0].outcome = Reply(outputs, served)
            return
        first = 0
        for call in calls:
            last = first + call.rows
            own = {name: out[first:last] for name, out in outputs.items()}
            call.outcome = Reply(Outputs.of(own, outputs.version), served)
            first = last


def _wake_threads(calls: Iterable[_Call]) -> None:
    """Wake the threads in a chain, each by the one before it, and this thread after the last.

    Threads that are woken together only queue for the GIL. Going last also lets callers in a loop
    queue their next calls first, which about doubles the size of the next request.
    """
    wake_queue: deque[threading.Lock] = deque()
    for call in calls:
        if not isinstance(call.waiter, asyncio.Future):
            call.wake_queue = wake_queue
            wake_queue.append(call.waiter)
    all_woken = threading.Lock()
    all_woken.acquire()
    wake_queue.append(all_woken)
    _wake_next(wake_queue)
    # The chain breaks at a caller that Ctrl-C has interrupted, and crawls if another thread hogs
    # the GIL. The rest are then woken together.
    all_woken.acquire(timeout=_MAX_WAKE_SECONDS)
    while wake_queue:
        _wake_next(wake_queue)


def _wake_next(wake_queue: deque[threading.Lock]) -> None:
    with contextlib.suppress(IndexError):
        wake_queue.popleft().release()


def _wake_tasks(calls: Iterable[_Call]) -> None:
    """Waking an event loop takes a system call, so each loop is woken once for all its tasks."""
    by_loop: dict[asyncio.AbstractEventLoop, list[asyncio.Future[None]]] = defaultdict(list)
    for call in calls:
        if isinstance(call.waiter, asyncio.Future):
            by_loop[call.waiter.get_loop()].append(call.waiter)
    for loop, futures in by_loop.items():
        with contextlib.suppress(RuntimeError):  # The loop has closed, so no task is waiting.
            loop.call_soon_threadsafe(_resolve, futures)


def _resolve(futures: Iterable[asyncio.Future[None]]) -> None:
    for future in futures:
        if not future.cancelled():
            future.set_result(None)
