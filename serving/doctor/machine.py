"""Finds what is installed. Libraries load in child processes, since a broken one may crash."""

import importlib.util
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from hotrow.common.errors import HotrowError
from hotrow.plugin import _native
from hotrow.serving.engine.library import Flavour, installed_flavour
from hotrow.serving.system.gpus import Driver, Gpu, find_driver
from hotrow.serving.triton.installation import search_triton
from hotrow.serving.triton.tensorrt_backend import tensorrt_version_of


@dataclass(frozen=True)
class Torch:
    version: str
    cuda: str | None
    failure: str = ""


@dataclass(frozen=True)
class TensorRt:
    flavour: Flavour
    version: str
    failure: str = ""


@dataclass(frozen=True)
class Triton:
    program: Path
    backends: list[str]
    tensorrt_version: str | None = None


def _run_python(script: str, *arguments: object) -> tuple[list[str], str]:
    """Return the words that a script prints, and its last error line if it fails."""
    command = [sys.executable, "-c", script, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode == 0:
        return done.stdout.split(), ""
    errors = done.stderr.strip() or f"it ended with status {done.returncode}"
    return [], errors.splitlines()[-1]


def _find_torch() -> Torch | None:
    if importlib.util.find_spec("torch") is None:
        return None
    words, failure = _run_python("import torch; print(torch.__version__, torch.version.cuda or '')")
    if failure:
        return Torch("", None, failure)
    return Torch(words[0], cuda=words[1] if len(words) > 1 else None)


def _find_tensorrt() -> TensorRt | None:
    try:
        flavour = installed_flavour()
    except HotrowError:
        return None
    script = (
        "import sys; from hotrow.serving.engine.library import import_tensorrt, loaded_version;"
        "print(loaded_version(import_tensorrt(sys.argv[1])))"
    )
    words, failure = _run_python(script, flavour)
    return TensorRt(flavour, "" if failure else words[-1], failure)


def _find_triton() -> Triton | None:
    if (triton := search_triton()) is None:
        return None
    backends = sorted(path.name for path in triton.backends.glob("*"))
    return Triton(triton.program, backends, tensorrt_version_of(triton))


@dataclass(frozen=True)
class Machine:
    driver: Driver | None
    cuda_version: int
    """The CUDA version that libhps_plugin.so was built with, or 0 for a host-only build."""
    architectures: list[str]
    torch: Torch | None
    tensorrt: TensorRt | None
    triton: Triton | None

    @property
    def gpus(self) -> list[Gpu]:
        return self.driver.gpus if self.driver else []

    @classmethod
    def examine(cls) -> Self:
        build = _native.cuda_version(), _native.cuda_architectures().split()
        return cls(find_driver(), *build, _find_torch(), _find_tensorrt(), _find_triton())
