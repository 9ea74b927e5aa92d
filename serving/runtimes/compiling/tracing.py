"""Traces a lowered graph into a PyTorch program whose free axes are symbolic."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim, ExportedProgram

from hotrow.graph_surgery.passes.batching.plan import OFFSETS
from hotrow.serving.runtimes.compiling.custom_operators import UntraceableError
from hotrow.serving.runtimes.lowering.evaluator import Evaluator, Kernels
from hotrow.serving.runtimes.lowering.graph import LoweredGraph
from hotrow.serving.runtimes.lowering.tensors import torch_dtype

# Kernels are tuned for the sizes in the trace. They are primes, so that they equal no layer's size
# by chance. The later ones are for models that take only short sequences.
_EXAMPLE_ROWS, _EXAMPLE_LENGTHS = 509, (47, 13, 3)
_EXAMPLE_REQUESTS, _EXAMPLE_GROUPS, _EXAMPLE_VALUES = 7, 53, 2503


def _equate_leading_axes(lowered: LoweredGraph, inputs: Sequence[Tensor]) -> None:
    """Knowing from the start that these sizes are equal keeps every later size simple."""
    counts: dict[bool, Any] = {}
    for declared, tensor in zip(lowered.graph.inputs, inputs, strict=True):
        count = counts.setdefault(lowered.plan.is_per_request(declared.name), tensor.shape[0])
        torch._check(tensor.shape[0] == count)


class _Module(torch.nn.Module):
    def __init__(
        self, lowered: LoweredGraph, kernels: Kernels, device: torch.device, faults: list[str]
    ) -> None:
        super().__init__()

        def evaluate(inputs: Sequence[Tensor], weights: Sequence[Tensor]) -> list[Tensor]:
            if lowered.plan.is_stacked:
                _equate_leading_axes(lowered, inputs)
            evaluator = Evaluator(lowered, kernels, device)
            outputs = evaluator.outputs(inputs, weights)
            faults[:] = evaluator.faults.flags
            # A copy is contiguous and aliases nothing. The compiler removes needless ones.
            copies = [each.clone(memory_format=torch.contiguous_format) for each in outputs]
            return [*copies, *evaluator.faults.flags.values()]

        self._evaluate = evaluate

    def forward(self, inputs: Sequence[Tensor], weights: Sequence[Tensor]) -> list[Tensor]:
        return self._evaluate(inputs, weights)


@dataclass(frozen=True)
class Trace:
    program: ExportedProgram
    faults: list[str]
    """The message of each flag that follows the model's outputs."""
    inputs: list[Tensor]
    """The fake tensors that stand for the request's inputs."""


def _is_free(size: Any) -> bool:
    return not isinstance(size, int) or size <= 0


def _example_first_size(lowered: LoweredGraph, name: str, length: int) -> int:
    plan = lowered.plan
    if plan.layout == "whole":
        return length
    if plan.is_stacked:
        return _EXAMPLE_REQUESTS if plan.is_per_request(name) else _EXAMPLE_GROUPS
    if any(name in each.values for each in plan.jagged):
        return _EXAMPLE_VALUES
    return _EXAMPLE_ROWS + name.startswith(OFFSETS)


def _example_shapes(lowered: LoweredGraph) -> Iterator[list[list[int]]]:
    seen = []
    for length in _EXAMPLE_LENGTHS:
        shapes = [
            [
                (length if axis else _example_first_size(lowered, x.name, length))
                if _is_free(n)
                else n
                for axis, n in enumerate(x.shape)
            ]
            for x in lowered.graph.inputs
        ]
        if shapes not in seen:
            seen.append(shapes)
            yield shapes


def _export(
    lowered: LoweredGraph, kernels: Kernels, device: torch.device, shapes: list[list[int]]
) -> Trace:
    declared = lowered.graph.inputs
    inputs = [
        torch.zeros(shape, dtype=torch_dtype(tensor.dtype), device=device)
        for tensor, shape in zip(declared, shapes, strict=True)
    ]
    weights = [weight.to(device, copy=True) for weight in lowered.weights.values()]
    free_axes = [
        {axis: Dim.DYNAMIC for axis, size in enumerate(tensor.shape) if _is_free(size)}
        for tensor in declared
    ]
    faults: list[str] = []
    program = torch.export.export(
        _Module(lowered, kernels, device, faults),
        (inputs, weights),
        dynamic_shapes=(free_axes, [None] * len(weights)),
        strict=False,
    )
    names = program.graph_signature.user_inputs[: len(inputs)]
    fakes = {node.name: node.meta.get("val") for node in program.graph.nodes}
    return Trace(program, faults, [fakes[name] for name in names])


def _check_no_broadcast_is_lost(lowered: LoweredGraph, trace: Trace) -> None:
    """Tracing equates sizes that meet, although one user may be meant to meet many items."""
    names: dict[Any, Any] = {}
    for declared, fake in zip(lowered.graph.inputs, trace.inputs, strict=True):
        if fake.ndim and isinstance(fake.shape[0], torch.SymInt):
            name = declared.shape[0]
            if names.setdefault(fake.shape[0].node.expr, name) != name:
                raise UntraceableError(f"the first axis of {declared.name} may be broadcast")


def trace_graph(lowered: LoweredGraph, kernels: Kernels, device: torch.device) -> Trace:
    """The caller must have turned off PyTorch's assumption that no size is 1."""
    failures = []
    for shapes in _example_shapes(lowered):
        try:
            trace = _export(lowered, kernels, device, shapes)
        except (UntraceableError, MemoryError, torch.OutOfMemoryError, torch.AcceleratorError):
            raise
        except Exception as error:  # PyTorch's exceptions share no base class.
            failures.append(str(error).strip().partition("\n")[0] or repr(error))
            continue
        if lowered.plan.layout == "whole":
            _check_no_broadcast_is_lost(lowered, trace)
        return trace
    raise UntraceableError(f"PyTorch cannot trace it: {failures[0]}")
