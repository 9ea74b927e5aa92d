"""Rows from Redis and RocksDB, against the same client library's bare batched reads.

The bare reads get their keys already encoded and grouped, and leave the rows as the library returns
them. hotrow's lookups go from an array of keys, through the store process, to an array of rows.
"""

import logging
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hotrow.benchmarks.redis_servers import HOST, address_of, redis_program, running_redis
from hotrow.benchmarks.report import Result
from hotrow.benchmarks.tables import MODEL, check_rows, keys_of, write_benchmark_table, write_config
from hotrow.benchmarks.timing import Call, summarise, time_each
from hotrow.common.errors import require
from hotrow.hps_config.config import HpsConfig
from hotrow.plugin.lookup.table import Table
from hotrow.plugin.stores.redis import RedisTier
from hotrow.plugin.stores.redis_client import RedisClient
from hotrow.plugin.stores.rocksdb import RocksDb
from hotrow.plugin.stores.tier import Layout

logger = logging.getLogger(__name__)

_BATCHES, _TURNS, _CALLS = (4096, 26_624), 6, 5
# Room for hardly a row, so that nearly every key goes to the store.
_TINY_TIER: dict[str, Any] = {"host_cache_bytes_per_table": [330_000], "init_ec": False}

Bare = Callable[[list[Any]], Call]
"""Takes the batches of keys, and makes the call that reads one."""


def _time_lookups(table: Table, batches: list[Any]) -> list[int]:
    return time_each(lambda number: table.lookup(batches[number]), len(batches))


def _compare(name: str, table: Table, rows: int, bare: Bare) -> Iterator[Result]:
    random = np.random.default_rng(0)
    for count in _BATCHES:
        ours: list[int] = []
        theirs: list[int] = []
        for turn in range(_TURNS + 1):
            batches = [random.choice(rows, min(count, rows), replace=False) for _ in range(_CALLS)]
            keys = [keys_of(batch) for batch in batches]
            times = _time_lookups(table, keys), time_each(bare(keys), _CALLS)
            check_rows(torch.from_numpy(table.lookup(keys[0])), torch.from_numpy(batches[0]))
            if turn > 0:
                ours, theirs = ours + times[0], theirs + times[1]
        rate, bare_rate = (len(keys[0]) / summarise(times).p50 for times in (ours, theirs))
        yield Result(
            f"{name}, {count:,} keys", rate, "M rows/s", bare_rate, "bare client", at_least=0.8
        )


def _redis(scratch: Path, rows: int, nodes: int) -> Iterator[Result]:
    library = require("redis", "stores")
    with running_redis(scratch / f"redis-{nodes}", nodes) as servers:
        stores = {
            "volatile_db": {"type": "redis", "address": address_of(servers), "num_partitions": 8}
        }
        path = write_config(
            scratch / "stores.json", scratch / "stores", stores=stores, **_TINY_TIER
        )
        table = Table.open(path, MODEL, 0)
        names = RedisTier(
            RedisClient(HpsConfig.read(path).volatile_db, 1), Layout.of(table.config), False
        )
        client = (library.RedisCluster if nodes > 1 else library.Redis)(HOST, servers[0].port)

        def bare(batches: list[Any]) -> Call:
            grouped = [list(names.batches(keys, len(keys))) for keys in batches]

            def read(number: int) -> object:
                pipeline = client.pipeline(transaction=False)
                for partition, _, fields in grouped[number]:
                    pipeline.hmget(names.hash_name(partition), fields)
                return pipeline.execute()

            return read

        yield from _compare("Redis Cluster" if nodes > 1 else "Redis", table, rows, bare)
        del table  # Its store must stop before the servers do.
        client.close()


def _rocksdb(scratch: Path, rows: int) -> Iterator[Result]:
    def config(name: str, **more: object) -> Path:
        stores = {"persistent_db": {"type": "rocks_db", "path": str(scratch / name), **more}}
        return write_config(
            scratch / f"{name}.json", scratch / "stores", stores=stores, **_TINY_TIER
        )

    # A database has one process, so the bare reads get a copy. Reopening moves the rows to disk.
    Table.open(config("rocksdb"), MODEL, 0)
    shutil.copytree(scratch / "rocksdb", scratch / "copy")
    table = Table.open(config("rocksdb"), MODEL, 0)
    layout = Layout.of(table.config)
    database = RocksDb(HpsConfig.read(config("copy")).persistent_db)
    family = database.family(layout.tag, False)

    def bare(batches: list[Any]) -> Call:
        encoded = [layout.encode_keys(keys) for keys in batches]
        return lambda number: family.get(encoded[number])

    yield from _compare("RocksDB", table, rows, bare)


def store_reads(scratch: Path, rows: int = 200_000) -> Iterator[Result]:
    write_benchmark_table(scratch / "stores", rows)
    yield from _rocksdb(scratch, rows)
    if not redis_program():
        logger.info("leaving Redis out, as redis-server is not on the PATH")
        return
    for nodes in (1, 3):
        yield from _redis(scratch, rows, nodes)
