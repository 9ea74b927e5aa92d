"""`hotrow serve --hps-config`, called as a client of HPS's Triton backend calls it."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException

import hotrow
from support.cli import hotrow as cli
from support.cli import hotrow_error
from support.graphs import weights
from support.serving import serve_command
from support.stores import rocks_case, with_stores
from support.waiting import eventually, freeze

KEYS = [np.arange(10) * 2**40, np.arange(20) - 5]
ROWS = [weights(10, 3), weights(20, 8)]
DEFAULTS = [0.5, -1.0]


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")
    for name, keys, rows in zip("ab", KEYS, ROWS, strict=True):
        hotrow.write_table(folder / name, keys, rows)
    model = {
        "model": "wdl",
        "sparse_files": ["a", "b"],
        "embedding_vecsize_per_table": [3, 8],
        "maxnum_catfeature_query_per_table_per_sample": [2, 3],
        "default_value_for_each_table": DEFAULTS,
        "deployed_device_list": [0],
    }
    (folder / "hps.json").write_text(json.dumps({"supportlonglong": True, "models": [model]}))
    return folder / "hps.json"


@pytest.fixture(scope="module")
def address(config):
    with serve_command(config.parent, "--hps-config", config) as (_, where):
        yield where


def infer(address, keys, counts):
    keys, counts = np.array([keys], np.int64), np.array([counts], np.int32)
    inputs = [
        triton.InferInput("KEYS", keys.shape, "INT64").set_data_from_numpy(keys),
        triton.InferInput("NUMKEYS", counts.shape, "INT32").set_data_from_numpy(counts),
    ]
    with triton.InferenceServerClient(address.url) as client:
        reply = client.infer("wdl", inputs, outputs=[triton.InferRequestedOutput("OUTPUT0")])
    return reply.as_numpy("OUTPUT0")


def test_requests_of_any_size_get_their_rows_flat_and_in_order(address):
    def check(seed):
        random = np.random.default_rng(seed)
        picks = [random.integers(len(keys), size=random.integers(4) * 3) for keys in KEYS]
        keys = [*KEYS[0][picks[0]], *KEYS[1][picks[1]], 999]
        found = infer(address, keys, [len(picks[0]), len(picks[1]) + 1])
        parts = [ROWS[0][picks[0]].ravel(), ROWS[1][picks[1]].ravel(), [DEFAULTS[1]] * 8]
        np.testing.assert_array_equal(found, np.concatenate(parts))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(check, range(60)))


@pytest.mark.parametrize("counts", [[1, 2], [2], [3, -1]])
def test_counts_that_do_not_fit_are_named(address, counts):
    with pytest.raises(
        InferenceServerException, match=r"expected 2 counts.*add up to the 2 of KEYS"
    ):
        infer(address, [0, 0], counts)


def test_our_client_speaks_it_too(address):
    with hotrow.Client(address.url) as client:
        found = client.predict({"KEYS": [[0, -5]], "NUMKEYS": [[1, 1]]})["OUTPUT0"]
    np.testing.assert_array_equal(found, [*ROWS[0][0], *ROWS[1][0]])


def test_a_new_version_rereads_the_tables_unless_they_are_frozen(address, config):
    load = ("models", "load", "--hps-config", config, "--url", address.url)
    hotrow.write_table(config.with_name("a"), KEYS[0], ROWS[0] + 1)
    assert "wdl: version 2" in cli(*load, "--freeze-sparse")
    np.testing.assert_array_equal(infer(address, [0], [1, 0]), ROWS[0][0])
    assert "files have been overwritten" in hotrow_error("models", "rollback", "--url", address.url)
    assert "wdl: version 3" in cli(*load)
    np.testing.assert_array_equal(infer(address, [0], [1, 0]), ROWS[0][0] + 1)


def test_serve_starts_the_store_and_brings_it_back(tmp_path):
    pytest.importorskip("rocksdict")
    case = with_stores(rocks_case(tmp_path, 2000), store_timeout_ms=1000)
    request = {"KEYS": [case.keys], "NUMKEYS": [[len(case.keys)]]}

    def stores():
        children = Path(f"/proc/{process.pid}/task").glob("*/children")
        pids = [pid for listed in children for pid in listed.read_text().split()]
        return [
            int(pid)
            for pid in pids
            if b"pipelines.store" in Path(f"/proc/{pid}/cmdline").read_bytes()
        ]

    with serve_command(tmp_path, "--hps-config", case.config) as (process, address):
        # The store outlives the version that started it, and that version's configuration.
        cli("models", "load", "--hps-config", case.config, "--url", address.url)
        (store,) = stores()
        freeze(store)
        with (
            hotrow.Client(address.url, retries=0) as client,
            pytest.raises(hotrow.UnavailableError),
        ):
            client.predict(request)
        os.kill(store, signal.SIGKILL)
        with hotrow.Client(address.url, retries=30) as client:
            np.testing.assert_array_equal(client.predict(request)["OUTPUT0"], case.rows.ravel())
        (restarted,) = stores()
    eventually(lambda: not Path(f"/proc/{restarted}").exists())


def test_a_request_for_too_many_rows_is_refused(address):
    most = (64 << 20) // (8 * 4)
    with pytest.raises(InferenceServerException, match="a reply may have at most 67108864"):
        infer(address, np.zeros(most + 1), [0, most + 1])
    np.testing.assert_array_equal(infer(address, [-5], [0, 1]), ROWS[1][0])


def test_a_reply_has_hps_parameters(address):
    keys, counts = np.zeros((1, 15), np.int64), np.array([[6, 9]], np.int32)
    inputs = [
        triton.InferInput("KEYS", keys.shape, "INT64").set_data_from_numpy(keys),
        triton.InferInput("NUMKEYS", counts.shape, "INT32").set_data_from_numpy(counts),
    ]
    with triton.InferenceServerClient(address.url) as client:
        parameters = client.infer("wdl", inputs).get_response()["parameters"]
    assert parameters == {"NumSample": 3, "DeviceID": 0}
