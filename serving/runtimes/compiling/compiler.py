"""Runs AOTInductor. This module changes PyTorch's settings, so only a child process imports it."""

import os
import tempfile
import zipfile
from pathlib import Path

import torch
import torch._inductor
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental import _config as shape_config

from hotrow.common.errors import wrapping_errors
from hotrow.serving.runtimes.compiling.cache import LIBRARY, RECORD, CompileRecord
from hotrow.serving.runtimes.compiling.custom_operators import (
    TracedKernels,
    UntraceableError,
    c_declarations,
)
from hotrow.serving.runtimes.compiling.guards import guards_of
from hotrow.serving.runtimes.compiling.products import ProductKernels
from hotrow.serving.runtimes.compiling.tracing import trace_graph
from hotrow.serving.runtimes.lowering.graph import LoweredGraph


def _unpack(package: Path, folder: Path) -> None:
    with zipfile.ZipFile(package) as archive:
        for name in map(Path, archive.namelist()):
            if name.suffix in (".so", ".cubin"):
                target = folder / (LIBRARY if name.suffix == ".so" else name.name)
                target.write_bytes(archive.read(str(name)))


def _is_in_row_order(
    tensor: torch.Tensor, memory_format: torch.memory_format = torch.contiguous_format
) -> bool:
    return memory_format == torch.contiguous_format and torch.Tensor.is_contiguous(tensor)


def _compile(
    lowered: LoweredGraph, device: torch.device, adapter: Path, folder: Path
) -> CompileRecord:
    # By default, PyTorch assumes without a guard that no free size is 0 or 1.
    shape_config.backed_size_oblivious = True
    # So does the cache of fake tensors, for a view in which a free axis is not the first.
    torch._dynamo.config.fake_tensor_cache_enabled = False
    # PyTorch 2.11 assumes the same when it asks whether a tensor has its channels last, so the code
    # would refuse a decoder's single token. No operator of ours gains from that layout.
    FakeTensor.is_contiguous = _is_in_row_order  # type: ignore[method-assign, assignment]
    # cuDNN's attention compiles a kernel for each new shape, while a request waits.
    torch.backends.cuda.enable_cudnn_sdp(False)
    # Triton's own cache is in the home folder, which a container may not be able to write to.
    os.environ.setdefault("TRITON_CACHE_DIR", str(Path(tempfile.gettempdir(), "triton")))
    products = ProductKernels.for_device(folder, device)
    trace = trace_graph(lowered, TracedKernels(lowered, products), device)
    search_path = [str(adapter.parent), *filter(None, [os.environ.get("LIBRARY_PATH")])]
    os.environ["LIBRARY_PATH"] = os.pathsep.join(search_path)
    settings = {
        "aot_inductor.custom_ops_to_c_shims": c_declarations(device.type),
        "aot_inductor.custom_op_libs": [adapter.stem.removeprefix("lib")],
        # Our operators check every index, and an assertion in a kernel would end the process.
        "assert_indirect_indexing": False,
        # Deciding whether to pad a matrix product would tie the code to some batch sizes.
        "shape_padding": False,
        # Precompiling pays only for a cache that is kept, and this one is in a temporary folder.
        "aot_inductor.precompile_headers": False,
    }
    if device.type == "cuda":
        settings["cpp.vec_isa_ok"] = False  # This skips slow probes that only CPU kernels need.
    if lowered.precision == "fp8":
        # Timing the trace's small batch picks blocks too small to convert a large one quickly.
        settings["triton.autotune_pointwise"] = False
    with tempfile.TemporaryDirectory() as scratch:
        package = Path(scratch, "model.pt2")
        torch._inductor.aoti_compile_and_package(
            trace.program, package_path=str(package), inductor_configs=settings
        )
        _unpack(package, folder)
    return CompileRecord(guards=guards_of(trace.inputs), faults=trace.faults)


def compile_into(folder: Path, lowered: LoweredGraph, gpu: int | None, adapter: Path) -> str:
    """Fill the folder of a cache entry. Returns the fingerprint of the graph that was compiled."""
    device = torch.device("cpu") if gpu is None else torch.device("cuda", gpu)
    with wrapping_errors("AOTInductor", "compile the graph"), torch.no_grad():
        try:
            record = _compile(lowered, device, adapter, folder)
        except UntraceableError as error:
            record = CompileRecord(why_not=str(error))
    (folder / RECORD).write_text(record.model_dump_json(), encoding="utf-8")
    return lowered.fingerprint()
