"""The standard operators that are a network's layers: products, normalisations, activations."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hotrow.serving.runtimes.lowering.tensors import (
    Attributes,
    Operator,
    in_row_order,
    quantised_to_float,
    torch_dtype,
    widened,
)


def _gemm(attributes: Attributes, a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
    product = (a.mT if attributes.get("transA") else a) @ (b.mT if attributes.get("transB") else b)
    scaled: Tensor = product * attributes.get("alpha", 1.0)
    return scaled if c is None else scaled + c * attributes.get("beta", 1.0)


def _padded(attributes: Attributes, x: Tensor, kernel: list[int], fill: float) -> Tensor:
    """ONNX may pad the two ends of an axis differently, which PyTorch's windows cannot."""
    rank, rule = len(kernel), attributes.get("auto_pad", "NOTSET")
    pads = list(attributes.get("pads", [0] * 2 * rank))
    if rule.startswith("SAME"):
        for axis, size in enumerate(x.shape[2:]):
            stride, dilation = (
                attributes.get(k, [1] * rank)[axis] for k in ("strides", "dilations")
            )
            reach = (-(-size // stride) - 1) * stride + (kernel[axis] - 1) * dilation + 1
            total = max(reach - size, 0)
            pads[axis] = total // 2 if rule == "SAME_UPPER" else total - total // 2
            pads[axis + rank] = total - pads[axis]
    last_first = [pads[axis + end] for axis in reversed(range(rank)) for end in (0, rank)]
    return functional.pad(x, last_first, value=fill) if any(pads) else x


def _conv(attributes: Attributes, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A product over windows, because cuDNN would round FP32 to TF32 in compiled code."""
    kernel, groups = list(weight.shape[2:]), attributes.get("group", 1)
    rank = len(kernel)
    x = _padded(attributes, x, kernel, 0)
    strides, dilations = (attributes.get(name, [1] * rank) for name in ("strides", "dilations"))
    for axis, (size, stride, dilation) in enumerate(zip(kernel, strides, dilations, strict=True)):
        x = x.unfold(2 + axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
    rows, places = x.shape[0], x.shape[2 : 2 + rank]
    filters = weight.reshape(groups, weight.shape[0] // groups, -1)
    # The axes become the group, the row and its places, and then a window's channels and offsets.
    windows = in_row_order(x).unflatten(1, (groups, -1)).movedim(2, 2 + rank).transpose(0, 1)
    windows = in_row_order(windows).reshape(groups, rows * math.prod(places), filters.shape[2])
    products = (windows @ filters.mT).reshape(groups, rows, *places, filters.shape[1])
    result = in_row_order(products.transpose(0, 1).movedim(-1, 2)).flatten(1, 2)
    return result if bias is None else result + bias.reshape(-1, *[1] * rank)


def _matmul(_: Attributes, a: Tensor, b: Tensor) -> Tensor:
    """PyTorch reshapes the operands, unless both are matrices or both are stacks of matrices."""
    if a.ndim == b.ndim <= 3:
        return a @ b
    if a.is_cpu and min(a.ndim, b.ndim) > 2 and not isinstance(a.shape[-2], int):
        # The compiler assumes that such a product has several rows, but a decoding step has one.
        return (functional.pad(a, (0, 0, 0, 1)) @ in_row_order(b))[..., :-1, :]
    return in_row_order(a) @ in_row_order(b)


def _max_pool(attributes: Attributes, x: Tensor) -> Tensor:
    pool: Callable[..., Tensor] = getattr(functional, f"max_pool{x.ndim - 2}d")
    kernel, strides = attributes["kernel_shape"], attributes.get("strides", 1)
    padded = _padded(attributes, x if x.is_floating_point() else x.float(), kernel, -torch.inf)
    dilations, rounds_up = attributes.get("dilations", 1), bool(attributes.get("ceil_mode"))
    return pool(padded, kernel, strides, 0, dilations, rounds_up).to(x.dtype)


def _batch_norm(attributes: Attributes, x: Tensor, *statistics: Tensor) -> Tensor:
    scale, bias, mean, variance = (s.reshape(-1, *[1] * (x.ndim - 2)) for s in statistics)
    if attributes.get("training_mode"):
        variance, mean = torch.var_mean(x, [0, *range(2, x.ndim)], correction=0, keepdim=True)
    normalised: Tensor = (x - mean) * (variance + attributes.get("epsilon", 1e-5)).rsqrt()
    return normalised * scale + bias


def _layer_norm(
    attributes: Attributes, x: Tensor, scale: Tensor, bias: Tensor | None = None
) -> list[Tensor]:
    shape, epsilon = x.shape[attributes.get("axis", -1) :], attributes.get("epsilon", 1e-5)
    shift = None if bias is None else bias.expand(shape)
    if attributes["output_count"] == 1:
        return [functional.layer_norm(x, shape, scale.expand(shape), shift, epsilon)]
    y, *statistics = torch.native_layer_norm(x, shape, scale.expand(shape), shift, epsilon)
    return [y, *(each.float() for each in statistics)]


def _rms_norm(attributes: Attributes, x: Tensor, scale: Tensor) -> Tensor:
    shape, epsilon = x.shape[attributes.get("axis", -1) :], attributes.get("epsilon", 1e-5)
    return functional.rms_norm(x, list(shape), eps=epsilon).to(scale.dtype) * scale


def _over_an_axis(function: Callable[[Tensor, int], Tensor]) -> Operator:
    def apply(attributes: Attributes, x: Tensor) -> Tensor:
        if attributes["opset"] >= 13:
            return function(widened(x), attributes.get("axis", -1)).to(x.dtype)
        rows = widened(x).flatten(attributes.get("axis", 1))
        return function(rows, -1).reshape(x.shape).to(x.dtype)

    return apply


def _selu(attributes: Attributes, x: Tensor) -> Tensor:
    gamma: float = attributes.get("gamma", 1.05070102)
    return functional.elu(x, attributes.get("alpha", 1.67326319)) * gamma


def _per_channel(attributes: Attributes, x: Tensor, factor: Tensor | None) -> Tensor | int:
    if factor is None:
        return 0
    if block := attributes.get("block_size"):
        axis = attributes.get("axis", 1)
        return factor.float().repeat_interleave(block, axis).narrow(axis, 0, x.shape[axis])
    trailing = x.ndim - 1 - attributes.get("axis", 1) % x.ndim
    return factor.float().reshape(-1, *[1] * trailing) if factor.ndim else factor.float()


def _quantise(
    attributes: Attributes, x: Tensor, scale: Tensor, zero: Tensor | None = None
) -> Tensor:
    declared = torch_dtype(attributes.get("output_dtype") or "uint8")
    if (dtype := declared if zero is None else zero.dtype).is_floating_point:
        return quantised_to_float(x, _per_channel(attributes, x, scale), dtype)
    limits = torch.iinfo(dtype)
    steps = (x / _per_channel(attributes, x, scale)).round() + _per_channel(attributes, x, zero)
    return steps.clamp(limits.min, limits.max).to(dtype)


def _dequantise(
    attributes: Attributes, x: Tensor, scale: Tensor, zero: Tensor | None = None
) -> Tensor:
    values = (x.float() - _per_channel(attributes, x, zero)) * _per_channel(attributes, x, scale)
    declared = attributes.get("output_dtype")
    return values.to(torch_dtype(declared) if declared else scale.dtype)


def _quantise_dynamically(_: Attributes, x: Tensor) -> list[Tensor]:
    low, high = x.min().clamp(max=0), x.max().clamp(min=0)
    scale = torch.where(low == high, 1, (high - low) / 255)
    zero = (-low / scale).round().clamp(0, 255).to(torch.uint8)
    return [_quantise({}, x, scale, zero), scale, zero]


def _integer_product(
    attributes: Attributes, a: Tensor, b: Tensor, a_zero: Any = None, b_zero: Any = None
) -> Tensor:
    """A GPU has no general product of integers, but FP64 holds these sums exactly."""
    left, right = a.double(), b.double()
    if a_zero is not None:
        left = left - (a_zero[:, None] if a_zero.ndim == 1 else a_zero)
    return _matmul(attributes, left, right if b_zero is None else right - b_zero).int()


LAYERS: dict[str, Operator] = {
    "BatchNormalization": _batch_norm,
    "Celu": lambda a, x: functional.celu(x, a.get("alpha", 1.0)),
    "Conv": _conv,
    "DequantizeLinear": _dequantise,
    "DynamicQuantizeLinear": _quantise_dynamically,
    "Einsum": lambda a, *operands: torch.einsum(a["equation"], *operands),
    "Elu": lambda a, x: functional.elu(x, a.get("alpha", 1.0)),
    "Gelu": lambda a, x: functional.gelu(x, approximate=a.get("approximate", "none")),
    "Gemm": _gemm,
    "GlobalAveragePool": lambda _, x: x.mean(list(range(2, x.ndim)), keepdim=True),
    "GlobalMaxPool": lambda _, x: x.amax(list(range(2, x.ndim)), keepdim=True),
    "HardSigmoid": lambda a, x: (x * a.get("alpha", 0.2) + a.get("beta", 0.5)).clamp(0, 1),
    "HardSwish": lambda _, x: functional.hardswish(x),
    "LayerNormalization": _layer_norm,
    "LeakyRelu": lambda a, x: functional.leaky_relu(x, a.get("alpha", 0.01)),
    "LogSoftmax": _over_an_axis(torch.log_softmax),
    "LpNormalization": lambda a, x: functional.normalize(
        x, a.get("p", 2), a.get("axis", -1), 1e-38
    ),
    "MatMul": _matmul,
    "MatMulInteger": _integer_product,
    "MaxPool": _max_pool,
    "Mish": lambda _, x: functional.mish(x),
    "PRelu": lambda _, x, slope: torch.where(x < 0, x * slope, x),
    "QuantizeLinear": _quantise,
    "RMSNormalization": _rms_norm,
    "Selu": _selu,
    "Softmax": _over_an_axis(torch.softmax),
    "Softplus": lambda _, x: functional.softplus(x),
    "Softsign": lambda _, x: functional.softsign(x),
    "Swish": lambda a, x: x * (x * a.get("alpha", 1.0)).sigmoid(),
}
