"""The standard operators that select and rearrange values."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from hotrow.serving.runtimes.lowering.step import Attributes, Operator, torch_dtype

SELECT = "Select"
"""Ours: a Gather of one constant index, which needs no kernel."""


def _reshape(attributes: Attributes, x: Tensor, shape: list[int]) -> Tensor:
    copies = not attributes.get("allowzero")
    return x.reshape([x.shape[i] if n == 0 and copies else n for i, n in enumerate(shape)])


def _flatten(attributes: Attributes, x: Tensor) -> Tensor:
    axis = attributes.get("axis", 1)
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def _squeeze(attributes: Attributes, x: Tensor, axes: list[int] | None = None) -> Tensor:
    axes = axes or attributes.get("axes")
    return x.squeeze(tuple(axes)) if axes else x.squeeze()


def _unsqueeze(attributes: Attributes, x: Tensor, axes: list[int] | None = None) -> Tensor:
    axes = axes or attributes.get("axes", [])
    for axis in sorted(axis % (x.ndim + len(axes)) for axis in axes):
        x = x.unsqueeze(axis)
    return x


def _split(attributes: Attributes, x: Tensor, sizes: list[int] | None = None) -> Sequence[Tensor]:
    axis, sizes = attributes.get("axis", 0), sizes or attributes.get("split")
    return torch.split(x, sizes or -(-x.shape[axis] // attributes["output_count"]), axis)


def _slice(attributes: Attributes, x: Tensor, *lists: list[int] | None) -> Tensor:
    given = dict(zip(("starts", "ends", "axes", "steps"), lists, strict=False)) | dict(attributes)
    count = len(given["starts"] or [])
    axes, steps = given.get("axes") or range(count), given.get("steps") or [1] * count
    for start, end, axis, step in zip(
        given["starts"] or [], given["ends"] or [], axes, steps, strict=True
    ):
        size, axis = x.shape[axis], axis % x.ndim
        start, end, step = slice(max(start, -size), end, step).indices(size)
        if step < 0:
            x, start, end, step = x.flip(axis), size - 1 - start, size - 1 - end, -step
        x = x[(slice(None),) * axis + (slice(start, end, step),)]
    return x


def _from_the_start(attributes: Attributes, indices: Tensor, size: int) -> Tensor:
    """ONNX counts a negative index from the end."""
    counted = (indices + (indices < 0) * size).long()
    if not indices.is_cuda:
        return counted
    # On a GPU an index out of range would destroy the CUDA context. So it is clamped, and the
    # runtime fails the request when it sees the flag.
    clamped = counted.clamp(0, size - 1)
    attributes["workspace"].index_faults.append((clamped != counted).any())
    return clamped


def _gather(attributes: Attributes, x: Tensor, indices: Tensor) -> Tensor:
    axis = attributes.get("axis", 0) % x.ndim
    picked = x.index_select(axis, _from_the_start(attributes, indices.reshape(-1), x.shape[axis]))
    return picked.reshape(x.shape[:axis] + indices.shape + x.shape[axis + 1 :])


def _gather_elements(attributes: Attributes, x: Tensor, indices: Tensor) -> Tensor:
    axis = attributes.get("axis", 0)
    return x.gather(axis, _from_the_start(attributes, indices, x.shape[axis]))


def _gather_nd(attributes: Attributes, x: Tensor, indices: Tensor) -> Tensor:
    shared = attributes.get("batch_dims", 0)
    along_batch = [
        torch.arange(size, device=x.device).reshape(-1, *[1] * (indices.ndim - 2 - axis))
        for axis, size in enumerate(x.shape[:shared])
    ]
    picks = [
        _from_the_start(attributes, pick, size)
        for pick, size in zip(indices.unbind(-1), x.shape[shared:], strict=False)
    ]
    if not x.is_cuda and any((pick < 0).any() for pick in picks):
        raise IndexError("an index is out of range")  # Indexing would count from the end again.
    return x[(*along_batch, *picks)]


def _constant_of_shape(attributes: Attributes, shape: list[int]) -> Tensor:
    value = attributes["value"].values if "value" in attributes else np.zeros(1, np.float32)
    return torch.full(shape, value.item(), dtype=torch_dtype(value.dtype))


def _pad(
    attributes: Attributes,
    x: Tensor,
    pads: list[int] | None = None,
    value: list[float] | None = None,
    axes: list[int] | None = None,
) -> Tensor:
    pads, mode = pads or attributes["pads"], attributes.get("mode", "constant")
    for i, axis in enumerate(axis % x.ndim for axis in axes or range(x.ndim)):
        before, after, size = pads[i], pads[i + len(pads) // 2], x.shape[axis]
        if not (before or after):
            continue
        if mode == "constant":
            fill = value[0] if value else attributes.get("value", 0)
            x = torch.nn.functional.pad(
                x, [0, 0] * (x.ndim - 1 - axis) + [before, after], value=fill
            )
        else:
            at = torch.arange(-before, size + after, device=x.device)
            reflected = size - 1 - (size - 1 - at.abs()).abs()
            sources = {"edge": at.clamp(0, size - 1), "wrap": at % size, "reflect": reflected}
            x = x.index_select(axis, sources[mode])
    return x


def _one_hot(attributes: Attributes, indices: Tensor, depth: list[int], values: Tensor) -> Tensor:
    classes, picked = int(depth[0]), indices.long().unsqueeze(-1)
    is_hot = picked + (picked < 0) * classes == torch.arange(classes, device=indices.device)
    return torch.where(is_hot, values[1], values[0]).movedim(-1, attributes.get("axis", -1))


def _trilu(attributes: Attributes, x: Tensor, diagonal: list[int] | None = None) -> Tensor:
    return (torch.triu if attributes.get("upper", 1) else torch.tril)(x, (diagonal or [0])[0])


SHAPING: dict[str, Operator] = {
    "Concat": lambda attributes, *parts: torch.cat(parts, attributes["axis"]),
    "ConstantOfShape": _constant_of_shape,
    "Dropout": lambda _, x, *__: x,
    "Expand": lambda _, x, shape: x.expand(torch.broadcast_shapes(x.shape, shape)),
    "Flatten": _flatten,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "Identity": lambda _, x: x,
    "OneHot": _one_hot,
    "Pad": _pad,
    "Range": lambda _, *given: torch.arange(*(n.item() for n in given), dtype=given[0].dtype),
    "Reshape": _reshape,
    SELECT: lambda attributes, x: x.select(attributes.get("axis", 0), attributes["index"]),
    "Shape": lambda attributes, x: torch.tensor(
        x.shape[attributes.get("start", 0) : attributes.get("end")], dtype=torch.int64
    ),
    "Size": lambda _, x: torch.tensor(x.numel()),
    "Slice": _slice,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": lambda _, x, repeats: x.repeat(repeats),
    "Transpose": lambda attributes, x: x.permute(list(attributes.get("perm", range(x.ndim)[::-1]))),
    "Trilu": _trilu,
    "Unsqueeze": _unsqueeze,
}
