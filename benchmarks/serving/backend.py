"""The reference DLRM through Triton with default settings, against a backend that does nothing."""

import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

from hotrow import plugin, serving
from hotrow.benchmarks.lookup.fully_cached import ROWS
from hotrow.benchmarks.measure.report import Result
from hotrow.benchmarks.measure.tables import WIDTH, keys_of
from hotrow.benchmarks.models.reference_dlrm import (
    FP16_TOLERANCE,
    NUMBERS,
    SLOTS,
    ReferenceDlrm,
    write_reference_bundle,
)
from hotrow.benchmarks.serving.callers import Calls, client_rate, require_perf_analyzer
from hotrow.benchmarks.serving.memory import gpu_bytes
from hotrow.bundle.bundle import Bundle
from hotrow.common.errors import HotrowError
from hotrow.features.encoding.encoder import DENSE_INPUT, KEY_INPUT
from hotrow.serving.triton.repository.layout import MODEL_CONFIG, Repository
from hotrow.serving.triton.repository.planning import ServeOverrides, deploy_bundle
from hotrow.serving.triton.server import serve
from hotrow.serving.triton.server.process import Address
from hotrow.serving.tuning.load import Point
from hotrow.serving.tuning.perf_analyzer import (
    perf_analyzer_command,
    run_perf_analyzer,
)
from hotrow.serving.tuning.workload import export_for_perf_analyzer

_MODEL, _MAX_BATCH = "reference", 4096
# perf_analyzer prepares a whole batch from each row that it is given, so it gets few rows.
_ANALYZER_ROWS, _ANALYZER_WINDOW_SECONDS = 257, 0.5
_DISTINCT_CALLS, _CLIENT_PROCESSES = 8, 16
# The null backend is measured with each of these numbers of instances, and the best counts.
_NULL_INSTANCES = (1, 4)


@dataclass(frozen=True)
class _Load:
    callers: int
    rows: int
    shares_memory: bool = False
    """Over gRPC with shared memory, and otherwise over HTTP."""

    def __str__(self) -> str:
        transport = "gRPC and shared memory" if self.shares_memory else "HTTP"
        return f"{self.callers} x {self.rows:,} rows, {transport}"

    def url(self, address: Address) -> str:
        return address.grpc_url if self.shares_memory else address.url


_LOADS = (_Load(1, 1), _Load(1, 512), _Load(128, 1), _Load(32, 512), _Load(16, _MAX_BATCH, True))


class _Reference:
    """A bundle with new random weights, and rows whose scores PyTorch has computed on the CPU."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir()
        model, table = ReferenceDlrm().eval().requires_grad_(False), torch.randn(ROWS, WIDTH) * 0.1
        write_reference_bundle(model, table, folder / "bundle", _MAX_BATCH)
        self.bundle = Bundle.open(folder / "bundle")
        count = _DISTINCT_CALLS * _MAX_BATCH
        rows, numbers = torch.randint(ROWS, (count, SLOTS)), torch.rand(count, NUMBERS)
        self.inputs = {KEY_INPUT: keys_of(rows.numpy()), DENSE_INPUT: numbers.numpy()}
        self._scores = model(rows, numbers, table).numpy()

    def calls(self, rows: int, address: Address) -> Calls:
        parts = [slice(i * rows, (i + 1) * rows) for i in range(_DISTINCT_CALLS)]
        inputs = [{name: array[part] for name, array in self.inputs.items()} for part in parts]
        expected = [self._scores[part] for part in parts]
        return Calls(address.url, _MODEL, inputs, expected, FP16_TOLERANCE)


def _add_null_models(server: serve.Server, repository: Repository) -> None:
    """Each has the reference model's inputs and outputs."""
    library = repository.root / "backends" / "null" / "libtriton_null.so"
    library.parent.mkdir()
    includes = [f"-I{Path(package.__path__[0])}" for package in (plugin, serving)]
    source = Path(__file__).with_name("null_backend.cpp")
    command = ["g++", "-std=c++17", "-O2", "-shared", "-fPIC", *includes, str(source)]
    built = subprocess.run([*command, "-o", str(library)], capture_output=True, text=True)
    if built.returncode != 0:
        raise HotrowError(f"cannot build the null backend, which needs a checkout: {built.stderr}")
    text = (repository.models / _MODEL / MODEL_CONFIG).read_text()
    config = text_format.Parse(text, model_config_pb2.ModelConfig())
    for field in ("parameters", "version_policy"):
        config.ClearField(field)
    for count in _NULL_INSTANCES:
        config.name, config.backend, config.instance_group[0].count = f"null{count}", "null", count
        (repository.models / config.name / "1").mkdir(parents=True)
        (repository.models / config.name / MODEL_CONFIG).write_text(str(config))
        server.triton.load(config.name)


def _analyze(address: Address, model: str, load: _Load, data: Path) -> Point:
    command = perf_analyzer_command(load.url(address), model, data, load.rows, load.callers)
    if load.shares_memory:
        command += ["--shared-memory", "system"]
    return run_perf_analyzer(command, _ANALYZER_WINDOW_SECONDS)


def _measure(
    server: serve.Server, reference: _Reference, load: _Load, data: Path
) -> Iterator[Result]:
    address = server.address
    nulls = [_analyze(address, f"null{count}", load, data) for count in _NULL_INSTANCES]
    ours = _analyze(address, _MODEL, load, data)
    # perf_analyzer cannot check scores, so our client sends the same load and checks them all.
    calls = reference.calls(load.rows, address)
    from_one_process = client_rate(calls, load.callers, 1)
    details = {"p99 us": ours.p99_ms * 1000}
    if load.callers == 1:
        limit = min(null.p50_ms for null in nulls) * 1000
        yield Result(f"served, {load}", ours.p50_ms * 1000, "us", limit, "null", details=details)
        return
    limit, rate = max(null.rows_per_second for null in nulls), ours.rows_per_second
    details["GPU GB"] = gpu_bytes() / 1e9
    yield Result(f"served, {load}", rate, "rows/s", limit, "null", details=details)
    if load.rows > 1:
        yield Result(
            f"hotrow.Client, {load.callers} x {load.rows:,} rows, {_CLIENT_PROCESSES} processes",
            client_rate(calls, load.callers, _CLIENT_PROCESSES),
            "rows/s",
            rate,
            "perf_analyzer",
            details={"from 4": client_rate(calls, load.callers, 4), "from 1": from_one_process},
        )


def served_dlrm(scratch: Path) -> Iterator[Result]:
    require_perf_analyzer()
    today, tomorrow = _Reference(scratch / "today"), _Reference(scratch / "tomorrow")
    data = scratch / "rows.json"
    export_for_perf_analyzer({n: array[:_ANALYZER_ROWS] for n, array in today.inputs.items()}, data)
    overrides = ServeOverrides(settings={"precision": "fp16"})
    options = serve.ServeOptions(Address.unused(), overrides, drain_seconds=0)
    with serve.serving([today.bundle], options) as server:
        if not server.models.deployments[_MODEL].is_native:
            raise HotrowError(server.models.deployments[_MODEL].explain())
        _add_null_models(server, server.models.repository)
        for load in _LOADS:
            yield from _measure(server, today, load, data)
        started = time.monotonic()
        server.models.load(deploy_bundle(tomorrow.bundle, overrides, server.capabilities))
        seconds = time.monotonic() - started
        client_rate(tomorrow.calls(_LOADS[1].rows, server.address), 1, 1)
        yield Result("a version with new weights and rows, until it serves", seconds, "s")
