"""Finds a graph's compiled code in the cache, or compiles it."""

import functools
import os
from dataclasses import dataclass
from pathlib import Path

import torch

from hotrow.common.errors import HotrowError
from hotrow.common.isolation import report_stage, run_isolated
from hotrow.common.progress import progress
from hotrow.serving.runtimes.compiling import adapter
from hotrow.serving.runtimes.compiling.cache import (
    LIBRARY,
    RECORD,
    CompileRecord,
    cached_folder,
    digest_of_sources,
)
from hotrow.serving.runtimes.lowering.graph import LoweredGraph
from hotrow.serving.system.environment import COMPILE_VARIABLE

_HERE = Path(__file__).parent
_SOURCES = sorted([*_HERE.glob("*.py"), *_HERE.with_name("lowering").glob("*.py")])


class NotCompiledError(HotrowError):
    """The graph can still run, one operator at a time. The message says why it must."""


@dataclass(frozen=True)
class CompiledCode:
    adapter: Path
    library: Path
    record: CompileRecord


def _target(gpu: int | None) -> object:
    """Code is compiled for the instructions of this very processor and GPU."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    instructions = next((line for line in lines if line.startswith(("flags", "Features"))), "")
    if gpu is None:
        return instructions
    if gpu >= (count := torch.cuda.device_count()):
        raise HotrowError(f"found GPU {gpu}, expected a usable one from 0 to {count - 1}")
    return instructions, torch.cuda.get_device_name(gpu), torch.cuda.get_device_capability(gpu)


def check_alike(gpus: list[int]) -> None:
    """One compilation serves all of a model's GPUs."""
    if len({_target(gpu) for gpu in gpus}) > 1:
        raise NotCompiledError(f"the GPUs {gpus} are of different kinds")


def _compile_in_child(folder: Path, lowered: LoweredGraph, gpu: int | None, built: Path) -> str:
    from hotrow.serving.runtimes.compiling.compiler import compile_into

    report_stage("compiling")
    return compile_into(folder, lowered, gpu, built)


def _find_or_compile(lowered: LoweredGraph, gpu: int | None) -> CompiledCode:
    on_gpu = gpu is not None

    def build_adapter(folder: Path) -> None:
        with progress("prepare PyTorch"):
            adapter.build_adapter(folder, on_gpu)

    def compile_graph(folder: Path) -> None:
        with progress("compile the graph"):
            work = functools.partial(_compile_in_child, folder, lowered, gpu, built)
            if run_isolated(work, "AOTInductor") != fingerprint:
                raise HotrowError(f"{lowered.path} was replaced while it was being compiled")

    target, fingerprint = _target(gpu), lowered.fingerprint()
    pytorch = (torch.__version__, torch.version.git_version, digest_of_sources(*adapter.SOURCES))
    adapter_folder = cached_folder("adapter", (pytorch, adapter.TORCH, on_gpu), build_adapter)
    built = adapter_folder / adapter.adapter_name(on_gpu)
    sources = digest_of_sources(*_SOURCES)
    folder = cached_folder("graph", (pytorch, sources, target, fingerprint), compile_graph)
    return CompiledCode(built, folder / LIBRARY, CompileRecord.read(folder / RECORD))


def compiled_code(lowered: LoweredGraph, gpu: int | None) -> CompiledCode:
    if os.environ.get(COMPILE_VARIABLE) == "0":
        raise NotCompiledError(f"{COMPILE_VARIABLE} is 0")
    try:
        code = _find_or_compile(lowered, gpu)
    except (HotrowError, OSError) as error:
        raise NotCompiledError(str(error)) from None
    if code.record.why_not:
        raise NotCompiledError(code.record.why_not)
    return code
