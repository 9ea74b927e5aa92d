"""Coalescing of small calls, against a stand-in for the server."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from hotrow.bundle.outputs import Outputs
from hotrow.client.coalescing import Coalescer
from hotrow.client.session import Reply
from support.waiting import eventually


class EchoSession:
    """Answers a request with its inputs, once it is allowed to. Requests are allowed in order."""

    def __init__(self, can_coalesce=True):
        self.served = SimpleNamespace(can_coalesce=can_coalesce)
        self.rows, self._allowed, self._changed = [], 0, threading.Condition()

    def allow(self, count):
        with self._changed:
            self._allowed += count
            self._changed.notify_all()

    def infer(self, inputs, started=None):
        with self._changed:
            number = len(self.rows)
            self.rows.append(len(inputs["k"]))
            self._changed.wait_for(lambda: number < self._allowed)
        return Reply(Outputs(inputs), self.served)


def echo(coalescer, number):
    return coalescer.infer({"k": np.array([number])}, 1).outputs["k"].item()


@pytest.mark.parametrize(("max_batch", "joined"), [(99, [10, 10]), (8, [8, 8])])
def test_queued_calls_are_shared_between_two_requests(max_batch, joined):
    session = EchoSession()
    coalescer = Coalescer(session, max_batch)
    with ThreadPoolExecutor(22) as pool:
        try:
            calls = [pool.submit(echo, coalescer, number) for number in range(22)]
            eventually(lambda: len(coalescer._queue) == 20)
            session.allow(2)
            eventually(lambda: len(session.rows) == 4)
            assert session.rows == [1, 1, *joined]
        finally:
            session.allow(22)
    assert [call.result() for call in calls] == list(range(22))


def test_calls_are_sent_again_singly_if_a_new_version_cannot_batch_them():
    session = EchoSession(can_coalesce=False)
    coalescer = Coalescer(session, 99)
    with ThreadPoolExecutor(8) as pool:
        try:
            calls = [pool.submit(echo, coalescer, number) for number in range(8)]
            eventually(lambda: len(coalescer._queue) == 6)
        finally:
            session.allow(99)
    assert [call.result() for call in calls] == list(range(8))
    assert max(session.rows) > 1
    assert session.rows.count(1) == 8


@pytest.mark.timeout(60)
def test_ctrl_c_ends_a_wait_and_the_calls_behind_it_are_still_answered(request):
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("only the main thread gets signals")
    # A shell starts background jobs with Ctrl-C ignored, and Python keeps that setting.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    session = EchoSession()
    coalescer = Coalescer(session, 99)

    def interrupt_once_queued():
        eventually(lambda: coalescer._queue)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with ThreadPoolExecutor(9) as pool:
        try:
            calls = [pool.submit(echo, coalescer, number) for number in range(2)]
            eventually(lambda: len(session.rows) == 2)
            pool.submit(interrupt_once_queued)
            with pytest.raises(KeyboardInterrupt):
                echo(coalescer, -1)
            calls += [pool.submit(echo, coalescer, number) for number in range(2, 8)]
            eventually(lambda: len(coalescer._queue) == 7)
        finally:
            session.allow(9)
    assert [call.result() for call in calls] == list(range(8))
