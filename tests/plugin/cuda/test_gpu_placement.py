"""Partitioned tables, with four partitions on one GPU."""

import shutil

import pytest
import torch

from hotrow.plugin import _native
from support.gpu import look_up, poisoned
from support.tables import STORAGES, assert_same_bits, make_case
from support.updates import Mirror, other_processes
from support.waiting import eventually

pytestmark = pytest.mark.gpu
FOUR_PLACES = {
    "placement": "partitioned",
    "deployed_device_list": [0, 0, 0, 0],
    "gpucacheper": 0.2,
    "spare_rows_per_table": [16_000],
}
FIXED = {"embedding_cache_type": "uvm"}


def open_places(table):
    return [_native.Cache.open(table.config, table.host, 0, part) for part in range(4)]


def through(cache, keys, width=16):
    return look_up(cache, torch.tensor(keys).cuda(), poisoned(len(keys), width)).cpu().numpy()


@pytest.mark.parametrize("storage", STORAGES)
def test_every_place_reads_the_hot_rows_and_all_the_warm_ones(tmp_path, storage):
    case = make_case(tmp_path, 20_000, 33, storage, **FOUR_PLACES, **FIXED)
    _native.write_hot_keys(str(tmp_path / "table"), case.keys[::-1].copy())
    for cache in open_places(case.open()):
        on_gpus = cache.plan.capacity + 4 * cache.plan.warm_rows
        assert cache.plan.warm_rows == 2000
        # Warm rows need no bookkeeping, and what that saves buys more of the narrower rows.
        assert 2000 <= cache.plan.capacity < 2800
        assert_same_bits(through(cache, case.keys[-on_gpus:], 33), case.rows[-on_gpus:])
        assert_same_bits(through(cache, case.keys[:-on_gpus], 33), case.rows[:-on_gpus])
        assert (cache.counters().hits, cache.counters().misses) == (on_gpus, 20_000 - on_gpus)


def test_a_row_that_leaves_the_hot_ones_is_warm_again(tmp_path):
    case = make_case(tmp_path, 20_000, **FOUR_PLACES, **FIXED)
    cache = case.open().cache(0)
    warm, cold = case.keys[3000:5000], case.keys[-3000:]
    for keys in (warm, cold):
        cache.prefetch(keys)
    assert_same_bits(through(cache, warm), case.expected(warm))
    assert cache.counters().misses == 0


def test_updates_reach_every_place_and_one_that_opens_later(tmp_path):
    case = make_case(tmp_path, 20_000, **FOUR_PLACES)
    table, mirror = case.open(), Mirror(case)
    first = table.cache(0)
    for _ in range(3):
        mirror.churn(2000)
    caches = [first, *open_places(table)[1:]]
    for _ in range(2):
        keys, rows = mirror.expected()
        for cache in caches:
            assert_same_bits(through(cache, keys), rows)
        mirror.churn(2000)


def test_processes_share_the_warm_rows_and_outlive_their_holder(tmp_path):
    case = make_case(tmp_path, 20_000, 1024, processes_per_gpu=2, **FOUR_PLACES, **FIXED)
    keys = case.keys[2000:6000:1000]
    question = f"table.lookup(np.array({keys.tolist()}), 0).tolist()"
    segments = "{l.split()[4] for l in open('/proc/self/maps') if 'warm-rows' in l}"
    with other_processes(case.config, 2) as (holder, other):
        assert holder.ask(question) == other.ask(question) == case.expected(keys).tolist()
        assert holder.ask(segments) == other.ask(segments) != set()
        holder.kill()
        holder.wait()
        assert other.ask(question) == case.expected(keys).tolist()
        assert other.ask("table.cache(0).counters().misses") == 0


def test_warm_rows_are_freed_only_after_other_processes_have_closed_them(tmp_path):
    case = make_case(tmp_path, 20_000, 1024, processes_per_gpu=2, **FOUR_PLACES, **FIXED)
    keys = case.keys[2000:6000:1000]
    question = f"table.lookup(np.array({keys.tolist()}), 0).tolist()"
    has_warm_rows = "'warm-rows' in open('/proc/self/maps').read()"
    with other_processes(case.config, 2) as (holder, other):
        assert holder.ask(question) == other.ask(question)
        holder.ask("table._caches.clear()")
        assert holder.ask(has_warm_rows)
        assert other.ask(question) == case.expected(keys).tolist()
        other.ask("table._caches.clear()")
        eventually(lambda: not holder.ask(has_warm_rows), 10)


def test_a_later_load_chooses_its_warm_rows_from_new_hot_keys(tmp_path):
    case = make_case(tmp_path, 20_000, **FOUR_PLACES, **FIXED)
    first, last_keys = case.open().cache(0), case.keys[-9000:]
    _native.write_hot_keys(str(tmp_path / "table"), last_keys)
    second = case.open().cache(0)
    for cache in (first, second):
        assert_same_bits(through(cache, last_keys), case.rows[-9000:])
    assert first.counters().misses > 8000
    assert second.counters().misses == 0


def test_a_gpu_that_has_its_partition_does_not_plan_from_what_is_left(tmp_path):
    settings = FOUR_PLACES | {"gpucacheper": 0.1, "replicated_share": 0.02}
    case = make_case(tmp_path, 200_000, 1024, **settings | {"spare_rows_per_table": [16]}, **FIXED)
    table = case.open()
    first = table.cache(0)
    # This leaves room for a second cache, but not for its partition once more.
    room = first.plan.total_bytes + first.plan.warm_rows * 4096 // 2
    torch.cuda.empty_cache()
    filler = torch.empty(torch.cuda.mem_get_info()[0] - room, dtype=torch.uint8, device="cuda")
    try:
        second = _native.Cache.open(table.config, table.host, 0, 1)
    finally:
        del filler
        torch.cuda.empty_cache()
    assert second.plan.warm_rows == first.plan.warm_rows > 19_000
    assert_same_bits(through(second, case.keys[::100], 1024), case.rows[::100])


def test_saved_hot_keys_do_not_go_into_a_folder_that_replaced_the_tables(tmp_path, monkeypatch):
    monkeypatch.setenv("HOTROW_SAVE_HOT_KEYS", "1")
    folders = {}
    for name in ("kept", "replaced"):
        (tmp_path / name).mkdir()
        case, folders[name] = make_case(tmp_path / name, 5000), tmp_path / name / "table"
        table = case.open()
        cache = _native.Cache.open(table.config, table.host, 0)
        through(cache, case.keys)
        if name == "replaced":
            shutil.copytree(folders[name].rename(tmp_path / "old"), folders[name])
        del cache
    assert len(_native.read_hot_keys(str(folders["kept"]))) > 500
    assert _native.read_hot_keys(str(folders["replaced"])) is None


def test_without_peer_access_every_gpu_has_a_replica(tmp_path, caplog):
    case = make_case(tmp_path, 5000, placement="partitioned", deployed_device_list=[0, 99])
    cache = case.open().cache(0)
    assert (cache.plan.capacity, cache.plan.warm_rows) == (1000, 0)
    eventually(lambda: "GPU 0 has no peer access to GPU 99" in caplog.text)
    assert_same_bits(through(cache, case.keys), case.rows)
