"""Other libraries' arrays, seen where they lie: PyTorch's, CuPy's, Numba's and DLPack capsules."""

import ctypes
import itertools
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from hotrow.common.errors import HotrowError

DEFAULT_STREAM = 0
_DLPACK_KINDS = {0: "i", 1: "u", 2: "f"}
_DLPACK_ON_HOST, _DLPACK_ON_GPU = (1, 3), (2, 13)


@dataclass(frozen=True)
class View:
    """Valid while `owner` lives."""

    owner: Any
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    """In elements. None for C order."""
    dtype: np.dtype[Any]
    device: int | None
    stream: int | None = None
    """Where the owner's library queues its work at the moment, if that is known."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def step(self, name: str) -> int:
        """The elements from each to the next, in C order."""
        if self.strides is None or self.size == 0:
            return 1
        axes = [(n, stride) for n, stride in zip(self.shape, self.strides, strict=True) if n > 1]
        if any(outer != n * inner for (_, outer), (n, inner) in itertools.pairwise(axes)):
            raise HotrowError(
                f"{name}: found shape {list(self.shape)} with strides {list(self.strides)}, "
                "expected evenly spaced elements; make it contiguous first"
            )
        return axes[-1][1] if axes else 1

    def on_host(self) -> NDArray[Any]:
        """For memory on the host: the same memory."""
        strides = self.strides and tuple(step * self.dtype.itemsize for step in self.strides)
        place = {"data": (self.address, False), "shape": self.shape, "strides": strides}
        interface = {"version": 3, "typestr": self.dtype.str, **place}
        return np.asarray(type("Memory", (), {"__array_interface__": interface, "owner": self})())


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("kind", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _of_capsule(capsule: Any, name: str) -> View:
    """The capsule is only read, so it stays its maker's to free and can be passed again."""
    try:
        tensor = _Tensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    except ValueError:
        raise HotrowError(
            f"{name}: found {type(capsule).__name__}, expected an array or an unused DLPack capsule"
        ) from None
    is_plain = tensor.kind in _DLPACK_KINDS and tensor.lanes == 1 and tensor.bits in (8, 16, 32, 64)
    if not is_plain or tensor.device_type not in (*_DLPACK_ON_HOST, *_DLPACK_ON_GPU):
        raise HotrowError(f"{name}: expected plain numbers, on the host or on a CUDA device")
    return View(
        capsule,
        tensor.data + tensor.byte_offset,
        tuple(tensor.shape[: tensor.rank]),
        tuple(tensor.strides[: tensor.rank]) if tensor.strides else None,
        np.dtype(f"{_DLPACK_KINDS[tensor.kind]}{tensor.bits // 8}"),
        tensor.device_id if tensor.device_type in _DLPACK_ON_GPU else None,
    )


def _library_of(array: Any) -> str:
    if (torch := sys.modules.get("torch")) and isinstance(array, torch.Tensor):
        return "torch"
    return "cupy" if type(array).__module__.startswith("cupy") else "numba"


def is_on_a_gpu(array: Any) -> bool:
    if _library_of(array) == "torch":
        return bool(array.is_cuda)
    return hasattr(array, "__cuda_array_interface__")


def view_of(array: Any, name: str, is_written: bool = False) -> View:
    if isinstance(array, np.ndarray) and not array.flags.writeable:  # DLPack cannot say so.
        if is_written:
            raise HotrowError(f"{name}: found a read-only array, expected one to write to")
        array = array.copy()
    if not is_on_a_gpu(array):
        return _of_capsule(array.__dlpack__() if hasattr(array, "__dlpack__") else array, name)
    library = _library_of(array)
    interface = (array.detach() if library == "torch" else array).__cuda_array_interface__
    if library == "torch":
        device = array.device.index
        stream = sys.modules["torch"].cuda.current_stream(device).cuda_stream
    elif library == "cupy":
        device = array.device.id
        stream = sys.modules["cupy"].cuda.get_current_stream(device).ptr
    else:
        from numba import cuda

        device, stream = int(cuda.get_current_device().id), interface.get("stream")
    dtype, strides = np.dtype(interface["typestr"]), interface.get("strides")
    steps = tuple(stride // dtype.itemsize for stride in strides) if strides else None
    address, shape = interface["data"][0] or 0, tuple(interface["shape"])
    return View(array, address, shape, steps, dtype, device, stream or DEFAULT_STREAM)


def empty_beside(array: Any, shape: Sequence[int], dtype: DTypeLike) -> Any:
    """A new array of the same library, on the same GPU and stream."""
    library = _library_of(array)
    if library == "torch":
        return array.new_empty(shape, dtype=getattr(sys.modules["torch"], np.dtype(dtype).name))
    if library == "cupy":
        with array.device:
            return sys.modules["cupy"].empty(shape, dtype)
    from numba import cuda

    return cuda.device_array(tuple(shape), dtype, stream=getattr(array, "stream", 0))
