"""Several versions of a table in one Redis or RocksDB, and what earlier programs left there."""

import json
import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import hotrow
from hotrow import HotrowError
from hotrow.benchmarks.stores.redis_servers import address_of, redis_program, running_redis
from hotrow.bundle.delta import Delta
from hotrow.plugin.stores.store import Store
from hotrow.plugin.stores.watch import store_problem
from support.stores import (
    SMALL_TIER,
    TAG,
    hps_pairs,
    hps_partition,
    read_directly,
    store_processes,
    try_lookup,
    with_stores,
)
from support.tables import assert_same_bits, make_case
from support.updates import Mirror, live_table
from support.waiting import eventually

ALL_KEYS = np.arange(700)


class RedisDatabase:
    def __init__(self, server):
        self.client = server.client
        section = {"type": "redis", "address": address_of([server]), "num_partitions": 2}
        self.sections = {"volatile_db": section}

    def write_as_hps(self, keys, rows, bookmark=None):
        for key, pair in zip(keys, hps_pairs(keys, rows), strict=True):
            self.client.hset(f"hps_et{{{TAG}/p{hps_partition(int(key), 2)}}}v", *pair)
        if bookmark:
            self.client.set(f"hotrow{{{TAG}}}", bookmark)

    def count_copies(self):
        return len(self.client.keys("hps_et*/p0}v"))


class RocksDatabase:
    def __init__(self, path):
        self.rocksdict, self.path = pytest.importorskip("rocksdict"), path
        self.sections = {"persistent_db": {"type": "rocks_db", "path": str(path)}}

    def write_as_hps(self, keys, rows, bookmark=None):
        options = self.rocksdict.Options(raw_mode=True)
        database = self.rocksdict.Rdict(str(self.path), options)
        family = database.create_column_family(TAG, options)
        for key, row in hps_pairs(keys, rows):
            family[key] = row
        if bookmark:
            database[f"hotrow.{TAG}".encode()] = bookmark.encode()

    def count_copies(self):
        return len(list(self.path.rglob("CURRENT")))


@pytest.fixture(params=["redis", "rocksdb"])
def database(request, tmp_path):
    if request.param == "rocksdb":
        yield RocksDatabase(tmp_path / "db")
        return
    pytest.importorskip("redis")
    if not redis_program():
        pytest.skip("needs redis-server on the PATH")
    with running_redis(tmp_path, 1) as (server,):
        yield RedisDatabase(server)


@pytest.fixture
def version(tmp_path, database):
    """Makes version N of the table. Each has its own rows, and lacks keys of the one before."""

    def make(number, folder=None):
        keys = np.arange(500) + 50 * number
        folder = tmp_path / (folder or f"v{number}")
        case = make_case(folder, keys=keys, seed=number, init_ec=False, **SMALL_TIER)
        return with_stores(case, **database.sections)

    return make


def check(table, case):
    assert_same_bits(table.lookup(ALL_KEYS), case.expected(ALL_KEYS))


def check_once(case):
    """Open the table in this process, check it, and close it."""
    store = Store(case.config)
    try:
        assert_same_bits(read_directly(store, ALL_KEYS), case.expected(ALL_KEYS))
    finally:
        store.close()


def remove_files(case):
    shutil.rmtree(case.config.with_name("table"))
    return case


def test_versions_live_side_by_side_and_unused_copies_are_deleted(database, version):
    old, new = version(0), version(1)
    old_table, old_mirror = old.open(), Mirror(old)
    old_mirror.churn(40)
    new_table, new_mirror = new.open(), Mirror(new)
    check(new_table, new)
    new_mirror.churn(40)
    for number in (2, 3):  # As `hotrow verify` opens a candidate.
        check_once(version(number))
        assert database.count_copies() == 3
    old_mirror.check(old_table)
    new_mirror.check(new_table)

    del old_table
    check_once(version(4))
    assert database.count_copies() <= 3
    old_mirror.check(old.open())  # A rollback, after its copy has been given to version 4.
    new_mirror.check(new_table)


def test_new_files_replace_an_unused_copy_and_none_of_its_keys_remain(database, version):
    for number in range(3):
        check_once(version(number, "same"))
        assert database.count_copies() == 1


def test_equal_files_with_different_logs_do_not_see_each_others_updates(database, version):
    first, second = version(0, "first"), version(0, "second")
    first_table, second_table = first.open(), second.open()
    assert database.count_copies() == 1
    mirror = Mirror(first)
    mirror.churn(40)
    mirror.check(first_table)
    check(second_table, second)

    del second_table, first_table
    mirror.update([1, 2])
    first_table = first.open()
    mirror.update([3, 4])  # It is now the only reader, so its updates go into the database.
    check_once(second)
    mirror.check(first_table)


def test_a_version_outlives_the_replacement_of_its_folder(tmp_path, version):
    old, new = version(0), version(1)
    table, mirror = old.open(), Mirror(old)
    mirror.churn(40)
    Mirror(new).churn(40)
    (tmp_path / "v0" / "table").rename(tmp_path / "retired")
    (tmp_path / "v1" / "table").rename(tmp_path / "v0" / "table")
    mirror.check(table)
    # A restarted store would find the new files, and must not serve them as the old version.
    os.kill(*store_processes(old.config), signal.SIGKILL)
    eventually(lambda: "reload the model" in store_problem(table.config))
    assert try_lookup(table, ALL_KEYS) is None


def test_a_deleted_log_leaves_none_of_its_rows_behind(tmp_path, version):
    case = version(0)
    table = case.open()
    Mirror(case).churn(40)
    (tmp_path / "v0" / "table" / "updates.log").unlink()
    eventually(lambda: "has been replaced" in str(store_problem(table.config)))
    eventually(lambda: store_problem(table.config) == "")
    with pytest.raises(HotrowError, match="reload the model"):
        table.lookup(ALL_KEYS)
    check(case.open(), case)


def test_a_lookup_sees_all_of_a_delta_or_none_and_never_goes_back(tmp_path, database, device):
    keys = np.arange(6000)
    case = with_stores(make_case(tmp_path, keys=keys, **SMALL_TIER), **database.sections)
    hotrow.write_table(tmp_path / "table", keys, np.zeros((len(keys), 16)))
    table, live = case.open(), live_table(case.config)
    assert 0 < table.host.row_count < len(keys)
    seen, done = [0], threading.Event()

    def check_lookups():
        while not done.is_set():
            for some in (keys, keys[:10]):  # Host memory holds the first few.
                rows = table.lookup(some, device)
                assert seen[-1] <= rows.min() == rows.max()
                seen.append(rows.min())

    with ThreadPoolExecutor() as pool:
        checker = pool.submit(check_lookups)
        try:
            for value in range(1, 9):
                live.update(Delta.of(keys, np.full((len(keys), 16), value)), "test")
                eventually(lambda value=value: seen[-1] == value or checker.done())
        finally:
            done.set()
    checker.result()


def test_a_repeated_key_keeps_its_last_row(tmp_path, database, version):
    case = version(0)
    keys, rows = np.tile(case.keys, 2), np.concatenate([-case.rows, case.rows])
    hotrow.write_table(tmp_path / "v0" / "table", keys, rows)
    if isinstance(database, RedisDatabase):
        with_stores(
            case, volatile_db=database.sections["volatile_db"] | {"initial_cache_rate": 0.7}
        )
    check_once(case)


def test_what_hps_wrote_is_never_overwritten(database, version):
    in_hps = remove_files(version(0))
    database.write_as_hps(in_hps.keys, in_hps.rows)
    for case in (version(1), version(2), in_hps, version(3), in_hps):
        check_once(case)


@pytest.mark.parametrize("has_older_keys", [False, True])
def test_what_an_earlier_release_stored_opens_whole(database, version, has_older_keys):
    case = version(1)
    mirror = Mirror(case)
    mirror.churn(40)
    stored = mirror.rows | ({0: case.rows[0]} if has_older_keys else {})
    log = {"lineage": mirror.live.log.lineage, "version": 1}
    bookmark = json.dumps({"format_version": 1, "files": "1f2e [1, 2]"} | log)
    database.write_as_hps(list(stored), list(stored.values()), bookmark)
    mirror.seen.add(0)
    mirror.churn(40)
    keys, expected = mirror.expected()
    assert_same_bits(read_directly(Store(case.config), keys), expected)
    assert database.count_copies() == (2 if has_older_keys else 1)


def test_a_copy_is_read_without_its_files_only_if_it_is_the_only_one(version):
    first, second = version(0), version(1)
    store = Store(first.config)
    check_once(second)
    store.close()
    del store
    with pytest.raises(HotrowError, match="versions of"):
        Store(remove_files(second).config)


def test_a_copy_that_is_read_without_its_files_is_never_deleted(version):
    case = version(0)
    check_once(case)
    for each in (remove_files(case), version(1), version(2), case):
        check_once(each)
