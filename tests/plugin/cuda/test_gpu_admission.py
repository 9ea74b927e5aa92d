"""What the cache comes to hold, and that changing it never shows in an answer."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import hotrow
from hotrow.plugin import _native
from support.gpu import look_up, poisoned, stream
from support.tables import assert_same_bits, make_case
from support.waiting import eventually

pytestmark = pytest.mark.gpu


@pytest.fixture(params=["gpu", "host"])
def placement(request):
    return request.param


def cached(table):
    return set(table.cache(0).hot_keys().tolist())


def serve_until_cached(case, table, keys, share=0.98):
    """A partial index can crowd out a few keys."""
    wanted = set(keys.tolist())

    def are_cached():
        for _ in range(10):
            assert_same_bits(table.lookup(keys, 0), case.expected(keys))
        return len(cached(table) & wanted) >= share * len(wanted)

    eventually(are_cached)


def test_the_cache_follows_a_shift_and_ignores_a_scan(tmp_path, placement):
    case = make_case(tmp_path, 20_000, gpucacheper=0.05, init_ec=False, index_placement=placement)
    table, first, second, rest = case.open(), *np.split(case.keys, [1000, 2000])
    assert not cached(table)
    serve_until_cached(case, table, first)
    serve_until_cached(case, table, second)
    before = cached(table) & set(second.tolist())
    assert_same_bits(table.lookup(rest, 0), case.expected(rest))
    # Once a later key has been admitted, a round has seen the scan. Each such key takes one slot.
    later = rest[:4]
    serve_until_cached(case, table, np.repeat(later, 100), share=0.25)
    assert len(before - cached(table)) <= len(later)
    counters = table.cache(0).counters()
    assert counters.evictions > 0
    assert counters.admissions - counters.evictions == len(table.cache(0).hot_keys()) <= 1000


def test_a_static_cache_changes_only_by_prefetch_and_counts_exactly(tmp_path, placement):
    case = make_case(tmp_path, 5000, embedding_cache_type="uvm", index_placement=placement)
    hps, table = hotrow.HPS(case.config), case.open()
    slack = 10 if placement == "host" else 0
    held = cached(table)
    assert held <= set(case.keys[:1000].tolist())
    assert len(held) >= 1000 - slack
    keys = case.queries(30_001)
    assert_same_bits(hps.lookup(keys, "m", 0), case.expected(keys))
    # An adaptive cache shows how long admission would take.
    adaptive = make_case(tmp_path / "adaptive", 1000, init_ec=False)
    serve_until_cached(adaptive, adaptive.open(), adaptive.keys[:100])
    hits, stored = np.isin(keys, list(held)).sum(), np.isin(keys, case.keys).sum()
    expected = {"hits": hits, "misses": stored - hits, "absent": len(keys) - stored}
    assert hps.counters("m", 0) == expected | {"admissions": len(held), "evictions": 0}

    wanted = case.keys[3000:]
    hps.prefetch([12345, *np.repeat(wanted, 2)], "m", 0)
    assert len(cached(table) & set(wanted[:1000].tolist())) >= 1000 - 5 * slack
    assert_same_bits(hps.lookup(keys, "m", 0), case.expected(keys))


def test_a_cache_starts_from_saved_hot_keys(tmp_path, monkeypatch):
    case = make_case(tmp_path, 5000)
    hps, first, second = hotrow.HPS(case.config), case.keys[2000:3000], case.keys[4000:]
    hps.prefetch(first, "m", 0)
    hps.save_hot_keys("m", 0)
    del hps
    monkeypatch.setenv("HOTROW_SAVE_HOT_KEYS", "1")
    table = case.open()
    assert cached(table) == set(first.tolist())

    table.cache(0).prefetch(second)
    table.lookup(second, 0)
    del table
    assert set(_native.read_hot_keys(str(tmp_path / "table")).tolist()) == set(second.tolist())


@pytest.mark.parametrize("settings", [{"gpucacheper": 0}, {"gpucache_bytes_per_table": [100_000]}])
def test_no_room_or_little_room_is_still_exact(tmp_path, settings):
    case = make_case(tmp_path, 50_000, **settings)
    table, keys = case.open(), case.queries(10_000)
    assert table.cache(0).plan.index_on_host == ("gpucacheper" not in settings)
    assert_same_bits(table.lookup(keys, 0), case.expected(keys))


def test_admission_does_not_break_a_capture_on_another_thread(tmp_path):
    case = make_case(tmp_path, 5000)
    table, keys, out = case.open(), torch.tensor(case.keys).cuda(), poisoned(5000, 16)
    cache, graph, other_stream = table.cache(0), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    scratch = look_up(cache, keys, poisoned(5000, 16))
    admissions = cache.counters().admissions

    def has_admitted():
        with torch.cuda.stream(other_stream):
            look_up(cache, keys[-100:], scratch)
        return cache.counters().admissions > admissions

    with torch.cuda.graph(graph, capture_error_mode="global"):
        look_up(cache, keys, out)
        eventually(has_admitted)
    graph.replay()
    assert_same_bits(out.cpu().numpy(), case.rows)


def test_sixteen_streams_through_a_tiny_churning_cache(tmp_path, placement):
    """Graph replays and plain launches, both kernels, and two writers: traffic and prefetch."""
    seconds = float(os.environ.get("HOTROW_TEST_CHURN_SECONDS", 60))
    case = make_case(tmp_path, 512, 256, gpucacheper=0.125, index_placement=placement)
    cache = case.open().cache(0)
    all_keys, all_rows = torch.tensor(case.keys).cuda(), torch.tensor(case.rows).cuda()
    # Column 2 is the dot product of the dense vector and the row, so ones give the row's sum.
    kernel, ones = _native.Interaction(cache, 1, [2], False), torch.ones(4096, 256).cuda()
    window = torch.zeros(1, dtype=torch.int64).cuda()

    def sums_of(keys):
        out = poisoned(len(keys))
        kernel.run_async(
            keys.data_ptr(), True, ones.data_ptr(), out.data_ptr(), False, len(keys), 0, stream()
        )
        return out

    all_sums = sums_of(all_keys)
    torch.testing.assert_close(all_sums, all_rows.sum(1), atol=1e-3, rtol=0)

    def check_a_batch(offsets, wrong):
        rows = (offsets + window) % 512
        keys = all_keys[rows]
        wrong += (look_up(cache, keys, poisoned(len(keys), 256)) != all_rows[rows]).sum()
        wrong += (sums_of(keys) != all_sums[rows]).sum()

    workers = []
    for number in range(16):
        own, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph() if number % 4 else None
        state = (torch.randint(96, (4096,)).cuda(), torch.zeros((), dtype=torch.int64).cuda())
        if graph:
            with torch.cuda.graph(graph, stream=own):
                check_a_batch(*state)
        workers.append((own, graph, state))
    torch.cuda.synchronize()
    deadline = time.monotonic() + seconds

    def work(own, graph, state):
        batches = 0
        with torch.cuda.stream(own):
            while time.monotonic() < deadline or not batches:
                graph.replay() if graph else check_a_batch(*state)
                own.synchronize()
                batches += 1
        return batches

    with ThreadPoolExecutor(16) as pool:
        running = [pool.submit(work, *worker) for worker in workers]
        while time.monotonic() < deadline:
            window += 37
            cache.prefetch(np.random.default_rng().choice(case.keys, 32))
            time.sleep(0.003)
        batches = sum(future.result() for future in running)
    counters = cache.counters()
    print(f"{batches * 2 * 4096:,} rows checked across {counters.evictions:,} evictions")
    assert [int(state[1]) for _, _, state in workers] == [0] * 16
    assert (counters.hits + counters.misses, counters.absent) == (512 + batches * 2 * 4096, 0)
    assert min(counters.hits, counters.misses, counters.evictions) > 0
