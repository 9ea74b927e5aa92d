"""Turns a graph into steps.

Values that follow from constants and shapes alone are static. They are computed on the host, where
operators can read them without waiting for the GPU. All others live on the device.
"""

from collections.abc import Sequence

import onnx
import onnx_graphsurgeon as gs
import torch
from torch import Tensor

from hotrow.common.errors import HotrowError
from hotrow.graph_surgery.ir.control_flow import CONTROL_FLOW, bodies_of, run_control_flow
from hotrow.graph_surgery.ir.interaction_nodes import expand_interactions
from hotrow.graph_surgery.ir.lookup_nodes import lookups_of
from hotrow.graph_surgery.ir.nodes import INTERACTION, LOOKUP, all_nodes, producer, scalar_value
from hotrow.graph_surgery.passes.precision import Precision, lower_precision
from hotrow.plugin.lookup.table import Table
from hotrow.serving.runtimes.lowering.linear import LINEAR, fuse_linear_layers, linear_step
from hotrow.serving.runtimes.lowering.lookups import interaction_step, lookup_step
from hotrow.serving.runtimes.lowering.operators import LIST_INPUTS, OPERATORS
from hotrow.serving.runtimes.lowering.shaping import SELECT
from hotrow.serving.runtimes.lowering.step import INDEX_FAULT, Step, Values, Workspace, to_tensor


def check_operators(graph: gs.Graph) -> None:
    known = {*OPERATORS, *CONTROL_FLOW, LOOKUP, INTERACTION} - {SELECT}
    if lacking := sorted({node.op for _, node in all_nodes(graph)} - known):
        raise HotrowError(f"the torch runtime has no operator {', '.join(lacking)}")
    for scope, node in all_nodes(graph, *OPERATORS):
        further = node.outputs[1:] if node.op not in ("Split", "TopK") else []
        if any(t.name and (t.outputs or t in scope.outputs) for t in further):
            raise HotrowError(f"the torch runtime has only the first output of {node.op}")
        if node.op == "Cast" and node.attrs["to"] == onnx.TensorProto.STRING:
            raise HotrowError("the torch runtime has no Cast to strings")


def _select_constant_indices(graph: gs.Graph) -> None:
    for _, node in all_nodes(graph, "Gather"):
        if (index := scalar_value(node.inputs[1])) is not None and not node.inputs[1].shape:
            node.op, node.attrs["index"], node.inputs = SELECT, index, node.inputs[:1]


def _led_by_the_batch(graph: gs.Graph) -> set[str]:
    """The tensors whose first axis is known to be that of the inputs."""
    batch = {t.shape[0] for t in graph.inputs if t.shape and isinstance(t.shape[0], str)} - {""}
    made = [tensor for node in graph.nodes for tensor in node.outputs]
    return {t.name for t in (*graph.inputs, *(t for t in made if t.shape and t.shape[0] in batch))}


def _before_widening(output: gs.Tensor) -> gs.Tensor:
    """FP16 scores are widened on the host, which saves a kernel."""
    cast = producer(output, "Cast")
    narrow = cast and str(cast.inputs[0].dtype) == "float16" and str(output.dtype) == "float32"
    return cast.inputs[0] if cast and narrow else output


class Program:
    def __init__(
        self, graph: gs.Graph, tables: Sequence[Table], device: torch.device, precision: Precision
    ) -> None:
        fuse_linear_layers(graph)
        if device.type != "cuda":
            expand_interactions(graph)
        lower_precision(graph, precision, self_casting=[LINEAR])
        _select_constant_indices(graph)
        self._outputs = {tensor.name: _before_widening(tensor).name for tensor in graph.outputs}
        graph.outputs = list(map(_before_widening, graph.outputs))
        graph.cleanup()

        self.can_be_captured = not any(table.config.is_tiered for table in tables)
        """False if a step waits for the GPU."""
        self._device, self._tables, self._opset = device, tables, graph.opset
        self._constants = {
            tensor.name: to_tensor(tensor.values)
            for _, node in all_nodes(graph)
            for tensor in node.inputs
            if isinstance(tensor, gs.Constant)
        }
        self._placed_constants: Values = {}
        self._static = set(self._constants)
        self._by_row = _led_by_the_batch(graph)
        self._fold_constants(graph)
        self._steps = self._lower(graph)

    def run(self, inputs: Values, workspace: Workspace) -> Values:
        workspace.index_faults.clear()
        values = self._all_values(inputs, workspace)
        outputs = {
            out: self._on_device(name, values, workspace) for out, name in self._outputs.items()
        }
        if workspace.index_faults:
            outputs[INDEX_FAULT] = torch.stack(workspace.index_faults).any().reshape(1)
        return outputs

    def trace(self, inputs: Values) -> Values:
        """Every tensor that a step makes."""
        values = self._all_values(inputs, Workspace())
        return {name: value for name, value in values.items() if name not in self._constants}

    def _all_values(self, inputs: Values, workspace: Workspace) -> Values:
        values = self._constants | inputs
        for step in self._steps:
            step(values, workspace)
        return values

    def _fold_constants(self, graph: gs.Graph) -> None:
        """What follows from constants alone is computed once, and is on the device once."""
        remaining = []
        for node in graph.nodes:
            if node.op in OPERATORS and all(
                t.name in self._constants for t in node.inputs if t.name
            ):
                self._operator_step(node)(self._constants, Workspace())
            else:
                remaining.append(node)
        graph.nodes = remaining

    def _lower(self, graph: gs.Graph) -> list[Step]:
        steps: list[Step] = []
        for node in graph.nodes:
            if node.op in CONTROL_FLOW:
                steps.append(self._control_flow_step(node))
            elif node.op in (LOOKUP, INTERACTION, LINEAR):
                steps.append(self._with_inputs_placed(node, self._native_step(node)))
            else:
                steps.append(self._operator_step(node))
        return steps

    def _native_step(self, node: gs.Node) -> Step:
        if node.op == LOOKUP:
            return lookup_step(lookups_of(node), self._tables, self._device, self._by_row)
        if node.op == INTERACTION:
            return interaction_step(node, self._tables, self._device, self._by_row)
        return linear_step(node, self._device)

    def _on_device(self, name: str, values: Values, workspace: Workspace) -> Tensor:
        if name not in self._static:
            return values[name]
        store = self._placed_constants if name in self._constants else workspace.kept
        if name not in store:
            store[name] = values[name].to(self._device).contiguous()
        return store[name]

    def _with_inputs_placed(self, node: gs.Node, inner: Step) -> Step:
        names = [tensor.name for tensor in node.inputs if tensor.name in self._static]

        def step(values: Values, workspace: Workspace) -> None:
            on_host = {name: values[name] for name in names}
            values |= {name: self._on_device(name, values, workspace) for name in names}
            inner(values, workspace)
            values |= on_host

        return step if names else inner

    def _control_flow_step(self, node: gs.Node) -> Step:
        bodies = {name: (body, self._lower(body)) for name, body in bodies_of(node).items()}
        # Exporters write such an If around a squeeze, to test whether an axis has size 1.
        is_decided = node.op == "If" and node.inputs[0].name in self._static
        self.can_be_captured &= is_decided
        results = [tensor.name for body, _ in bodies.values() for tensor in body.outputs]
        if is_static := is_decided and self._static.issuperset(results):
            self._static.update(tensor.name for tensor in node.outputs)

        def step(values: Values, workspace: Workspace) -> None:
            def run_body(name: str, arguments: Sequence[Tensor]) -> list[Tensor]:
                body, steps = bodies[name]
                # Shapes may differ from one iteration to the next, so nothing is kept.
                own = workspace if is_decided else Workspace(index_faults=workspace.index_faults)
                given = zip(body.inputs, arguments, strict=True)
                scope = values | {tensor.name: value.to(self._device) for tensor, value in given}
                for inner in steps:
                    inner(scope, own)
                if is_static:
                    return [scope[tensor.name] for tensor in body.outputs]
                return [self._on_device(tensor.name, scope, own) for tensor in body.outputs]

            inputs = [values.get(tensor.name) for tensor in node.inputs]
            outputs = run_control_flow(node, inputs, run_body, torch)
            for tensor, value in zip(node.outputs, outputs, strict=True):
                values[tensor.name] = value if is_static else value.to(self._device)

        return step

    def _operator_step(self, node: gs.Node) -> Step:
        operator, lists = OPERATORS[node.op], LIST_INPUTS.get(node.op, ())
        attributes = {**node.attrs, "opset": self._opset, "output_count": len(node.outputs)}
        inputs, outputs = [t.name for t in node.inputs], [t.name for t in node.outputs]
        dynamic = [i for i, name in enumerate(inputs) if name and name not in self._static]
        is_static = node.op in ("Shape", "Size") or not dynamic
        if is_static:
            self._static.update(outputs)
        elif node.op == "Range" or any(position in lists for position in dynamic):
            self.can_be_captured = False

        def argument(position: int, values: Values, workspace: Workspace) -> object:
            if not (name := inputs[position]):
                return None
            if position in lists:
                return values[name].reshape(-1).tolist()
            return values[name] if is_static else self._on_device(name, values, workspace)

        def step(values: Values, workspace: Workspace) -> None:
            found = operator(
                attributes | {"workspace": workspace},
                *(argument(i, values, workspace) for i in range(len(inputs))),
            )
            for name, value in zip(
                outputs, [found] if isinstance(found, Tensor) else found, strict=False
            ):
                values[name] = value if is_static else value.to(self._device)

        return step
