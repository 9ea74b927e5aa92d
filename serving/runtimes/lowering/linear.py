"""Fuses a matrix product with the bias, batch normalisation and ReLU that follow it."""

from typing import Any

import numpy as np
import onnx_graphsurgeon as gs
from numpy.typing import NDArray

from hotrow.graph_surgery.ir.layers import Layer, layer_of
from hotrow.graph_surgery.ir.nodes import (
    FLOAT8,
    FLOAT32,
    INTERACTION,
    PADDING_COLUMN,
    add_node,
    constant_value,
    only_consumer,
    producer,
)

LINEAR = "Linear"
"""Our operator for the fused layer. Its inputs are x, a weight [out, in] and a bias.

An FP8 weight also has a scale for each row, until products.py replaces the node.
"""
# In 16 bits, cuBLAS has its fast kernels only for rows whose length is a multiple of this.
_ALIGNMENT = 8


def _as_bias(tensor: gs.Tensor, size: int, *, has_columns: bool) -> NDArray[Any] | None:
    value = constant_value(tensor)
    if value is None or value.shape not in ((), (1,), (size, 1) if has_columns else (size,)):
        return None
    return np.broadcast_to(value.reshape(-1), size)


def _affine_form(norm: gs.Node, size: int) -> tuple[NDArray[Any], NDArray[Any]] | None:
    """Return the factor and the shift that a BatchNormalization applies to each column."""
    statistics = [constant_value(tensor) for tensor in norm.inputs[1:]]
    known = [each.astype(float) for each in statistics if each is not None and each.size == size]
    if len(known) < len(statistics) or len(norm.outputs) > 1:
        return None
    scale, shift, mean, variance = known
    factor = scale / np.sqrt(variance + norm.attrs.get("epsilon", 1e-5))
    return factor, shift - mean * factor


def _fuse(graph: gs.Graph, layer: Layer) -> None:
    node, size, has_columns = layer.node, len(layer.weight), layer.weight_position == 0
    output, bias, scales = node.outputs[0], np.zeros(size), np.full(size, layer.scale)
    if len(node.inputs) > 2 and not node.inputs[2].is_empty():
        if (given := _as_bias(node.inputs[2], size, has_columns=False)) is None:
            return
        bias = given * node.attrs.get("beta", 1.0)
    if add := only_consumer(graph, output, "Add"):
        other = add.inputs[1] if add.inputs[0] is output else add.inputs[0]
        if (added := _as_bias(other, size, has_columns=has_columns)) is not None:
            bias, output = bias + added, add.outputs[0]
    # The normalisation is along the second axis, which is the columns only for a matrix.
    is_matrix = node.op == "Gemm" or len(layer.x.shape or ()) == 2
    norm = only_consumer(graph, output, "BatchNormalization")
    if is_matrix and norm and (affine := _affine_form(norm, size)):
        factor, shift = affine
        scales, bias, output = scales * factor, bias * factor + shift, norm.outputs[0]
    if relu := only_consumer(graph, output, "Relu"):
        output = relu.outputs[0]
    if layer.weight.dtype == FLOAT8:
        constants = [layer.weight, bias, scales]
    else:
        constants = [layer.weight * scales[:, None].astype(FLOAT32), bias]
    _add_layer(graph, layer.x, constants, output, relu=relu is not None, has_columns=has_columns)


def _add_layer(
    graph: gs.Graph,
    x: gs.Tensor,
    constants: list[NDArray[Any]],
    output: gs.Variable,
    **attributes: Any,
) -> None:
    output.dtype, (size, depth) = FLOAT32, constants[0].shape
    arrays = [np.ascontiguousarray(c, FLOAT8 if c.dtype == FLOAT8 else FLOAT32) for c in constants]
    add_node(graph, LINEAR, [x, *arrays], output, **attributes | {"depth": depth, "size": size})


def _merge_siblings(graph: gs.Graph) -> None:
    """Layers that read one tensor, such as experts or attention's projections, become one."""
    groups: dict[object, list[gs.Node]] = {}
    for node in graph.nodes:
        if node.op == LINEAR and node.attrs["size"] > 1 and not node.attrs["has_columns"]:
            key = (node.inputs[0].name, node.attrs["depth"], node.attrs["relu"], len(node.inputs))
            groups.setdefault(key, []).append(node)
    for first, *others in (group for group in groups.values() if len(group) > 1):
        layers = [first, *others]
        outputs = [layer.outputs[0] for layer in layers]
        alike = zip(*(layer.inputs[1:] for layer in layers), strict=True)
        constants = [np.concatenate([each.values for each in tensors]) for tensors in alike]
        merged = gs.Variable(f"{outputs[0].name}/merged")
        _add_layer(graph, first.inputs[0], constants, merged, **first.attrs)
        for layer in layers:
            layer.outputs.clear()
        attributes = {"axis": -1, "split": [layer.attrs["size"] for layer in layers]}
        graph.nodes.append(gs.Node("Split", None, attributes, [merged], outputs))


def _align(graph: gs.Graph, layer: gs.Node) -> None:
    x, weight, *vectors = layer.inputs
    multiple = 2 * _ALIGNMENT if weight.dtype == FLOAT8 else _ALIGNMENT
    more_rows, more_columns = (-size % multiple for size in weight.values.shape)
    if (interaction := producer(x, INTERACTION)) and only_consumer(graph, x, LINEAR):
        # The interaction writes the padding itself, which saves a copy.
        padding = [PADDING_COLUMN] * more_columns
        interaction.attrs["columns"] = [*interaction.attrs["columns"], *padding]
        layer.attrs["depth"] += more_columns
    weight.values = np.pad(weight.values, ((0, more_rows), (0, more_columns)))
    for vector in vectors:
        vector.values = np.pad(vector.values, (0, more_rows))


def fuse_linear_layers(graph: gs.Graph, *, aligns: bool) -> None:
    """With `aligns`, weights get the rows and columns of zeros that suit a GPU in 16 bits."""
    for layer in [*filter(None, map(layer_of, graph.nodes))]:
        _fuse(graph, layer)
    graph.cleanup()
    _merge_siblings(graph)
    graph.cleanup().toposort()
    for node in graph.nodes if aligns else ():
        if node.op == LINEAR and (node.attrs["size"] > 1 or node.inputs[1].dtype == FLOAT8):
            _align(graph, node)


def narrow_linear_weights(graph: gs.Graph) -> None:
    """Give each layer's weight and bias the type that its output now has, unless it is in FP8."""
    for node in graph.nodes:
        for constant in node.inputs[1:] if node.op == LINEAR and len(node.inputs) == 3 else ():
            with np.errstate(over="ignore"):  # `hotrow verify` names what overflows.
                constant.values = constant.values.astype(node.outputs[0].dtype, copy=False)
