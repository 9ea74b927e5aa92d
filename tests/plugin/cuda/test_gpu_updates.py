"""Updates beside running GPU lookups."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import hotrow
from hotrow.bundle.delta import Delta
from hotrow.plugin import _native
from support.gpu import look_up, poisoned, request, stream
from support.tables import DEFAULT, assert_same_bits, make_case
from support.updates import Mirror, live_table, other_processes

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("index", ["gpu", "host"])
def test_each_launch_sees_all_of_a_delta_or_none(tmp_path, index):
    """Version v fills the kept keys with v, and has the others, filled alike, only if it is odd."""
    seconds = float(os.environ.get("HOTROW_TEST_CHURN_SECONDS", 10))
    kept, others, width, count = np.arange(1024), np.arange(1024, 1536), 64, 1 << 18
    case = make_case(tmp_path, keys=kept, width=width, gpucacheper=0.5, index_placement=index)
    hotrow.write_table(tmp_path / "table", kept, np.zeros((len(kept), width)))
    cache, live, done = case.open().cache(0), live_table(case.config), threading.Event()
    # Column 2 is the dot product of the dense vector and the row.
    kernel = _native.Interaction(cache, 1, [2], False)
    dense = torch.full((count, width), 1 / width, device="cuda")
    mean = _native.Pooling(_native.Combiner.__members__["mean"], count, 0, 0, None)

    def check_a_batch(keys, misses, wrong, changes):
        rows, pooled, dots = poisoned(count, width), poisoned(count, width), poisoned(count, 1)
        look_up(cache, keys, rows)
        _native.lookup_many_async([request(cache, keys, pooled, mean)], stream())
        fetched = poisoned(count, width)
        _native.lookup_many_async([request(cache, keys, fetched, mean)], stream(), misses)
        kernel.run_async(
            keys.data_ptr(), True, dense.data_ptr(), dots.data_ptr(), False, count, 0, stream()
        )
        for out in (rows, pooled, fetched, dots):
            version = out[0, 0]
            absent = (keys >= len(kept)) & (version % 2 == 0)
            wrong += (out != torch.where(absent, DEFAULT, version)[:, None]).sum()
        changes += rows[0, 0] != dots[0, 0]

    workers = []
    for number in range(4):
        own, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph() if number else None
        keys = torch.randint(1536, (count,), device="cuda")
        keys[0] = 0
        misses = _native.MissBuffer(smallest_table_bytes=0)
        state = (keys, misses, *torch.zeros(2, dtype=torch.int64, device="cuda"))
        if graph:
            with torch.cuda.graph(graph, stream=own):
                check_a_batch(*state)
        workers.append((own, graph, state))
    torch.cuda.synchronize()

    def work(own, graph, state):
        with torch.cuda.stream(own):
            while not done.is_set():
                graph.replay() if graph else check_a_batch(*state)
                own.synchronize()

    with ThreadPoolExecutor(4) as pool:
        running, deadline = [pool.submit(work, *w) for w in workers], time.monotonic() + seconds
        try:
            while time.monotonic() < deadline:
                version = live.log.version + 1
                keys = np.concatenate([kept, others]) if version % 2 else kept
                rows = np.full((len(keys), width), version)
                live.update(Delta.of(keys, rows, [] if version % 2 else others), "test")
        finally:
            done.set()
        for future in running:
            future.result()
    live.wait_until_served(version)
    changes, counters = sum(int(state[3]) for *_, state in workers), cache.counters()
    print(f"{version} versions, {changes} of them between the launches of one batch")
    assert all(state[1].bytes > 0 for *_, state in workers)
    assert [int(state[2]) for *_, state in workers] == [0] * 4
    assert changes > 0
    assert counters.admissions - counters.evictions == len(cache.hot_keys()) <= 512


def test_cached_rows_stay_cached_and_new_keys_come_to_be(tmp_path):
    case = make_case(tmp_path, 4000, embedding_cache_type="uvm", gpucacheper=0.25)
    table, mirror = case.open(), Mirror(case)
    cache, new = table.cache(0), np.arange(900) + 10
    mirror.update(np.concatenate([case.keys[:100], new]), case.keys[100:1000])
    assert set(cache.hot_keys().tolist()) == set(case.keys[:100].tolist())
    cache.prefetch(new)
    keys = np.concatenate([case.keys[:100], new])
    assert_same_bits(table.lookup(keys, 0), np.array([mirror.rows[key] for key in keys.tolist()]))
    assert (cache.counters().hits, cache.counters().misses) == (1000, 0)


def test_the_caches_of_other_processes_follow_and_may_die(tmp_path):
    case = make_case(tmp_path, 5000, processes_per_gpu=3)
    table, mirror = case.open(), Mirror(case)
    keys = case.keys[::500].tolist()
    question = f"table.lookup(np.array({keys}), 0).tolist()"
    with other_processes(case.config, 2) as (first, second):
        for others in ((first, second), (second,)):
            for other in others:
                other.ask(question)
            mirror.update(case.keys)
            mirror.check(table, 0)
            for other in others:
                assert other.ask(question) == [mirror.rows[key].tolist() for key in keys]
            first.kill()
