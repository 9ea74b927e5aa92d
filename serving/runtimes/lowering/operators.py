"""ONNX's standard operators in PyTorch.

Each takes the node's attributes and then its inputs, with None for an omitted one. Inputs that
give shapes or axes arrive as lists, so no operator waits for the GPU and all can be captured.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor

Attributes = Mapping[str, Any]
Operator = Callable[..., Tensor | Sequence[Tensor]]

LIST_INPUTS: dict[str, tuple[int, ...]] = {
    "ConstantOfShape": (0,),
    "Expand": (1,),
    "ReduceMax": (1,),
    "ReduceMean": (1,),
    "ReduceSum": (1,),
    "Reshape": (1,),
    "Slice": (1, 2, 3, 4),
    "Split": (1,),
    "Squeeze": (1,),
    "Unsqueeze": (1,),
}
"""The positions of the inputs that arrive as lists."""


def torch_dtype(dtype: Any) -> torch.dtype:
    """From a NumPy type or ONNX's number for one."""
    if isinstance(dtype, int):
        dtype = onnx.helper.tensor_dtype_to_np_dtype(dtype)
    return torch.from_numpy(np.empty(0, dtype)).dtype


def _plain(function: Callable[..., Tensor]) -> Operator:
    return lambda _, *inputs: function(*inputs)


def _folding(function: Callable[[Tensor, Tensor], Tensor]) -> Operator:
    return lambda _, *inputs: functools.reduce(function, inputs)


def _reducing(function: Callable[..., Tensor]) -> Operator:
    def reduce(attributes: Attributes, x: Tensor, axes: list[int] | None = None) -> Tensor:
        axes = axes or attributes.get("axes")
        if not axes and attributes.get("noop_with_empty_axes"):
            return x
        over = list(axes or range(x.ndim))
        return function(x, over, keepdim=bool(attributes.get("keepdims", 1))).to(x.dtype)

    return reduce


def _divide(a: Tensor, b: Tensor) -> Tensor:
    return torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc")


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    # Under FP16, values that came straight from an input are still float32.
    return a @ b if a.dtype == b.dtype else a.half() @ b.half()


def _gemm(attributes: Attributes, a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
    product = _matmul(
        a.T if attributes.get("transA") else a, b.T if attributes.get("transB") else b
    )
    scaled: Tensor = product * attributes.get("alpha", 1.0)
    return scaled if c is None else scaled + c * attributes.get("beta", 1.0)


def _clip(attributes: Attributes, x: Tensor, low: Any = None, high: Any = None) -> Tensor:
    low, high = attributes.get("min", low), attributes.get("max", high)
    x = x if low is None else x.clamp(min=low)
    return x if high is None else x.clamp(max=high)


def _softmax(attributes: Attributes, x: Tensor) -> Tensor:
    if attributes["opset"] >= 13:
        return x.softmax(attributes.get("axis", -1))
    return x.flatten(attributes.get("axis", 1)).softmax(-1).reshape(x.shape)


def _batch_norm(attributes: Attributes, x: Tensor, *statistics: Tensor) -> Tensor:
    scale, bias, mean, variance = (s.reshape(-1, *[1] * (x.ndim - 2)) for s in statistics)
    normalised: Tensor = (x - mean) * (variance + attributes.get("epsilon", 1e-5)).rsqrt()
    return normalised * scale + bias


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
    axes = axes or attributes["axes"]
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


def _gather(attributes: Attributes, x: Tensor, indices: Tensor) -> Tensor:
    axis = attributes.get("axis", 0) % x.ndim
    # On a GPU an index out of range would end the process, so there it wraps around instead.
    flat = indices.reshape(-1)
    flat = flat % x.shape[axis] if x.is_cuda else flat + (flat < 0) * x.shape[axis]
    return x.index_select(axis, flat).reshape(x.shape[:axis] + indices.shape + x.shape[axis + 1 :])


def _constant_of_shape(attributes: Attributes, shape: list[int]) -> Tensor:
    value = attributes["value"].values if "value" in attributes else np.zeros(1, np.float32)
    return torch.full(shape, value.item(), dtype=torch_dtype(value.dtype))


OPERATORS: dict[str, Operator] = {
    "Abs": _plain(torch.abs),
    "Add": _plain(torch.add),
    "And": _plain(torch.logical_and),
    "BatchNormalization": _batch_norm,
    "Cast": lambda attributes, x: x.to(torch_dtype(attributes["to"])),
    "Clip": _clip,
    "Concat": lambda attributes, *parts: torch.cat(parts, attributes["axis"]),
    "ConstantOfShape": _constant_of_shape,
    "Div": _plain(_divide),
    "Dropout": lambda _, x, *__: x,
    "Equal": _plain(torch.eq),
    "Erf": _plain(torch.erf),
    "Exp": _plain(torch.exp),
    "Expand": lambda _, x, shape: x.expand(torch.broadcast_shapes(x.shape, shape)),
    "Flatten": _flatten,
    "Gather": _gather,
    "Gemm": _gemm,
    "Greater": _plain(torch.gt),
    "GreaterOrEqual": _plain(torch.ge),
    "Identity": lambda _, x: x,
    "LeakyRelu": lambda attributes, x: torch.nn.functional.leaky_relu(
        x, attributes.get("alpha", 0.01)
    ),
    "Less": _plain(torch.lt),
    "LessOrEqual": _plain(torch.le),
    "Log": _plain(torch.log),
    "MatMul": _plain(_matmul),
    "Max": _folding(torch.maximum),
    "Min": _folding(torch.minimum),
    "Mul": _plain(torch.mul),
    "Neg": _plain(torch.neg),
    "Not": _plain(torch.logical_not),
    "Or": _plain(torch.logical_or),
    "Pow": _plain(torch.pow),
    "Reciprocal": _plain(torch.reciprocal),
    "ReduceMax": _reducing(torch.amax),
    "ReduceMean": _reducing(torch.mean),
    "ReduceSum": _reducing(torch.sum),
    "Relu": _plain(torch.relu),
    "Reshape": _reshape,
    "Shape": lambda attributes, x: torch.tensor(
        x.shape[attributes.get("start", 0) : attributes.get("end")], dtype=torch.int64
    ),
    "Sigmoid": _plain(torch.sigmoid),
    "Slice": _slice,
    "Softmax": _softmax,
    "Split": _split,
    "Sqrt": _plain(torch.sqrt),
    "Squeeze": _squeeze,
    "Sub": _plain(torch.sub),
    "Sum": _folding(torch.add),
    "Tanh": _plain(torch.tanh),
    "Transpose": lambda attributes, x: x.permute(list(attributes.get("perm", range(x.ndim)[::-1]))),
    "Unsqueeze": _unsqueeze,
    "Where": _plain(torch.where),
}
