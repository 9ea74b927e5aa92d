"""Turns, and the joining and sending of calls around them. No server is needed."""

import asyncio
import importlib.util
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from hotrow.client import _turns, waking
from hotrow.client.joining import Joiner
from hotrow.client.senders import Senders
from hotrow.client.session import Reply
from support.waiting import eventually


@pytest.fixture(scope="module")
def turns():
    """Under `make sanitize`, the sanitised copy."""
    if not (path := os.environ.get("HOTROW_TEST_TURNS")):
        return _turns
    return importlib.util.module_from_spec(importlib.util.spec_from_file_location("_turns", path))


@pytest.mark.parametrize("may_spin", [False, True])
def test_every_thread_wakes_and_none_before_its_turn_is_given(turns, may_spin):
    """Some threads come straight back, some dawdle, and some get their turn before they wait."""
    waiting, given, finished = [], set(), threading.Event()

    def call(seed):
        choices = random.Random(seed)
        for _ in range(200):
            turn = turns.Turn()
            waiting.append(turn)
            if choices.random() < 0.05:
                time.sleep(choices.random() / 1000)
            turn.wait()
            given.remove(turn)

    def answer():
        while not finished.wait(0.0002):
            with taking:
                taken = [waiting.pop(0) for _ in range(min(len(waiting), 10))]
            given.update(taken)
            turns.give(taken, may_spin)

    taking = threading.Lock()
    with ThreadPoolExecutor(26) as pool:
        lanes = [pool.submit(answer) for _ in range(2)]
        try:
            list(pool.map(call, range(24)))
        finally:
            finished.set()
    assert [lane.result() for lane in lanes] == [None, None]
    assert not waiting and not given


@pytest.fixture
def signalled():
    """Runs a handler while the main thread waits."""

    def arrange(handler):
        signal.signal(signal.SIGUSR1, lambda *_: handler())
        main = threading.main_thread().ident
        threading.Timer(0.1, signal.pthread_kill, [main, signal.SIGUSR1]).start()

    if threading.current_thread() is not threading.main_thread():
        pytest.skip("needs the main thread")
    previous = signal.getsignal(signal.SIGUSR1)
    yield arrange
    signal.signal(signal.SIGUSR1, previous)


def test_ctrl_c_ends_a_wait_and_holds_nobody_up(turns, signalled):
    left, others = turns.Turn(), [turns.Turn() for _ in range(6)]
    with ThreadPoolExecutor(len(others)) as pool:
        waits = [pool.submit(turn.wait) for turn in others]
        signalled(lambda: signal.default_int_handler(signal.SIGINT, None))
        with pytest.raises(KeyboardInterrupt):
            left.wait()
        assert not any(wait.done() for wait in waits)
        turns.give([left, *others], True)


@pytest.mark.parametrize("delay", [None, 0.05], ids=["by the handler", "later"])
def test_a_wait_outlasts_other_signals(turns, signalled, delay):
    turn, events = turns.Turn(), []

    def give():
        events.append("given")
        turns.give([turn], True)

    signalled(threading.Timer(delay, give).start if delay else give)
    turn.wait()
    assert events == ["given"]


@pytest.mark.parametrize(
    ("cores", "files", "spins"),
    [
        (16, {}, True),
        (2, {}, False),
        (16, {"cpu.max": "max 100000\n"}, True),
        (16, {"cpu.max": "150000 100000\n"}, False),
        (2, {"cpu.max": "800000 100000\n"}, False),
        (16, {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, True),
        (16, {"cpu/cpu.cfs_quota_us": "200000\n", "cpu/cpu.cfs_period_us": "100000\n"}, False),
    ],
)
def test_threads_spin_only_with_cores_to_spare(tmp_path, monkeypatch, cores, files, spins):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(waking, "_CGROUP", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(cores)))
    assert waking.has_cores_to_spin() is spins


class HeldEcho:
    """A session that answers a request with its inputs, when it is let to."""

    def __init__(self):
        self.rows, self.permits = [], threading.Semaphore(0)

    def infer(self, inputs, started=None):
        self.rows.append(len(inputs["k"]))
        self.permits.acquire()
        return Reply(inputs, None)


@pytest.mark.parametrize(("max_batch", "joined"), [(99, [10, 10]), (8, [8, 8])])
def test_waiting_calls_are_shared_between_the_lanes(max_batch, joined):
    session = HeldEcho()
    joiner = Joiner(session, max_batch)
    with ThreadPoolExecutor(22) as pool:
        try:
            calls = [pool.submit(joiner.infer, {"k": np.array([n])}, 1) for n in range(22)]
            eventually(lambda: len(joiner._waiting) == 20)
            session.permits.release(2)
            eventually(lambda: len(session.rows) == 4)
            assert session.rows == [1, 1, *joined]
        finally:
            session.permits.release(22)
    assert [call.result().outputs["k"].item() for call in calls] == list(range(22))


def test_senders_end_when_they_are_dropped():
    def alive():
        return sum(thread.name == "dropped" for thread in threading.enumerate())

    senders = Senders(3, "dropped")
    assert senders.map(abs, range(0, -9, -1)) == list(range(9))
    senders.map(repr, [senders])
    assert alive() == 3
    del senders
    eventually(lambda: not alive())


@pytest.mark.parametrize("is_async", [False, True])
def test_nothing_more_is_sent_after_an_error(is_async):
    senders, sent = Senders(1, "failing"), []

    def send(number):
        sent.append(number)
        return 1 / number

    def send_all(numbers):
        if is_async:
            return asyncio.run(senders.map_async(send, numbers))
        return senders.map(send, numbers)

    with pytest.raises(ZeroDivisionError):
        send_all([2, 0, 3])
    assert (send_all([]), send_all([4, 5]), sent) == ([], [0.25, 0.2], [2, 0, 4, 5])


def test_nothing_more_is_sent_for_a_cancelled_task():
    senders, may_go_on, sent = Senders(1, "cancelled"), threading.Event(), []
    senders.start(may_go_on.wait)
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(senders.map_async(sent.append, [1, 2]), 0.01))
    may_go_on.set()
    senders.map(sent.append, [3])
    assert sent == [3]
