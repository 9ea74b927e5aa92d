"""The standard operators that write values at indices, or pick them by a mask or by their order."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from hotrow.serving.runtimes.lowering.shaping import checked_indices, unbound
from hotrow.serving.runtimes.lowering.tensors import BAD_INDEX, Attributes, Operator, in_row_order

_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin", "mean": "mean"}


def _scatter(attributes: Attributes, x: Tensor, axis: int, at: Tensor, updates: Tensor) -> Tensor:
    if (reduction := attributes.get("reduction", "none")) == "none":
        return x.scatter(axis, at, updates)
    return x.scatter_reduce(axis, at, updates, _REDUCTIONS[reduction])


def _scatter_elements(
    attributes: Attributes, x: Tensor, indices: Tensor, updates: Tensor
) -> Tensor:
    axis = attributes.get("axis", 0)
    at = checked_indices(attributes, indices, x.shape[axis])
    return _scatter(attributes, x, axis, at, updates)


def _scatter_nd(attributes: Attributes, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    """Flatten the indexed axes into one, along which this is a plain scatter."""
    depth, count = indices.shape[-1], math.prod(indices.shape[:-1])
    at = indices.new_zeros(indices.shape[:-1], dtype=torch.int64)
    for column, size in zip(unbound(indices, -1), x.shape, strict=False):
        at = at * size + checked_indices(attributes, column, size)
    width = math.prod(x.shape[depth:])
    flat = in_row_order(x).reshape(math.prod(x.shape[:depth]), width)
    at, rows = (
        at.reshape(count, 1).expand(count, width),
        in_row_order(updates).reshape(count, width),
    )
    return _scatter(attributes, flat, 0, at, rows).reshape(x.shape)


def _tensor_scatter(
    attributes: Attributes, cache: Tensor, update: Tensor, starts: Tensor | None = None
) -> Tensor:
    axis = attributes.get("axis", -2) % cache.ndim
    at = torch.arange(update.shape[axis], device=cache.device)
    at = at.reshape(-1, *[1] * (cache.ndim - 1 - axis))
    if starts is not None:
        at = at + starts.reshape(-1, *[1] * (cache.ndim - 1))
    if attributes.get("mode") == "circular":
        at = at % cache.shape[axis]
    at = checked_indices(attributes, at, cache.shape[axis])
    return cache.scatter(axis, at.expand(update.shape), update)


def _compress(attributes: Attributes, x: Tensor, condition: Tensor) -> Tensor:
    """The condition may be shorter than the axis. ONNX Runtime also lets it be longer."""
    x, axis = (x, attributes["axis"]) if "axis" in attributes else (x.reshape(-1), 0)
    return x.index_select(axis, condition[: x.shape[axis]].nonzero().reshape(-1))


def _unique(attributes: Attributes, x: Tensor) -> Sequence[Tensor]:
    x, axis = (x, attributes["axis"]) if "axis" in attributes else (x.reshape(-1), 0)
    along = None if x.ndim == 1 else axis
    _, inverse, counts = torch.unique(x, return_inverse=True, return_counts=True, dim=along)
    positions = torch.arange(len(inverse), device=x.device)
    first = torch.full_like(counts, len(inverse)).scatter_reduce(0, inverse, positions, "amin")
    if not attributes.get("sorted", 1):
        first, order = first.sort()
        inverse, counts = order.argsort()[inverse], counts[order]
    return x.index_select(axis, first), first, inverse, counts


def _reverse_sequence(attributes: Attributes, x: Tensor, lengths: Tensor) -> Tensor:
    axis = attributes.get("time_axis", 0)
    size, ends = x.shape[axis], lengths.unsqueeze(axis)
    attributes["faults"].add(BAD_INDEX, (lengths < 0) | (lengths > size))
    time = torch.arange(size, device=x.device).unsqueeze(1 - axis)
    at = torch.where(time < ends, ends - 1 - time, time).clamp(0, size - 1)
    return x.gather(axis, at[(..., *[None] * (x.ndim - 2))].expand(x.shape))


SCATTERS: dict[str, Operator] = {
    "Compress": _compress,
    "NonZero": lambda _, x: torch.atleast_1d(x).nonzero().T,
    "ReverseSequence": _reverse_sequence,
    "Scatter": _scatter_elements,
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_nd,
    "TensorScatter": _tensor_scatter,
    "Unique": _unique,
}
SHAPED_BY_VALUES = ("Compress", "NonZero", "Unique")
"""The operators whose outputs' shapes depend on their inputs' values, so they do not compile."""
