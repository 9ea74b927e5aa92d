"""A matrix product with its bias and ReLU, as one kernel."""

import numpy as np
import onnx_graphsurgeon as gs
import torch

from hotrow.graph_surgery.ir.nodes import (
    INTERACTION,
    PADDING_COLUMN,
    add_node,
    constant_value,
    only_consumer,
    producer,
)
from hotrow.serving.runtimes.lowering.step import Step, Values, Workspace, torch_dtype

LINEAR = "Linear"
# cuBLAS has its fast kernels only for rows whose length is a multiple of this.
_ALIGNMENT = 8


def _as_bias(tensor: gs.Tensor, size: int) -> np.ndarray | None:
    value = constant_value(tensor)
    is_bias = value is not None and value.shape in ((), (1,), (size,))
    return np.broadcast_to(value, size) if value is not None and is_bias else None


def _fuse(graph: gs.Graph, node: gs.Node) -> None:
    weight = constant_value(node.inputs[1])
    if weight is None or weight.ndim != 2 or weight.dtype != np.float32 or node.attrs.get("transA"):
        return
    weight = (weight.T if node.attrs.get("transB") else weight) * node.attrs.get("alpha", 1.0)
    x, output, size = node.inputs[0], node.outputs[0], weight.shape[1]
    bias = np.zeros(size, np.float32)
    if len(node.inputs) > 2 and not node.inputs[2].is_empty():
        if (given := _as_bias(node.inputs[2], size)) is None:
            return
        bias = given * node.attrs.get("beta", 1.0)
    if add := only_consumer(graph, output, "Add"):
        other = add.inputs[1] if add.inputs[0] is output else add.inputs[0]
        if (added := _as_bias(other, size)) is not None:
            bias, output = bias + added, add.outputs[0]
    if relu := only_consumer(graph, output, "Relu"):
        output = relu.outputs[0]

    padding = -len(weight) % _ALIGNMENT
    if (interaction := producer(x, INTERACTION)) and only_consumer(graph, x, node.op):
        # The interaction writes the padding itself, which saves a copy.
        interaction.attrs["columns"] = [*interaction.attrs["columns"], *[PADDING_COLUMN] * padding]
    weight = np.pad(weight, ((0, padding), (0, 0)))
    output.dtype = weight.dtype
    add_node(graph, LINEAR, [x], output, weight=weight, bias=bias, relu=relu is not None)


def fuse_linear_layers(graph: gs.Graph) -> None:
    for node in [node for node in graph.nodes if node.op in ("MatMul", "Gemm")]:
        if not isinstance(node.inputs[0], gs.Constant):
            _fuse(graph, node)
    graph.cleanup().toposort()


def linear_step(node: gs.Node, device: torch.device) -> Step:
    source, result = node.inputs[0].name, node.outputs[0].name
    dtype = torch_dtype(node.outputs[0].dtype)
    # Without the extra columns, a narrow last layer would add its bias in a kernel of its own.
    size = len(node.attrs["bias"])
    extra = (0, -size % _ALIGNMENT)
    bias = torch.tensor(np.pad(node.attrs["bias"], extra)).to(device, dtype)
    # Stored as [out, in], the layout that cuBLAS is fastest with.
    transposed = torch.tensor(np.pad(node.attrs["weight"].T, (extra, (0, 0))))
    weight = transposed.to(device, dtype).contiguous().T
    product = torch._addmm_activation if node.attrs["relu"] else torch.addmm

    def step(values: Values, workspace: Workspace) -> None:
        x = values[source]
        rows = x.reshape(-1, x.shape[-1])
        if rows.shape[1] != len(weight):
            if result not in workspace.kept:
                workspace.kept[result] = weight.new_zeros(len(rows), len(weight))
            padded = workspace.kept[result]
            padded[:, : rows.shape[1]] = rows
            rows = padded
        out = product(bias, rows.to(dtype), weight)
        values[result] = out[:, :size].reshape(*x.shape[:-1], size)

    return step
