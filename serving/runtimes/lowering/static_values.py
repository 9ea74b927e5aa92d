"""Computes shapes on the host, where operators can read them without waiting for a GPU.

A value is static if it follows from the inputs' sizes and the graph's constants alone. While a
graph is traced, a size is symbolic, so static values are arrays of Python objects.
"""

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from torch import Tensor

from hotrow.serving.runtimes.lowering.shaping import SELECT, slices_of
from hotrow.serving.runtimes.lowering.tensors import Attributes, to_tensor, torch_dtype

_INT64, _BOOL = np.dtype(np.int64), np.dtype(bool)
# Anything larger is data rather than a shape, and belongs on the device.
_MOST_ELEMENTS = 64


@dataclass(frozen=True)
class Static:
    elements: NDArray[np.object_]
    dtype: np.dtype[Any]

    @classmethod
    def of(cls, elements: Any, dtype: Any) -> Self:
        value = cls(np.array(elements, object), np.dtype(dtype))
        if value.is_symbolic:
            return value
        # Python's numbers are wider than the type's, so they are rounded as ONNX would.
        return cls(value.elements.astype(dtype).astype(object), value.dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.elements.shape

    @property
    def is_symbolic(self) -> bool:
        return any(isinstance(element, torch.SymInt) for element in self.elements.flat)

    def as_list(self) -> list[Any]:
        return list(self.elements.flat)

    def with_elements(self, elements: Any) -> "Static":
        return Static.of(elements, self.dtype)

    def to_tensor(self, device: torch.device) -> Tensor:
        if not self.is_symbolic and self.elements.size != 1:
            return to_tensor(self.elements.astype(self.dtype)).to(device)
        dtype = torch_dtype(self.dtype)
        parts = [torch.full((1,), each, dtype=dtype, device=device) for each in self.as_list()]
        return torch.cat(parts).reshape(self.shape)


Rule = Callable[..., Static | None]
"""Is called like an Operator. It returns None to leave the node to the device."""


def _elementwise(function: Callable[..., Any], dtype: np.dtype[Any] | None = None) -> Rule:
    def rule(_: Attributes, *inputs: Static) -> Static:
        results = np.frompyfunc(function, len(inputs), 1)(*(each.elements for each in inputs))
        return Static.of(results, dtype or inputs[-1].dtype)

    return rule


def _comparison(function: Callable[[Any, Any], Any]) -> Rule:
    """On a symbolic size, bool() makes the result a guard of the compiled code."""
    return _elementwise(lambda a, b: bool(function(a, b)), _BOOL)


def _truncated_quotient(a: Any, b: Any) -> Any:
    return a // b if bool(a >= 0) == bool(b > 0) else -(-a // b)


def _divide(attributes: Attributes, a: Static, b: Static) -> Static | None:
    if any(divisor == 0 for divisor in b.as_list()):
        return None
    function = operator.truediv if a.dtype.kind == "f" else _truncated_quotient
    return _elementwise(function)(attributes, a, b)


def _modulo(attributes: Attributes, a: Static, b: Static) -> Static | None:
    if attributes.get("fmod") or any(divisor == 0 for divisor in b.as_list()):
        return None
    return _elementwise(operator.mod)(attributes, a, b)


def _cast(attributes: Attributes, x: Static) -> Static | None:
    dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(attributes["to"]))
    if x.is_symbolic:
        return Static.of(x.elements, dtype) if dtype.name in ("int32", "int64") else None
    return Static.of(x.elements.astype(x.dtype).astype(dtype), dtype)


def _axes(attributes: Attributes, given: Static | None) -> tuple[int, ...] | None:
    axes = attributes.get("axes") if given is None else given.as_list()
    return tuple(axes) if axes else None


def _gather(attributes: Attributes, x: Static, indices: Static) -> Static | None:
    if indices.is_symbolic:
        return None
    return _select({**attributes, "indices": indices.elements.astype(_INT64)}, x)


def _select(attributes: Attributes, x: Static) -> Static:
    return x.with_elements(x.elements.take(attributes["indices"], attributes.get("axis", 0)))


def _slice(attributes: Attributes, x: Static, *bounds: Static | None) -> Static | None:
    if any(bound is not None and bound.is_symbolic for bound in bounds):
        return None
    index = [slice(None)] * len(x.shape)
    lists = [None if bound is None else bound.as_list() for bound in bounds]
    for axis, start, end, step in slices_of(attributes, *lists):
        index[axis] = slice(max(start, -x.shape[axis]), end, step)
    return x.with_elements(x.elements[tuple(index)])


def _reshape(_: Attributes, x: Static, shape: Static) -> Static | None:
    if shape.is_symbolic or 0 in shape.as_list():
        return None
    return x.with_elements(x.elements.reshape(shape.as_list()))


def _is_small(shape: Static) -> bool:
    return not shape.is_symbolic and math.prod(shape.as_list()) <= _MOST_ELEMENTS


def _constant_of_shape(attributes: Attributes, shape: Static) -> Static | None:
    if not _is_small(shape):
        return None
    value = attributes["value"].values if "value" in attributes else np.zeros(1, np.float32)
    return Static.of(np.full(shape.as_list(), value.item()), value.dtype)


def _expand(_: Attributes, x: Static, shape: Static) -> Static | None:
    if not _is_small(shape):
        return None
    sizes = np.broadcast_shapes(x.shape, tuple(shape.as_list()))
    return x.with_elements(np.broadcast_to(x.elements, sizes))


def _range(_: Attributes, start: Static, limit: Static, step: Static) -> Static | None:
    bounds = [bound.as_list()[0] for bound in (start, limit, step)]
    if not all(isinstance(bound, int) for bound in bounds) or len(range(*bounds)) > _MOST_ELEMENTS:
        return None
    return start.with_elements(list(range(*bounds)))


def _reduction(function: Callable[[Any, Any], Any]) -> Rule:
    def rule(attributes: Attributes, x: Static, *_: Static | None) -> Static | None:
        if len(x.shape) != 1 or not x.shape[0] or attributes.get("noop_with_empty_axes"):
            return None
        result = functools.reduce(function, x.as_list())
        return x.with_elements([result] if attributes.get("keepdims", 1) else result)

    return rule


def _rounding(function: Callable[[NDArray[Any]], NDArray[Any]]) -> Rule:
    return lambda _, x: x.with_elements(function(x.elements.astype(x.dtype)))


STATIC_RULES: dict[str, Rule] = {
    "Abs": _elementwise(abs),
    "Add": _elementwise(operator.add),
    "And": _elementwise(operator.and_),
    "Cast": _cast,
    "Ceil": _rounding(np.ceil),
    "Concat": lambda attributes, *parts: parts[0].with_elements(
        np.concatenate([part.elements for part in parts], attributes["axis"])
    ),
    "ConstantOfShape": _constant_of_shape,
    "Div": _divide,
    "Equal": _comparison(operator.eq),
    "Expand": _expand,
    "Floor": _rounding(np.floor),
    "Gather": _gather,
    "Greater": _comparison(operator.gt),
    "GreaterOrEqual": _comparison(operator.ge),
    "Identity": lambda _, x: x,
    "Less": _comparison(operator.lt),
    "LessOrEqual": _comparison(operator.le),
    "Max": _elementwise(lambda *sizes: functools.reduce(torch.sym_max, sizes)),
    "Min": _elementwise(lambda *sizes: functools.reduce(torch.sym_min, sizes)),
    "Mod": _modulo,
    "Mul": _elementwise(operator.mul),
    "Neg": _elementwise(operator.neg),
    "Not": _elementwise(operator.not_),
    "Or": _elementwise(operator.or_),
    "Range": _range,
    "ReduceMax": _reduction(torch.sym_max),
    "ReduceMin": _reduction(torch.sym_min),
    "ReduceProd": _reduction(operator.mul),
    "ReduceSum": _reduction(operator.add),
    "Reshape": _reshape,
    SELECT: _select,
    "Slice": _slice,
    "Sqrt": _rounding(np.sqrt),
    "Squeeze": lambda attributes, x, axes=None: x.with_elements(
        x.elements.squeeze(_axes(attributes, axes))
    ),
    "Sub": _elementwise(operator.sub),
    "Transpose": lambda attributes, x: x.with_elements(
        x.elements.transpose(attributes.get("perm"))
    ),
    "Unsqueeze": lambda attributes, x, axes=None: x.with_elements(
        np.expand_dims(x.elements, _axes(attributes, axes) or ())
    ),
    "Where": _elementwise(lambda condition, a, b: a if condition else b),
}

SIZE_RULES: dict[str, Callable[[Attributes, Tensor | Static], Static]] = {
    "Shape": lambda attributes, x: Static.of(
        list(x.shape)[attributes.get("start", 0) : attributes.get("end")], _INT64
    ),
    "Size": lambda _, x: Static.of(math.prod(x.shape), _INT64),
}
"""The operators whose result is static whatever their input is."""
