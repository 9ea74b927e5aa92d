"""Lookups from Redis with hotrow's own encoding of the commands, against redis-py's pipeline.

The store runs in this process, so that the two ways of reading can take turns on the same table.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np

from hotrow.benchmarks.measure.report import Result
from hotrow.benchmarks.measure.tables import MODEL, keys_of
from hotrow.benchmarks.measure.timing import summarise, time_each
from hotrow.plugin import _native
from hotrow.plugin.stores.redis_client import RedisClient
from hotrow.plugin.stores.server import RowServer
from hotrow.plugin.stores.store import Store

_KEYS, _TURNS, _CALLS_PER_TURN = 4096, 8, 5
_TIMEOUT_MS = 5000


@contextmanager
def _table_with_own_store(path: Path) -> Iterator[_native.HostTable]:
    config, store = _native.find_table(str(path), MODEL, 0), Store(path)
    socket_path = _native.store_socket(config)
    with RowServer(socket_path, store.tables, _TIMEOUT_MS, lambda: "") as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield _native.HostTable.open(config, None)
        finally:
            server.shutdown()
            Path(socket_path).unlink()
            store.close()


def compare_with_pipeline(name: str, path: Path, rows: int) -> Result:
    """`path` configures a table in Redis, which no store may be serving."""
    random, count = np.random.default_rng(0), min(_KEYS, rows)

    def time_turn(table: _native.HostTable) -> list[int]:
        keys = [keys_of(random.choice(rows, count, replace=False)) for _ in range(_CALLS_PER_TURN)]
        return time_each(lambda n: table.lookup(keys[n], 0, _native.Pooling()), len(keys))

    ours: list[int] = []
    theirs: list[int] = []
    with _table_with_own_store(path) as table:
        for _ in range(_TURNS):
            ours += time_turn(table)
            pipeline = RedisClient._read_through_pipeline
            with mock.patch.object(RedisClient, "_read_from_nodes", pipeline):
                theirs += time_turn(table)
    rate, their_rate = (count / summarise(times).p50 for times in (ours, theirs))
    title = f"{name}, {count:,} keys, own encoding"
    return Result(title, rate, "M rows/s", their_rate, "redis-py's pipeline")
