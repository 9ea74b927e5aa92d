"""What running lookups see of updates, on the host and on a GPU."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hotrow import HotrowError, write_table
from hotrow.bundle.delta import Delta
from hotrow.plugin.lookup.bags import Bags
from support.tables import DEFAULT, STORAGES, assert_same_bits, make_case
from support.updates import Mirror, live_table, other_processes
from support.waiting import eventually, freeze, thaw


def opened(case, device):
    table = case.open()
    table.lookup(case.keys, device)
    return table


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("index", ["gpu", "host"])
def test_upserts_and_deletes_reach_a_running_table_and_a_new_one(tmp_path, device, storage, index):
    case = make_case(tmp_path, 2000, 33, storage, gpucacheper=0.5, index_placement=index)
    table, mirror = opened(case, device), Mirror(case, storage)
    for version in (1, 2, 3):
        assert mirror.churn(700) == table.host.version == version
        mirror.check(table, device)
    del table
    mirror.check(case.open(), device)


KEYS = st.lists(st.integers(-6, 6), max_size=8)


@settings(max_examples=15)
@given(st.lists(st.tuples(KEYS, KEYS), min_size=1, max_size=4))
def test_any_sequence_of_deltas(tmp_path_factory, device, deltas):
    case = make_case(tmp_path_factory.mktemp("any"), keys=[0, 1, 2, 3], width=3, gpucacheper=0.5)
    table, mirror = opened(case, device), Mirror(case)
    for upserted, deleted in deltas:
        mirror.update(upserted, [key for key in deleted if key not in upserted])
        mirror.check(table, device)
    del table
    mirror.check(case.open(), device)


def test_spare_rows_and_entries_are_reused_without_end(tmp_path, device):
    case = make_case(tmp_path, 400, spare_rows_per_table=[150], gpucacheper=0.5)
    table, mirror = opened(case, device), Mirror(case)
    for _ in range(30):
        mirror.churn(50)
    mirror.check(table, device)
    assert [server.room for server in mirror.live.servers()] == [150]


def test_100_000_rows_fit_by_default(tmp_path, device):
    case = make_case(tmp_path, 60_000, 4)
    table, mirror = opened(case, device), Mirror(case)
    mirror.update(np.arange(100_000) + 10)
    mirror.check(table, device)


def test_a_host_lookup_sees_all_of_a_delta_or_none(tmp_path):
    keys = np.arange(20_000)
    case = make_case(tmp_path, keys=keys, width=32)
    write_table(tmp_path / "table", keys, np.zeros((len(keys), 32)))
    table, live, done = case.open(), live_table(case.config), threading.Event()
    bags = Bags.of(keys, "mean", [0, 1024, 20_000], None, None)

    def watch(bags):
        seen = set()
        while not done.is_set():
            rows = table.lookup(keys, None, bags)
            assert rows.min() == rows.max()
            seen.add(rows.min())
        return seen

    with ThreadPoolExecutor() as pool:
        watchers = [pool.submit(watch, each) for each in (None, bags)]
        try:
            for value in range(1, 25):
                live.update(Delta.of(keys, np.full((len(keys), 32), value)), "test")
        finally:
            done.set()
    assert min(len(watcher.result()) for watcher in watchers) > 5


def test_32_bit_keys_have_two_spellings_and_a_wider_one_is_refused(tmp_path, device):
    case = make_case(tmp_path, keys=[2**32 - 1, 5], width=1)
    case.config.write_text(case.config.read_text().replace("true", "false"))
    table, live = opened(case, device), live_table(case.config)
    live.wait_until_served(live.update(Delta.of([-1, 2**32 - 2], [[1], [2]], [5]), "test"))
    assert table.lookup(np.array([2**32 - 1, -2, 5]), device).ravel().tolist() == [1, 2, DEFAULT]
    with pytest.raises(HotrowError, match="found 4294967296, expected 32-bit"):
        live.update(Delta.of([2**32], [[1]]), "test")
    live.wait_until_served(live.roll_back(0))
    assert_same_bits(table.lookup(case.keys, device), case.rows)


def test_a_row_that_the_storage_cannot_hold_never_reaches_the_log(tmp_path):
    live = live_table(make_case(tmp_path, 10, 1, "fp16").config)
    with pytest.raises(HotrowError, match="key 7 has a value outside the range of fp16"):
        live.update(Delta.of([7], [[1e6]]), "test")
    assert live.log.version == 0


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_row_that_is_not_finite_never_reaches_the_log(tmp_path, storage, value):
    live = live_table(make_case(tmp_path, 10, 2, storage).config)
    with pytest.raises(HotrowError, match="key 8 holds NaN or infinity"):
        live.update(Delta.of([7, 8], [[1, 2], [3, value]]), "test")
    assert live.log.version == 0


@pytest.mark.parametrize(("storage", "value"), [("fp32", -32768), ("bf16", -32800)])
def test_the_marker_for_absent_keys_is_refused_only_where_it_is_one(tmp_path, storage, value):
    delta = Delta.of([7], [[1, value]])
    plain = make_case(tmp_path / "plain", 10, 2, storage)
    marked = make_case(tmp_path / "marked", 10, 2, storage, default_value_for_each_table=[-32768])
    assert live_table(plain.config).update(delta, "test") == 1
    with pytest.raises(HotrowError, match="key 7 would be stored with the value -32768"):
        live_table(marked.config).update(delta, "test")


def test_rollback_and_compaction_under_a_running_table(tmp_path, device):
    case = make_case(tmp_path, 500)
    table, mirror = opened(case, device), Mirror(case)
    states, live = [dict(mirror.rows)], mirror.live
    for _ in range(4):
        mirror.churn(100)
        states.append(dict(mirror.rows))
    size = (tmp_path / "table" / "updates.log").stat().st_size
    live.compact(keep=1)
    assert [record.version for record in live.log.records] == [3, 4]
    assert (tmp_path / "table" / "updates.log").stat().st_size < size
    with pytest.raises(HotrowError, match="has no version 2; choose 0 or 3 to 4"):
        live.roll_back(2)
    for version in (3, 0, 4):
        live.wait_until_served(live.roll_back(version))
        mirror.rows = states[version]
        mirror.check(table, device)
    live.compact(keep=0)
    del table
    mirror.check(case.open(), device)


def row_of(key):
    return f"table.lookup(np.array([{key}]))[0].tolist()"


def test_every_process_sees_an_update_and_any_may_die(tmp_path):
    case = make_case(tmp_path, 200_000, 8)
    mirror = Mirror(case)
    with (
        other_processes(case.config) as (first,),
        other_processes(case.config, 2) as (second, last),
    ):
        mirror.update([77])
        assert [p.ask(row_of(77)) for p in (first, second, last)] == [mirror.rows[77].tolist()] * 3

        # A reader that stops within a lookup holds the writer in the middle of an update.
        print("[table.lookup(np.arange(10**6)).size for _ in range(10**5)]", file=second.stdin)
        second.stdin.flush()
        while True:
            freeze(second.pid)
            version = mirror.update(case.keys[:1000], force=True)
            eventually(lambda v=version: last.ask("table.host.version") == v)
            try:
                live_table(case.config, timeout=0.3).wait_until_served(version)
            except HotrowError:
                break
            thaw(second.pid)
        first.kill()
        second.kill()
        mirror.update(case.keys[500:1500], force=True)
        eventually(lambda: last.ask("table.host.version") == version + 1)
        for key in case.keys[[0, 700, 1200, 1600]].tolist():
            assert last.ask(row_of(key)) == mirror.rows[key].tolist()
        assert eventually(mirror.live.servers)[0].room == 2**17 - 1


def test_a_forked_child_reads_updates_and_leaves_cleanly(tmp_path):
    case = make_case(tmp_path, 100)
    with other_processes(case.config) as (parent,):
        child = (
            "(os := __import__('os')).waitstatus_to_exitcode(os.waitpid(os.fork() or os._exit("
            "[int(table.lookup(np.array([9]))[0, 0]), globals().pop('table')][0]), 0)[1])"
        )
        live = live_table(case.config)
        for value in (3, 4):
            live.wait_until_served(live.update(Delta.of([9], np.full((1, 16), value)), "test"))
            assert parent.ask(child) == value
