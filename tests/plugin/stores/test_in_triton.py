"""Swapping a tiered model in a real Triton, while callers check every answer."""

import itertools
import json
from contextlib import ExitStack

import numpy as np
import pytest

import hotrow
from hotrow.benchmarks.stores.redis_servers import address_of, redis_program, running_redis
from support.cli import hotrow as cli
from support.graphs import weights
from support.serving import lookup_bundle, serve_command, traffic
from support.stores import SMALL_TIER
from support.tables import merge_json
from support.waiting import eventually

pytest.importorskip("redis")
pytest.importorskip("rocksdict")
pytestmark = pytest.mark.skipif(not redis_program(), reason="needs redis-server on the PATH")

# Host memory holds a small part of these rows, so every request reads from the databases.
ROWS = 20_000


def tiered_bundle(folder, rows, sections):
    path = lookup_bundle(folder, rows) / "hps.json"
    (model,) = json.loads(path.read_text())["models"]
    merge_json(path, models=[model | SMALL_TIER], **sections)
    return path.parent


def test_a_tiered_model_is_swapped_and_rolled_back_under_traffic(tmp_path):
    tables = {name: weights(ROWS, 4, seed=n) for n, name in enumerate(["old", "new", "updated"])}
    hotrow.write_delta(tmp_path / "delta", np.arange(ROWS), tables["updated"])
    random = np.random.default_rng(0)
    with ExitStack() as stack:
        servers = stack.enter_context(running_redis(tmp_path, 1))
        sections = {
            # With half of the rows in Redis, both databases answer a part of each request.
            "volatile_db": {
                "type": "redis",
                "address": address_of(servers),
                "initial_cache_rate": 0.5,
            },
            "persistent_db": {"type": "rocks_db", "path": str(tmp_path / "rocksdb")},
        }
        old, new = (tiered_bundle(tmp_path / n, tables[n], sections) for n in ("old", "new"))
        _, address = stack.enter_context(serve_command(tmp_path, old, "--trust-stores"))
        client = stack.enter_context(hotrow.Client(address.url, "m", retries=0))

        def version_served():
            keys = random.integers(ROWS, size=(32, 2))
            answer = client.predict({"k": keys})["y"]
            (name,) = [name for name, rows in tables.items() if np.array_equal(answer, rows[keys])]
            return name

        cli("update", old, "--delta", tmp_path / "delta")
        with traffic(version_served, threads=1) as served:
            eventually(lambda: served)
            cli("models", "load", new, "--trust-stores", "--url", address.url)
            eventually(lambda: served[-1] == "new")
            cli("models", "rollback", "--url", address.url)
            eventually(lambda: served[-1] == "updated")
    assert [name for name, _ in itertools.groupby(served)] == ["updated", "new", "updated"]
