"""Appends nodes whose outputs need no names of their own, for passes that add many of them."""

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from hotrow.graph_surgery.ir.nodes import INT64, add_node, onnx_type


def integers(*values: int) -> Any:
    return np.array(values, INT64)


class Builder:
    """The graph must be sorted again once a pass has finished with it."""

    def __init__(self, graph: gs.Graph, prefix: str) -> None:
        """No tensor of the graph may have a name that starts with `prefix`."""
        self.graph, self._prefix, self._numbers = graph, prefix, itertools.count()

    def variable(self, dtype: Any) -> gs.Variable:
        return gs.Variable(f"{self._prefix}/{next(self._numbers)}", dtype)

    def constant(self, values: Any) -> gs.Constant:
        return gs.Constant(self.variable(None).name, np.asarray(values, order="C"))

    def add(self, op: str, *inputs: Any, dtype: Any = None, **attributes: Any) -> gs.Variable:
        """The output has the type of the first input, unless `dtype` gives another."""
        output = self.variable(inputs[0].dtype if dtype is None else dtype)
        tensors = [each if isinstance(each, gs.Tensor) else self.constant(each) for each in inputs]
        return add_node(self.graph, op, tensors, output, **attributes)

    def cast(self, tensor: gs.Tensor, dtype: Any) -> gs.Variable:
        return self.add("Cast", tensor, dtype=dtype, to=onnx_type(dtype))

    def with_axes(self, op: str, tensor: gs.Tensor, axes: Iterable[int], **more: Any) -> gs.Tensor:
        """Add a Squeeze, an Unsqueeze or a ReduceSum, whose axes became an input in opset 13."""
        if not (listed := list(axes)):
            return tensor
        if self.graph.opset >= 13:
            return self.add(op, tensor, integers(*listed), **more)
        return self.add(op, tensor, axes=listed, **more)

    def sizes(self, tensor: gs.Tensor, axes: Iterable[int]) -> gs.Variable:
        """Return a vector of the sizes of these axes."""
        return self.add("Gather", self.add("Shape", tensor, dtype=INT64), integers(*axes))

    def vector(self, *parts: int | gs.Tensor) -> gs.Tensor:
        """Join numbers and vectors of sizes into one vector."""
        if all(isinstance(part, int) for part in parts):
            return self.constant(integers(*parts))
        vectors = [integers(part) if isinstance(part, int) else part for part in parts]
        return self.add("Concat", *vectors, dtype=INT64, axis=0)

    def reshape(self, tensor: gs.Tensor, *shape: int | gs.Tensor) -> gs.Variable:
        return self.add("Reshape", tensor, self.vector(*shape))

    def redefine(self, tensor: gs.Variable, value: gs.Tensor) -> None:
        """Make `tensor` hold `value`, for all who read it. Its old producer loses that output."""
        for node in list(tensor.inputs):
            node.outputs = [self.variable(t.dtype) if t is tensor else t for t in node.outputs]
        add_node(self.graph, "Identity", [value], tensor)


def remove_identities(graph: gs.Graph) -> None:
    """Let the readers of each Identity read its input, so that other passes see their patterns."""
    for node in graph.nodes:
        if node.op == "Identity" and isinstance(source := node.inputs[0], gs.Variable):
            copy = node.outputs[0]
            source.dtype = copy.dtype if source.dtype is None else source.dtype
            source.shape = copy.shape if source.shape is None else source.shape
            for reader in list(copy.outputs):
                if any(reader is own for own in graph.nodes):
                    reader.inputs = [source if t is copy else t for t in reader.inputs]
    graph.cleanup().toposort()
