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

from hotrow.benchmarks.measure.report import Result
from hotrow.benchmarks.measure.tables import (
    MODEL,
    check_rows,
    keys_of,
    write_benchmark_table,
    write_config,
)
from hotrow.benchmarks.measure.timing import Call, summarise, time_each
from hotrow.benchmarks.stores.redis_packing import compare_with_pipeline
from hotrow.benchmarks.stores.redis_servers import HOST, address_of, redis_program, running_redis
from hotrow.common.errors import require
from hotrow.hps_config.config import HpsConfig
from hotrow.plugin.lookup.table import Table
from hotrow.plugin.stores.bookmark import FOREIGN
from hotrow.plugin.stores.layout import Layout
from hotrow.plugin.stores.redis_client import RedisClient
from hotrow.plugin.stores.redis_copy import RedisCopy
from hotrow.plugin.stores.rocksdb_copies import open_main_database

logger = logging.getLogger(__name__)

_BATCH_SIZES = (4096, 26_624)
# The two readers take turns, so that both meet the same background load.
_TURNS, _CALLS_PER_TURN = 6, 5
_PARTITIONS = 8
# The cache in host memory holds only a few rows, so that nearly every key goes to the store.
_TINY_TIER: dict[str, Any] = {"host_cache_bytes_per_table": [330_000], "init_ec": False}

Baseline = Callable[[list[Any]], Call]
"""Takes all batches of keys, and returns a function that reads one of them with the bare client."""


def _time_lookups(table: Table, batches: list[Any]) -> list[int]:
    return time_each(lambda number: table.lookup(batches[number]), len(batches))


def _compare(name: str, table: Table, rows: int, bare: Baseline) -> Iterator[Result]:
    random = np.random.default_rng(0)
    for count in _BATCH_SIZES:
        ours: list[int] = []
        theirs: list[int] = []
        for turn in range(_TURNS + 1):
            batches = [
                random.choice(rows, min(count, rows), replace=False) for _ in range(_CALLS_PER_TURN)
            ]
            keys = [keys_of(batch) for batch in batches]
            our_times = _time_lookups(table, keys)
            bare_times = time_each(bare(keys), _CALLS_PER_TURN)
            check_rows(torch.from_numpy(table.lookup(keys[0])), torch.from_numpy(batches[0]))
            if turn > 0:  # The first turn is a warm-up.
                ours += our_times
                theirs += bare_times
        rate, bare_rate = (len(keys[0]) / summarise(times).p50 for times in (ours, theirs))
        yield Result(f"{name}, {count:,} keys", rate, "M rows/s", bare_rate, "bare client")


def _group_by_hash(copy: RedisCopy, keys: Any) -> dict[str, list[bytes]]:
    return {
        copy.rows_key(partition): copy.layout.encode_keys(keys[positions])
        for partition, positions in copy.split(keys, len(keys))
    }


def _redis(scratch: Path, rows: int, nodes: int) -> Iterator[Result]:
    library = require("redis", "stores")
    with running_redis(scratch / f"redis-{nodes}", nodes) as servers:
        stores = {
            "volatile_db": {
                "type": "redis",
                "address": address_of(servers),
                "num_partitions": _PARTITIONS,
            }
        }
        path = write_config(
            scratch / "stores.json", scratch / "stores", stores=stores, **_TINY_TIER
        )
        table = Table.open(path, MODEL, 0)
        layout, settings = Layout.of(table.config), HpsConfig.read(path).volatile_db
        # This copy only supplies the names of the hashes. Its client never connects.
        copy = RedisCopy(RedisClient(settings, 1), layout, layout.tag, FOREIGN, _PARTITIONS)
        client = (library.RedisCluster if nodes > 1 else library.Redis)(HOST, servers[0].port)

        def bare(batches: list[Any]) -> Call:
            grouped = [_group_by_hash(copy, keys) for keys in batches]

            def read(number: int) -> object:
                pipeline = client.pipeline(transaction=False)
                for name, fields in grouped[number].items():
                    pipeline.hmget(name, fields)
                return pipeline.execute()

            return read

        name = "Redis Cluster" if nodes > 1 else "Redis"
        yield from _compare(name, table, rows, bare)
        del table  # This stops its store.
        client.close()
        yield compare_with_pipeline(name, path, rows)


def _rocksdb(scratch: Path, rows: int) -> Iterator[Result]:
    def config(name: str, **more: object) -> Path:
        stores = {"persistent_db": {"type": "rocks_db", "path": str(scratch / name), **more}}
        return write_config(
            scratch / f"{name}.json", scratch / "stores", stores=stores, **_TINY_TIER
        )

    # RocksDB allows one writer, so the bare reads get a copy. Reopening flushes the rows to disk.
    Table.open(config("rocksdb"), MODEL, 0)
    shutil.copytree(scratch / "rocksdb", scratch / "copy")
    table = Table.open(config("rocksdb"), MODEL, 0)
    layout = Layout.of(table.config)
    database = open_main_database(HpsConfig.read(config("copy")).persistent_db)
    family = database.root.get_column_family(layout.tag)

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
