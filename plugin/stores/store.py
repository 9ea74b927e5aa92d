"""`hotrow store`: the one process that talks to a configuration's Redis, RocksDB and Kafka."""

import os
import signal
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from hotrow.bundle.table_files import KEY_FILE
from hotrow.common.errors import HotrowError
from hotrow.hps_config.config import HpsConfig
from hotrow.hps_config.stores import Database
from hotrow.plugin import _native
from hotrow.plugin.stores.files import FileRows, Overlaid
from hotrow.plugin.stores.kafka import Consumer
from hotrow.plugin.stores.redis import RedisTier
from hotrow.plugin.stores.redis_client import RedisClient
from hotrow.plugin.stores.rocksdb import RocksDb, RocksTier
from hotrow.plugin.stores.server import RowServer
from hotrow.plugin.stores.tier import Layout
from hotrow.plugin.stores.tiered_table import Level, TieredTable

_UPKEEP_SECONDS = 0.1


class Store:
    """Making one fills the databases, which may take long."""

    def __init__(self, path: Path) -> None:
        self._config = config = HpsConfig.read(path).located(path)
        tables = _native.read_config(str(path))
        tiered = [table for table in tables if table.is_tiered]
        self._redis, self._rocks = None, None
        if tiered and config.volatile_db.type == "redis_cluster":
            self._redis = RedisClient(config.volatile_db, config.store_timeout_ms)
        if tiered and config.persistent_db.type == "rocks_db":
            self._rocks = RocksDb(config.persistent_db)
        self._upkeep: list[Callable[[], object]] = []
        self._tables = {Layout.of(table).tag: self._open(table) for table in tiered}
        self._consumer = None
        if config.update_source.type == "kafka_message_queue":
            self._consumer = Consumer(config.update_source, list(filter(self._subscribes, tables)))

    def _open(self, config: _native.TableConfig) -> TieredTable:
        layout, folder = Layout.of(config), Path(config.folder)
        volatile, persistent = self._config.volatile_db, self._config.persistent_db
        has_files = (folder / KEY_FILE).exists()
        fills_redis = has_files and volatile.initialize_after_startup
        levels = []
        if self._rocks:
            fills = has_files and persistent.initialize_after_startup and not persistent.read_only
            rocks = RocksTier(self._rocks, layout, fills)
            last = Overlaid(layout, rocks.read) if persistent.read_only else rocks
            levels.append(Level(last, 1 if fills else None))
        elif fills_redis:
            levels.append(Level(Overlaid(layout, FileRows(layout, folder).read), None))
        if self._redis:
            redis = RedisTier(self._redis, layout, may_evict=bool(levels))
            # A mistyped path must not make a table of defaults.
            if not levels and not redis.exists():
                raise HotrowError(
                    f"Redis at {volatile.address}: found no hash {redis.hash_name(0)} or its "
                    f"like, expected the table there, or files in {folder} to fill it from"
                )
            if not levels:
                redis.check_layout()
            share = volatile.initial_cache_rate if fills_redis else None
            levels.insert(0, Level(redis, share, volatile.cache_missed_embeddings))
            self._upkeep.append(redis.record_uses)
        table = TieredTable(config, levels)
        self._upkeep.append(table.catch_up)
        return table

    def _subscribes(self, table: _native.TableConfig) -> bool:
        """All of a table's tiers change together, if the filters of any database let them."""
        volatile, persistent = self._config.volatile_db, self._config.persistent_db
        databases: list[Database] = [db for db in (volatile, persistent) if db.type != "disabled"]
        tag = Layout.of(table).tag
        return any(db.takes_updates(table.model, tag) for db in databases or [volatile])

    def run(self, socket_path: str) -> None:
        """Until SIGTERM. The caller holds the socket's lock."""
        stopping = threading.Event()
        signal.signal(signal.SIGTERM, lambda *_: stopping.set())
        Path(socket_path).unlink(missing_ok=True)
        with RowServer(socket_path, self._tables) as server, ThreadPoolExecutor() as pool:
            tasks = [pool.submit(server.serve_forever, _UPKEEP_SECONDS)]
            if self._consumer:
                tasks.append(pool.submit(self._consumer.run, stopping))
            try:
                while not stopping.wait(_UPKEEP_SECONDS) and not any(t.done() for t in tasks):
                    for chore in self._upkeep:
                        with suppress(HotrowError, OSError):  # Lookups meet it too, and report it.
                            chore()
            finally:
                stopping.set()
                Path(socket_path).unlink(missing_ok=True)
                server.shutdown()
            for task in tasks:
                task.result()


def _run_as_child(path: str, socket_path: str) -> None:
    """For watch.py: ends when its standard input does, and prints why if it cannot start."""

    def outlive_nobody() -> None:
        os.read(0, 1)
        os.kill(os.getpid(), signal.SIGTERM)  # Which also cuts a long fill short.

    threading.Thread(target=outlive_nobody, daemon=True).start()
    try:
        store = Store(Path(path))
    except (HotrowError, OSError) as error:
        print(error)
    else:
        store.run(socket_path)


if __name__ == "__main__":
    _run_as_child(*sys.argv[1:])
