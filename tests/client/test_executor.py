import asyncio
import threading

import pytest

from hotrow.client.executor import DaemonExecutor
from support.waiting import eventually


def test_the_threads_end_when_the_executor_is_dropped():
    def alive():
        return sum(thread.name == "dropped" for thread in threading.enumerate())

    executor = DaemonExecutor(3, "dropped")
    assert executor.map(abs, range(0, -9, -1)) == list(range(9))
    executor.map(repr, [executor])
    assert alive() == 3
    del executor
    eventually(lambda: not alive())


@pytest.mark.parametrize("is_async", [False, True])
def test_an_error_cancels_the_items_that_are_still_queued(is_async):
    executor, may_go_on, sent = DaemonExecutor(1, "failing"), threading.Event(), []

    def send(number):
        if number == 3:
            may_go_on.wait()
        sent.append(number)
        return 1 / number

    def send_all(numbers):
        if is_async:
            return asyncio.run(executor.map_async(send, numbers))
        return executor.map(send, numbers)

    with pytest.raises(ZeroDivisionError):
        send_all([2, 0, 3, 9])
    may_go_on.set()
    assert (send_all([]), send_all([4, 5])) == ([], [0.25, 0.2])
    assert 9 not in sent


def test_nothing_more_is_sent_for_a_cancelled_task():
    executor, may_go_on, sent = DaemonExecutor(1, "cancelled"), threading.Event(), []
    executor.submit(may_go_on.wait)
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(executor.map_async(sent.append, [1, 2]), 0.01))
    may_go_on.set()
    executor.map(sent.append, [3])
    assert sent == [3]


def test_a_thread_that_wakes_during_the_cancelling_starts_no_later_item(monkeypatch):
    executor, may_go_on, sent = DaemonExecutor(1, "waking"), threading.Event(), []
    submit, futures = executor.submit, []

    def let_the_thread_catch_up(_):
        may_go_on.set()
        submit(str).result()

    def submit_and_watch(job):
        futures.append(submit(job))
        if len(futures) == 3:
            futures[-1].add_done_callback(let_the_thread_catch_up)
        return futures[-1]

    def send(number):
        if number == 1:
            may_go_on.wait()
        sent.append(number)
        return 1 / number

    monkeypatch.setattr(executor, "submit", submit_and_watch)
    with pytest.raises(ZeroDivisionError):
        executor.map(send, [0, 1, 2, 3])
    assert 3 not in sent
