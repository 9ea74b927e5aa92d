"""What a graph does to ids on their way to a table."""

import numpy as np
import onnx_graphsurgeon as gs

from hotrow.graph_surgery.ir.nodes import producer, reads, scalar_value, skip

_EXACT_INTEGERS = {"float32": 2**24, "float16": 2**11, "bfloat16": 2**8}


def _operands(tensor: gs.Tensor, op: str) -> list[tuple[gs.Tensor, gs.Tensor]]:
    """Of a commutative operator, in both orders."""
    node = producer(tensor, op)
    return [(node.inputs[0], node.inputs[1]), (node.inputs[1], node.inputs[0])] if node else []


def _as_choice(tensor: gs.Tensor) -> tuple[gs.Tensor, gs.Tensor, gs.Tensor] | None:
    """Where(c, a, b), which tf2onnx spells c * a + Not(c) * b."""
    if where := producer(tensor, "Where"):
        return where.inputs[0], where.inputs[1], where.inputs[2]
    for left, right in _operands(tensor, "Add"):
        for flag, chosen in _operands(left, "Mul"):
            for opposite, otherwise in _operands(right, "Mul"):
                negation = producer(skip(opposite, "Cast"), "Not")
                if negation and negation.inputs[0] is skip(flag, "Cast"):
                    return negation.inputs[0], chosen, otherwise
    return None


def before_wrapping(indices: gs.Tensor, rows: int) -> gs.Tensor:
    """Keras writes out `k + rows if k < 0 else k`, in nine nodes, where Gather does it anyway."""
    if choice := _as_choice(indices):
        condition, wrapped, keys = choice
        less = producer(condition, "Less")
        if (
            less
            and scalar_value(less.inputs[1]) == 0
            and any(tested is keys for tested in _cast_source(less.inputs[0]))
            and any(k is keys and scalar_value(n) == rows for k, n in _operands(wrapped, "Add"))
        ):
            return keys
    return indices


def _cast_source(tensor: gs.Tensor) -> list[gs.Tensor]:
    return [tensor, *(cast.inputs if (cast := producer(tensor, "Cast")) else [])]


def before_widening(keys: gs.Tensor) -> gs.Tensor:
    """A lookup takes int32 as it is."""
    cast = producer(keys, "Cast")
    widens = cast and cast.inputs[0].dtype == np.int32 and keys.dtype == np.int64
    return cast.inputs[0] if cast and widens else keys


def float_limit(keys: gs.Tensor) -> tuple[str, int] | None:
    """If the ids pass through a float type: its name, and the last integer that it keeps apart."""
    waiting, seen = [keys], set()
    while waiting:
        tensor = waiting.pop()
        if tensor.name in seen or isinstance(tensor, gs.Constant) or tensor.dtype == np.bool_:
            continue
        seen.add(tensor.name)
        if (name := str(tensor.dtype)) in _EXACT_INTEGERS:
            return name, _EXACT_INTEGERS[name]
        # These make integers that are positions or sizes, and never were floats.
        if tensor.inputs and not producer(tensor, "ArgMax", "ArgMin", "TopK", "Shape", "NonZero"):
            waiting += reads(tensor.inputs[0])
    return None
