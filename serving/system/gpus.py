"""Queries NVIDIA's driver for its version and its GPUs. This works in a host-only build too."""

import ctypes
from dataclasses import dataclass

from hotrow.common.document import Document

_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76


class Gpu(Document):
    name: str
    compute_capability: str

    def __str__(self) -> str:
        return f"{self.name} (compute capability {self.compute_capability})"


@dataclass(frozen=True)
class Driver:
    cuda_version: int
    """The newest CUDA that it runs, as 1000 x major + 10 x minor."""
    gpus: list[Gpu]


def find_driver() -> Driver | None:
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None

    def query(function: str, *arguments: int) -> int:
        result = ctypes.c_int()
        return result.value if cuda[function](ctypes.byref(result), *arguments) == 0 else 0

    def describe(ordinal: int) -> Gpu:
        device, name = query("cuDeviceGet", ordinal), ctypes.create_string_buffer(256)
        cuda.cuDeviceGetName(name, len(name), device)
        major, minor = (
            query("cuDeviceGetAttribute", part, device)
            for part in (_CAPABILITY_MAJOR, _CAPABILITY_MINOR)
        )
        return Gpu(name=name.value.decode(), compute_capability=f"{major}.{minor}")

    count = query("cuDeviceGetCount") if cuda.cuInit(0) == 0 else 0
    return Driver(query("cuDriverGetVersion"), [describe(ordinal) for ordinal in range(count)])
