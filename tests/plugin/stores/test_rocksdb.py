"""Tables in a real RocksDB, and the tiers above it."""

import os
import resource
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest

from hotrow import HotrowError
from hotrow.bundle.delta import Delta
from hotrow.hps_config.stores import PersistentDb
from hotrow.plugin import _native
from hotrow.plugin.lookup.bags import Bags
from hotrow.plugin.stores.bookmark import FOREIGN, Bookmark, BookmarkV1
from hotrow.plugin.stores.layout import Layout
from hotrow.plugin.stores.rocksdb import RocksTier
from hotrow.plugin.stores.rocksdb_copies import open_main_database
from hotrow.plugin.stores.tier import LogPosition
from hotrow.plugin.stores.watch import store_problem
from support.cli import COMMAND, hotrow_error
from support.stores import (
    TAG,
    hps_pairs,
    rocks_case,
    store_processes,
    table_config,
    try_lookup,
    with_stores,
)
from support.tables import assert_pooled, assert_same_bits, make_case
from support.updates import Mirror
from support.waiting import eventually, freeze, frozen

rocksdict = pytest.importorskip("rocksdict")
LAYOUT = Layout(TAG, np.dtype("<i8"), 1)
ABSENT_KEY = 123_456_789
NO_LOG = LogPosition("", 0, 0, 0)


def open_database(path, read_only=False):
    return open_main_database(PersistentDb(path=str(path), read_only=read_only))


def open_tier(database, layout=LAYOUT):
    return RocksTier(database, layout, Bookmark(content=FOREIGN), NO_LOG)


@pytest.mark.parametrize("storage", ["fp32", "int8"])
def test_a_table_larger_than_host_memory_is_exact(tmp_path, device, storage):
    case = rocks_case(tmp_path, 5000, 33, storage, gpucacheper=0.01)
    table = case.open()
    assert table.config.is_tiered
    assert table.host.row_count == 100
    for seed in range(60):  # While rows come and go.
        keys = np.concatenate([case.keys[:150], case.queries(500, seed)])
        assert_same_bits(table.lookup(keys, device), case.expected(keys))
    padding = int(keys[3])
    bags = Bags.of(keys.reshape(65, 10), "mean", None, None, padding)
    expected = case.pooled(keys, range(0, 651, 10), "mean", None, padding)
    assert_pooled(table.lookup(keys.reshape(65, 10), device, bags), expected, device)

    mirror = Mirror(case, storage)
    mirror.update(case.keys[:120], case.keys[120:150])
    mirror.churn(500)
    mirror.check(table, device)
    del table
    assert not store_processes(case.config)
    mirror.check(case.open(), device)


def test_a_store_that_hangs_or_dies_fails_lookups_and_comes_back(tmp_path, device):
    case = with_stores(rocks_case(tmp_path, 2000), store_timeout_ms=500)
    table, held = case.open(), case.keys[:100]
    eventually(lambda: is_held(table, case, held))
    (store,) = store_processes(case.config)
    freeze(store)
    with pytest.raises(
        _native.StoreError, match=r"hotrow store .* no answer within store_timeout_ms"
    ):
        table.lookup(case.keys, device)
    assert_same_bits(table.lookup(held, device), case.rows[:100])
    # Requests that were queued behind that one do not each wait for the timeout again.
    with pytest.raises(_native.StoreError, match="an earlier request got no answer"):
        table.lookup(case.keys, device)
    eventually(lambda: store_problem(table.config) == "the store does not answer")
    eventually(lambda: store not in store_processes(case.config))
    eventually(lambda: store_problem(table.config) == "")
    assert_same_bits(table.lookup(case.keys, device), case.rows)

    os.kill(*store_processes(case.config), signal.SIGKILL)
    eventually(lambda: store_problem(table.config))

    def answers():
        try:
            assert_same_bits(table.lookup(case.keys, device), case.rows)
        except HotrowError:
            return False
        return True

    eventually(answers)


def is_held(table, case, keys):
    """Whether host memory answers without the store."""
    (store,) = store_processes(case.config)
    try:
        with frozen(store):
            assert_same_bits(table.lookup(keys), case.expected(keys))
    except HotrowError:
        eventually(lambda: try_lookup(table, np.array([ABSENT_KEY])) is not None)
        return False
    return True


def test_host_memory_starts_from_hot_keys_in_either_32_bit_spelling(tmp_path):
    hot = np.arange(2**32 - 100, 2**32)
    case = rocks_case(tmp_path, keys=[*range(1000), *hot])
    with_stores(case, supportlonglong=False, store_timeout_ms=500)
    too_wide = 2**32 + np.arange(50)
    spelled = np.concatenate([too_wide, hot[:50], hot[50:] - 2**32])
    _native.write_hot_keys(str(tmp_path / "table"), spelled)
    table = case.open()
    eventually(lambda: is_held(table, case, hot))


@pytest.mark.parametrize(
    "damage", [lambda path: path.write_text("?"), lambda path: path.symlink_to(path), Path.mkdir]
)
def test_a_damaged_hot_key_list_does_not_fail_the_start(tmp_path, damage):
    case = rocks_case(tmp_path, 500)
    damage(tmp_path / "table" / "hot_keys")
    assert_same_bits(case.open().lookup(case.keys), case.rows)


@pytest.mark.parametrize("policy", ["evict_random", "least_used", "oldest"])
def test_host_memory_takes_missed_keys_and_evicts_by_its_policy(tmp_path, policy):
    volatile = {"overflow_policy": policy, "overflow_resolution_target": 0.5}
    case = with_stores(rocks_case(tmp_path, 2000, volatile=volatile), store_timeout_ms=500)
    table, favourites, newcomers = case.open(), case.keys[:40], case.keys[1000:1030]
    eventually(lambda: is_held(table, case, case.keys[:100]))
    # Uses are timed in tenths of a second, by a clock that the follower sets after each update.
    mirror, next_tick = Mirror(case), time.monotonic() + 0.1
    eventually(lambda: time.monotonic() > next_tick)
    for _ in range(2):
        mirror.update(case.keys[-1:])
    for _ in range(5):
        table.lookup(favourites)
    eventually(
        lambda: (
            [table.lookup(newcomers), table.lookup(newcomers)] and is_held(table, case, newcomers)
        )
    )
    assert is_held(table, case, favourites) == (policy != "evict_random")


@pytest.mark.parametrize(("read_only", "key_type"), [(False, "<i8"), (True, "<u4")])
def test_data_in_hps_layout_is_read_in_place(tmp_path, read_only, key_type):
    case = make_case(tmp_path, keys=[*range(500), 2**32 - 1])
    shutil.rmtree(tmp_path / "table")
    options = rocksdict.Options(raw_mode=True)
    database = rocksdict.Rdict(str(tmp_path / "db"), options)
    database.create_column_family("hps_et.other.table", options)
    family = database.create_column_family(TAG, options)
    for key, row in hps_pairs(case.keys, case.rows, key_type):
        family[key] = row
    del family, database
    (tmp_path / "db" / "rocksdict-config.json").unlink()  # HPS writes none.
    section = {"type": "rocks", "path": "db", "read_only": read_only}
    with_stores(case, persistent_db=section, supportlonglong=key_type == "<i8")
    case.config.write_text(
        case.config.read_text().replace(
            '"model"', '"host_cache_bytes_per_table": [1000000], "model"'
        )
    )
    table, mirror = case.open(), Mirror(case)
    mirror.check(table)
    mirror.update([3, 777], [4])
    mirror.check(table)


def written_database(path, files=1):
    """Each file holds one key, and they do not overlap, so compaction leaves them apart."""
    database = open_database(path)
    database.create_empty_family(TAG)
    tier = open_tier(database)
    for key in range(files):
        tier.write(Delta.of([key], [[key]]))
        database.root.get_column_family(TAG).flush()
    del tier, database
    (path / "rocksdict-config.json").unlink()


def test_our_files_are_in_a_format_that_hps_reads(tmp_path):
    written_database(tmp_path)
    (file,) = tmp_path.glob("*.sst")
    # The footer starts with the kind of checksum, and ends with the version and a magic number.
    footer = file.read_bytes()[-53:]
    assert (footer[0], footer[-12]) == (1, 5)


def test_a_read_only_database_is_never_written_to(tmp_path):
    with pytest.raises(HotrowError, match="there is no database"):
        open_database(tmp_path / "db", read_only=True)
    assert not (tmp_path / "db").exists()
    written_database(tmp_path, 3)
    before = {path: path.stat().st_mtime_ns for path in tmp_path.iterdir()}
    database = open_database(tmp_path, read_only=True)
    ((_, rows),) = open_tier(database).read(np.arange(4), NO_LOG)
    assert rows == [*(np.float32(key).tobytes() for key in range(3)), None]
    with pytest.raises(HotrowError, match=r"key of 8 bytes .* expected 4; set supportlonglong"):
        open_tier(database, Layout(TAG, np.dtype("<u4"), 1))
    del database
    assert {path: path.stat().st_mtime_ns for path in tmp_path.iterdir()} == before


def test_a_database_may_have_more_files_than_the_usual_limit(tmp_path):
    written_database(tmp_path, 20)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 10, limits[1]))  # noqa: PTH208
    try:
        tier = open_tier(open_database(tmp_path))
        assert None not in tier.read(np.arange(20), NO_LOG)[0][1]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_database_without_the_table_is_an_error(tmp_path):
    case = rocks_case(tmp_path)
    shutil.rmtree(tmp_path / "table")
    with pytest.raises(HotrowError, match=f"no column family {TAG}, .* no files"):
        case.open()


def test_the_command_serves_a_program_that_has_only_the_core(tmp_path):
    case = rocks_case(tmp_path)
    config = table_config(case)
    host = _native.HostTable.open(config, None)
    with pytest.raises(HotrowError, match=f"`hotrow store {case.config}` is unavailable"):
        host.lookup(case.keys, 0, _native.Pooling())
    with subprocess.Popen([*COMMAND, "store", case.config], stdout=subprocess.PIPE) as store:
        try:
            assert store.stdout.readline().startswith(b"serving")
            assert "already running" in hotrow_error("store", case.config)
            assert_same_bits(host.lookup(case.keys, 0, _native.Pooling()), case.rows)
        finally:
            store.terminate()
    assert store.returncode == 0


def test_a_static_table_pays_nothing_for_the_databases(tmp_path):
    case = rocks_case(tmp_path, embedding_cache_type="static")
    table = case.open()
    assert (table.config.needs_store, store_processes(case.config)) == (False, [])
    assert store_problem(table.config) == ""
    assert_same_bits(table.lookup(case.keys), case.rows)


@pytest.mark.gpu
def test_the_fused_kernel_works_and_capture_is_refused(tmp_path):
    import torch

    from support.gpu import look_up, poisoned, stream

    case = rocks_case(tmp_path, 2000)
    table, queries = case.open(), case.queries(3000)
    cache, keys, ones, sums = (
        table.cache(0),
        torch.tensor(queries).cuda(),
        torch.ones(3000, 16).cuda(),
        poisoned(3000),
    )
    _native.Interaction(cache, 1, [2], False).run_async(
        keys.data_ptr(), True, ones.data_ptr(), sums.data_ptr(), False, 3000, 0, stream()
    )
    np.testing.assert_allclose(sums.cpu(), case.expected(queries).sum(1), atol=1e-4)
    counters = cache.counters()
    assert (
        counters.hits + counters.misses
        == np.isin(queries, case.keys).sum()
        == 3000 - counters.absent
    )
    eventually(
        lambda: table.lookup(case.keys[:50], 0).size and cache.counters().hits > counters.hits + 50
    )
    out = poisoned(3000, 16)
    with (
        pytest.raises(HotrowError, match="cannot be captured"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        look_up(cache, keys, out)


def test_version_1_of_a_bookmark(fixtures):
    bookmark = BookmarkV1.read(fixtures / "bookmark_v1.json")
    assert (bookmark.lineage, bookmark.version) == (9, 3)


def test_version_2_of_a_bookmark(fixtures):
    bookmark = Bookmark.read(fixtures / "bookmark_v2.json")
    assert bookmark.version_of(LogPosition("9-2a", 9, 5, 0)) == 3
    assert not bookmark.follows(LogPosition("9-2b", 9, 5, 0))


def test_the_default_folder_is_private(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (tmp_path / "rocksdb").mkdir(0o755)
    open_main_database(PersistentDb())
    assert (tmp_path / "rocksdb").stat().st_mode & 0o777 == 0o700
    (tmp_path / "rocksdb").rename(tmp_path / "elsewhere")
    (tmp_path / "rocksdb").symlink_to("elsewhere")
    with pytest.raises(HotrowError, match=r"set persistent_db\.path"):
        open_main_database(PersistentDb())
