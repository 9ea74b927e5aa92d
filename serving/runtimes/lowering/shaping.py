"""The standard operators that select and rearrange values."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hotrow.serving.runtimes.lowering.tensors import (
    BAD_INDEX,
    Attributes,
    Operator,
    in_row_order,
    to_tensor,
    torch_dtype,
)

SELECT = "Select"
"""Our operator for a Gather whose indices are constant, so that they can be checked in advance."""
RANDOM_DROPOUT = "the torch runtime has no Dropout in training mode"
# Exporters write a bound at least this large to mean the end of an axis.
_OPEN_END = 2**31 - 1


def _is(size: Any, number: int) -> bool:
    """Compare without turning a symbolic size into a guard."""
    return isinstance(size, int) and size == number


def _reshape(attributes: Attributes, x: Tensor, shape: list[int]) -> Tensor:
    if not attributes.get("allowzero"):
        shape = [x.shape[axis] if _is(size, 0) else size for axis, size in enumerate(shape)]
    return in_row_order(x).reshape(shape)


def _expand(_: Attributes, x: Tensor, shape: list[int]) -> Tensor:
    own = [1] * (len(shape) - x.ndim) + list(x.shape)
    wanted = [1] * (x.ndim - len(shape)) + shape
    return x.expand([old if _is(new, 1) else new for old, new in zip(own, wanted, strict=True)])


def _flatten(attributes: Attributes, x: Tensor) -> Tensor:
    axis = attributes.get("axis", 1)
    return in_row_order(x).reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def _squeeze(attributes: Attributes, x: Tensor, axes: list[int] | None = None) -> Tensor:
    axes = axes or attributes.get("axes") or [i for i, size in enumerate(x.shape) if size == 1]
    if any(x.shape[axis] != 1 for axis in axes):
        raise ValueError(f"the axes {axes} of a tensor of shape {list(x.shape)} cannot be squeezed")
    return in_row_order(x).squeeze(tuple(axes))


def _unsqueeze(attributes: Attributes, x: Tensor, axes: list[int] | None = None) -> Tensor:
    axes, x = axes or attributes.get("axes", []), in_row_order(x)
    for axis in sorted(axis % (x.ndim + len(axes)) for axis in axes):
        x = x.unsqueeze(axis)
    return x


def _split(attributes: Attributes, x: Tensor, sizes: list[int] | None = None) -> Sequence[Tensor]:
    axis, sizes = attributes.get("axis", 0), sizes or attributes.get("split")
    return torch.split(x, sizes or -(-x.shape[axis] // attributes["output_count"]), axis)


def slices_of(attributes: Attributes, *lists: list[int] | None) -> Iterator[tuple[int, ...]]:
    """Yield the axis, start, end and step of each slice that a Slice node takes."""
    given = dict(zip(("starts", "ends", "axes", "steps"), lists, strict=False)) | dict(attributes)
    starts, ends = given["starts"] or [], given["ends"] or []
    axes, steps = given.get("axes") or range(len(starts)), given.get("steps") or [1] * len(starts)
    yield from zip(axes, starts, ends, steps, strict=True)


def _clamped_position(position: int, size: int, lowest: int, highest: int) -> Any:
    """Count a negative position from the end. Any of the numbers may be symbolic."""
    if isinstance(position, int) and abs(position) >= _OPEN_END:
        return highest if position > 0 else lowest
    if position < 0:
        return torch.sym_max(position + size, lowest)
    return position if _is(position, 0) and highest is size else torch.sym_min(position, highest)


def _slice(attributes: Attributes, x: Tensor, *lists: list[int] | None) -> Tensor:
    for axis, start, end, step in slices_of(attributes, *lists):
        size = x.shape[axis]
        if step > 0:
            start, end = (_clamped_position(each, size, 0, size) for each in (start, end))
        else:
            start = size - 1 - _clamped_position(start, size, 0, size - 1)
            end = size - 1 - _clamped_position(end, size, -1, size - 1)
            x, step = x.flip(axis), -step
        if all(isinstance(each, int) for each in (start, end, size)):
            x = torch.ops.aten.slice(x, axis, start, end, step)
        elif not (_is(start, 0) and end is size and step == 1):
            # PyTorch 2.11 takes the length of a slice with symbolic bounds for unknown. The
            # compiler folds these indices into its addressing.
            count = (torch.sym_max(end - start, 0) + step - 1) // step
            x = x.index_select(axis, start + step * torch.arange(count, device=x.device))
    return x


def checked_indices(attributes: Attributes, indices: Tensor, size: int) -> Tensor:
    """ONNX counts a negative index from the end."""
    if _is(size, 0) and indices.numel():  # No index is harmless here.
        raise IndexError("an index is out of range for an axis of size 0")
    indices = indices.long()
    counted = torch.where(indices < 0, indices + size, indices)
    clamped = counted.clamp(0, size - 1)
    attributes["faults"].add(BAD_INDEX, clamped != counted)
    return clamped


def _take(x: Tensor, axis: int, indices: Tensor) -> Tensor:
    picked = x.index_select(axis, indices.reshape(-1))
    return picked.reshape(x.shape[:axis] + indices.shape + x.shape[axis + 1 :])


def _at(x: Tensor, axis: int, index: int) -> Tensor:
    return in_row_order(x.narrow(axis, index, 1)).squeeze(axis)


def unbound(x: Tensor, axis: int) -> list[Tensor]:
    """Unlike `unbind`, this compiles without assuming that a free size is not 1."""
    return [_at(x, axis, index) for index in range(x.shape[axis])]


def _gather(attributes: Attributes, x: Tensor, indices: Tensor) -> Tensor:
    axis = attributes.get("axis", 0) % x.ndim
    return _take(x, axis, checked_indices(attributes, indices, x.shape[axis]))


def _select(attributes: Attributes, x: Tensor) -> Tensor:
    axis, indices = attributes.get("axis", 0) % x.ndim, attributes["indices"].astype(np.int64)
    size = x.shape[axis]
    if indices.size and not (-size <= int(indices.min()) and int(indices.max()) < size):
        raise IndexError(f"an index is out of range for an axis of size {size}")
    if indices.ndim == 0:
        return _at(x, axis, int(indices))
    if isinstance(size, int):
        return _take(
            x, axis, to_tensor(np.where(indices < 0, indices + size, indices)).to(x.device)
        )
    return _gather(attributes, x, to_tensor(indices).to(x.device))


def _gather_elements(attributes: Attributes, x: Tensor, indices: Tensor) -> Tensor:
    axis = attributes.get("axis", 0)
    return x.gather(axis, checked_indices(attributes, indices, x.shape[axis]))


def _gather_nd(attributes: Attributes, x: Tensor, indices: Tensor) -> Tensor:
    shared = attributes.get("batch_dims", 0)
    along_batch = [
        torch.arange(size, device=x.device).reshape(-1, *[1] * (indices.ndim - 2 - axis))
        for axis, size in enumerate(x.shape[:shared])
    ]
    picks = [
        checked_indices(attributes, column, size)
        for column, size in zip(unbound(indices, -1), x.shape[shared:], strict=False)
    ]
    return x[(*along_batch, *picks)]


def _dropout(
    attributes: Attributes, x: Tensor, ratio: Tensor | None = None, trains: Tensor | None = None
) -> list[Tensor]:
    if trains is not None:
        attributes["faults"].add(RANDOM_DROPOUT, trains if ratio is None else trains & (ratio > 0))
    return [x, torch.ones_like(x, dtype=torch.bool)] if attributes["output_count"] > 1 else [x]


def _constant_of_shape(attributes: Attributes, shape: list[int]) -> Tensor:
    value = attributes["value"].values if "value" in attributes else np.zeros(1, np.float32)
    return torch.full(
        shape, value.item(), dtype=torch_dtype(value.dtype), device=attributes["device"]
    )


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
        if before < 0 or after < 0:  # A negative amount crops the axis, before any padding.
            start = min(max(-before, 0), size)
            kept = max(size - start + min(after, 0), 0)
            x, added = x.narrow(axis, start, kept), size + before + after - kept
            before, size = min(max(before, 0), added), kept
            after = added - before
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


def _range(attributes: Attributes, *bounds: list[int]) -> Tensor:
    dtype = attributes["input_dtype"]
    dtype = dtype if isinstance(dtype, torch.dtype) else torch_dtype(dtype)
    return torch.arange(*(bound[0] for bound in bounds), dtype=dtype, device=attributes["device"])


SHAPING: dict[str, Operator] = {
    "Concat": lambda attributes, *parts: torch.cat(parts, attributes["axis"]),
    "ConstantOfShape": _constant_of_shape,
    "Dropout": _dropout,
    "Expand": _expand,
    "Flatten": _flatten,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "Identity": lambda _, x: x,
    "OneHot": _one_hot,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    SELECT: _select,
    "Slice": _slice,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": lambda _, x, repeats: x.repeat(repeats),
    "Transpose": lambda attributes, x: x.permute(list(attributes.get("perm", range(x.ndim)[::-1]))),
    "Trilu": _trilu,
    "Unsqueeze": _unsqueeze,
}
