"""Builds serving/backend/torch_adapter.cpp for the installed PyTorch."""

import os
import subprocess
from pathlib import Path

import torch

from hotrow.common.errors import HotrowError
from hotrow.serving import backend

_BACKEND = Path(backend.__file__).parent
SOURCES = tuple(
    _BACKEND / name for name in ("torch_adapter.cpp", "product_launcher.h", "executor/session.h")
)
TORCH = Path(torch.__file__).parent


def adapter_name(on_gpu: bool) -> str:
    return f"libhotrow_torch_{'cuda' if on_gpu else 'cpu'}.so"


def _cuda_flags() -> list[str]:
    from torch.utils.cpp_extension import CUDA_HOME  # Importing it searches for the toolkit.

    if CUDA_HOME is None:
        raise HotrowError("the CUDA toolkit was not found; set CUDA_HOME")
    return ["-DHOTROW_WITH_CUDA", f"-isystem{CUDA_HOME}/include", "-ltorch_cuda", "-lc10_cuda"]


def build_adapter(folder: Path, on_gpu: bool) -> None:
    compiler, name = os.environ.get("CXX", "g++"), adapter_name(on_gpu)
    command = [
        *(compiler, "-std=c++20", "-O1", "-shared", "-fPIC", "-fvisibility=hidden"),
        *(f"-isystem{TORCH}/include", f"-I{_BACKEND.parent}"),
        *(str(SOURCES[0]), "-o", str(folder / name)),
        # Compiled code names the adapter, and finds it because it is already loaded.
        f"-Wl,-soname,{name}",
        # Loading the adapter loads all of PyTorch that compiled code needs.
        *(f"-L{TORCH}/lib", "-Xlinker", f"-rpath={TORCH}/lib", "-Wl,--no-as-needed"),
        *("-ltorch", "-ltorch_cpu", "-lc10", *(_cuda_flags() if on_gpu else [])),
    ]
    try:
        built = subprocess.run(command, capture_output=True, text=True)
    except FileNotFoundError:
        raise HotrowError(f"there is no C++ compiler; install {compiler}, or set CXX") from None
    if built.returncode != 0:
        errors = [line for line in built.stderr.splitlines() if "error" in line]
        cause = errors[0] if errors else built.stderr.strip()
        raise HotrowError(f"{compiler} cannot build for PyTorch {torch.__version__}: {cause}")
