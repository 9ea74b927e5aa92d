"""The store's socket, with requests that the core would never send."""

import os
import socket
import threading
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from hotrow.plugin.stores import server as server_module
from hotrow.plugin.stores.files import FileTier
from hotrow.plugin.stores.protocol import HEALTH_CHECK, REPLY, REQUEST, STUCK
from hotrow.plugin.stores.server import RowServer
from hotrow.plugin.stores.source import TableSource
from hotrow.plugin.stores.tiered_table import TieredTable
from support.stores import TAG, table_config
from support.tables import DEFAULT, assert_same_bits, make_case
from support.waiting import eventually

WIDTH = 2
KEY_BYTES = 8 + 4 + 4 * WIDTH


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("s")
    case = make_case(folder, 100, WIDTH)
    with serving(case, FileTier) as path:
        yield case, path


@contextmanager
def serving(case, tier_type):
    source, path = TableSource.open(table_config(case)), str(case.config.with_name("s"))
    tables = {TAG: TieredTable(source, [tier_type(source.files)])}
    with RowServer(path, tables, timeout_ms=1, database_problem=lambda: "") as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield path
        finally:
            server.shutdown()


@contextmanager
def connected(path):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(30)
        connection.connect(path)
        yield connection


@contextmanager
def memory(size):
    with os.fdopen(os.memfd_create("test"), "r+b", buffering=0) as file:
        file.truncate(size)
        yield file


def request(count, width=WIDTH, tag=None, extra=0):
    tag = TAG.encode() if tag is None else tag
    return REQUEST.pack(count, 0, width, len(tag) + extra) + tag


def ask(connection, message, *files):
    socket.send_fds(connection, [message], [file.fileno() for file in files])
    with connection.makefile("rb") as reply:
        return reply.read(REPLY.unpack(reply.read(REPLY.size))[-1]).decode()


def check_a_lookup(connection, case):
    keys = case.queries(50)
    with memory(50 * KEY_BYTES) as buffer:
        buffer.write(keys.data)
        assert ask(connection, request(50), buffer) == ""
        numbers = np.frombuffer(buffer.read(200), "<i4")
        rows = np.frombuffer(buffer.read(), "<f4").reshape(50, WIDTH)[numbers]
    rows[numbers < 0] = DEFAULT
    assert_same_bits(rows, case.expected(keys))


REQUESTS = st.binary(min_size=1, max_size=60) | st.builds(
    request,
    st.integers(0, 60) | st.integers(0, 2**64 - 1),
    st.just(WIDTH) | st.integers(0, 2**32 - 1),
    st.none() | st.binary(max_size=40),
    st.sampled_from([0, 0, 0, 1, 2**31]),
)


@given(REQUESTS, st.lists(st.integers(0, 2000), max_size=3))
@example(request(1), [])
@example(request(1), [0])
@example(request(50), [50 * KEY_BYTES - 1])
@example(request(2**40), [2**50])
@example(request(1, tag=b"\xff"), [100])
@example(request(1)[:15], [100])
@example(request(50), [50 * KEY_BYTES])
def test_any_request_is_answered_and_leaves_the_connection_usable(served, message, sizes):
    case, path = served
    with connected(path) as connection, ExitStack() as stack:
        problem = ask(connection, message, *(stack.enter_context(memory(n)) for n in sizes))
        count = int.from_bytes(message[:8], "little")
        is_valid = message == request(count) and count * KEY_BYTES <= (sizes or [0])[0]
        if message == HEALTH_CHECK or (is_valid and count < 2**31):
            assert problem == ""
        else:
            assert "expected" in problem or "no table" in problem
        check_a_lookup(connection, case)


def test_a_buffer_that_cannot_be_written_is_refused(served):
    case, path = served
    with connected(path) as connection, case.config.open("rb") as read_only:
        assert "Permission denied" in ask(connection, request(1), read_only)


def test_a_long_request_is_answered_in_parts(served, monkeypatch):
    monkeypatch.setattr(server_module, "_KEYS_PER_STEP", 7)
    with connected(served[1]) as connection:
        check_a_lookup(connection, served[0])


def test_the_health_check_reports_a_read_that_never_ends(tmp_path, monkeypatch):
    released = threading.Event()

    class HangingTier(FileTier):
        def read(self, keys, log):
            released.wait()
            return []

    monkeypatch.setattr(server_module, "_MIN_STUCK_SECONDS", 0)
    with (
        serving(make_case(tmp_path, 10, WIDTH), HangingTier) as path,
        connected(path) as lookups,
        connected(path) as checks,
        memory(KEY_BYTES) as buffer,
    ):
        assert ask(checks, HEALTH_CHECK) == ""
        socket.send_fds(lookups, [request(1)], [buffer.fileno()])
        eventually(lambda: ask(checks, HEALTH_CHECK) == STUCK)
        released.set()
        eventually(lambda: ask(checks, HEALTH_CHECK) == "")
