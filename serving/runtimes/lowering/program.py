"""Turns a graph into steps.

Values that follow from constants and shapes alone are static. They are computed on the host, where
operators can read them without waiting for the GPU. All others live on the target device.
"""

from collections.abc import Sequence

import onnx_graphsurgeon as gs
import torch
from torch import Tensor

from hotrow.common.errors import HotrowError
from hotrow.graph_surgery.interaction import expand_interactions
from hotrow.graph_surgery.nodes import INTERACTION, LOOKUP
from hotrow.plugin.table import Table
from hotrow.serving.runtimes.lowering.linear import LINEAR, fuse_linear_layers, linear_step
from hotrow.serving.runtimes.lowering.lookups import interaction_step, lookup_step
from hotrow.serving.runtimes.lowering.operators import LIST_INPUTS, OPERATORS
from hotrow.serving.runtimes.lowering.step import Step, Target, Values, Workspace


def check_operators(graph: gs.Graph) -> None:
    if lacking := sorted({node.op for node in graph.nodes} - {*OPERATORS, LOOKUP, INTERACTION}):
        raise HotrowError(f"the torch runtime has no operator {', '.join(lacking)}")


class Program:
    def __init__(self, graph: gs.Graph, tables: Sequence[Table], target: Target) -> None:
        fuse_linear_layers(graph)
        if not target.is_gpu:
            expand_interactions(graph)
        self._target, self._opset = target, graph.opset
        self._outputs = [tensor.name for tensor in graph.outputs]
        self._constants = {
            name: torch.tensor(tensor.values)
            for name, tensor in graph.tensors().items()
            if isinstance(tensor, gs.Constant)
        }
        self._placed_constants: Values = {}
        self._static = set(self._constants)
        self._steps: list[Step] = []

        ready = {tensor.name for tensor in graph.inputs}
        for node in graph.nodes:
            if node.outputs[0].name in ready:
                continue
            group = [node]
            if node.op in (LOOKUP, INTERACTION, LINEAR):
                self._steps += [
                    self._move_step(t.name) for t in node.inputs if t.name in self._static
                ]
            if node.op == LOOKUP:
                group += [
                    other
                    for other in graph.nodes
                    if other.op == LOOKUP
                    and other is not node
                    and other.inputs[0].name in ready - self._static
                    and other.outputs[0].name not in ready
                ]
                self._steps.append(lookup_step(group, tables, target))
            elif node.op == INTERACTION:
                self._steps.append(interaction_step(node, tables, target))
            elif node.op == LINEAR:
                self._steps.append(linear_step(node, target))
            else:
                self._steps.append(self._operator_step(node))
            ready.update(tensor.name for member in group for tensor in member.outputs)

    def run(self, inputs: Values, workspace: Workspace) -> Values:
        values = self._constants | inputs
        for step in self._steps:
            step(values, workspace)
        return {name: self._on_device(name, values, workspace) for name in self._outputs}

    def _on_device(self, name: str, values: Values, workspace: Workspace) -> Tensor:
        value = values[name]
        if name not in self._static:
            return value
        store = self._placed_constants if name in self._constants else workspace.kept
        if name not in store:
            # Scalars keep their range; they do not widen the tensors that they meet.
            narrows = value.dtype == torch.float32 and value.ndim > 0
            store[name] = value.to(self._target.device, self._target.dtype if narrows else None)
        return store[name]

    def _move_step(self, name: str) -> Step:
        def step(values: Values, workspace: Workspace) -> None:
            values[name] = self._on_device(name, values, workspace)

        return step

    def _operator_step(self, node: gs.Node) -> Step:
        operator, lists = OPERATORS[node.op], LIST_INPUTS.get(node.op, ())
        attributes = {**node.attrs, "opset": self._opset, "output_count": len(node.outputs)}
        inputs, outputs = [t.name for t in node.inputs], [t.name for t in node.outputs]
        for position, name in enumerate(inputs):
            if name and position in lists and name not in self._static:
                raise HotrowError(
                    f"the torch runtime cannot run {node.op} node {node.name!r}, "
                    f"as its shape comes from the values in {name}"
                )
        is_static = node.op == "Shape" or all(name in self._static for name in inputs if name)
        if is_static:
            self._static.update(outputs)

        def argument(position: int, values: Values, workspace: Workspace) -> object:
            if not (name := inputs[position]):
                return None
            if position in lists:
                return values[name].reshape(-1).tolist()
            return values[name] if is_static else self._on_device(name, values, workspace)

        def step(values: Values, workspace: Workspace) -> None:
            results = operator(
                attributes, *(argument(i, values, workspace) for i in range(len(inputs)))
            )
            values.update(
                zip(outputs, [results] if isinstance(results, Tensor) else results, strict=False)
            )

        return step
