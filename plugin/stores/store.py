"""The store process: the one that talks to a configuration's Redis, RocksDB and Kafka."""

import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from hotrow.bundle.bundle import Bundle, Manifest
from hotrow.bundle.file_names import MANIFEST, TABLES
from hotrow.common.errors import HotrowError
from hotrow.hps_config.config import HpsConfig
from hotrow.hps_config.stores import Database
from hotrow.plugin import _native
from hotrow.plugin.stores.kafka_consumer import Consumer
from hotrow.plugin.stores.layout import Layout
from hotrow.plugin.stores.log_index import LogReplacedError
from hotrow.plugin.stores.opening import open_tiered_table
from hotrow.plugin.stores.redis import RedisTier
from hotrow.plugin.stores.redis_client import RedisClient
from hotrow.plugin.stores.release_topic import ReleaseTopic, WriteWeights
from hotrow.plugin.stores.rocksdb_copies import open_main_database
from hotrow.plugin.stores.server import RowServer
from hotrow.plugin.stores.tiered_table import TieredTable

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
_HEALTH_SECONDS = 0.25
_LEASE_RENEWAL_SECONDS = 2
_LAG_SECONDS = 1
_STOP_SECONDS = 3


class Store:
    """Creating one fills the databases, which may take long.

    With `write_weights`, the bundles that hold its tables also take their releases from Kafka.
    """

    def __init__(self, path: Path, write_weights: WriteWeights | None = None) -> None:
        self._config = config = HpsConfig.read(path).located(path)
        tables = _native.read_config(str(path))
        tiered = [table for table in tables if table.is_tiered]
        self._redis, rocks = None, None
        if tiered and config.volatile_db.type == "redis_cluster":
            self._redis = RedisClient(config.volatile_db, config.store_timeout_ms)
        if tiered and config.persistent_db.type == "rocks_db":
            rocks = open_main_database(config.persistent_db)
        self.tables = {
            Layout.of(table).tag: open_tiered_table(config, table, self._redis, rocks)
            for table in tiered
        }
        self._tiers = [tier for table in self.tables.values() for tier in table.tiers]
        self._consumer = None
        self._releases: list[ReleaseTopic] = []
        if config.update_source.type == "kafka_message_queue":
            subscribed = [table for table in tables if self._takes_updates(table)]
            self._consumer = Consumer(config.update_source, subscribed)
            self._releases = [
                ReleaseTopic(config.update_source, bundle, own, write_weights)
                for bundle, own in self._bundles(path, tables)
                if write_weights and any(map(self._takes_updates, own))
            ]
        self._stopping = threading.Event()
        self._failure: BaseException | None = None
        self._redis_problem = ""
        self._last_warnings: dict[tuple[str, object], str] = {}

    def _bundles(
        self, path: Path, tables: Sequence[_native.TableConfig]
    ) -> Iterator[tuple[Bundle, list[_native.TableConfig]]]:
        """Each bundle whose tables are those of a model here, by its real folder.

        The links that lead to it may be gone long before this process is.
        """
        for model in dict.fromkeys(table.model for table in tables):
            own = [table for table in tables if table.model == model]
            folders = [Path(table.folder).resolve() for table in own]
            if ((root := folders[0].parent.parent) / MANIFEST).is_file():
                manifest = Manifest.read(root / MANIFEST)
                if folders == [root / TABLES / table.name for table in manifest.tables]:
                    yield Bundle(root, manifest, self._config.model_named(model, path)), own

    def _takes_updates(self, table: _native.TableConfig) -> bool:
        """A table's tiers change together, so it is enough that one database's filters match."""
        volatile, persistent = self._config.volatile_db, self._config.persistent_db
        databases: list[Database] = [db for db in (volatile, persistent) if db.type != "disabled"]
        tag = Layout.of(table).tag
        return any(db.takes_updates(table.model, tag) for db in databases or [volatile])

    def run(self, socket_path: str, on_listening: Callable[[], None] = lambda: None) -> None:
        """Serve until SIGTERM. The caller holds the socket's lock."""
        stopping = self._stopping
        signal.signal(signal.SIGTERM, lambda *_: stopping.set())
        Path(socket_path).unlink(missing_ok=True)
        timeout_ms = self._config.store_timeout_ms
        with RowServer(socket_path, self.tables, timeout_ms, self._problem) as server:
            self._start(lambda: server.serve_forever(_POLL_SECONDS))
            # Each job has its own thread, so that a long repair delays none of the others.
            threads = [
                self._repeat(_POLL_SECONDS, self._index_logs),
                self._repeat(_POLL_SECONDS, self._maintain_tables),
                self._repeat(_HEALTH_SECONDS, self._check_redis),
                self._repeat(_LEASE_RENEWAL_SECONDS, self._renew_leases),
            ]
            lag = None
            if consumer := self._consumer:
                lag = consumer.lag_report(socket_path, self._releases)
                threads.append(self._start(lambda: consumer.run(stopping)))
                threads += [self._start(partial(each.follow, stopping)) for each in self._releases]
                threads.append(self._repeat(_LAG_SECONDS, lag.write))
            try:
                on_listening()
                while not stopping.is_set():
                    time.sleep(_POLL_SECONDS / 4)
            finally:
                stopping.set()
                Path(socket_path).unlink(missing_ok=True)
                server.shutdown()
                self._finish(threads)
                if lag:
                    lag.remove()
        if self._failure:
            raise self._failure

    def _finish(self, threads: list[threading.Thread]) -> None:
        """A repair that is still running is abandoned. The bookmarks make that safe."""
        deadline = time.monotonic() + _STOP_SECONDS
        for thread in threads:
            thread.join(max(0, deadline - time.monotonic()))
        if not self._redis_problem:
            self.close()

    def close(self) -> None:
        """Give up the leases, so that the next version can reuse the copies' space at once."""
        for tier in self._tiers:
            tier.close()

    def _start(self, work: Callable[[], None]) -> threading.Thread:
        """The store stops if one of its threads fails, so that it is replaced as a whole."""

        def run() -> None:
            try:
                work()
            except BaseException as error:
                self._failure = self._failure or error
                self._stopping.set()

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        return thread

    def _repeat(self, interval_seconds: float, job: Callable[[], None]) -> threading.Thread:
        def loop() -> None:
            while not self._stopping.wait(interval_seconds):
                job()

        return self._start(loop)

    def _for_each_table(self, doing: str, job: Callable[[TieredTable], object]) -> None:
        """A job that fails is retried at its next turn, and its error is logged only once."""
        for tag, table in self.tables.items():
            try:
                job(table)
            except LogReplacedError:
                raise
            except (HotrowError, OSError) as error:
                is_new = self._last_warnings.get((doing, tag)) != str(error)
                self._last_warnings[doing, tag] = str(error)
                if is_new and not self._redis_problem:
                    logger.warning("%s: cannot %s: %s", tag, doing, error)

    def _index_logs(self) -> None:
        self._for_each_table("read the update log", lambda table: table.log.refresh())

    def _maintain_tables(self) -> None:
        self._for_each_table("write to the database", TieredTable.maintain)

    def _renew_leases(self) -> None:
        def renew(table: TieredTable) -> None:
            for tier in table.tiers:
                tier.renew_lease()

        self._for_each_table("renew its lease", renew)

    def _check_redis(self) -> None:
        if self._redis is None:
            return
        copies = [tier.copy for tier in self._tiers if isinstance(tier, RedisTier)]
        keys = [copy.rows_key(n) for copy in copies for n in range(copy.partitions)]
        try:
            self._redis.check_health(keys)
        except HotrowError as error:
            self._redis_problem = str(error)
        else:
            self._redis_problem = ""

    def _problem(self) -> str:
        problems = [self._redis_problem, *(tier.problem() for tier in self._tiers)]
        return next((problem for problem in problems if problem), "")
