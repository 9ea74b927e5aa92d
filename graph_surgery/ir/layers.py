"""Recognises the matrix products that multiply a tensor by constant weights."""

from dataclasses import dataclass
from typing import Any

import onnx_graphsurgeon as gs
from numpy.typing import NDArray

from hotrow.graph_surgery.ir.nodes import FLOAT8, FLOAT32, constant_value, producer, scalar_value


@dataclass(frozen=True)
class Layer:
    node: gs.Node
    x: gs.Tensor
    weight: NDArray[Any]
    """Its shape is [out, in], and its type FP32 or FP8."""
    scale: float
    """The product is multiplied by this."""
    weight_position: int
    """If the weight comes first, x is a stack of column vectors, as in many cross networks."""


def fp8_source(tensor: gs.Tensor) -> tuple[gs.Tensor, float] | None:
    """If `tensor` is an FP8 tensor multiplied by one constant scale, return those two."""
    node = producer(tensor, "DequantizeLinear")
    if node is None or not is_fp8_conversion(node):
        return None
    return node.inputs[0], float(scalar_value(node.inputs[1]))


def is_fp8_conversion(node: gs.Node) -> bool:
    """Tell whether the node converts to or from FP8 with one positive constant scale."""
    if node.op not in ("QuantizeLinear", "DequantizeLinear") or len(node.inputs) < 3:
        return False
    zero, scale = constant_value(node.inputs[2]), scalar_value(node.inputs[1])
    return zero is not None and zero.dtype == FLOAT8 and scale is not None and scale > 0


def layer_of(node: gs.Node) -> Layer | None:
    if node.op not in ("MatMul", "Gemm") or node.attrs.get("transA"):
        return None
    shape = list(node.inputs[1].shape or ())
    has_columns = node.op == "MatMul" and len(shape) > 2 and shape[-1] == 1
    position = 0 if has_columns else 1
    x, given = node.inputs[1 - position], node.inputs[position]
    source, scale = fp8_source(given) or (given, 1.0)
    weight = constant_value(source)
    if weight is None or weight.ndim != 2 or isinstance(x, gs.Constant):
        return None
    if weight.dtype != FLOAT32 and not (weight.dtype == FLOAT8 and fp8_source(x)):
        return None
    weight = weight if has_columns or node.attrs.get("transB") else weight.T
    return Layer(node, x, weight, scale * node.attrs.get("alpha", 1.0), position)
