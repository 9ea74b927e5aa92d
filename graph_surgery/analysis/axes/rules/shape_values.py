"""Evaluates the arithmetic that a graph does on shapes, with symbolic sizes as the values."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto

from hotrow.graph_surgery.analysis.axes.facts import Facts, UnprovedError
from hotrow.graph_surgery.analysis.axes.rules.call import MOST_TRACKED_VALUES, Call, as_integers
from hotrow.graph_surgery.analysis.axes.rules.indexing import slice_settings
from hotrow.graph_surgery.analysis.axes.sizes import ONE, ZERO, Size, product

Values = NDArray[Any]
"""An array of `Size` objects. A boolean is 0 or 1."""
WIDE_INTEGERS = (TensorProto.INT32, TensorProto.INT64)
_LARGEST_INT32 = 2**31 - 1


def as_values(sizes: Sequence[Size], shape: Sequence[int]) -> Values:
    return np.array(sizes, object).reshape(shape)


def values_of_constant(constant: NDArray[Any]) -> Values | None:
    if constant.dtype not in (np.int32, np.int64, np.bool_) or constant.size > MOST_TRACKED_VALUES:
        return None
    return as_values([Size.of(number) for number in constant.flat], constant.shape)


def _less(left: Size, right: Size) -> Size | None:
    if (right - left).minimum > 0:
        return ONE
    return ZERO if (left - right).minimum >= 0 else None


def _equal(left: Size, right: Size) -> Size | None:
    if left == right:
        return ONE
    return ZERO if ONE in (_less(left, right), _less(right, left)) else None


def _larger(left: Size, right: Size) -> Size | None:
    if (left - right).minimum >= 0:
        return left
    return right if (right - left).minimum >= 0 else None


def _smaller(left: Size, right: Size) -> Size | None:
    larger = _larger(left, right)
    return None if larger is None else left + right - larger


def _divide(left: Size, right: Size) -> Size | None:
    if left.number is not None and right.number is not None and left.number >= 0 < right.number:
        return Size.of(left.number // right.number)
    return left.divided_by(right)


def _remainder(left: Size, right: Size) -> Size | None:
    quotient = _divide(left, right)
    return None if quotient is None else left - quotient * right


def _choose(condition: Size, if_true: Size, if_false: Size) -> Size | None:
    if condition.number is None:
        return if_true if if_true == if_false else None
    return if_true if condition.number else if_false


# Each function returns None if it cannot decide the result.
_ARITHMETIC: dict[str, Callable[..., Size | None]] = {
    "Abs": lambda size: _larger(size, -size),
    "Add": Size.__add__,
    "And": Size.__mul__,
    "Div": _divide,
    "Equal": _equal,
    "Greater": lambda left, right: _less(right, left),
    "GreaterOrEqual": lambda left, right: _less(right, left + ONE),
    "Less": _less,
    "LessOrEqual": lambda left, right: _less(left, right + ONE),
    "Max": _larger,
    "Min": _smaller,
    "Mod": _remainder,
    "Mul": Size.__mul__,
    "Neg": Size.__neg__,
    "Not": lambda flag: ONE - flag,
    "Or": lambda left, right: left + right - left * right,
    "Sub": Size.__sub__,
    "Where": _choose,
}


def _elementwise(
    call: Call, function: Callable[..., Size | None], operands: list[Values]
) -> Values:
    broadcast = np.broadcast_arrays(*operands)
    results = []
    for i, arguments in enumerate(zip(*(each.flat for each in broadcast), strict=True)):
        result = function(*arguments)
        if result is None:
            if any(argument.depends_on_rows for argument in arguments):
                raise UnprovedError("computes with the number of rows")
            is_size = call.node.op != "Sub" and all(each.minimum >= 0 for each in arguments)
            result = call.unknown_size(i, 0 if is_size else -math.inf)
        results.append(result)
    return as_values(results, broadcast[0].shape)


def _cast(to: int, size: Size) -> Size | None:
    if to == TensorProto.BOOL:
        is_zero = _equal(size, ZERO)
        return None if is_zero is None else ONE - is_zero
    overflows = to == TensorProto.INT32 and abs(size.number or 0) > _LARGEST_INT32
    return None if overflows else size


def _slice(call: Call, data: Values) -> Values:
    index = [slice(None)] * data.ndim
    for axis, start, end, step in slice_settings(call):
        first, last = as_integers([start, end])
        index[axis] = slice(first, last, step)
    return data[tuple(index)]


def _rearrange(call: Call, operands: list[Values], shape: list[int]) -> Values | None:
    op, data = call.node.op, operands[0]
    if op in ("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"):
        return data.reshape(shape)
    if op == "Concat":
        return np.concatenate(operands, call.attribute("axis"))
    if op == "Gather":
        indices = np.reshape(as_integers(operands[1].flat), operands[1].shape).astype(np.int64)
        return np.asarray(np.take(data, indices, call.attribute("axis", 0)), object)
    if op == "Slice":
        return _slice(call, data)
    if op == "Expand":
        return np.broadcast_to(data, shape)
    if op == "Transpose":
        return data.transpose(call.attribute("perm"))
    if op == "ReduceProd" and math.prod(shape) == 1:
        return as_values([product(data.flat)], shape)
    if op == "ConstantOfShape" and call.attribute("value") is not None:
        fill = values_of_constant(call.attribute("value").values)
        return None if fill is None else np.broadcast_to(fill.reshape(()), shape)
    return None


def read_shape(call: Call) -> Facts:
    """This is the rule for Shape and Size, which read no element of their input."""
    dims = call.input(0).dims
    if call.node.op == "Size":
        return Facts.of_values(as_values([product(dims)], []))
    dims = dims[call.attribute("start") : call.attribute("end")]
    return Facts.of_values(as_values(dims, [len(dims)]))


def evaluate(call: Call, results: list[Facts]) -> list[Facts] | None:
    """Add values to the `results` of a node's rule, if the values of all its inputs are known."""
    op = call.node.op
    operands = [facts.values for facts in call.given_inputs if facts.values is not None]
    if not operands or len(operands) < len(call.given_inputs):
        return None
    if any(size.number is None for facts in results for size in facts.dims):
        return None
    shapes = [as_integers(facts.dims) for facts in results]
    if any(math.prod(shape) > MOST_TRACKED_VALUES for shape in shapes):
        return None
    if op == "Split":
        axis = call.attribute("axis", 0)
        ends = np.cumsum([shape[axis] for shape in shapes])
        return [Facts.of_values(part) for part in np.split(operands[0], ends[:-1], axis)]
    values: Values | None
    if op == "Cast" and call.attribute("to") in (*WIDE_INTEGERS, TensorProto.BOOL):
        values = _elementwise(call, functools.partial(_cast, call.attribute("to")), operands)
    elif op in _ARITHMETIC and (op not in ("Max", "Min") or len(operands) == 2):
        values = _elementwise(call, _ARITHMETIC[op], operands)
    else:
        values = _rearrange(call, operands, shapes[0])
    return None if values is None else [Facts.of_values(values)]
