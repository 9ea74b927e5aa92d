"""Zero-copy access to the arrays of PyTorch, CuPy and Numba, and to DLPack capsules."""

import itertools
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from hotrow.common.errors import HotrowError
from hotrow.plugin import _native

DEFAULT_STREAM = 0


@dataclass(frozen=True)
class ArrayView:
    """Describes an array's memory, which stays valid while `owner` lives."""

    owner: Any
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    """The strides in elements, or None for C order."""
    dtype: np.dtype[Any]
    device: int | None
    """The GPU's number, or None for host memory."""
    stream: int | None = None
    """The current CUDA stream of the owner's library, if that is known."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def flat_stride(self, name: str) -> int:
        """The stride of the flattened array. It fails if the elements are not evenly spaced."""
        if self.strides is None or self.size == 0:
            return 1
        axes = [(n, stride) for n, stride in zip(self.shape, self.strides, strict=True) if n > 1]
        if any(outer != n * inner for (_, outer), (n, inner) in itertools.pairwise(axes)):
            raise HotrowError(
                f"{name}: found shape {list(self.shape)} with strides {list(self.strides)}, "
                "expected evenly spaced elements; make it contiguous first"
            )
        return axes[-1][1] if axes else 1

    def as_numpy(self) -> NDArray[Any]:
        """Wrap host memory in a NumPy array, without copying it."""
        assert self.device is None
        byte_strides = None
        if self.strides is not None:
            byte_strides = tuple(stride * self.dtype.itemsize for stride in self.strides)
        interface = {
            "version": 3,
            "typestr": self.dtype.str,
            "data": (self.address, False),
            "shape": self.shape,
            "strides": byte_strides,
        }
        # The array keeps the namespace as its base, which keeps the memory alive.
        return np.asarray(SimpleNamespace(__array_interface__=interface, owner=self.owner))


def _view_of_capsule(capsule: Any, name: str) -> ArrayView:
    """The capsule is not consumed, so its owner can still use it or pass it again."""
    try:
        tensor = _native.DlpackTensor(capsule)
    except HotrowError as error:
        raise HotrowError(f"{name}: {error}") from None
    strides = None if tensor.strides is None else tuple(tensor.strides)
    shape, dtype = tuple(tensor.shape), np.dtype(tensor.dtype)
    return ArrayView(capsule, tensor.address, shape, strides, dtype, tensor.device)


def _library_of(array: Any) -> str:
    if (torch := sys.modules.get("torch")) and isinstance(array, torch.Tensor):
        return "torch"
    return "cupy" if type(array).__module__.startswith("cupy") else "numba"


def is_on_a_gpu(array: Any) -> bool:
    if _library_of(array) == "torch":
        return bool(array.is_cuda)
    return hasattr(array, "__cuda_array_interface__")


def view_of(array: Any, name: str, is_written: bool = False) -> ArrayView:
    if isinstance(array, np.ndarray) and not array.flags.writeable:
        # NumPy refuses to export a read-only array as a DLPack capsule.
        if is_written:
            raise HotrowError(f"{name} is a read-only array, so it cannot take the rows")
        array = array.copy()
    if not is_on_a_gpu(array):
        capsule = array.__dlpack__() if hasattr(array, "__dlpack__") else array
        return _view_of_capsule(capsule, name)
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
    return ArrayView(array, address, shape, steps, dtype, device, stream or DEFAULT_STREAM)


def empty_on_same_gpu(array: Any, shape: Sequence[int], dtype: DTypeLike) -> Any:
    """Allocate an array of the same library as `array`, on the same GPU and stream."""
    library = _library_of(array)
    if library == "torch":
        return array.new_empty(shape, dtype=getattr(sys.modules["torch"], np.dtype(dtype).name))
    if library == "cupy":
        with array.device:
            return sys.modules["cupy"].empty(shape, dtype)
    from numba import cuda

    return cuda.device_array(tuple(shape), dtype, stream=getattr(array, "stream", 0))
