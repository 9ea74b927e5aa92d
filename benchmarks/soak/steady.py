"""A real Triton under ten clients, bad requests, reloads and updates, with every reply checked."""

import contextlib
import http.client
import json
import statistics
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import numpy as np

from hotrow.benchmarks.measure.report import Result
from hotrow.benchmarks.serving.memory import gpu_bytes, host_bytes
from hotrow.benchmarks.soak.model import (
    BATCH,
    SLOTS,
    UPDATED_ROWS,
    draw_keys,
    rows_of,
    write_bundle,
)
from hotrow.bundle.bundle import Bundle
from hotrow.bundle.delta import Delta
from hotrow.bundle.file_names import CONFIG
from hotrow.bundle.table_files import KEY_FILE
from hotrow.client import Client
from hotrow.common.errors import HotrowError
from hotrow.plugin import _native
from hotrow.plugin.updates.live import LiveTable
from hotrow.serving.triton.repository.planning import ServeOverrides
from hotrow.serving.triton.server.process import Address
from hotrow.serving.triton.server.serve import ServeOptions, Server, serving

_CLIENTS, _BAD_SHARE = 10, 0.1
_UPDATE_PAUSE, _RELOAD_PAUSE, _UPDATES_PER_COMPACTION = 0.25, 1.0, 20


def _bad_bodies() -> list[str]:
    def body(**changes: Any) -> str:
        sound = {"name": "keys", "datatype": "INT64", "shape": [1, SLOTS], "data": [1] * SLOTS}
        return json.dumps({"inputs": [sound | changes]})

    return [
        body()[:-9],
        body(name="other"),
        body(datatype="FP32"),
        body(data=[1]),
        body(data=["one"] * SLOTS),
        body(shape=[SLOTS, 1]),
        body(shape=[BATCH + 1, SLOTS], data=[1] * (BATCH + 1) * SLOTS),
    ]


class _Soak:
    """Each method is a thread's loop, and returns its counts."""

    def __init__(self, server: Server, bundle: Bundle) -> None:
        self._server, self._bundle = server, bundle
        self.stopping = threading.Event()
        self.host_bytes: list[int] = []
        self.gpu_bytes: list[int] = []
        self._served = self._offered = 0

    def call(self, number: int) -> Counter[str]:
        random, counts = np.random.default_rng(number), Counter[str]()
        url = self._server.address.grpc_url if number % 2 else self._server.address.url
        bad_bodies = _bad_bodies()
        with Client(url, retries=0) as client:
            while not self.stopping.is_set():
                if random.random() < _BAD_SHARE:
                    self._send_bad(bad_bodies[random.integers(len(bad_bodies))])
                    counts["bad requests"] += 1
                    continue
                keys, oldest = draw_keys(random), self._served
                rows = client.predict({"keys": keys})["rows"]
                version = int(rows[0, 0, 0])
                if not oldest <= version <= self._offered:
                    raise HotrowError(f"found version {version}, expected {oldest} or a later one")
                if not np.array_equal(rows, rows_of(keys, version)):
                    raise HotrowError(f"found a reply that is not wholly of version {version}")
                counts["requests"] += 1
        return counts

    def _send_bad(self, body: str) -> None:
        address = self._server.address
        connection = http.client.HTTPConnection(address.host, address.http_port, timeout=60)
        with contextlib.closing(connection):
            connection.request("POST", "/v2/models/soak/infer", body)
            reply = connection.getresponse()
            if reply.status < 400 or b'"error"' not in reply.read():
                raise HotrowError(f"found status {reply.status}, expected an error: {body[:100]}")

    def update(self) -> Counter[str]:
        live = LiveTable(_native.find_table(str(self._bundle.folder / CONFIG), "soak", 0))
        keys = np.arange(UPDATED_ROWS)
        while not self.stopping.wait(_UPDATE_PAUSE):
            self._offered += 1
            delta = Delta.of(keys, rows_of(keys, self._offered))
            live.wait_until_served(live.update(delta, "soak"))
            self._served = self._offered
            if self._served % _UPDATES_PER_COMPACTION == 0:
                live.compact(keep=1)
        return Counter(updates=self._served)

    def reload(self) -> Counter[str]:
        (deployment,) = self._server.models.deployments.values()
        while not self.stopping.wait(_RELOAD_PAUSE):
            if len(self.host_bytes) % 2:  # Every other one cannot share the table, and loads it.
                (self._bundle.table_folder(0) / KEY_FILE).touch()
            self._server.models.load(deployment)
            self.host_bytes.append(host_bytes(self._server))
            if deployment.gpus:
                self.gpu_bytes.append(gpu_bytes())
        return Counter(reloads=len(self.host_bytes))


def _growth(kind: str, readings: list[int], details: dict[str, float]) -> Result:
    """Compares the second fifth, when start-up is over, with the last."""
    fifth = len(readings) // 5
    early, late = readings[fifth : 2 * fifth or 1], readings[-(fifth or 1) :]
    return Result(
        f"{kind} memory at the end of a soak",
        statistics.median(late) / 1e6,
        "MB",
        statistics.median(early) / 1e6,
        "MB early on",
        details=details,
    )


def steady(scratch: Path, seconds: float) -> Iterator[Result]:
    """Any wrong or failed reply ends it."""
    bundle, overrides = write_bundle(scratch, "soak"), ServeOverrides(settings={"instances": 2})
    with (
        serving([bundle], ServeOptions(Address.unused(), overrides, drain_seconds=0)) as server,
        ThreadPoolExecutor(_CLIENTS + 2) as pool,
    ):
        run, started = _Soak(server, bundle), time.monotonic()
        loops = [pool.submit(run.call, number) for number in range(_CLIENTS)]
        loops += [pool.submit(run.update), pool.submit(run.reload)]
        try:
            wait(loops, seconds, FIRST_EXCEPTION)
        finally:
            run.stopping.set()
        counts = sum((loop.result() for loop in loops), Counter[str]())
    if not run.host_bytes:
        raise HotrowError(f"--seconds: found {seconds:g}, expected time for a reload")
    yield _growth("host", run.host_bytes, {"seconds": time.monotonic() - started, **counts})
    if any(run.gpu_bytes):
        yield _growth("GPU", run.gpu_bytes, {})
