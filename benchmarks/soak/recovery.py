"""A soak in which every process and store stalls, dies and goes back in time.

Requests may be refused while something is down. No reply may be wrong or older than the last
acknowledged update, and the server must recover from each fault by itself.
"""

import contextlib
import itertools
import json
import logging
import threading
import time
import urllib.request
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from hotrow.benchmarks.measure.report import Result
from hotrow.benchmarks.soak.faults import ServeProcess, all_faults
from hotrow.benchmarks.soak.model import SLOTS, UPDATED_ROWS, draw_keys, rows_of, write_bundle
from hotrow.benchmarks.stores.redis_servers import (
    RedisServer,
    address_of,
    redis_program,
    running_redis,
)
from hotrow.bundle.delta import Delta
from hotrow.bundle.file_names import CONFIG
from hotrow.client import Client, UnavailableError
from hotrow.common.errors import HotrowError
from hotrow.common.triton_protocol import Json
from hotrow.plugin import _native
from hotrow.plugin.updates.live import LiveTable

logger = logging.getLogger(__name__)

_CLIENTS_FOR_EACH_MODEL = 2
_UPDATE_PAUSE, _CLIENT_PAUSE, _POLL_SECONDS, _RECOVERY_SECONDS = 0.25, 0.005, 0.1, 180
_UPDATES_PER_ROLLBACK, _UPDATES_PER_COMPACTION = 7, 20
# Counts of right replies from each model, after which the server has recovered.
_REPLIES_TO_RECOVER = 50


class _Model:
    """The updates of one served model, and the check of its replies against them."""

    def __init__(self, folder: Path) -> None:
        self.name, self.right_replies = folder.name, 0
        self._config = _native.find_table(str(folder / CONFIG), self.name, 0)
        self._live = LiveTable(self._config, timeout=2)
        self._contents = [0]
        """For each version of the log, the version that its rows name. A rollback repeats one."""
        self._acknowledged = 0

    def update(self, stopping: threading.Event) -> Counter[str]:
        counts, keys = Counter[str](), np.arange(UPDATED_ROWS)
        while not stopping.wait(_UPDATE_PAUSE):
            version = len(self._contents)
            if version % _UPDATES_PER_ROLLBACK == 0:
                self._contents.append(self._contents[version - 2])
                self._live.roll_back(version - 2, force=True)
            else:
                self._contents.append(version)
                self._live.update(Delta.of(keys, rows_of(keys, version)), "soak", force=True)
            counts["updates"] += 1
            with contextlib.suppress(HotrowError):  # A server that is stalled acknowledges nothing.
                self._live.wait_until_served(version)
                self._acknowledged = version
            if version % _UPDATES_PER_COMPACTION == 0:
                self._live.compact(keep=3)
        return counts

    def call(self, url: str, seed: int, stopping: threading.Event) -> Counter[str]:
        counts, random = Counter[str](), np.random.default_rng(seed)
        with Client(url, self.name, retries=0, timeout=10) as client:
            while not stopping.wait(_CLIENT_PAUSE):
                try:
                    self.check_reply(client, draw_keys(random))
                except UnavailableError:
                    counts["refused requests"] += 1
                    continue
                counts["requests"] += 1
                self.right_replies += 1
        return counts

    def check_reply(self, client: Client, keys: NDArray[np.int64]) -> None:
        oldest = self._acknowledged
        rows = client.predict({"keys": keys})["rows"]
        allowed, versions = set(self._contents[oldest:]), rows[..., 0].astype(np.int64)
        seen = set(versions[keys < UPDATED_ROWS].tolist())
        if not seen <= allowed or not np.array_equal(rows, rows_of(keys, versions)):
            raise HotrowError(
                f"{self.name}: a reply is wrong. Its rows name the versions {sorted(seen)}, and "
                f"those since the last acknowledged one are {sorted(allowed)}"
            )
        if len(seen) > 1:
            raise HotrowError(f"{self.name}: a reply mixes the versions {sorted(seen)}")

    def check_nothing_was_lost(self, url: str) -> None:
        self._acknowledged = len(self._contents) - 1
        LiveTable(self._config).wait_until_served(self._acknowledged)
        with Client(url, self.name) as client:
            self.check_reply(client, np.arange(UPDATED_ROWS).reshape(-1, SLOTS))


def _write_bundles(scratch: Path, redis: RedisServer | None) -> list[Path]:
    """One in host memory for each backend, one in RocksDB, and with a Redis, one in that."""
    stores: dict[str, Json] = {"in_memory": {}, "in_python": {}}
    stores["in_rocksdb"] = {"persistent_db": {"type": "rocks_db", "path": str(scratch / "rocks")}}
    if redis:
        stores["in_redis"] = {"volatile_db": {"type": "redis", "address": address_of([redis])}}
    for name, sections in stores.items():
        path = write_bundle(scratch, name, branches=name == "in_python").folder / CONFIG
        config = json.loads(path.read_text()) | sections
        if sections:
            # Most keys then miss host memory, the updated ones too.
            config["models"][0]["host_cache_bytes_per_table"] = [400_000]
        path.write_text(json.dumps(config))
    return [scratch / name for name in stores]


def _is_ready(server: ServeProcess) -> bool:
    try:
        with urllib.request.urlopen(f"http://{server.address.url}/v2/health/ready", timeout=5):
            return True
    except OSError:
        return False


def _await_recovery(
    server: ServeProcess, models: Sequence[_Model], loops: Sequence[Future[Counter[str]]]
) -> None:
    """Returns once every model has given a run of right replies while the server was ready."""
    deadline = time.monotonic() + _RECOVERY_SECONDS
    counted_from = [model.right_replies for model in models]
    while time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        for loop in loops:
            if loop.done():
                loop.result()  # It raises the failure that ended the loop.
        server.keep_running()
        replies = [model.right_replies for model in models]
        if not _is_ready(server) or not server.find("bin/tritonserver"):
            counted_from = replies
        elif (np.subtract(replies, counted_from) >= _REPLIES_TO_RECOVER).all():
            return
    raise HotrowError(
        f"the server did not recover within {_RECOVERY_SECONDS} s:\n{server.last_lines()}"
    )


def recovery(scratch: Path, seconds: float) -> Iterator[Result]:
    """Injects each fault at least once, and goes on until the time is up."""
    with contextlib.ExitStack() as stack:
        redis = stack.enter_context(running_redis(scratch, 1))[0] if redis_program() else None
        if redis is None:
            logger.warning("leaving Redis out, as redis-server is not on the PATH")
        bundles = _write_bundles(scratch, redis)
        server = ServeProcess(bundles, scratch / "serve.log")
        stack.callback(server.stop)
        _await_recovery(server, [], [])
        models, stopping = [_Model(folder) for folder in bundles], threading.Event()
        pool = stack.enter_context(ThreadPoolExecutor(len(models) * (_CLIENTS_FOR_EACH_MODEL + 1)))
        stack.callback(stopping.set)
        urls = itertools.cycle([server.address.url, server.address.grpc_url])
        loops = [pool.submit(model.update, stopping) for model in models]
        for seed, model in enumerate(models * _CLIENTS_FOR_EACH_MODEL):
            loops.append(pool.submit(model.call, next(urls), seed, stopping))

        _await_recovery(server, models, loops)
        faults, counts, slowest = all_faults(server, bundles, redis), Counter[str](), 0.0
        deadline = time.monotonic() + seconds
        for name in itertools.cycle(faults):
            if time.monotonic() > deadline and name in counts:
                break
            faults[name]()
            injected = time.monotonic()
            _await_recovery(server, models, loops)
            logger.info("%s: recovered after %.1f s", name, time.monotonic() - injected)
            slowest = max(slowest, time.monotonic() - injected)
            counts[name] += 1

        stopping.set()
        counts += sum((loop.result() for loop in loops), Counter[str]())
        for model in models:
            model.check_nothing_was_lost(server.address.url)
    yield Result("slowest recovery from a fault", slowest, "s", details=dict(counts))
