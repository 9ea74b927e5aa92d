"""Checks a machine's driver, CUDA, TensorRT and Triton, and a bundle, against each other."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from hotrow.bundle.bundle import Bundle
from hotrow.common.errors import HotrowError
from hotrow.serving.doctor.machine import Machine
from hotrow.serving.engine.compatibility import is_same_build, release, runs_rtx
from hotrow.serving.engine.record import EngineRecord, plan_path, read_engine_record
from hotrow.serving.system.gpus import Gpu

_REINSTALL = "in hotrow's folder, run `pip install --force-reinstall --no-deps .`"


@dataclass(frozen=True)
class Diagnosis:
    verdict: Literal["ok", "note", "problem"]
    part: str
    found: str
    remedy: str = ""

    def __str__(self) -> str:
        remedy = f"\n{'':<19}{self.remedy}" if self.remedy else ""
        return f"{self.verdict:<9}{self.part:<10}{self.found}{remedy}"


def _cuda(version: int) -> str:
    return f"CUDA {version // 1000}.{version % 1000 // 10}"


def _has_code_for(architectures: list[str], gpu: Gpu) -> bool:
    """Machine code runs on later GPUs of its major version, and PTX on all later ones."""
    wanted = int(gpu.compute_capability.replace(".", ""))
    for architecture in architectures:
        if not (digits := re.match(r"\d+", architecture)):
            return True  # "all" or "native", which only the compiler could resolve.
        built, has_ptx = int(digits[0]), not architecture.endswith("-real")
        if built <= wanted and (has_ptx or built // 10 == wanted // 10):
            return True
    return False


def _driver_and_cuda(machine: Machine) -> Iterator[Diagnosis]:
    driver, built = machine.driver, machine.cuda_version
    if driver is None:
        yield Diagnosis("note", "driver", "found no NVIDIA driver, so hotrow runs on the CPU")
    else:
        gpus = ", ".join(map(str, driver.gpus)) or "no visible GPU"
        verdict: Literal["ok", "note"] = "ok" if driver.gpus else "note"
        yield Diagnosis(verdict, "driver", f"runs up to {_cuda(driver.cuda_version)}; {gpus}")
    uncompiled = [gpu for gpu in machine.gpus if not _has_code_for(machine.architectures, gpu)]
    if not built:
        remedy = f"put nvcc on the PATH and, {_REINSTALL}"
        yield Diagnosis("problem" if machine.gpus else "note", "CUDA", "built host-only", remedy)
    elif driver and driver.cuda_version // 1000 < built // 1000:
        found = f"built with {_cuda(built)}, but the driver runs up to {_cuda(driver.cuda_version)}"
        remedy = f"upgrade the driver; or put that CUDA's nvcc on the PATH and, {_REINSTALL}"
        yield Diagnosis("problem", "CUDA", found, remedy)
    elif uncompiled:
        found = f"built for {', '.join(machine.architectures)}, but found {uncompiled[0]}"
        wanted = uncompiled[0].compute_capability.replace(".", "")
        yield Diagnosis("problem", "CUDA", found, f"set CUDAARCHS={wanted} and, {_REINSTALL}")
    else:
        targets = ", ".join(machine.architectures)
        yield Diagnosis("ok", "CUDA", f"built with {_cuda(built)} for {targets}")


def _torch(machine: Machine) -> Diagnosis:
    torch, driver = machine.torch, machine.driver
    if torch is None:
        return Diagnosis("note", "PyTorch", "not installed, so there is no torch runtime")
    if torch.failure:
        return Diagnosis("problem", "PyTorch", f"cannot be loaded: {torch.failure}", "reinstall it")
    found = f"{torch.version}, {f'with CUDA {torch.cuda}' if torch.cuda else 'without CUDA'}"
    if machine.gpus and not torch.cuda:
        return Diagnosis("note", "PyTorch", found, "for the GPU, install a build with CUDA")
    if driver and torch.cuda and release(torch.cuda)[0] > driver.cuda_version // 1000:
        found += f", but the driver runs up to {_cuda(driver.cuda_version)}"
        return Diagnosis("problem", "PyTorch", found, "upgrade the driver, or install that build")
    return Diagnosis("ok", "PyTorch", found)


def _tensorrt(machine: Machine) -> Diagnosis:
    tensorrt = machine.tensorrt
    if tensorrt is None:
        return Diagnosis("note", "TensorRT", "not installed", "for engines: pip install tensorrt")
    found = f"{tensorrt.flavour} {tensorrt.version}"
    if tensorrt.failure:
        remedy = "install TensorRT 10 or 11, or TensorRT-RTX 1.7 or later"
        return Diagnosis("problem", "TensorRT", f"{found}: {tensorrt.failure}", remedy)
    unsupported = [gpu for gpu in machine.gpus if not runs_rtx(gpu)]
    if tensorrt.flavour == "tensorrt-rtx" and unsupported:
        found += f" builds engines, but cannot run them on {unsupported[0]}"
        return Diagnosis("note", "TensorRT", found, "to run them here: pip install tensorrt")
    return Diagnosis("ok", "TensorRT", f"{found}; the plugin registers")


def _triton(machine: Machine) -> Diagnosis:
    triton, tensorrt = machine.triton, machine.tensorrt
    if triton is None:
        remedy = "to serve, run: python -m hotrow.serving.triton.installation"
        return Diagnosis("note", "Triton", "not found", remedy)
    found = f"{triton.program}, with backends {', '.join(triton.backends)}"
    if "tensorrt" not in triton.backends:
        return Diagnosis("ok", "Triton", found)
    if triton.tensorrt_version is None:
        remedy = "add the folder of libnvinfer to LD_LIBRARY_PATH"
        return Diagnosis("problem", "Triton", f"{found}, cannot load its TensorRT", remedy)
    found += f", has TensorRT {triton.tensorrt_version}"
    theirs = triton.tensorrt_version
    if tensorrt and (tensorrt.flavour != "tensorrt" or not is_same_build(tensorrt.version, theirs)):
        found += f", but `hotrow engine` builds with {tensorrt.flavour} {tensorrt.version}"
        # PyPI lacks some of the images' builds, but the bindings alone use Triton's own library.
        wanted = ".".join(map(str, release(theirs)[:3]))
        remedy = (
            "uninstall TensorRT's packages and, with 12 or 13 for Triton's CUDA, run "
            f"`pip install 'tensorrt-cu13-bindings=={wanted}.*'`"
        )
        return Diagnosis("problem", "Triton", found, remedy)
    return Diagnosis("ok", "Triton", found)


def _engine(record: EngineRecord, machine: Machine) -> Iterator[Diagnosis]:
    built = f"built with {record.flavour} {record.version} in {record.precision}"
    tensorrt, served = machine.tensorrt, machine.triton and machine.triton.tensorrt_version
    mismatches = []
    if tensorrt and (
        tensorrt.flavour != record.flavour or not is_same_build(tensorrt.version, record.version)
    ):
        mismatches.append(f"found {tensorrt.flavour} {tensorrt.version}")
    if served and record.flavour == "tensorrt" and not is_same_build(served, record.version):
        mismatches.append(f"Triton has TensorRT {served}")
    if record.gpu:
        capability = record.gpu.compute_capability
        if others := [gpu for gpu in machine.gpus if gpu.compute_capability != capability]:
            mismatches.append(f"for {record.gpu}, not for {others[0]}")
    for mismatch in mismatches:
        yield Diagnosis("problem", "engine", f"{built}, but {mismatch}", "run `hotrow engine` here")
    if not mismatches:
        yield Diagnosis("ok", "engine", f"{built}, for {record.target}")
    if record.flavour == "tensorrt-rtx":
        found = "Triton's TensorRT backend cannot load it, so `hotrow serve` takes another runtime"
        yield Diagnosis("note", "engine", found, "for tensorrt_plan, rebuild with TensorRT")


def _bundle(bundle: Bundle, machine: Machine) -> Iterator[Diagnosis]:
    manifest, devices = bundle.manifest, bundle.config.deployed_device_list
    if machine.gpus and max(devices) >= len(machine.gpus):
        found = f"deployed_device_list is {devices}, but found {len(machine.gpus)} GPU(s)"
        yield Diagnosis("problem", "bundle", found, "edit hps.json, or serve with --gpus")
    else:
        found = (
            f"{manifest.model}, format {manifest.format_version}, {len(manifest.tables)} table(s)"
        )
        yield Diagnosis("ok", "bundle", found)
    if not plan_path(bundle).exists():
        yield Diagnosis("note", "engine", "not built", "for TensorRT, run `hotrow engine`")
        return
    try:
        yield from _engine(read_engine_record(bundle), machine)
    except HotrowError as error:
        yield Diagnosis("problem", "engine", str(error))


def diagnose(machine: Machine, bundle: Bundle | None) -> Iterator[Diagnosis]:
    """A missing part is a note. A problem is two installed parts that are incompatible."""
    yield from _driver_and_cuda(machine)
    yield from (_torch(machine), _tensorrt(machine), _triton(machine))
    if bundle:
        yield from _bundle(bundle, machine)
