"""`hotrow models` against `hotrow serve`, while requests flow."""

import shutil

import numpy as np
import pytest

import hotrow
from hotrow.bundle.bundle import Bundle, write_manifest
from hotrow.serving.triton.server.process import Address
from support.cli import hotrow as cli
from support.cli import hotrow_error
from support.graphs import assert_close, weights
from support.serving import (
    answers,
    group_of,
    lookup_bundle,
    scrape,
    serve_command,
    traffic,
    triton_of,
)
from support.tables import segments
from support.waiting import eventually

TABLES = [weights(50, 4, seed=seed) for seed in range(2)]
KEYS = np.arange(80).reshape(40, 2) % 50


@pytest.fixture(scope="module")
def bundles(tmp_path_factory):
    return [lookup_bundle(tmp_path_factory.mktemp("version"), table) for table in TABLES]


@pytest.fixture(scope="module")
def running(bundles, tmp_path_factory):
    """Each test leaves the first bundle serving."""
    with serve_command(tmp_path_factory.mktemp("scratch"), bundles[0]) as started:
        yield started


@pytest.fixture
def url(running):
    return f"--url={running[1].url}"


@pytest.fixture
def seen(running):
    """Which of the tables gave each answer so far. No request is retried, and none may fail."""
    address = running[1]

    def call():
        assert answers(f"http://{address.url}/v2/health/ready")
        found = [client.predict({"k": KEYS})["y"] for client in clients]
        known = [[np.array_equal(y, table[KEYS]) for table in TABLES].index(True) for y in found]
        return known[-1]

    clients = [hotrow.Client(where, "m", retries=0) for where in (address.url, address.grpc_url)]
    with clients[0], clients[1], traffic(call) as results:
        eventually(lambda: results)
        yield results


def now_serving(seen):
    later = len(seen) + 3
    eventually(lambda: len(seen) > later)
    return seen[later]


def test_replace_and_roll_back_without_a_failed_request(running, url, bundles, seen):
    process = running[0]
    before = len(segments(process.pid)), len(group_of(triton_of(process)))
    # The clients' 40 rows no longer fit in one request.
    assert "m: version 2 serves" in cli("models", "load", bundles[1], "--max-batch=16", url)
    assert now_serving(seen) == 1
    published = [s.labels for s in scrape(running[1]) if s.name == "hotrow_table_rows"]
    assert [labels["version"] for labels in published] == ["2"]
    status = cli("models", "status", url)
    assert status.startswith(f"m: version 2 ready\n  bundle: {bundles[1]}\n")
    assert "version 1" not in status
    assert f"m: version 3 serves {bundles[0]}" in cli("models", "rollback", url)
    assert now_serving(seen) == 0
    assert "no earlier version" in hotrow_error("models", "rollback", "m", url)
    after = len(segments(process.pid)), len(group_of(triton_of(process)))
    assert after == before


def test_a_bad_bundle_leaves_the_old_version_serving(url, bundles, fixtures, seen, tmp_path):
    bad = shutil.copytree(bundles[1], tmp_path / "bad")
    (bad / "model.onnx").write_bytes(b"\xff" * 10)
    assert "changed since the bundle was written" in hotrow_error("models", "load", bad, url)
    manifest = Bundle.open(bad).manifest
    write_manifest(bad, "m", manifest, manifest.tables)
    assert "not an ONNX model" in hotrow_error("models", "load", bad, url)
    other_inputs = hotrow_error("models", "load", fixtures / "bundle_v1", "--name=m", url)
    assert "on which the clients of m rely" in other_inputs
    assert now_serving(seen) == 0
    assert set(seen) == {0}


def test_add_freeze_and_unload_beside_traffic(running, url, bundles, seen, tmp_path):
    cli("models", "load", bundles[1], "--name=other", url)
    with hotrow.Client(running[1].url, "other", retries=0) as client:
        np.testing.assert_array_equal(client.predict({"k": KEYS})["y"], TABLES[1][KEYS])
        doubling = lookup_bundle(tmp_path, TABLES[0], scale=2)
        cli("models", "load", doubling, "--name=other", "--freeze-sparse", url)
        np.testing.assert_array_equal(client.predict({"k": KEYS})["y"], 2 * TABLES[1][KEYS])
        assert "has the models ['m', 'other']" in hotrow_error("models", "unload", url)
        assert "other: unloaded" in cli("models", "unload", "other", url)
        with pytest.raises(hotrow.UnavailableError, match="unknown model"):
            client.predict({"k": KEYS})
    assert now_serving(seen) == 0


def test_live_updates_are_never_dropped_in_silence(running, url, bundles, tmp_path):
    def load(bundle, *flags, run=cli):
        return run("models", "load", bundle, "--name=live", url, *flags)

    def update(bundle, rows):
        hotrow.update(bundle, delta=rows)

    def assert_serves(rows):
        with hotrow.Client(running[1].url, "live", retries=0) as client:
            np.testing.assert_array_equal(client.predict({"k": KEYS})["y"], rows[KEYS])

    fresh, live = weights(50, 4, seed=5), lookup_bundle(tmp_path / "live", TABLES[0])
    doubling = lookup_bundle(tmp_path / "doubling", TABLES[0], scale=2)
    load(live)
    update(live, fresh)
    assert "lacks the live updates of t" in load(doubling, run=hotrow_error)
    assert_serves(fresh)

    copy = shutil.copytree(live, tmp_path / "copy")
    assert "warning" not in load(copy)
    # The two logs now have one lineage and one version, but different rows.
    update(live, -fresh)
    update(copy, fresh + 1)
    assert "lacks the live updates of t" in load(live, run=hotrow_error)

    assert "warning" not in load(doubling, "--freeze-sparse")
    assert_serves(2 * (fresh + 1))
    assert "lacks the live updates of t" in load(doubling, run=hotrow_error)
    dropped = f"t: its live updates are no longer served, and stay in {copy}"
    assert dropped in load(doubling, "--discard-updates")
    assert_serves(2 * TABLES[0])
    stale = shutil.copytree(doubling, tmp_path / "stale")
    hotrow.update(doubling, weights={"scale": 3.0})
    assert "lacks the live updates of weights" in load(stale, run=hotrow_error)
    assert_serves(3 * TABLES[0])
    load(copy)
    assert dropped in cli("models", "rollback", "live", url)
    load(copy)
    assert dropped in load(bundles[1])
    cli("models", "unload", "live", url)


def test_a_ragged_model_gets_each_call_whole(running, url, fixtures):
    bundle = fixtures / "bundle_v2"
    inputs = {"keys": [3, 1, 4, 1, 5], "offsets": [0, 2], "item": [1, 2]}
    cli("models", "load", bundle, "--name=ragged", url)
    with hotrow.Client(running[1].url, "ragged") as client:
        assert_close(client.predict(inputs), hotrow.load(bundle, "onnxruntime").predict(inputs))
    cli("models", "unload", "ragged", url)


def test_orders_need_a_server_on_this_machine(bundles):
    message = hotrow_error("models", "load", bundles[0], "--url", Address.unused().url)
    assert "found no `hotrow serve`" in message
