"""Builds, runs, serves and updates sample models on this machine, and checks every score."""

import contextlib
import functools
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from hotrow.bundle.signature import Arrays
from hotrow.client import Client
from hotrow.common.errors import HotrowError
from hotrow.plugin.lookup.table import why_no_gpu
from hotrow.serving.doctor.machine import Machine
from hotrow.serving.doctor.samples import DATA_DEPENDENT, Sample, write_samples
from hotrow.serving.engine.build import build_engine
from hotrow.serving.engine.compatibility import why_not_in_version, why_not_on_gpus
from hotrow.serving.engine.record import EngineRecord
from hotrow.serving.runtimes.base import RuntimeName
from hotrow.serving.runtimes.choice import open_runtime, why_torch_has_no_gpu
from hotrow.serving.triton.repository.planning import ServeOverrides
from hotrow.serving.triton.server.process import Address
from hotrow.serving.triton.server.serve import ServeOptions, serving
from hotrow.serving.verify.checks import GPU_TOLERANCE, NARROW_TOLERANCES
from hotrow.serving.verify.comparison import compare

_Predictors = list[Callable[[Arrays], Arrays]]
_Opener = Callable[[list[Sample], RuntimeName, int | None], AbstractContextManager[_Predictors]]


@dataclass(frozen=True)
class Outcome:
    verdict: Literal["passed", "failed", "not run"]
    part: str
    detail: str

    def __str__(self) -> str:
        return f"{self.verdict:<9}{self.part}: {self.detail}"


@contextlib.contextmanager
def _in_process(
    samples: list[Sample], runtime: RuntimeName, gpu: int | None
) -> Iterator[_Predictors]:
    yield [open_runtime(s.bundle, runtime, gpu, None, compiles=False).predict for s in samples]


@contextlib.contextmanager
def _in_triton(
    samples: list[Sample], runtime: RuntimeName, gpu: int | None
) -> Iterator[_Predictors]:
    overrides = ServeOverrides(runtime, None if gpu is None else [gpu])
    options = ServeOptions(Address.unused(), overrides, drain_seconds=0)
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(serving([sample.bundle for sample in samples], options))
        for deployment in server.models.deployments.values():
            # Otherwise the Python backend could pass in the name of tensorrt_plan.
            if runtime == "tensorrt" and deployment.executor != "tensorrt_plan":
                raise HotrowError(deployment.explain())
        clients = [stack.enter_context(Client(server.address.url, s.name)) for s in samples]
        for sample, client in zip(samples, clients, strict=True):
            # An engine's replies lack it if the gate has missed their batch, and so did not pin it.
            names_versions = not server.models.deployments[sample.name].uses_python_backend
            if names_versions and client.predict(sample.requests[0]).version is None:
                raise HotrowError(f"{sample.name}: found a reply that names no version")
        yield [client.predict for client in clients]


def _differences(samples: list[Sample], predictors: _Predictors, when: str) -> Iterator[float]:
    """Fail if a score is wrong, and yield the differences of the FP32 samples."""
    for sample, predict in zip(samples, predictors, strict=True):
        stage = f"{sample.name}, {when}"
        tolerance = NARROW_TOLERANCES.get(sample.precision, GPU_TOLERANCE)
        for request, expected in zip(sample.requests, sample.expected(), strict=True):
            agreement = compare(stage, predict(request), "ONNX Runtime", expected, tolerance)
            if sample.precision == "fp32":
                yield agreement.difference


def _check(
    samples: list[Sample],
    part: str,
    why_not: str,
    opener: _Opener,
    runtime: RuntimeName,
    gpu: int | None,
) -> Outcome:
    if why_not:
        return Outcome("not run", part, why_not)
    if runtime != "tensorrt":  # The narrow samples differ from the first only in their engines.
        samples = [sample for sample in samples if sample.precision == "fp32"]
    try:
        with opener(samples, runtime, gpu) as predictors:
            differences = list(_differences(samples, predictors, "as loaded"))
            for sample in samples:
                sample.update_rows()
            differences += _differences(samples, predictors, "after an update")
    except Exception as error:  # Whatever a library raises, the other parts should still run.
        return Outcome("failed", part, str(error) or repr(error))
    return Outcome("passed", part, f"within {max(differences):.1e}, before and after an update")


def _build(machine: Machine, samples: list[Sample]) -> tuple[Outcome, EngineRecord | None]:
    part, tensorrt = "building engines", machine.tensorrt
    if tensorrt is None:
        return Outcome("not run", part, "TensorRT is not installed"), None
    if tensorrt.flavour == "tensorrt" and not machine.gpus:
        return Outcome("not run", part, "TensorRT builds only on a GPU"), None
    try:
        record, *_ = [build_engine(each.bundle, precision=each.precision) for each in samples]
    except (HotrowError, OSError) as error:
        return Outcome("failed", part, str(error)), None
    built = f"built {len(samples)} with {record.flavour} {record.version}"
    return Outcome("passed", part, built), record


def _why_no_plan(machine: Machine, record: EngineRecord) -> str:
    if machine.triton is None:
        return "found no Triton"
    if "tensorrt" not in machine.triton.backends:
        return "this Triton has no TensorRT backend"
    if record.flavour != "tensorrt":
        return f"Triton cannot load an engine from {record.flavour}"
    return why_not_in_version(record, machine.triton.tensorrt_version, "Triton")


def self_test(machine: Machine) -> Iterator[Outcome]:
    """Yield the outcome of each part as soon as it is known. All files are temporary."""
    with tempfile.TemporaryDirectory(prefix="hotrow-") as folder:
        samples = write_samples(Path(folder))
        check = functools.partial(_check, samples)
        no_triton = "" if machine.triton else "found no Triton"
        yield check("onnxruntime runtime on the CPU", "", _in_process, "onnxruntime", None)
        yield check("hotrow's backend on the CPU", no_triton, _in_triton, "onnxruntime", None)
        if machine.tensorrt and machine.tensorrt.flavour == "tensorrt-rtx":
            samples.remove(next(each for each in samples if each.name == DATA_DEPENDENT))
            part = "an engine whose output's shape depends on the data"
            yield Outcome("not run", part, "TensorRT-RTX has no NonZero")
        built, record = _build(machine, samples)
        yield built
        no_gpu = why_no_gpu()
        for gpu in [0] if no_gpu else range(len(machine.gpus)):
            place = "on a GPU" if no_gpu else f"on GPU {gpu}"
            no_engine = no_plan = no_gpu or "no engine was built"
            if record and not no_gpu:
                no_engine = why_not_on_gpus(record, [gpu])
                no_plan = no_engine or _why_no_plan(machine, record)
            yield check(f"torch runtime {place}", why_torch_has_no_gpu(), _in_process, "torch", gpu)
            yield check(f"tensorrt runtime {place}", no_engine, _in_process, "tensorrt", gpu)
            yield check(f"tensorrt_plan {place}", no_plan, _in_triton, "tensorrt", gpu)
