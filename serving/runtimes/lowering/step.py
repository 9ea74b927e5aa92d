"""What a lowered graph is made of."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor


@dataclass(frozen=True)
class Target:
    device: torch.device
    dtype: torch.dtype
    """Of the weights and the looked-up rows."""

    @property
    def is_gpu(self) -> bool:
        return self.device.type == "cuda"


@dataclass
class Workspace:
    """Tensors that depend only on the inputs' shapes. Reusing one makes a run fit to capture."""

    kept: dict[str, Tensor] = field(default_factory=dict)
    live_rows: Tensor | None = None
    """An int32 on the GPU: how many leading rows of the batch are not padding."""


Values = dict[str, Tensor]
Step = Callable[[Values, Workspace], None]
"""Reads its inputs from the values, by name, and adds its outputs."""
