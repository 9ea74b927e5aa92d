"""Evaluates a lowered graph node by node. Real tensors run it, and fake ones trace it."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol, cast

import onnx_graphsurgeon as gs
import torch
from torch import Tensor

from hotrow.graph_surgery.ir.control_flow import CONTROL_FLOW, bodies_of, run_control_flow
from hotrow.graph_surgery.ir.lookup_nodes import lookups_of
from hotrow.graph_surgery.ir.nodes import INTERACTION, LOOKUP
from hotrow.serving.runtimes.lowering.attention import (
    ATTENTION,
    attend,
    count_broadcast_axes,
    with_shared_operands,
)
from hotrow.serving.runtimes.lowering.concatenation import (
    Concatenation,
    Placement,
    find_concatenations,
    place,
)
from hotrow.serving.runtimes.lowering.graph import LoweredGraph
from hotrow.serving.runtimes.lowering.linear import LINEAR
from hotrow.serving.runtimes.lowering.lookups import LookupCall
from hotrow.serving.runtimes.lowering.operators import LIST_INPUTS, OPERATORS
from hotrow.serving.runtimes.lowering.products import PRODUCT, ProductCall, layer_rows
from hotrow.serving.runtimes.lowering.scatters import SHAPED_BY_VALUES
from hotrow.serving.runtimes.lowering.static_values import SIZE_RULES, STATIC_RULES, Static
from hotrow.serving.runtimes.lowering.tensors import Attributes, Faults, torch_dtype

Value = Tensor | Static
Values = dict[str, Value]

# On a GPU, a product of up to this many multiplications costs little more than its launch.
_LARGEST_PRODUCT_AS_SUM = 2_500_000


class Kernels(Protocol):
    """What differs between running a graph and tracing it."""

    fuses: bool
    """Whether a compiler will fuse neighbouring operators into one kernel."""

    def look_up(self, node: gs.Node, calls: Sequence[LookupCall]) -> list[Tensor]:
        """Return each call's rows as a matrix."""

    def look_up_side_by_side(
        self, node: gs.Node, calls: Sequence[LookupCall], placement: Placement
    ) -> Tensor | None:
        """Return one matrix with each call's rows in its place, if the kernel can write that."""

    def interact(self, node: gs.Node, keys: Tensor, dense: Tensor) -> Tensor: ...

    def product(self, call: ProductCall) -> Tensor: ...

    def linear_relu(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor: ...

    def allow_reading_values(self, node: gs.Node) -> None:
        """Is called before a tensor's values decide a shape or a branch, which needs real ones."""


def _example_size(size: Any) -> int:
    """The size in the trace. Reading it adds no guard, so it may decide only how fast code is."""
    return size if isinstance(size, int) else int(size.node.hint)


def _product_as_sum(a: Tensor, b: Tensor) -> Tensor:
    if a.shape[-1] != b.shape[-2]:
        raise ValueError(f"matrices of shapes {list(a.shape)} and {list(b.shape)} do not match")
    return (a.float().unsqueeze(-2) * b.float().mT.unsqueeze(-3)).sum(-1).to(a.dtype)


def _transposed(x: Tensor) -> Tensor:
    """A stack of vectors keeps its plain strides, so that it needs no copy later."""
    if x.ndim < 2:
        return x.reshape(-1, 1)
    if isinstance(x.shape[-1], int) and x.shape[-1] == 1:
        return x.squeeze(-1).unsqueeze(-2)
    return x.mT


class Evaluator:
    """One evaluation of the graph."""

    def __init__(self, lowered: LoweredGraph, kernels: Kernels, device: torch.device) -> None:
        self._lowered, self._kernels, self._device = lowered, kernels, device
        self._concatenations = (
            find_concatenations(lowered.graph, in_fp8_too=lowered.on_gpu) if kernels.fuses else {}
        )
        self.faults = Faults()

    def all_values(self, inputs: Sequence[Tensor], weights: Sequence[Tensor]) -> Values:
        """Both sequences are in the lowered graph's order."""
        graph = self._lowered.graph
        values: Values = {**self._lowered.static_constants}
        values.update(zip(self._lowered.weights, weights, strict=True))
        values.update(zip((tensor.name for tensor in graph.inputs), inputs, strict=True))
        self._evaluate_nodes(graph, values)
        return values

    def outputs(self, inputs: Sequence[Tensor], weights: Sequence[Tensor]) -> list[Tensor]:
        values = self.all_values(inputs, weights)
        return [self.on_device(values[tensor.name]) for tensor in self._lowered.graph.outputs]

    def on_device(self, value: Value) -> Tensor:
        return value.to_tensor(self._device) if isinstance(value, Static) else value

    def _evaluate_nodes(self, graph: gs.Graph, values: Values) -> None:
        for node in graph.nodes:
            results = self._evaluate(node, values)
            values.update(zip((tensor.name for tensor in node.outputs), results, strict=False))
            if concatenation := self._concatenations.get(node.outputs[0].name):
                self._look_up_in_place(concatenation, node, values)

    def _calls_of(self, node: gs.Node, values: Values) -> list[LookupCall]:
        tensors = {tensor.name: self.on_device(values[tensor.name]) for tensor in node.inputs}
        return [LookupCall.of(lookup, tensors) for lookup in lookups_of(node)]

    def _look_up_in_place(self, source: Concatenation, node: gs.Node, values: Values) -> None:
        """Replace the node's output. The compiler removes the lookups that nothing then reads."""
        lookup, name = source.lookup, node.outputs[0].name
        if not (placement := place(lookup, source.concat, values)):
            return
        if node.op == "QuantizeLinear":
            scale = self.on_device(values[node.inputs[1].name])
            if scale.ndim > 0 or scale.dtype != torch.float16:
                return
            placement = replace(placement, fp8_scale=scale)
        calls = self._calls_of(lookup, values)
        if (joined := self._kernels.look_up_side_by_side(lookup, calls, placement)) is not None:
            values[name] = placement.add_others(joined).view(self.on_device(values[name]).shape)

    def _evaluate(self, node: gs.Node, values: Values) -> Sequence[Value]:
        inputs = [values[tensor.name] if tensor.name else None for tensor in node.inputs]
        if node.op in CONTROL_FLOW:
            return self._control_flow(node, inputs, values)
        if node.op not in (LOOKUP, INTERACTION, LINEAR, PRODUCT, ATTENTION):
            return self._standard_operator(node, inputs)
        if node.op == LOOKUP:
            calls = self._calls_of(node, values)
            found = zip(calls, self._kernels.look_up(node, calls), strict=True)
            return [rows.view(*call.leading_shape, call.lookup.width) for call, rows in found]
        arguments = [self.on_device(values[tensor.name]) for tensor in node.inputs]
        if node.op in (LINEAR, PRODUCT):
            return [self._layer(node, *arguments)]
        if node.op == ATTENTION:
            queries, keys, contents = (
                each.to(torch_dtype(node.outputs[0].dtype)) for each in arguments
            )
            return [attend(queries, keys, contents, node.attrs["scale"])]
        keys, dense = arguments
        if keys.shape[0] != dense.shape[0]:
            raise ValueError(f"{keys.shape[0]} rows of keys meet {dense.shape[0]} dense rows")
        return [self._kernels.interact(node, keys.contiguous(), dense.contiguous())]

    def _standard_operator(self, node: gs.Node, inputs: list[Any]) -> Sequence[Value]:
        first = inputs[0] if inputs else None
        attributes = self._lowered.attributes_of(node, self.faults, self._device, first)
        if node.op in SHAPED_BY_VALUES:
            self._kernels.allow_reading_values(node)
        if node.op in SIZE_RULES:
            return [SIZE_RULES[node.op](attributes, inputs[0])]
        is_static = not any(isinstance(value, Tensor) for value in inputs)
        if is_static and node.op in STATIC_RULES:
            result = STATIC_RULES[node.op](attributes, *inputs)
            if result is not None:
                return [result]
        arguments: list[Any] = []
        for position, value in enumerate(inputs):
            if value is None:
                arguments.append(None)
            elif position in LIST_INPUTS.get(node.op, ()):
                arguments.append(self._as_list(node, value))
            else:
                arguments.append(self.on_device(value))
        if node.attrs.get("is_in_range"):
            return [arguments[0].index_select(0, arguments[1])]
        if node.op == "MatMul" and min(each.ndim for each in arguments) > 1:
            return [self._matmul(attributes, *arguments)]
        found = OPERATORS[node.op](attributes, *arguments)
        return [found] if isinstance(found, Tensor) else found

    def _matmul(self, attributes: Attributes, a: Tensor, b: Tensor) -> Tensor:
        larger, columns = (a, b.shape[-1]) if a.ndim >= b.ndim else (b.mT, a.shape[-2])
        if self._writes_as_sum(larger, columns):
            return _product_as_sum(a, b)

        def multiply(left: Tensor, right: Tensor) -> Tensor:
            return cast(Tensor, OPERATORS["MatMul"](attributes, left, right))

        if min(a.ndim, b.ndim) == 2:
            return multiply(a, b)
        if count_broadcast_axes(a, b) > count_broadcast_axes(b, a):
            return with_shared_operands(multiply, b.mT, a.mT).mT
        return with_shared_operands(multiply, a, b)

    def _as_list(self, node: gs.Node, value: Value) -> list[Any]:
        if isinstance(value, Static):
            return value.as_list()
        self._kernels.allow_reading_values(node)
        return value.reshape(-1).tolist()

    def _writes_as_sum(self, a: Tensor, columns: int) -> bool:
        """Whether to write a product as a sum, which the compiler fuses with its neighbours."""
        if not (self._kernels.fuses and self._lowered.on_gpu and a.dtype == torch.float32):
            return False
        if not (isinstance(a.shape[-1], int) and isinstance(columns, int)):
            return False
        return math.prod(map(_example_size, a.shape)) * columns <= _LARGEST_PRODUCT_AS_SUM

    def _layer(
        self, node: gs.Node, x: Tensor, weight: Tensor, vector: Tensor, *operands: Tensor
    ) -> Tensor:
        if has_columns := node.attrs["has_columns"]:
            x, operands = _transposed(x), tuple(map(_transposed, operands))
        if node.op == LINEAR:
            result = self._linear(node, x, weight, vector)
        else:
            result = self._kernels.product(ProductCall.of(node, x, weight, vector, *operands))
        return result.mT if has_columns else result

    def _linear(self, node: gs.Node, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        rows, size, has_relu = layer_rows(node, x, weight), node.attrs["size"], node.attrs["relu"]
        if size == 1 or self._writes_as_sum(rows, size):
            sums = (rows.float()[:, None] * weight.float()).sum(2) + bias.float()
            result = (sums.relu() if has_relu else sums).to(weight.dtype)
        elif has_relu and weight.dtype != torch.float32:
            result = self._kernels.linear_relu(rows, weight, bias)
        else:
            # In FP32, cuBLASLt's fused epilogue takes several kernels, and is slower than this.
            result = rows @ weight.T + bias
            result = result.relu() if has_relu else result
        return result.view(*x.shape[:-1], result.shape[1])[..., :size]

    def _control_flow(self, node: gs.Node, inputs: list[Any], values: Values) -> Sequence[Value]:
        bodies = bodies_of(node)

        def evaluate_body(name: str, arguments: Sequence[Tensor]) -> list[Value]:
            body, scope = bodies[name], dict(values)
            for tensor, argument in zip(body.inputs, arguments, strict=True):
                scope[tensor.name] = argument.to(self._device)
            self._evaluate_nodes(body, scope)
            return [scope[tensor.name] for tensor in body.outputs]

        # Exporters write such an If around a squeeze, to test whether an axis has size 1.
        if node.op == "If" and isinstance(inputs[0], Static):
            return evaluate_body("then_branch" if inputs[0].as_list()[0] else "else_branch", [])

        def run_body(name: str, arguments: Sequence[Tensor]) -> list[Tensor]:
            return [self.on_device(value) for value in evaluate_body(name, arguments)]

        self._kernels.allow_reading_values(node)
        tensors = [None if value is None else self.on_device(value) for value in inputs]
        return [each.to(self._device) for each in run_control_flow(node, tensors, run_body, torch)]
