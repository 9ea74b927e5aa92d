"""Converts a live PyTorch module to ONNX, and records what PyTorch gives for a few requests."""

import contextlib
import functools
import traceback
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, nn
from torch.export import Dim

from hotrow.bundle.request_forms import LENGTHS, VALUES, WEIGHTS, jagged_features
from hotrow.bundle.signature import Arrays
from hotrow.common.errors import HotrowError, warn, wrapping_errors
from hotrow.graph_surgery.importers.live import (
    Exported,
    check_free_axes,
    inputs_with_rows,
    record_cases,
    with_rows,
)
from hotrow.graph_surgery.importers.pytorch.arguments import Arguments
from hotrow.graph_surgery.importers.pytorch.module_copy import (
    copy_for_tracing,
    tensors_of,
    unwrapped,
)
from hotrow.graph_surgery.importers.pytorch.program import (
    TorchProgram,
    quietly,
    to_array,
)
from hotrow.graph_surgery.importers.pytorch.tensors import WeightFolder
from hotrow.graph_surgery.importers.pytorch.weights import WeightSource

FreeAxes = Mapping[str, Sequence[int]]


class _Flat(nn.Module):
    """Takes and returns plain tensors, which is all that the exporter has to understand."""

    def __init__(self, model: nn.Module, arguments: Arguments, outputs: list[str]) -> None:
        super().__init__()

        def call(tensors: Sequence[Tensor]) -> list[Tensor]:
            results = arguments.call(model, dict(zip(arguments.tensors, tensors, strict=True)))
            outputs[:] = results
            # The copies give an output a name of its own, even if it is an input or appears twice.
            return [tensor.clone() for tensor in results.values()]

        self.model, self._call = model, call

    def forward(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return self._call(tensors)


def _as_tensors(inputs: Arrays) -> dict[str, Tensor]:
    return {name: torch.from_numpy(np.array(array)) for name, array in inputs.items()}


def _without_sizes_below_two(example: Arrays) -> Arrays:
    """PyTorch takes a size of 0 or 1 in a trace for a constant."""
    inputs = with_rows(example, 2) if inputs_with_rows(example)[1] == 1 else dict(example)
    for feature in jagged_features(inputs):
        if len(inputs[feature + VALUES]) < 2:
            inputs[feature + LENGTHS] = inputs[feature + LENGTHS].copy()
            inputs[feature + LENGTHS][-1] += 2
            for name in {feature + VALUES, feature + WEIGHTS} & inputs.keys():
                padding = np.zeros((2, *inputs[name].shape[1:]), inputs[name].dtype)
                inputs[name] = np.concatenate([inputs[name], padding])
    return inputs


def _where_it_failed(error: Exception, model: nn.Module) -> str:
    """Name the innermost layer that was running, and the last line outside PyTorch."""
    paths, layer, line = {id(each): path for path, each in model.named_modules()}, "", ""
    for frame, number in traceback.walk_tb(error.__traceback__):
        layer = paths.get(id(frame.f_locals.get("self")), layer)
        if not frame.f_globals.get("__name__", "").startswith(("torch.", "hotrow.")):
            line = f" at {Path(frame.f_code.co_filename).name}:{number}"
    return f"{f'layer {layer}' if layer else 'its forward'}{line}"


def _trace(
    subject: str,
    model: nn.Module,
    arguments: Arguments,
    example: Arrays,
    free_axes: FreeAxes,
    files: WeightFolder,
) -> TorchProgram:
    outputs: list[str] = []
    shapes = [
        dict.fromkeys([0, *free_axes.get(name, ())], Dim.AUTO) if array.ndim else None
        for name, array in example.items()
    ]
    try:
        with quietly(), torch.no_grad():
            program = torch.export.export(
                _Flat(model, arguments, outputs),
                (list(_as_tensors(example).values()),),
                dynamic_shapes=(shapes,),
                strict=False,
            )
    except HotrowError:
        raise
    except Exception as error:  # PyTorch's exceptions share no base class.
        cause = str(error).strip().partition("\n")[0][:300]
        if "data-dependent" in cause or "DataDependent" in type(error).__name__:
            cause = "Python code branches on a tensor's values, or takes a size from them"
        place = _where_it_failed(error, model)
        raise HotrowError(f"{subject}: torch.export cannot trace {place}: {cause}") from None
    return TorchProgram(subject, program, list(example), outputs, files, "model.")


def _name_first_axes(graph: onnx.GraphProto, example: Arrays) -> None:
    wanted = dict.fromkeys(inputs_with_rows(example)[0], "batch")
    for feature in jagged_features(example):
        wanted |= dict.fromkeys((feature + VALUES, feature + WEIGHTS), f"{feature}_count")
    names = {
        value.type.tensor_type.shape.dim[0].dim_param: wanted[value.name]
        for value in graph.input
        if value.name in wanted
    }
    for value in (*graph.input, *graph.output, *graph.value_info):
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param:
                dim.dim_param = names.get(dim.dim_param, dim.dim_param)


def _fixed_axes(graph: onnx.GraphProto, example: Arrays, free_axes: FreeAxes) -> list[str]:
    """Describe the axes that should be free, but whose size the model's code has fixed."""
    with_batch = inputs_with_rows(example)[0]
    return [
        f"axis {axis} of {value.name} at {dim.dim_value}"
        for value in graph.input
        for axis, dim in enumerate(value.type.tensor_type.shape.dim)
        if dim.dim_value
        and (axis in free_axes.get(value.name, ()) or (axis == 0 and value.name in with_batch))
    ]


def _largest_traced_batch(program: TorchProgram) -> int | None:
    """Code that branches on the number of rows is traced along the example's branch alone."""
    exported, bounds = program.program, []
    for node in exported.graph.nodes:
        if node.name in exported.graph_signature.user_inputs and node.meta["val"].ndim:
            size = node.meta["val"].shape[0]
            if not isinstance(size, int) and size.node.expr in exported.range_constraints:
                bounds.append(exported.range_constraints[size.node.expr].upper)
    return min((int(bound) for bound in bounds if bound < 2**31), default=None)


@contextlib.contextmanager
def _in_eval_mode(model: nn.Module) -> Iterator[None]:
    modes = [(layer, layer.training) for layer in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for layer, was_training in modes:
            layer.training = was_training


def _run(subject: str, model: nn.Module, arguments: Arguments, inputs: Arrays) -> Arrays:
    with wrapping_errors(subject, "run on example_inputs"), _in_eval_mode(model), torch.no_grad():
        results = arguments.call(model, _as_tensors(inputs))
    return {name: to_array(tensor) for name, tensor in results.items()}


def export_module(
    model: nn.Module,
    example_inputs: Any,
    folder: Path,
    *,
    checkpoint: Path | None,
    attached: Collection[str],
    free_axes: FreeAxes,
    unread: Collection[str] = (),
) -> Exported:
    """Write the model into `folder` as ONNX with external tables. `unread` ones are not copied."""
    model = unwrapped(model)
    subject, files = type(model).__name__, WeightFolder(folder)
    arguments = Arguments(model, example_inputs)
    given = {name: to_array(tensor) for name, tensor in arguments.tensors.items()}
    if not inputs_with_rows(given)[1]:
        raise HotrowError("example_inputs have no rows; give a batch of one or more")
    check_free_axes(given, free_axes)
    example = _without_sizes_below_two(given)
    copy = copy_for_tracing(model, WeightSource(subject, checkpoint, attached, unread), files)
    # The caller's own module is the better reference, since it also shows a fault in the copy.
    is_complete = checkpoint is None and all(t.is_cpu for _, t, _ in tensors_of(model))
    run = functools.partial(_run, subject, model if is_complete else copy, arguments)
    if not attached:
        run(given)  # A model that fails by itself gets PyTorch's error, and not the tracer's.

    program = _trace(subject, copy, arguments, example, free_axes, files)
    converted = program.to_onnx()
    _name_first_axes(converted.graph, example)
    if fixed := _fixed_axes(converted.graph, example, free_axes):
        warn(f"{subject}: its code fixes {fixed[0]}, so the bundle takes no other size")
        given = example
    elif most := _largest_traced_batch(program):
        warn(f"{subject}: its code takes another path above {most} rows, which the bundle lacks")
    cases = [] if attached else record_cases(subject, run, given, resizes=not fixed)

    def as_request(inputs: Arrays) -> Arrays:
        return {value.name: inputs[value.name] for value in converted.graph.input}

    cases = [(as_request(inputs), outputs) for inputs, outputs in cases]
    tables = {
        constant.name: files.table_folders[entry.value]
        for constant in converted.graph.initializer
        for entry in constant.external_data
        if entry.value in files.table_folders
    }
    return Exported(program.save(converted), subject, as_request(given), cases, tables)
