"""What a lowered graph is made of."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from torch import Tensor

INDEX_FAULT = "hotrow.index_fault"
"""An extra output of a program that gathers on a GPU: whether any index was out of range."""


@dataclass
class Workspace:
    """Tensors that depend only on the inputs' shapes. Reusing one makes a run fit to capture."""

    kept: dict[str, Tensor] = field(default_factory=dict)
    live_rows: Tensor | None = None
    """An int32 on the GPU: how many leading rows of the batch are not padding."""
    index_faults: list[Tensor] = field(default_factory=list)
    """For each gather of the current run on a GPU, whether an index was out of range."""


Values = dict[str, Tensor]
Step = Callable[[Values, Workspace], None]
"""Reads its inputs from the values, by name, and adds its outputs."""

Attributes = Mapping[str, Any]
Operator = Callable[..., Tensor | Sequence[Tensor]]
"""Takes the node's attributes and then its inputs, with None for an omitted one."""


def torch_dtype(dtype: Any) -> torch.dtype:
    """From a NumPy type or ONNX's number for one."""
    if isinstance(dtype, int):
        dtype = onnx.helper.tensor_dtype_to_np_dtype(dtype)
    found: torch.dtype = getattr(torch, np.dtype(dtype).name)
    return found


def to_tensor(array: NDArray[Any]) -> Tensor:
    """A copy. PyTorch does not know NumPy's bfloat16."""
    is_bf16 = array.dtype.name == "bfloat16"
    return torch.tensor(array.astype(np.float32) if is_bf16 else array).to(torch_dtype(array.dtype))
