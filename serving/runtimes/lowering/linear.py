"""Fuses a matrix product with the bias, batch normalisation and ReLU that follow it."""

from typing import Any

import numpy as np
import onnx_graphsurgeon as gs
from numpy.typing import NDArray

from hotrow.graph_surgery.ir.nodes import (
    INTERACTION,
    PADDING_COLUMN,
    add_node,
    constant_value,
    only_consumer,
    producer,
)

LINEAR = "Linear"
"""Our operator for the fused layer. Its inputs are x, a weight [out, in] and a bias."""
# In 16 bits, cuBLAS has its fast kernels only for rows whose length is a multiple of this.
_ALIGNMENT = 8


def _as_bias(tensor: gs.Tensor, size: int) -> NDArray[Any] | None:
    value = constant_value(tensor)
    if value is None or value.shape not in ((), (1,), (size,)):
        return None
    return np.broadcast_to(value, size)


def _affine_form(norm: gs.Node, size: int) -> tuple[NDArray[Any], NDArray[Any]] | None:
    """Return the factor and the shift that a BatchNormalization applies to each column."""
    statistics = [constant_value(tensor) for tensor in norm.inputs[1:]]
    known = [each.astype(float) for each in statistics if each is not None and each.size == size]
    if len(known) < len(statistics) or len(norm.outputs) > 1:
        return None
    scale, shift, mean, variance = known
    factor = scale / np.sqrt(variance + norm.attrs.get("epsilon", 1e-5))
    return factor, shift - mean * factor


def _fuse(graph: gs.Graph, node: gs.Node, pads: bool) -> None:
    weight = constant_value(node.inputs[1])
    if weight is None or weight.ndim != 2 or weight.dtype != np.float32 or node.attrs.get("transA"):
        return
    weight = (weight if node.attrs.get("transB") else weight.T) * node.attrs.get("alpha", 1.0)
    x, output, (size, depth) = node.inputs[0], node.outputs[0], weight.shape
    bias = np.zeros(size, np.float32)
    if len(node.inputs) > 2 and not node.inputs[2].is_empty():
        if (given := _as_bias(node.inputs[2], size)) is None:
            return
        bias = given * node.attrs.get("beta", 1.0)
    if add := only_consumer(graph, output, "Add"):
        other = add.inputs[1] if add.inputs[0] is output else add.inputs[0]
        if (added := _as_bias(other, size)) is not None:
            bias, output = bias + added, add.outputs[0]
    # The normalisation is along the second axis, which is the columns only for a matrix.
    is_matrix = node.op == "Gemm" or len(x.shape or ()) == 2
    norm = only_consumer(graph, output, "BatchNormalization")
    if is_matrix and norm and (affine := _affine_form(norm, size)):
        factor, shift = affine
        weight, bias, output = weight * factor[:, None], bias * factor + shift, norm.outputs[0]
    if relu := only_consumer(graph, output, "Relu"):
        output = relu.outputs[0]

    # A layer with one output is computed as a sum, which needs no alignment.
    more_rows, more_columns = (-n % _ALIGNMENT if pads and size > 1 else 0 for n in (size, depth))
    if (interaction := producer(x, INTERACTION)) and only_consumer(graph, x, node.op):
        # The interaction writes the padding itself, which saves a copy.
        padding = [PADDING_COLUMN] * more_columns
        interaction.attrs["columns"] = [*interaction.attrs["columns"], *padding]
        depth += more_columns
    weight = np.pad(weight, ((0, more_rows), (0, more_columns))).astype(np.float32, order="C")
    bias = np.pad(bias, (0, more_rows)).astype(np.float32)
    output.dtype = weight.dtype
    add_node(graph, LINEAR, [x, weight, bias], output, depth=depth, size=size, relu=bool(relu))


def fuse_linear_layers(graph: gs.Graph, *, pads: bool) -> None:
    """With `pads`, weights get rows and columns of zeros that align them for a GPU."""
    for node in [node for node in graph.nodes if node.op in ("MatMul", "Gemm")]:
        if not isinstance(node.inputs[0], gs.Constant):
            _fuse(graph, node, pads)
    graph.cleanup().toposort()


def narrow_linear_weights(graph: gs.Graph) -> None:
    """Give each fused layer's weight and bias the type that its output now has."""
    for node in graph.nodes:
        for constant in node.inputs[1:] if node.op == LINEAR else ():
            with np.errstate(over="ignore"):  # `hotrow verify` names what overflows.
                constant.values = constant.values.astype(node.outputs[0].dtype, copy=False)
