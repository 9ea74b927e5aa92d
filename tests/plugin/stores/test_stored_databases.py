"""Databases that the release with version 1 bookmarks filled, and then updated once."""

import shutil

import numpy as np
import pytest

from hotrow.benchmarks.stores.redis_servers import address_of, redis_program, running_redis
from hotrow.bundle.delta import Delta
from hotrow.plugin.stores.store import Store
from support.stores import SMALL_TIER, read_directly
from support.tables import DEFAULT, model_entry, write_config
from support.updates import live_table


@pytest.fixture
def stored(tmp_path, fixtures):
    return shutil.copytree(fixtures / "stores_v1", tmp_path / "stored")


@pytest.fixture(params=["redis", "rocksdb"])
def sections(request, tmp_path, stored):
    if request.param == "rocksdb":
        pytest.importorskip("rocksdict")
        yield {"persistent_db": {"type": "rocks_db", "path": "rocksdb"}}
        return
    pytest.importorskip("redis")
    if not redis_program():
        pytest.skip("needs redis-server on the PATH")
    with running_redis(tmp_path, 1, "--dir", stored) as servers:
        yield {"volatile_db": {"type": "redis", "address": address_of(servers)}}


def check(config, rows):
    keys = list(range(102))
    store = Store(config)
    try:
        assert read_directly(store, keys).tolist() == [rows.get(k, [DEFAULT] * 2) for k in keys]
    finally:
        store.close()


@pytest.mark.parametrize("has_files", [True, False])
def test_they_open_whole_and_take_more_updates(stored, sections, has_files):
    if not has_files:
        shutil.rmtree(stored / "table")
    config = write_config(stored / "hps.json", model_entry("table", 2, **SMALL_TIER), **sections)
    rows = {key: [key + 0.5, 0.5 - key] for key in range(20)} | {3: [30, 31], 100: [100, 101]}
    del rows[5]
    check(config, rows)

    live_table(config).update(Delta.of([101], np.ones((1, 2)), [3]), "test")
    del rows[3]
    check(config, rows | {101: [1, 1]})
