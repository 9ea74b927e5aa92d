"""A soak of releases, whose writer and servers are killed at random moments.

Each release gives three tables and the dense weights its own number, and the model returns what it
read from each. So a reply that mixes versions, or names another than it has, shows that itself.
"""

import contextlib
import ctypes
import json
import logging
import multiprocessing
import random
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
from numpy.typing import NDArray

from hotrow.benchmarks.measure.report import Result
from hotrow.benchmarks.soak.faults import ServeProcess, all_faults
from hotrow.benchmarks.soak.model import SLOTS, UPDATED_ROWS, WIDTH, rows_of
from hotrow.bundle.bundle import Bundle, writing_bundle
from hotrow.bundle.delta import Delta
from hotrow.bundle.file_names import CONFIG, GRAPH
from hotrow.client import Client, UnavailableError
from hotrow.common.errors import HotrowError
from hotrow.graph_surgery.convert import convert
from hotrow.plugin.updates.live_model import LiveModel

logger = logging.getLogger(__name__)

_TABLES, _KEYS = ("a", "b", "c"), np.arange(UPDATED_ROWS)
_GRAPH = f"""<ir_version: 8, opset_import: ["": 17]>
    soak (int64[N, {SLOTS}] keys, float[N, {SLOTS}, {WIDTH}] ones)
        => (float[N, {SLOTS}, {4 * WIDTH}] read) {{
        ra = Gather(a, keys) rb = Gather(b, keys) rc = Gather(c, keys) dense = MatMul(ones, w)
        read = Concat<axis = 2>(ra, rb, rc, dense) }}"""
_LONGEST_WRITER_SECONDS, _RELEASES_PER_SERVER_KILL = 4.0, 100
_CLIENT_PAUSE, _POLL_SECONDS, _RECOVERY_SECONDS = 0.002, 0.02, 180


def _weights(version: int) -> onnx.TensorProto:
    """Each column adds up to the version."""
    matrix = np.eye(WIDTH, dtype=np.float32) * (version + WIDTH) - 1
    return onnx.numpy_helper.from_array(matrix, "w")


def _write_bundle(folder: Path, *, is_tiered: bool) -> Path:
    model, source = onnx.parser.parse_model(_GRAPH), folder.with_suffix(".onnx")
    for offset, name in enumerate(_TABLES):
        model.graph.initializer.append(onnx.numpy_helper.from_array(_rows(_KEYS, 0, offset), name))
    model.graph.initializer.append(_weights(0))
    onnx.save(model, source)
    with writing_bundle(folder) as draft:
        convert(source, draft, name=folder.name, cache_fraction=0.2)
    if is_tiered:
        config = json.loads((folder / CONFIG).read_text())
        config["persistent_db"] = {"type": "rocks_db", "path": str(folder.with_suffix(".rocks"))}
        config["models"][0]["host_cache_bytes_per_table"] = [400_000] * len(_TABLES)
        (folder / CONFIG).write_text(json.dumps(config))
    return folder


def _rows(keys: NDArray[np.int64], version: int, table: int) -> NDArray[np.float32]:
    return rows_of(keys, version) + np.float32(table / 4)


def _keep_releasing(folder: Path, acknowledged: ctypes.c_int64, last: int) -> None:
    live, graph = LiveModel(Bundle.open(folder), timeout=2), onnx.load(folder / GRAPH)
    (matrix,) = [each for each in graph.graph.initializer if each.name == "w"]
    while (number := live.latest().number + 1) <= last:
        deltas = {name: Delta.of(_KEYS, _rows(_KEYS, number, n)) for n, name in enumerate(_TABLES)}
        matrix.CopyFrom(_weights(number))
        with tempfile.TemporaryDirectory(dir=folder.parent) as weights:
            onnx.save(graph, Path(weights, GRAPH))
            version = live.release(deltas, Path(weights), source="soak", force=True)
        with contextlib.suppress(HotrowError):  # A server that is down acknowledges nothing.
            live.wait_until_served(version)
            acknowledged.value = number


class _Releases:
    """The writer of one bundle, and the check of its replies."""

    def __init__(self, folder: Path, last: int) -> None:
        self.folder, self.last, self.newest_reply = folder, last, -1
        self._context = multiprocessing.get_context("spawn")
        self._acknowledged = self._context.RawValue(ctypes.c_int64, 0)

    def write(self, stopping: threading.Event) -> Counter[str]:
        counts, chance = Counter[str](), random.Random(0)
        while not stopping.is_set():
            arguments, before = (self.folder, self._acknowledged, self.last), self.newest_reply
            writer = self._context.Process(target=_keep_releasing, args=arguments)
            writer.start()
            # Its imports take a while, and a kill during those would test nothing.
            while writer.is_alive() and self.newest_reply == before and not stopping.is_set():
                writer.join(_POLL_SECONDS)
            writer.join(chance.uniform(0, _LONGEST_WRITER_SECONDS))
            if writer.exitcode == 0:
                break
            if writer.exitcode is not None:
                raise HotrowError(f"{self.folder.name}: a release failed")
            writer.kill()
            writer.join()
            counts["kills of a writer"] += 1
        return counts

    def call(self, url: str, stopping: threading.Event) -> Counter[str]:
        counts, chance, client = Counter[str](), np.random.default_rng(0), None
        while not stopping.wait(_CLIENT_PAUSE):
            try:
                client = client or Client(url, self.folder.name, retries=0, timeout=10)
                self._check(client, chance.integers(UPDATED_ROWS, size=(16, SLOTS)))
                counts["requests"] += 1
            except HotrowError as error:
                if client is not None and not isinstance(error, UnavailableError):
                    raise
                counts["refused requests"] += 1
        return counts

    def _check(self, client: Client, keys: NDArray[np.int64]) -> None:
        oldest, ones = self._acknowledged.value, np.ones((*keys.shape, WIDTH), np.float32)
        reply = client.predict({"keys": keys, "ones": ones})
        # Triton's Python backend may be too old to name a version.
        version = int(reply["read"][0, 0, 0]) if reply.version is None else reply.version
        parts = [*(_rows(keys, version, n) for n in range(len(_TABLES))), ones * version]
        if not np.array_equal(reply["read"], np.concatenate(parts, axis=2)):
            seen = np.unique(reply["read"][..., ::WIDTH].astype(int)).tolist()
            raise HotrowError(
                f"{self.folder.name}: a reply of version {version} has parts of {seen}"
            )
        if version < oldest:
            raise HotrowError(f"{self.folder.name}: version {version} was served after {oldest}")
        self.newest_reply = max(self.newest_reply, version)


def _run_to_the_end(
    server: ServeProcess, models: Sequence[_Releases], loops: Sequence[Future[Counter[str]]]
) -> Counter[str]:
    counts, served, deadline = Counter[str](), -1, time.monotonic() + _RECOVERY_SECONDS
    next_kill = min(_RELEASES_PER_SERVER_KILL, sum(model.last for model in models) // 2)
    while any(model.newest_reply < model.last for model in models):
        time.sleep(_POLL_SECONDS)
        for loop in loops:
            if loop.done():
                loop.result()  # It raises the failure that ended the loop.
        server.keep_running()
        if served == (served := sum(model.newest_reply for model in models)):
            if time.monotonic() > deadline:
                raise HotrowError(f"releases stopped being served:\n{server.last_lines()}")
            continue
        deadline = time.monotonic() + _RECOVERY_SECONDS
        if served >= next_kill:
            kill = ("kills of Triton", "kills of serve")[counts.total() % 2]
            logger.info("%d releases served; %s", served, kill)
            all_faults(server, [], None)[kill]()
            counts[kill] += 1
            next_kill = served + _RELEASES_PER_SERVER_KILL
    return counts


def killed_releases(scratch: Path, count: int, runtime: str) -> Iterator[Result]:
    """A fifth of the releases go to a model whose tables are in RocksDB."""
    models = [
        _Releases(_write_bundle(scratch / "released", is_tiered=False), count - count // 5),
        _Releases(_write_bundle(scratch / "released_in_rocksdb", is_tiered=True), count // 5),
    ]
    with contextlib.ExitStack() as stack:
        server = ServeProcess([each.folder for each in models], scratch / "releases.log", runtime)
        stack.callback(server.stop)
        pool, stopping = stack.enter_context(ThreadPoolExecutor(3 * len(models))), threading.Event()
        stack.callback(stopping.set)
        urls = server.address.url, server.address.grpc_url
        loops = [pool.submit(model.call, url, stopping) for model in models for url in urls]
        deadline = time.monotonic() + 5 * _RECOVERY_SECONDS  # The server may have to compile.
        while min(model.newest_reply for model in models) < 0 and time.monotonic() < deadline:
            if server.process.poll() is not None or any(loop.done() for loop in loops):
                break
            time.sleep(_POLL_SECONDS)
        loops += [pool.submit(model.write, stopping) for model in models]
        counts = _run_to_the_end(server, models, loops)
        stopping.set()
        counts += sum((loop.result() for loop in loops), Counter[str]())
    yield Result("releases with no mixed reply", count, "releases", details=dict(counts))
