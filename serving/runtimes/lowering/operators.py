"""ONNX's standard operators in PyTorch: the arithmetic ones, and the table of them all.

Inputs that give shapes or axes arrive as lists, whose numbers are symbolic while a graph is traced.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hotrow.serving.runtimes.lowering.layers import LAYERS
from hotrow.serving.runtimes.lowering.recurrent import RECURRENT
from hotrow.serving.runtimes.lowering.scatters import SCATTERS
from hotrow.serving.runtimes.lowering.sequences import SEQUENCES
from hotrow.serving.runtimes.lowering.shaping import SHAPING
from hotrow.serving.runtimes.lowering.tensors import (
    BAD_DIVISOR,
    Attributes,
    Operator,
    torch_dtype,
    widened,
)

_ELEMENTWISE: dict[str, Callable[..., Tensor]] = {
    **{
        name: getattr(torch, name.lower())
        for name in (
            *("Abs", "Add", "Ceil", "Cos", "Erf", "Exp", "Floor", "Greater", "IsNaN", "Less"),
            *("Log", "Mul", "Neg", "Reciprocal", "Relu", "Round", "Sigmoid", "Sign", "Sin"),
            *("Sqrt", "Sub", "Tanh", "Where", "Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh"),
            *("Cosh", "Expm1", "Log1p", "Sinh", "Tan"),
        )
    },
    "And": torch.logical_and,
    "BitwiseAnd": torch.bitwise_and,
    "BitwiseNot": torch.bitwise_not,
    "BitwiseOr": torch.bitwise_or,
    "BitwiseXor": torch.bitwise_xor,
    "CastLike": lambda x, like: x.to(like.dtype),
    "Equal": torch.eq,
    "GreaterOrEqual": torch.ge,
    "LessOrEqual": torch.le,
    "Max": lambda *inputs: functools.reduce(torch.maximum, inputs),
    "Mean": lambda *inputs: functools.reduce(torch.add, inputs) / len(inputs),
    "Min": lambda *inputs: functools.reduce(torch.minimum, inputs),
    "Not": torch.logical_not,
    "Or": torch.logical_or,
    "Sum": lambda *inputs: functools.reduce(torch.add, inputs),
    "Xor": torch.logical_xor,
}


def _product(x: Tensor, axes: list[int], keepdim: bool) -> Tensor:
    for axis in axes:
        x = x.prod(axis, keepdim=True)
    return x if keepdim else x.squeeze(axes)


def _extreme(function: Callable[..., Tensor], *, is_largest: bool) -> Callable[..., Tensor]:
    """PyTorch has no extreme of no values, but ONNX takes the type's opposite limit."""

    def reduce(x: Tensor, axes: list[int], keepdim: bool) -> Tensor:
        if not any(isinstance(size := x.shape[axis], int) and size == 0 for axis in axes):
            return function(x, axes, keepdim)
        limits: tuple[Any, Any] = (-torch.inf, torch.inf) if x.is_floating_point() else (0, 1)
        if not x.is_floating_point() and x.dtype != torch.bool:
            limits = torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max
        return x.new_full(x.sum(axes, keepdim).shape, limits[0 if is_largest else 1])

    return reduce


_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "ReduceL1": lambda x, axes, keepdim: x.abs().sum(axes, keepdim),
    "ReduceL2": lambda x, axes, keepdim: torch.linalg.vector_norm(x, 2, axes, keepdim),
    "ReduceLogSum": lambda x, axes, keepdim: x.sum(axes, keepdim).log(),
    "ReduceLogSumExp": torch.logsumexp,
    "ReduceMax": _extreme(torch.amax, is_largest=True),
    "ReduceMean": torch.mean,
    "ReduceMin": _extreme(torch.amin, is_largest=False),
    "ReduceProd": _product,
    "ReduceSum": torch.sum,
    "ReduceSumSquare": lambda x, axes, keepdim: x.square().sum(axes, keepdim),
}


def _plain(function: Callable[..., Tensor]) -> Operator:
    return lambda _, *inputs: function(*inputs)


def _reducing(function: Callable[..., Tensor]) -> Operator:
    def reduce(attributes: Attributes, x: Tensor, axes: list[int] | None = None) -> Tensor:
        axes = axes or attributes.get("axes")
        if not axes and attributes.get("noop_with_empty_axes"):
            # No axis is reduced, but a square or a logarithm still applies.
            return function(x.unsqueeze(0), [0], keepdim=False).to(x.dtype)
        over = list(axes or range(x.ndim))
        return function(widened(x), over, keepdim=bool(attributes.get("keepdims", 1))).to(x.dtype)

    return reduce


def _position_of(extreme: Callable[..., Tensor]) -> Operator:
    def find(attributes: Attributes, x: Tensor) -> Tensor:
        axis, keeps = attributes.get("axis", 0), bool(attributes.get("keepdims", 1))
        if attributes.get("select_last_index"):
            return x.shape[axis] - 1 - extreme(x.flip(axis), axis, keeps)
        return extreme(x, axis, keeps)

    return find


def _top_k(attributes: Attributes, x: Tensor, k: list[int] | None = None) -> Sequence[Tensor]:
    axis, count = attributes.get("axis", -1), k[0] if k else attributes["k"]
    # ONNX breaks ties by position, which torch.topk does not promise.
    ordered = x.sort(dim=axis, descending=bool(attributes.get("largest", 1)), stable=True)
    return [part.narrow(axis, 0, count) for part in ordered]


def _cumulative_sum(attributes: Attributes, x: Tensor, axis: list[int]) -> Tensor:
    backwards = axis if attributes.get("reverse") else []
    sums = x.flip(backwards).cumsum(axis[0], dtype=x.dtype).flip(backwards)
    return sums - x if attributes.get("exclusive") else sums


def _is_infinite(attributes: Attributes, x: Tensor) -> Tensor:
    is_positive = (x == torch.inf) & bool(attributes.get("detect_positive", 1))
    return is_positive | (x == -torch.inf) & bool(attributes.get("detect_negative", 1))


def _clip(attributes: Attributes, x: Tensor, low: Any = None, high: Any = None) -> Tensor:
    low, high = attributes.get("min", low), attributes.get("max", high)
    x = x if low is None else x.clamp(min=low)
    return x if high is None else x.clamp(max=high)


def _power(attributes: Attributes, base: Tensor, exponent: Tensor) -> Tensor:
    return torch.pow(base, attributes.get("exponent", exponent)).to(base.dtype)


def _safe_divisor(attributes: Attributes, divisor: Tensor) -> Tensor:
    """Replace the two integers that can make a division trap: 0, and -1 under the lowest one."""
    if divisor.is_floating_point() or attributes.get("has_positive_divisor"):
        return divisor
    attributes["faults"].add(BAD_DIVISOR, divisor == 0)
    return divisor.masked_fill((divisor == 0) | (divisor.long() == -1), 1)


def _divide(attributes: Attributes, a: Tensor, b: Tensor) -> Tensor:
    if a.is_floating_point():
        return a / b
    quotient = torch.div(a, divisor := _safe_divisor(attributes, b), rounding_mode="trunc")
    return quotient if divisor is b else torch.where(b.long() == -1, -quotient, quotient)


def _modulo(attributes: Attributes, a: Tensor, b: Tensor) -> Tensor:
    divisor = _safe_divisor(attributes, b)
    return torch.fmod(a, divisor) if attributes.get("fmod") else a % divisor


OPERATORS: dict[str, Operator] = {
    **LAYERS,
    **RECURRENT,
    **SCATTERS,
    **SEQUENCES,
    **SHAPING,
    **{name: _plain(function) for name, function in _ELEMENTWISE.items()},
    **{name: _reducing(function) for name, function in _REDUCTIONS.items()},
    "ArgMax": _position_of(torch.argmax),
    "ArgMin": _position_of(torch.argmin),
    "Cast": lambda attributes, x: x.to(torch_dtype(attributes["to"])),
    "Clip": _clip,
    "CumSum": _cumulative_sum,
    "Div": _divide,
    "IsInf": _is_infinite,
    "Mod": _modulo,
    "Pow": _power,
    "TopK": _top_k,
}

WITH_ALL_OUTPUTS = (
    *RECURRENT,
    "Dropout",
    "DynamicQuantizeLinear",
    "LayerNormalization",
    "Split",
    "TopK",
    "Unique",
)
"""Of any other operator, only the first output is computed."""

LIST_INPUTS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(_REDUCTIONS, (1,)),
    **dict.fromkeys(("CumSum", "Expand", "OneHot", "Reshape", "Split", "Squeeze"), (1,)),
    **dict.fromkeys(("Tile", "TopK", "Trilu", "Unsqueeze"), (1,)),
    **dict.fromkeys(("SequenceAt", "SequenceErase", "SplitToSequence"), (1,)),
    "ConstantOfShape": (0,),
    "Pad": (1, 2, 3),
    "Range": (0, 1, 2),
    "SequenceInsert": (2,),
    "Slice": (1, 2, 3, 4),
}
"""The positions of the inputs that arrive as lists."""
