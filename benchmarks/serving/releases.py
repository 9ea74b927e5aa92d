"""How soon a release of rows and weights is served, and what one a second costs the requests.

The model is the reference DLRM with its slots divided among three tables. Releases alternate
between two sets of rows and weights, so the version that a reply names says what it must be.
"""

import multiprocessing
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hotrow.benchmarks.measure.report import Result
from hotrow.benchmarks.measure.tables import WIDTH
from hotrow.benchmarks.measure.timing import summarise
from hotrow.benchmarks.models.export import export_by_row
from hotrow.benchmarks.models.reference_dlrm import NUMBERS, SLOTS, ReferenceDlrm
from hotrow.benchmarks.soak.faults import ServeProcess
from hotrow.bundle.bundle import Bundle, writing_bundle
from hotrow.bundle.delta import Delta
from hotrow.bundle.file_names import GRAPH
from hotrow.bundle.signature import Arrays
from hotrow.client import Client
from hotrow.common.errors import HotrowError
from hotrow.graph_surgery.convert import convert
from hotrow.graph_surgery.importers.export import OPSET
from hotrow.graph_surgery.new_weights import weights_by_name
from hotrow.plugin.updates.live_model import LiveModel

_TABLES, _TABLE_ROWS, _RELEASED_ROWS = 3, 87_000, 100_000
_ROUNDS, _SECONDS, _REQUESTS, _START_SECONDS = 2, 8, 16, 900
_TOLERANCE = 1e-3


class _ThreeTableDlrm(ReferenceDlrm):
    def __init__(self) -> None:
        super().__init__()
        tables = (torch.randn(_TABLE_ROWS, WIDTH) * 0.1 for _ in range(_TABLES))
        self.tables = nn.ModuleList(map(nn.Embedding.from_pretrained, tables))

    def forward(self, keys: Tensor, numbers: Tensor) -> Tensor:  # type: ignore[override]
        step = -(-SLOTS // _TABLES)
        rows = [table(keys[:, n * step : (n + 1) * step]) for n, table in enumerate(self.tables)]
        return self.score(torch.cat(rows, 1), numbers)


@dataclass(frozen=True)
class _Contents:
    """What a release holds, as a training loop would give it."""

    rows: list[np.ndarray]
    dense: Arrays


def _contents_of(model: _ThreeTableDlrm) -> _Contents:
    state = {name: value.numpy() for name, value in model.named_parameters()}
    count = -(-_RELEASED_ROWS // _TABLES)
    rows = [state.pop(f"tables.{n}.weight")[:count] for n in range(_TABLES)]
    return _Contents(rows, state)


def _release_each_second(folder: Path, contents: list[_Contents], count: int) -> list[float]:
    """Returns how long each release took, from its arrays until the server answered with it."""
    bundle = Bundle.open(folder)
    live, times, first = LiveModel(bundle), [], time.monotonic()
    for number in range(count):
        time.sleep(max(0, first + number - time.monotonic()))
        started, new = time.monotonic(), contents[(live.latest().number + 1) % 2]
        deltas = {
            name: Delta.of(np.arange(len(rows)), rows)
            for name, rows in zip(sorted(live.tables), new.rows, strict=True)
        }
        with tempfile.TemporaryDirectory(dir=folder.parent) as weights:
            Path(weights, GRAPH).write_bytes(weights_by_name(bundle, new.dense).graph)
            live.wait_until_served(live.release(deltas, Path(weights), source="benchmark"))
        times.append(time.monotonic() - started)
    return times


def _write_bundle(model: _ThreeTableDlrm, folder: Path) -> None:
    keys, numbers = np.zeros((2, SLOTS), np.int64), np.zeros((2, NUMBERS), np.float32)
    export_by_row(model, {"keys": keys, "numbers": numbers}, folder.with_suffix(".onnx"), OPSET)
    with writing_bundle(folder) as draft:
        convert(folder.with_suffix(".onnx"), draft, name=folder.name, cache_fraction=1.0)


def _connect(server: ServeProcess) -> Client:
    deadline = time.monotonic() + _START_SECONDS
    while server.process.poll() is None and time.monotonic() < deadline:
        try:
            return Client(server.address.url, retries=0)
        except HotrowError:
            time.sleep(0.2)
    raise HotrowError(f"the server did not start:\n{server.last_lines()}")


def _call_while(
    work: Future[Any], client: Client, requests: list[Arrays], expected: list[list[Tensor]]
) -> list[int]:
    """Call until the work is done. Returns the time of each call, in nanoseconds."""
    times: list[int] = []
    while not work.done():
        number, started = len(times) % len(requests), time.perf_counter_ns()
        reply = client.predict(requests[number])
        times.append(time.perf_counter_ns() - started)
        if reply.version is None:
            raise HotrowError("the server's replies name no version, as its model is not compiled")
        error = np.abs(reply["score"] - expected[reply.version % 2][number].numpy()).max()
        if not error <= _TOLERANCE:
            raise HotrowError(f"the scores of version {reply.version} are off by {error:.2g}")
    return times


def releases(scratch: Path, *, on_gpu: bool) -> Iterator[Result]:
    models = [_ThreeTableDlrm().eval().requires_grad_(False) for _ in range(2)]
    contents, batch = list(map(_contents_of, models)), 1024 if on_gpu else 32
    for name, table in models[1].tables.named_parameters():  # The other rows are never released.
        released = len(contents[1].rows[0])
        table[released:] = models[0].tables.get_parameter(name)[released:]
    _write_bundle(models[0], folder := scratch / "released")
    tensors = [
        (torch.randint(_TABLE_ROWS, (batch, SLOTS)), torch.rand(batch, NUMBERS))
        for _ in range(_REQUESTS)
    ]
    requests = [{"keys": keys.numpy(), "numbers": numbers.numpy()} for keys, numbers in tensors]
    expected = [[model(*each) for each in tensors] for model in models]

    server = ServeProcess([folder], scratch / "serve.log", "torch" if on_gpu else "onnxruntime")
    quiet, busy, seconds = [], [], []
    try:
        with (
            _connect(server) as client,
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
        ):
            warming = pool.submit(_release_each_second, folder, contents, 2)
            _call_while(warming, client, requests, expected)
            warming.result()
            for _ in range(_ROUNDS):
                pause = pool.submit(time.sleep, _SECONDS)
                quiet += _call_while(pause, client, requests, expected)
                releasing = pool.submit(_release_each_second, folder, contents, _SECONDS)
                busy += _call_while(releasing, client, requests, expected)
                seconds += releasing.result()
    finally:
        server.stop()
    work = f"a release of {_RELEASED_ROWS:,} rows over {_TABLES} tables with weights, until served"
    yield Result(work, float(np.median(seconds)), "s", details={"slowest": max(seconds)})
    before, during = summarise(quiet), summarise(busy)
    details = {"p50": during.p50, "p50 without": before.p50, "slowest": max(busy) / 1000}
    work = f"requests of {batch} rows under one such release a second"
    yield Result(work, during.p99, "us p99", before.p99, "without", details=details)
