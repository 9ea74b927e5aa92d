"""Sends the small calls of many threads or tasks as a few requests.

A request costs both sides far more than a row does. So only `_LANES` requests of small calls are
under way at a time, and the calls that arrive meanwhile leave together in the next. No call waits
for a timer, and a lone caller sends its own request at once.
"""

import asyncio
import contextlib
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor

from hotrow.hps_config.signature import Arrays, join_batches
from hotrow.serving.client.session import Reply, Session
from hotrow.serving.client.transports.base import RejectedError

SMALL_ROWS = 32
_LANES = 2
# Threads that are woken all at once queue up for the GIL, and each must then be woken once more.
# So two are woken, and each of those wakes the next.
_WAKING_CHAINS = 2


class _Call:
    __slots__ = ("inputs", "is_awake", "outcome", "rows", "started", "waiter")
    outcome: Reply | Exception

    def __init__(
        self, inputs: Arrays, rows: int, waiter: "threading.Lock | asyncio.Future[None]"
    ) -> None:
        self.inputs, self.rows, self.waiter = inputs, rows, waiter
        self.started, self.is_awake = time.monotonic(), False

    def reply(self) -> Reply:
        if isinstance(self.outcome, Exception):
            raise self.outcome
        return self.outcome


def _resolve(futures: "list[asyncio.Future[None]]") -> None:
    for future in futures:
        if not future.cancelled():
            future.set_result(None)


class Joiner:
    def __init__(self, session: Session, max_batch: int) -> None:
        self._session, self._max_batch = session, max_batch
        self._senders = ThreadPoolExecutor(_LANES, "hotrow-join")
        # Calls wait only while no lane is free, and a lane is freed only when none waits.
        self._lock = threading.Lock()
        self._waiting: deque[_Call] = deque()
        self._free_lanes = _LANES
        self._to_wake: deque[tuple[_Call, threading.Lock]] = deque()

    def infer(self, inputs: Arrays, rows: int) -> Reply:
        done = threading.Lock()
        done.acquire()
        call = _Call(inputs, rows, done)
        with self._lock:
            if has_lane := self._free_lanes > 0:
                self._free_lanes -= 1
            else:
                self._waiting.append(call)
        if not has_lane:
            try:
                done.acquire()
            finally:
                call.is_awake = True
                self._wake_next()
            return call.reply()
        try:
            return self._session.infer(inputs)
        finally:
            if calls := self._take_or_free_lane():
                self._senders.submit(self._keep_sending, calls)

    async def infer_async(self, inputs: Arrays, rows: int) -> Reply:
        done = asyncio.get_running_loop().create_future()
        call = _Call(inputs, rows, done)
        with self._lock:
            self._waiting.append(call)
            if has_lane := self._free_lanes > 0:
                self._free_lanes -= 1
        if has_lane:
            self._senders.submit(self._keep_sending, [])
        await done
        return call.reply()

    def _take_or_free_lane(self) -> list[_Call]:
        calls: list[_Call] = []
        rows = 0
        with self._lock:
            while self._waiting and (not calls or rows + self._waiting[0].rows <= self._max_batch):
                calls.append(self._waiting.popleft())
                rows += calls[-1].rows
            self._free_lanes += not calls
        return calls

    def _keep_sending(self, calls: list[_Call]) -> None:
        while calls := calls or self._take_or_free_lane():
            self._answer(calls)
            self._wake(calls)
            calls = []

    def _wake(self, calls: list[_Call]) -> None:
        by_loop: dict[asyncio.AbstractEventLoop, list[asyncio.Future[None]]] = {}
        for call in calls:
            if isinstance(call.waiter, asyncio.Future):
                by_loop.setdefault(call.waiter.get_loop(), []).append(call.waiter)
            else:
                self._to_wake.append((call, call.waiter))
        for loop, futures in by_loop.items():
            with contextlib.suppress(RuntimeError):  # The loop has closed, so nobody waits.
                loop.call_soon_threadsafe(_resolve, futures)
        for _ in range(_WAKING_CHAINS):
            self._wake_next()

    def _wake_next(self) -> None:
        while True:
            try:
                call, done = self._to_wake.popleft()
            except IndexError:
                return
            done.release()
            if not call.is_awake:  # One that Ctrl-C woke has left, and would end the chain.
                return

    def _answer(self, calls: list[_Call]) -> None:
        try:
            inputs = join_batches([call.inputs for call in calls])
            outputs, served = self._session.infer(inputs, calls[0].started)
        except Exception as error:
            if isinstance(error, RejectedError) and len(calls) > 1:
                # Halving finds the calls at fault, which then fail alone.
                self._answer(calls[: len(calls) // 2])
                self._answer(calls[len(calls) // 2 :])
            else:
                for call in calls:
                    call.outcome = error
            return
        first = 0
        for call in calls:
            last = first + call.rows
            call.outcome = Reply({name: out[first:last] for name, out in outputs.items()}, served)
            first = last
