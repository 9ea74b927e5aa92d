"""Sends the small calls of many threads or tasks as a few requests.

A request costs both sides far more than a row does. So only `_LANES` requests of small calls are
under way at a time, and the calls that arrive meanwhile leave together in the next. No call waits
for a timer, and a lone caller sends its own request at once.
"""

import asyncio
import threading
import time
from collections import deque

from hotrow.bundle.signature import Arrays, join_batches
from hotrow.client.senders import Senders
from hotrow.client.session import Reply, Session
from hotrow.client.transports.base import RejectedError
from hotrow.client.waking import Waiter, has_cores_to_spin, thread_waiter, wake

SMALL_ROWS = 32
_LANES = 2


class _Call:
    __slots__ = ("inputs", "outcome", "rows", "started", "waiter")
    outcome: Reply | Exception

    def __init__(self, inputs: Arrays, rows: int, waiter: Waiter) -> None:
        self.inputs, self.rows, self.waiter = inputs, rows, waiter
        self.started = time.monotonic()

    def reply(self) -> Reply:
        if isinstance(self.outcome, Exception):
            raise self.outcome
        return self.outcome


class Joiner:
    def __init__(self, session: Session, max_batch: int) -> None:
        self._session, self._max_batch = session, max_batch
        self._senders = Senders(_LANES, "hotrow-join")
        self._may_spin = has_cores_to_spin()
        # Calls wait only while no lane is free, and a lane is freed only when none waits.
        self._lock = threading.Lock()
        self._waiting: deque[_Call] = deque()
        self._free_lanes = _LANES
        self._calls_under_way = 0

    def infer(self, inputs: Arrays, rows: int) -> Reply:
        done = thread_waiter()
        call = _Call(inputs, rows, done)
        with self._lock:
            if has_lane := self._free_lanes > 0:
                self._free_lanes -= 1
            else:
                self._waiting.append(call)
        if not has_lane:
            done.wait()
            return call.reply()
        try:
            return self._session.infer(inputs)
        finally:
            if calls := self._take_or_free_lane(0):
                self._senders.start(lambda: self._keep_sending(calls))

    async def infer_async(self, inputs: Arrays, rows: int) -> Reply:
        done = asyncio.get_running_loop().create_future()
        call = _Call(inputs, rows, done)
        with self._lock:
            self._waiting.append(call)
            if has_lane := self._free_lanes > 0:
                self._free_lanes -= 1
        if has_lane:
            self._senders.start(lambda: self._keep_sending(self._take_or_free_lane(0)))
        await done
        return call.reply()

    def _take_or_free_lane(self, answered: int) -> list[_Call]:
        """A lane takes only its share, so that some callers run while the server has the rest."""
        calls: list[_Call] = []
        rows, waiting = 0, self._waiting
        with self._lock:
            self._calls_under_way -= answered
            share = -(-(len(waiting) + self._calls_under_way) // _LANES)
            for _ in range(min(share, len(waiting))):
                rows += waiting[0].rows
                if calls and rows > self._max_batch:
                    break
                calls.append(waiting.popleft())
            self._calls_under_way += len(calls)
            self._free_lanes += not calls
        return calls

    def _keep_sending(self, calls: list[_Call]) -> None:
        while calls:
            self._answer(calls)
            wake([call.waiter for call in calls], self._may_spin)
            calls = self._take_or_free_lane(len(calls))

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
