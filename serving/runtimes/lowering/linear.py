"""Fuses a matrix product with the bias, batch normalisation and ReLU that follow it."""

from typing import Any

import numpy as np
import onnx_graphsurgeon as gs
from numpy.typing import NDArray

from hotrow.graph_surgery.ir.nodes import (
    FLOAT32,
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


def _fuse(graph: gs.Graph, node: gs.Node) -> None:
    weight = constant_value(node.inputs[1])
    if weight is None or weight.ndim != 2 or weight.dtype != np.float32 or node.attrs.get("transA"):
        return
    weight = (weight if node.attrs.get("transB") else weight.T) * node.attrs.get("alpha", 1.0)
    x, output, size = node.inputs[0], node.outputs[0], len(weight)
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
    _add_layer(graph, x, weight, bias, output, has_relu=relu is not None)


def _add_layer(
    graph: gs.Graph,
    x: gs.Tensor,
    weight: NDArray[Any],
    bias: NDArray[Any],
    output: gs.Variable,
    *,
    has_relu: bool,
) -> None:
    output.dtype, (size, depth) = FLOAT32, weight.shape
    constants = [np.ascontiguousarray(each, FLOAT32) for each in (weight, bias)]
    add_node(graph, LINEAR, [x, *constants], output, depth=depth, size=size, relu=has_relu)


def _merge_siblings(graph: gs.Graph) -> None:
    """Layers that read one tensor, such as experts or attention's projections, become one."""
    groups: dict[object, list[gs.Node]] = {}
    for node in graph.nodes:
        if node.op == LINEAR and node.attrs["size"] > 1:
            key = (node.inputs[0].name, node.attrs["depth"], node.attrs["relu"])
            groups.setdefault(key, []).append(node)
    for first, *others in (group for group in groups.values() if len(group) > 1):
        layers = [first, *others]
        outputs = [layer.outputs[0] for layer in layers]
        weight, bias = (np.concatenate([n.inputs[i].values for n in layers]) for i in (1, 2))
        merged = gs.Variable(f"{outputs[0].name}/merged")
        _add_layer(graph, first.inputs[0], weight, bias, merged, has_relu=first.attrs["relu"])
        for layer in layers:
            layer.outputs.clear()
        attributes = {"axis": -1, "split": [layer.attrs["size"] for layer in layers]}
        graph.nodes.append(gs.Node("Split", None, attributes, [merged], outputs))


def _align(graph: gs.Graph, layer: gs.Node) -> None:
    x, weight, bias = layer.inputs
    more_rows, more_columns = (-size % _ALIGNMENT for size in weight.values.shape)
    if (interaction := producer(x, INTERACTION)) and only_consumer(graph, x, LINEAR):
        # The interaction writes the padding itself, which saves a copy.
        padding = [PADDING_COLUMN] * more_columns
        interaction.attrs["columns"] = [*interaction.attrs["columns"], *padding]
        layer.attrs["depth"] += more_columns
    weight.values = np.pad(weight.values, ((0, more_rows), (0, more_columns)))
    bias.values = np.pad(bias.values, (0, more_rows))


def fuse_linear_layers(graph: gs.Graph, *, aligns: bool) -> None:
    """With `aligns`, weights get the rows and columns of zeros that suit a GPU in 16 bits."""
    for node in [node for node in graph.nodes if node.op in ("MatMul", "Gemm")]:
        if not isinstance(node.inputs[0], gs.Constant):
            _fuse(graph, node)
    graph.cleanup()
    _merge_siblings(graph)
    graph.cleanup().toposort()
    for node in graph.nodes if aligns else ():
        if node.op == LINEAR and node.attrs["size"] > 1:
            _align(graph, node)


def narrow_linear_weights(graph: gs.Graph) -> None:
    """Give each fused layer's weight and bias the type that its output now has."""
    for node in graph.nodes:
        for constant in node.inputs[1:] if node.op == LINEAR else ():
            with np.errstate(over="ignore"):  # `hotrow verify` names what overflows.
                constant.values = constant.values.astype(node.outputs[0].dtype, copy=False)
