"""`hotrow.Client` against a real Triton."""

import asyncio
import multiprocessing
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tritonclient.http as triton
from hypothesis import given
from hypothesis import strategies as st

import hotrow
from hotrow.bundle.bundle import Bundle
from hotrow.graph_surgery.analysis.sample_inputs import draw_inputs
from hotrow.serving.triton.server.process import Address
from support.graphs import assert_close
from support.serving import SMALL_TABLE


@pytest.fixture(scope="module", params=["url", "grpc_url"])
def url(request, server):
    return getattr(server.address, request.param)


@pytest.fixture(scope="module")
def client(url):
    with hotrow.Client(url, "m") as opened:
        yield opened


@pytest.fixture(scope="module")
def scored(fixtures):
    """3,108 rows for the model "fixture", with their scores."""
    bundle = fixtures / "bundle_v1"
    drawn = draw_inputs(Bundle.open(bundle))
    inputs = {name: np.tile(array, (4, 1)) for name, array in drawn.items()}
    return inputs, hotrow.load(bundle, "onnxruntime").predict(inputs)


def keys_for(rows, seed=0):
    return np.random.default_rng([rows, seed]).integers(5, size=(rows, 2))


def check(found, keys):
    assert_close(found, {"y": SMALL_TABLE[keys]}, 0)


def regions(server):
    with triton.InferenceServerClient(server.address.url) as plain:
        return {region["name"] for region in plain.get_system_shared_memory_status()}


@given(st.lists(st.sampled_from([0, 1, 1, 2, 32, 33, 1024, 1025, 5000]), min_size=1, max_size=12))
def test_each_thread_gets_its_own_rows_in_order(client, sizes):
    batches = [keys_for(rows, seed) for seed, rows in enumerate(sizes)]
    with ThreadPoolExecutor(len(sizes)) as pool:
        found = pool.map(client.predict, [{"k": keys} for keys in batches])
    for outputs, keys in zip(found, batches, strict=True):
        check(outputs, keys)


def test_single_rows_from_many_tasks_are_coalesced(client):
    batches = [keys_for(1, seed) for seed in range(300)] + [keys_for(0), keys_for(3000)]

    async def main():
        abandoned = asyncio.create_task(client.predict_async({"k": batches[0]}))
        await asyncio.sleep(0)
        abandoned.cancel()
        return await asyncio.gather(*(client.predict_async({"k": keys}) for keys in batches))

    before = client.statistics()
    for outputs, keys in zip(asyncio.run(main()), batches, strict=True):
        check(outputs, keys)
    assert (client.statistics() - before).requests < 150


def test_arrays_of_any_layout_or_fitting_type(client):
    keys = keys_for(2000)
    for given_keys in (np.asfortranarray(keys), keys.astype(">i8"), keys.astype(np.uint8)):
        check(client.predict({"k": given_keys}), keys)
    check(client.predict({"k": keys[::-500].tolist()}), keys[::-500])
    check(client.predict({"k": keys[::-500]}), keys[::-500])


def test_tables_whose_columns_are_the_inputs(client):
    keys = keys_for(50)
    fixed = pa.FixedSizeListArray.from_arrays(keys.ravel(), 2)
    check(client.predict(pa.table({"k": fixed, "other": range(50)})), keys)
    check(client.predict(pa.record_batch({"k": keys.tolist()}).slice(7)), keys[7:])
    check(asyncio.run(client.predict_async(pd.DataFrame({"k": list(keys)}))), keys)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"k": np.zeros((1, 3), np.int64)}, r"input k: found shape \[1, 3\], expected \[-1, 2\]"),
        ({"k": np.zeros((1, 2))}, "found float64, expected int64"),
        ({"key": np.zeros((1, 2), np.int64)}, r"found \['key'\], expected \['k'\]"),
        (pa.table({"k": [[1, 2], [3]]}), "lists of 1 and of 2"),
        (pa.table({"k": [[1, None]]}), "a missing value"),
        (pa.table({"q": [1]}), r"no column k, only \['q'\]"),
        (7, "found int, expected arrays by name"),
    ],
)
def test_bad_inputs_are_named(client, inputs, message):
    with pytest.raises(hotrow.HotrowError, match=message):
        client.predict(inputs)


def test_large_requests_go_through_shared_memory_and_leave_none_behind(server, url, scored):
    before = regions(server)
    with hotrow.Client(url, "fixture", shared_memory=False) as client:
        assert_close(client.predict(scored[0]), scored[1])
        assert regions(server) <= before
    with hotrow.Client(url, "fixture") as client:
        assert_close(client.predict(scored[0]), scored[1])
        assert regions(server) - before
        assert not list(Path("/dev/shm").glob(f"hotrow_*_{os.getpid()}_*"))
    assert regions(server) <= before


def test_the_socket_takes_over_when_a_region_is_lost(server, scored):
    with hotrow.Client(server.address.url, "fixture") as client:
        client.predict(scored[0])
        with triton.InferenceServerClient(server.address.url) as plain:
            plain.unregister_system_shared_memory()
        assert_close(client.predict(scored[0]), scored[1])


def test_the_next_client_frees_the_memory_of_one_that_was_killed(server, scored, tmp_path):
    program = f"""
import os, sys, hotrow, numpy as np
client = hotrow.Client({server.address.url!r}, "fixture")
keys, dense = np.zeros((512, 26), np.int64), np.zeros((512, 13), np.float32)
client.predict({{"categorical_features": keys, "numerical_features": dense}})
assert not {{"torch", "onnx", "numba", "hotrow.plugin._native"}} & set(sys.modules)
os.kill(os.getpid(), 9)"""
    before = regions(server)
    assert subprocess.run([sys.executable, "-c", program]).returncode == -signal.SIGKILL
    (abandoned,) = regions(server) - before
    # To a client on another machine, every process of this one looks as if it had ended.
    (tmp_path / "boot_id").write_text("another-machine\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("hotrow.client.shared_memory._BOOT_ID", tmp_path / "boot_id")
        with hotrow.Client(server.address.url, "fixture") as client:
            client.predict(scored[0])
    assert abandoned in regions(server)
    with hotrow.Client(server.address.url, "fixture") as client:
        client.predict(scored[0])
        assert abandoned not in regions(server)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_has_connections_and_threads_of_its_own(server):
    def work(seed):
        for rows in (1, 3000, 5) * 10:
            check(client.predict({"k": keys_for(rows, seed)}), keys_for(rows, seed))

    with hotrow.Client(server.address.url, "m") as client:
        work(0)
        child = multiprocessing.get_context("fork").Process(target=work, args=(1,))
        child.start()
        work(2)
        child.join()
    assert child.exitcode == 0


CALLERS = """
import itertools, os, threading, hotrow, numpy as np
client, busy = hotrow.Client(url, "m"), threading.Semaphore(0)
def work(calls):
    for number in calls:
        rows = 1500 if number % 10 == 9 else 1
        assert len(client.predict({"k": np.ones((rows, 2), np.int64)})["y"]) == rows
        busy.release()
    os.write(1, b".")
"""
OUTLIVING = "for _ in range(12): threading.Thread(target=work, args=[range(20)]).start()"
DAEMONS = """
for _ in range(12): threading.Thread(target=work, args=[itertools.count()], daemon=True).start()
for _ in range(200): busy.acquire()"""
GREENLETS = "gevent.joinall([gevent.spawn(work, range(20)) for _ in range(12)], raise_error=True)"


@pytest.mark.parametrize(
    ("first", "last", "finished"),
    [
        ("", OUTLIVING, 12),
        ("", DAEMONS, 0),
        ("import gevent.monkey; gevent.monkey.patch_all()", GREENLETS, 12),
    ],
    ids=["threads that outlive the main one", "daemon threads", "gevent"],
)
def test_a_program_with_many_callers_ends_cleanly(server, first, last, finished):
    program = "\n".join([first, f"url = {server.address.url!r}", CALLERS, last])
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60)
    assert (done.returncode, done.stderr, len(done.stdout)) == (0, b"", finished)


def test_it_names_the_models_or_the_missing_server(url):
    with pytest.raises(hotrow.HotrowError, match=r"has the models \['fixture', 'm'\]; name"):
        hotrow.Client(url)
    with pytest.raises(hotrow.HotrowError, match="has no model 'n'"):
        hotrow.Client(url, "n")
    with pytest.raises(hotrow.HotrowError, match="no answer from"):
        hotrow.Client(Address.unused().url)


@pytest.mark.parametrize("url", ["localhost", "localhost:70000", "ftp://localhost:1", "a b:1", ""])
def test_a_bad_url_is_named(url):
    with pytest.raises(hotrow.HotrowError, match="expected HOST:PORT"):
        hotrow.Client(url)
