"""Four logical GPUs on one real one, under Triton and the native backend."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import hotrow
from hotrow.plugin import _native
from support.cli import hotrow as cli
from support.graphs import weights
from support.serving import lookup_bundle, scrape, serve_command, traffic, triton_of
from support.waiting import eventually

ROWS = 20_000
TABLES = [weights(ROWS, 4, seed=seed) for seed in range(3)]
GPUS = ["0", "1", "2", "3"]


def counts(address, name):
    samples = (s for s in scrape(address) if s.name == f"hotrow_cache_{name}_total")
    return {sample.labels["gpu"]: sample.value for sample in samples}


def check_every_gpu(address, client, table):
    """Sends requests, and checks each answer, until every GPU has served some of them."""

    def call(seed):
        keys = np.random.default_rng(seed).integers(ROWS, size=(64, 2))
        np.testing.assert_array_equal(client.predict({"k": keys})["y"], table[keys])

    def all_have_served():
        list(pool.map(call, range(40)))
        now = counts(address, "misses")
        return all(now.get(gpu, 0) > before.get(gpu, 0) for gpu in GPUS)

    before = counts(address, "misses")
    with ThreadPoolExecutor(4) as pool:
        eventually(all_have_served, 20)


def warm_rows_of(process):
    lines = Path(f"/proc/{triton_of(process)}/maps").read_text().splitlines()
    return {line.split()[4] for line in lines if "warm-rows" in line}


@pytest.mark.gpu
@pytest.mark.parametrize("placement", ["replicated", "partitioned"])
def test_four_gpus_serve_updates_and_reloads(tmp_path, monkeypatch, compiling, placement):
    monkeypatch.setenv("HOTROW_LOGICAL_GPUS", "4")
    bundle, newer = (lookup_bundle(tmp_path / f"v{i}", TABLES[i]) for i in range(2))
    options = (f"--placement={placement}", "--cache-fraction=0.1", "--instances=2")
    with (
        serve_command(tmp_path, bundle, "--gpus=0", "--runtime=torch", *options) as running,
        hotrow.Client(running[1].url, "m", retries=0, join_calls=False) as client,
    ):
        process, address = running
        url = f"--url={address.url}"
        caches = [s.labels["gpu"] for s in scrape(address) if s.name == "hotrow_cache_bytes"]
        assert sorted(caches) == GPUS
        check_every_gpu(address, client, TABLES[0])
        first_choice = warm_rows_of(process)
        assert len(first_choice) == (placement == "partitioned")

        updated, changed = TABLES[0].copy(), np.arange(0, ROWS, 20)
        updated[changed] = TABLES[2][changed]
        hotrow.write_delta(tmp_path / "delta", changed, updated[changed])
        assert "served after" in cli("update", bundle, "--delta", tmp_path / "delta")
        check_every_gpu(address, client, updated)

        _native.write_hot_keys(str(bundle / "tables" / "t"), np.arange(ROWS)[::-1].copy())
        cli("models", "load", bundle, url)
        check_every_gpu(address, client, updated)
        eventually(lambda: not warm_rows_of(process) & first_choice, 10)
        assert len(warm_rows_of(process)) == len(first_choice)

        def which_version():
            keys = np.random.default_rng().integers(ROWS, size=(64, 2))
            rows = client.predict({"k": keys})["y"]
            return [np.array_equal(rows, table[keys]) for table in (updated, TABLES[1])].index(True)

        with traffic(which_version, threads=4) as seen:
            eventually(lambda: seen)
            cli("models", "load", newer, url)
            eventually(lambda: seen[-20:] == [1] * 20, 10)
        check_every_gpu(address, client, TABLES[1])
