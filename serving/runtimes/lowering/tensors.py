"""The types that the lowering shares, and conversions into PyTorch's."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from torch import Tensor

Attributes = Mapping[str, Any]
"""A node's attributes, with those that LoweredGraph.attributes_of adds."""
Operator = Callable[..., Tensor | Sequence[Any]]
"""Takes the node's attributes and then its inputs, with None for an omitted one.

It returns its only output, or a list of its outputs.
"""

BAD_INDEX = "an index is out of range in a table that stayed in the graph"
BAD_DIVISOR = "an integer is divided by zero"


class Faults:
    """Collects the checks that fail a request.

    A bad index would destroy a CUDA context, and an integer division by zero would end the process.
    So an operator replaces such a value with a harmless one, and raises a flag that is read later.
    """

    def __init__(self) -> None:
        self._flags: dict[str, Tensor] = {}

    def add(self, message: str, is_bad: Tensor) -> None:
        flag = is_bad.any().reshape(1)
        self._flags[message] = self._flags[message] | flag if message in self._flags else flag

    @property
    def flags(self) -> Mapping[str, Tensor]:
        """For each message, a tensor of one bool."""
        return self._flags


def in_row_order(x: Tensor) -> Tensor:
    """Prepare a tensor to be reshaped, or to gain or lose an axis.

    Whether a strided tensor can be reshaped without a copy depends on which of its sizes are 1. So
    tracing would assume that none is, and the code would refuse a single row or token. The
    compiler removes the copy wherever it is needless.
    """
    is_symbolic = not all(isinstance(size, int) for size in x.shape)
    return x.clone(memory_format=torch.contiguous_format) if is_symbolic else x


def widened(x: Tensor) -> Tensor:
    """Take 16-bit floats to FP32, for a computation whose intermediate values need the range."""
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


def saturated(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert `x`. FP8 has no infinity, so PyTorch would turn a value past its range into NaN."""
    if dtype == torch.float8_e4m3fn:
        x = x.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return x.to(dtype)


def quantised_to_float(x: Tensor, scale: Tensor | int, dtype: torch.dtype) -> Tensor:
    """What QuantizeLinear computes for a floating-point type. `scale` is in FP32."""
    return saturated(x.float() * (1 / scale), dtype)


def torch_dtype(dtype: Any) -> torch.dtype:
    """From a NumPy type or ONNX's number for one."""
    if isinstance(dtype, int):
        dtype = onnx.helper.tensor_dtype_to_np_dtype(dtype)
    found: torch.dtype = getattr(torch, np.dtype(dtype).name)
    return found


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def to_tensor(array: NDArray[Any]) -> Tensor:
    """A copy. PyTorch does not know NumPy's bfloat16 and FP8."""
    is_foreign = array.dtype.name in ("bfloat16", "float8_e4m3fn")
    return torch.tensor(np.asarray(array, np.float32 if is_foreign else None, order="C")).to(
        torch_dtype(array.dtype)
    )
