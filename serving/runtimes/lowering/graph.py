"""Prepares a bundle's graph for PyTorch, and separates its weights from its structure."""

import hashlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import torch
from torch import Tensor

from hotrow.bundle.signature import Signature
from hotrow.common.errors import HotrowError
from hotrow.graph_surgery.analysis.axes.facts import Content
from hotrow.graph_surgery.analysis.axes.propagate import AxisAnalysis
from hotrow.graph_surgery.analysis.axes.sizes import ONE
from hotrow.graph_surgery.ir.control_flow import CONTROL_FLOW
from hotrow.graph_surgery.ir.interaction_nodes import expand_interactions
from hotrow.graph_surgery.ir.lookup_nodes import lookups_of
from hotrow.graph_surgery.ir.nodes import (
    INTERACTION,
    LOOKUP,
    all_nodes,
    constant_value,
    constants_of,
    reads,
    scalar_value,
    upstream,
)
from hotrow.graph_surgery.ir.protos import import_graph, read_self_contained_model
from hotrow.graph_surgery.passes.batching.plan import BatchPlan, plan_batches
from hotrow.graph_surgery.passes.fp8 import quantise_layers
from hotrow.graph_surgery.passes.precision import Precision, lower_precision
from hotrow.serving.runtimes.lowering.attention import ATTENTION, fuse_attention
from hotrow.serving.runtimes.lowering.linear import (
    LINEAR,
    fuse_linear_layers,
    narrow_linear_weights,
)
from hotrow.serving.runtimes.lowering.operators import LIST_INPUTS, OPERATORS, WITH_ALL_OUTPUTS
from hotrow.serving.runtimes.lowering.products import fuse_products
from hotrow.serving.runtimes.lowering.sequences import SEQUENCES
from hotrow.serving.runtimes.lowering.shaping import SELECT
from hotrow.serving.runtimes.lowering.static_values import SIZE_RULES, Static
from hotrow.serving.runtimes.lowering.tensors import Faults, to_tensor
from hotrow.serving.runtimes.program import group_size


def _check_operators(graph: gs.Graph) -> None:
    known = {*OPERATORS, *SIZE_RULES, *CONTROL_FLOW, LOOKUP, INTERACTION} - {SELECT}
    if lacking := sorted({node.op for _, node in all_nodes(graph)} - known):
        raise HotrowError(f"the torch runtime has no operator {', '.join(lacking)}")
    for scope, node in all_nodes(graph, *OPERATORS):
        further = node.outputs[1:] if node.op not in WITH_ALL_OUTPUTS else []
        if any(t.name and (t.outputs or t in scope.outputs) for t in further):
            raise HotrowError(f"the torch runtime has only the first output of {node.op}")
        if node.op == "Cast" and node.attrs["to"] == onnx.TensorProto.STRING:
            raise HotrowError("the torch runtime has no Cast to strings")


def _keys_grouped_by_row(graph: gs.Graph) -> set[str]:
    """Name the tensors of keys that hold all the keys of one row before those of the next."""
    analysis = AxisAnalysis(graph, [tensor.name for tensor in graph.inputs])
    keys = [node.inputs[0] for node in graph.nodes if node.op == INTERACTION]
    keys += [each.keys for node in graph.nodes if node.op == LOOKUP for each in lookups_of(node)]
    names = set()
    for tensor in keys:
        facts = analysis[tensor]
        rows = facts.rows if facts.content is Content.PER_ROW else None
        if rows is not None and rows.index == 0 and rows.outer == ONE:
            names.add(tensor.name)
    return names


def _specialise_batch_index(graph: gs.Graph, plan: BatchPlan, size: int) -> None:
    """The executor's groups all have one size, and its index is always in range."""
    if not plan.is_stacked:
        return
    *inputs, index = graph.inputs
    for tensor in inputs:
        if not plan.is_per_request(tensor.name):
            tensor.shape[1 + plan.candidate_axis] = size
    for node in index.outputs:
        if node.op == "Gather":
            node.attrs["is_in_range"] = True


def _specialise_constant_operands(graph: gs.Graph) -> None:
    """Tell the operators what they would otherwise have to check or compute for each request."""
    for _, node in all_nodes(graph, "Gather", "Pow", "Div", "Mod"):
        if (operand := constant_value(node.inputs[1])) is None:
            continue
        if node.op == "Gather":
            node.op, node.attrs["indices"], node.inputs = SELECT, operand, node.inputs[:1]
        elif node.op == "Pow" and operand.ndim == 0:
            node.attrs["exponent"] = scalar_value(node.inputs[1])
        elif node.op != "Pow" and operand.dtype.kind in "iu":
            node.attrs["has_positive_divisor"] = bool((operand > 0).all())


def _sources_of_shapes(graph: gs.Graph) -> set[str]:
    """Name the tensors whose values decide a shape, an axis or a branch."""
    pending = []
    for _, node in all_nodes(graph):
        positions = (0,) if node.op == "If" else LIST_INPUTS.get(node.op, ())
        pending += [node.inputs[i] for i in positions if i < len(node.inputs)]
    names = set()
    while pending:
        tensor = pending.pop()
        if tensor.name not in names:
            names.add(tensor.name)
            for node in tensor.inputs:
                if node.op not in SIZE_RULES:
                    pending += reads(node)
                    pending += [output for body in node.subgraphs() for output in body.outputs]
    return names


class LoweredGraph:
    """Compiled code depends on `graph` and `static_constants`, and takes `weights` as arguments."""

    def __init__(
        self,
        path: Path,
        precision: Precision,
        on_gpu: bool,
        signature: Signature | None,
        fp8_ranges: Mapping[str, float] | None = None,
    ) -> None:
        """With a `signature`, the graph is rewritten to take the executor's batches."""
        self._fp8_ranges = fp8_ranges
        self.path, self.precision, self.on_gpu, self._signature = path, precision, on_gpu, signature
        graph, self.plan = import_graph(read_self_contained_model(path)), BatchPlan("whole")
        _check_operators(graph)
        if signature is not None:
            graph, self.plan = plan_batches(graph, signature)
        self.graph = graph
        skips_padding = on_gpu and self.plan.layout == "rows" and not self.plan.jagged
        self.keys_by_row = _keys_grouped_by_row(graph) if skips_padding else set()
        _specialise_batch_index(graph, self.plan, group_size(on_gpu))
        if fp8_ranges:
            quantise_layers(graph, fp8_ranges)
        if precision != "fp32":  # The fused kernels gain little without a GPU's 16-bit units.
            fuse_attention(graph, self._scalar_of)
        fuse_linear_layers(graph, aligns=on_gpu and precision != "fp32")
        if not on_gpu:
            expand_interactions(graph)
        lower_precision(graph, precision, self_casting=[LINEAR, ATTENTION])
        narrow_linear_weights(graph)
        fuse_products(graph)
        _specialise_constant_operands(graph)
        graph.cleanup()

        constants = self._fold_constants()
        static = _sources_of_shapes(graph)
        self.static_constants = {
            name: Static.of(value.numpy(), value.numpy().dtype)
            for name, value in constants.items()
            if name in static and value.dtype != torch.bfloat16
        }
        self.weights = {
            name: value.contiguous()
            for name, value in constants.items()
            if name not in self.static_constants
        }
        self.lookup_nodes = [node for _, node in all_nodes(graph, LOOKUP)]
        self.interaction_nodes = [node for _, node in all_nodes(graph, INTERACTION)]

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process reads the file again, since a graph is too deep for pickle."""
        settings = self.precision, self.on_gpu, self._signature, self._fp8_ranges
        return LoweredGraph, (self.path, *settings)

    def _fold_constants(self) -> dict[str, Tensor]:
        """Compute once what follows from constants alone. Returns the constants that are read."""
        values = {tensor.name: to_tensor(tensor.values) for tensor in constants_of(self.graph)}
        remaining = []
        for node in self.graph.nodes:
            results = self._evaluate_constant(node, values)
            if results is None:
                remaining.append(node)
                continue
            node.inputs.clear()
            for tensor, result in zip(node.outputs, results, strict=False):
                values[tensor.name] = result
        self.graph.nodes = remaining
        read = [tensor for node in remaining for tensor in reads(node)] + self.graph.outputs
        return {tensor.name: values[tensor.name] for tensor in read if tensor.name in values}

    def _scalar_of(self, tensor: gs.Tensor) -> float | None:
        nodes = upstream([tensor])
        read = [tensor, *(each for node in nodes for each in node.inputs)]
        if any(each.name and not each.inputs and constant_value(each) is None for each in read):
            return None
        values = {t.name: to_tensor(t.values) for t in read if isinstance(t, gs.Constant)}
        for node in nodes:
            results = self._evaluate_constant(node, values) or []
            values.update(zip((each.name for each in node.outputs), results, strict=False))
        value = values.get(tensor.name)
        return float(value) if value is not None and value.numel() == 1 and value.ndim < 2 else None

    def _evaluate_constant(self, node: gs.Node, values: dict[str, Tensor]) -> list[Tensor] | None:
        if node.op not in OPERATORS or not all(t.name in values for t in node.inputs if t.name):
            return None
        if node.op in SEQUENCES:  # A weight must be a tensor.
            return None
        arguments: list[Any] = [values.get(tensor.name) for tensor in node.inputs]
        for position in LIST_INPUTS.get(node.op, ()):
            if position < len(arguments) and arguments[position] is not None:
                arguments[position] = arguments[position].reshape(-1).tolist()
        faults = Faults()
        first = values.get(node.inputs[0].name)
        context = self.attributes_of(node, faults, torch.device("cpu"), first)
        try:
            found = OPERATORS[node.op](context, *arguments)
        except (RuntimeError, IndexError, ValueError):
            return None  # The node stays in the graph, and fails each request with its cause.
        if any(faults.flags.values()):
            return None
        return [found] if isinstance(found, Tensor) else list(found)

    def attributes_of(
        self, node: gs.Node, faults: Faults, device: torch.device, first_input: Any
    ) -> dict[str, Any]:
        """The node's attributes, with what else an operator may need to know."""
        return {
            **node.attrs,
            "opset": self.graph.opset,
            "output_count": len(node.outputs),
            "faults": faults,
            "device": device,
            "input_dtype": getattr(first_input, "dtype", None),
        }

    def fingerprint(self) -> str:
        """A digest of all that compiled code depends on. Names and weights are no part of it."""
        digest = hashlib.sha256(repr((self.graph.opset, self.plan.layout)).encode())
        for part in self._describe(self.graph, {}):
            digest.update(repr(part).encode())
        return digest.hexdigest()

    def _describe(self, graph: gs.Graph, numbers: dict[str, int]) -> Iterator[object]:
        def identify(tensor: gs.Tensor) -> object:
            number = numbers.setdefault(tensor.name, len(numbers))
            if tensor.name in self.weights:
                return number, self.weights[tensor.name].dtype, self.weights[tensor.name].shape
            if value := self.static_constants.get(tensor.name):
                return value.dtype, value.elements.tolist()
            return number if tensor.name else None

        for tensor in graph.inputs:
            sizes = [size if isinstance(size, int) else None for size in tensor.shape or ()]
            yield identify(tensor), str(tensor.dtype), sizes
        for node in graph.nodes:
            yield node.op, [identify(t) for t in node.inputs], [identify(t) for t in node.outputs]
            for name, value in sorted(node.attrs.items()):
                if isinstance(value, gs.Graph):
                    yield name, list(self._describe(value, numbers))
                elif name not in _EXECUTOR_ATTRIBUTES:
                    array = np.asarray(value.values if isinstance(value, gs.Constant) else value)
                    yield name, array.dtype.kind, array.itemsize, array.tolist()
        yield [identify(tensor) for tensor in graph.outputs]


# Only the executor reads these attributes of a lookup. The last changes whenever a table grows.
_EXECUTOR_ATTRIBUTES = ("ps_config_file", "model_name", "bundle_id", "table_id", "negative_offset")
