"""Reads a graph's inputs and outputs, and decides whether its requests may be batched."""

import contextlib
from pathlib import Path
from typing import get_args

import numpy as np
import onnx_graphsurgeon as gs

from hotrow.bundle.signature import DYNAMIC, Arrays, DataType, Signature, TensorSpec, join_batches
from hotrow.common.errors import HotrowError
from hotrow.graph_surgery.analysis.batching import (
    TRIAL_VETO,
    USER_VETO,
    jagged_names,
    why_no_batch_axis,
    why_unbatched,
)
from hotrow.graph_surgery.analysis.id_tracing import KeysOfTable
from hotrow.graph_surgery.analysis.sample_inputs import InputSampler, Run
from hotrow.graph_surgery.ir.interpreter import Interpreter
from hotrow.graph_surgery.ir.nodes import has_narrow_arithmetic

_TRIAL_ROWS = 7
_NUMERIC_TYPES = [name for name in get_args(DataType) if name != "string"]


def _spec_of(tensor: gs.Tensor, source: Path) -> TensorSpec:
    if tensor.shape is None or str(tensor.dtype) not in _NUMERIC_TYPES:
        raise HotrowError(
            f"{source}: tensor {tensor.name} has type {tensor.dtype} and shape {tensor.shape}, but "
            f"inputs and outputs need a known rank and one of the types {', '.join(_NUMERIC_TYPES)}"
        )
    shape = [size if isinstance(size, int) and size > 0 else DYNAMIC for size in tensor.shape]
    return TensorSpec.model_validate(
        {"name": tensor.name, "dtype": str(tensor.dtype), "shape": shape}
    )


def _infer_output_ranks(graph: gs.Graph, interpreter: Interpreter, sampler: InputSampler) -> None:
    """Run the graph to learn the rank and type of outputs that it does not declare."""
    undeclared = [tensor for tensor in graph.outputs if tensor.shape is None]
    if not undeclared:
        return
    with contextlib.suppress(HotrowError):
        run = interpreter.function(graph.inputs, graph.outputs)
        _, outputs = sampler.find_accepted(run, _TRIAL_ROWS)
        for tensor in undeclared:
            tensor.dtype = outputs[tensor.name].dtype
            tensor.shape = [None] * outputs[tensor.name].ndim


def _splits_alike(run: Run, inputs: Arrays, whole: Arrays, tolerance: float) -> bool:
    """Check that scoring `inputs` in two parts gives `whole`, which is their scores in one."""
    try:
        first = run({name: array[:2] for name, array in inputs.items()})
        rest = run({name: array[2:] for name, array in inputs.items()})
        joined = join_batches([first, rest])
    except (HotrowError, ValueError):
        return False
    return all(
        joined[name].shape == scores.shape
        and np.allclose(joined[name], scores, rtol=tolerance, atol=tolerance / 10, equal_nan=True)
        for name, scores in whole.items()
    )


def _trial_vetoes(graph: gs.Graph, interpreter: Interpreter, sampler: InputSampler) -> bool:
    """A trial that cannot run proves nothing, so it does not veto."""
    inputs = sampler.draw(_TRIAL_ROWS)
    try:
        run = interpreter.function(graph.inputs, graph.outputs)
        whole = run(inputs)
    except HotrowError:
        return False
    return not _splits_alike(run, inputs, whole, 0.1 if has_narrow_arithmetic(graph) else 1e-3)


def read_signature(
    graph: gs.Graph, interpreter: Interpreter, keys_of: KeysOfTable, independent_rows: bool | None
) -> Signature:
    """`independent_rows` is what the user declared, if anything. It replaces the analysis."""
    inputs = [_spec_of(tensor, interpreter.source) for tensor in graph.inputs]
    sampler = InputSampler(graph, interpreter, inputs, keys_of)
    _infer_output_ranks(graph, interpreter, sampler)
    outputs = [_spec_of(tensor, interpreter.source) for tensor in graph.outputs]
    if independent_rows is None or (independent_rows and jagged_names(graph)):
        reason = why_unbatched(graph)
    elif independent_rows:
        reason = why_no_batch_axis(graph)
    else:
        reason = USER_VETO
    # The trial cuts every input at the same place, which would not split jagged ones by row.
    jagged = jagged_names(graph)
    if not reason and not jagged and _trial_vetoes(graph, interpreter, sampler):
        reason = TRIAL_VETO
    if reason and independent_rows:
        raise HotrowError(f"{interpreter.source}: --independent-rows cannot be true: {reason}")
    return Signature(
        inputs=inputs,
        outputs=outputs,
        independent_rows=not reason,
        why_unbatched=reason,
        rows_vouched_for=bool(independent_rows),
        jagged=jagged,
    )
