"""Tensors cross between Triton and NumPy by DLPack, except in the steps that have NumPy 1.

Under NumPy 2, the stub's NumPy conversions give wrong inputs and empty outputs without any error.
"""

import ctypes
from typing import Any

import numpy as np
import triton_python_backend_utils as triton
from numpy.typing import NDArray

from hotrow.common.errors import HotrowError

_HAS_NUMPY_1 = np.__version__.startswith("1.")
_DLPACK_CPU = (1, 0)
# Triton misspells the name that marks a capsule as used, and NumPy prints a traceback for each.
_USED = b"used_dltensor"
_rename_capsule = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_SetName", ctypes.pythonapi)
)


class _Exported:
    """A Triton tensor behind the protocol that `np.from_dlpack` speaks."""

    __slots__ = ("_tensor",)

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor

    def __dlpack__(self, **_: Any) -> Any:
        return self._tensor.to_dlpack()

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU


def to_numpy(tensor: Any) -> NDArray[Any]:
    return tensor.as_numpy() if _HAS_NUMPY_1 else np.from_dlpack(_Exported(tensor))


def to_triton(name: str, array: NDArray[Any]) -> Any:
    if _HAS_NUMPY_1:  # Which is the only way for strings.
        if array.dtype == object:
            array = np.frompyfunc(str.encode, 1, 1)(array)
        return triton.Tensor(name, np.ascontiguousarray(array))
    if array.size == 0:  # Triton refuses the strides that DLPack gives these.
        return triton.Tensor(name, array)
    if not array.flags.carray:  # Contiguous, aligned and writable.
        array = array.copy()
    tensor = triton.Tensor.from_dlpack(name, capsule := array.__dlpack__())
    _rename_capsule(capsule, _USED)
    return tensor


def check_round_trip() -> None:
    for sample in (np.array([[2**62 + 1, -3]]), np.array([[0.25], [-7]], np.float32)):
        if not np.array_equal(to_numpy(to_triton("sample", sample)), sample):
            raise HotrowError(f"this Triton corrupts tensors under NumPy {np.__version__}")
