"""A traced PyTorch program, which runs in PyTorch and converts to ONNX without its tables."""

import contextlib
import io
import logging
import traceback
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind, TensorArgument

from hotrow.bundle.request_forms import LENGTHS, VALUES, WEIGHTS, jagged_features
from hotrow.bundle.signature import Arrays
from hotrow.common.errors import HotrowError, require, wrapping_errors
from hotrow.graph_surgery.importers.pytorch.decompositions import (
    OPSET,
    decompose,
    fix_squeezed_axes,
    pooling_functions,
)
from hotrow.graph_surgery.importers.pytorch.tensors import WeightFolder
from hotrow.graph_surgery.ir.protos import graphs_in

_LARGEST_OPTIMISED_BYTES = 256 << 20


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Hide the exporter's advice to PyTorch's own developers, and its dumps of partial graphs."""
    disabled = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(disabled)


def to_array(tensor: Tensor) -> NDArray[Any]:
    plain = tensor.float() if tensor.dtype == torch.bfloat16 else tensor
    return plain.detach().cpu().numpy()


def _root_cause(error: BaseException, prefix: str) -> str:
    """The exporter wraps the cause in several errors, and only its frames know the layer."""
    layer = ""
    while True:
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if isinstance(node := frame.f_locals.get("node"), torch.fx.Node):
                for path, _ in node.meta.get("nn_module_stack", {}).values():
                    layer = f"{path}.".removeprefix(prefix).strip(".") or layer
        if error.__cause__ is None:
            break
        error = error.__cause__
    cause = str(error).strip().partition("\n")[0].partition(". Failure message")[0]
    return f"layer {layer}: {cause}" if layer else cause


def _detach_tables(graph: Any) -> dict[str, Tensor]:
    """Make the tables inputs of the exporter's graph, so that its optimiser never reads them."""
    tables = {}
    for name, value in list(graph.initializers.items()):
        tensor = value.const_value.raw
        is_table = isinstance(tensor, Tensor) and tensor.is_floating_point()
        is_gathered = any(node.op_type == "Gather" and at == 0 for node, at in value.uses())
        if is_table and (is_gathered or tensor.nbytes > _LARGEST_OPTIMISED_BYTES):
            tables[name] = tensor
            graph.initializers.pop(name).const_value = None
            graph.inputs.append(value)
    return tables


def _attach_tables(
    graph: onnx.GraphProto, tables: Mapping[str, Tensor], files: WeightFolder
) -> None:
    for value in [value for value in graph.input if value.name in tables]:
        tensor = tables[value.name].detach()
        constant = graph.initializer.add(
            name=value.name, data_type=value.type.tensor_type.elem_type, dims=tensor.shape
        )
        if location := files.file_of(tensor):
            constant.data_location = onnx.TensorProto.EXTERNAL
            constant.external_data.add(key="location", value=location)
        else:
            constant.raw_data = tensor.reshape(-1).view(torch.uint8).numpy().tobytes()
        graph.input.remove(value)


def _rename_tensors(
    graph: onnx.GraphProto, inputs: Sequence[str], outputs: Sequence[str], prefix: str
) -> None:
    """Give the inputs and outputs their names, and rename any other tensor that had one of them."""
    weights = {each.name: each.name.removeprefix(prefix) for each in graph.initializer}
    weights = {old: new for old, new in weights.items() if new not in (old, *inputs, *outputs)}
    names = {name: f"{name}/inner" for name in (*inputs, *outputs, *weights.values())} | weights
    names |= {value.name: name for value, name in zip(graph.input, inputs, strict=True)}
    names |= {value.name: name for value, name in zip(graph.output, outputs, strict=True)}
    for scope in graphs_in(graph):
        for value in (*scope.input, *scope.output, *scope.initializer, *scope.value_info):
            value.name = names.get(value.name, value.name)
        for node in scope.node:
            node.input[:] = [names.get(name, name) for name in node.input]
            node.output[:] = [names.get(name, name) for name in node.output]


def _drop_unread_features(graph: onnx.GraphProto) -> None:
    """A KeyedJaggedTensor may have features and weights for other models too."""
    read = {name for scope in graphs_in(graph) for node in scope.node for name in node.input}
    unread: set[str] = set()
    for feature in jagged_features([value.name for value in graph.input]):
        parts = {feature + VALUES, feature + LENGTHS, feature + WEIGHTS}
        unread |= {feature + WEIGHTS} - read if parts & read else parts
    for value in [value for value in graph.input if value.name in unread]:
        graph.input.remove(value)


@dataclass(frozen=True)
class TorchProgram:
    subject: object
    """The model, as errors name it."""
    program: ExportedProgram
    inputs: list[str]
    outputs: list[str]
    """The names of the inputs and the outputs that are tensors."""
    files: WeightFolder | None
    """The folder that loaded the weights. Without one, the program can only run."""
    prefix: str = ""
    """What a wrapper has added to the names of the model's own layers."""

    def __post_init__(self) -> None:
        fix_squeezed_axes(self.program)

    def run(self, inputs: Arrays) -> Arrays:
        signature, names = self.program.graph_signature, iter(self.inputs)
        weights = {**self.program.state_dict, **self.program.constants}
        arguments: list[Any] = []
        with wrapping_errors(self.subject, "run the model"), torch.no_grad():
            for spec in signature.input_specs:
                if spec.kind != InputKind.USER_INPUT:
                    arguments.append(weights[str(spec.target)])
                elif isinstance(spec.arg, TensorArgument):
                    arguments.append(torch.from_numpy(np.array(inputs[next(names)])))
                else:
                    arguments.append(getattr(spec.arg, "value", None))
            interpreter = torch.fx.Interpreter(self.program.graph_module)
            interpreter.extra_traceback = False
            results = interpreter.run(*arguments, enable_io_processing=False)
        arrays = [
            to_array(result)
            for spec, result in zip(signature.output_specs, results, strict=True)
            if spec.kind == OutputKind.USER_OUTPUT and isinstance(result, Tensor)
        ]
        return dict(zip(self.outputs, arrays, strict=True))

    def _export(self) -> Any:
        try:
            exported = torch.onnx.export(
                decompose(self.program),
                opset_version=OPSET,
                dynamo=True,
                optimize=False,
                verbose=False,
            )
        except Exception as error:  # PyTorch's exceptions share no base class.
            cause = _root_cause(error, self.prefix)
            raise HotrowError(f"{self.subject}: cannot convert it to ONNX: {cause}") from None
        assert exported is not None and exported.exported_program is not None
        for spec in exported.exported_program.graph_signature.output_specs:
            if spec.kind not in (OutputKind.USER_OUTPUT, OutputKind.USER_INPUT_MUTATION):
                name = str(spec.target).removeprefix(self.prefix)
                raise HotrowError(
                    f"{self.subject}: each call changes {name}, "
                    "so a score would depend on earlier requests"
                )
        return exported

    def to_onnx(self) -> onnx.ModelProto:
        """Large tables become external data, which `save` puts the model beside."""
        assert self.files
        require("onnxscript", "torch")
        with quietly(), wrapping_errors(self.subject, "convert it to ONNX"):
            exported = self._export()
            tables = _detach_tables(exported.model.graph)
            exported.optimize()
            model: onnx.ModelProto = exported.model_proto
            _attach_tables(model.graph, tables, self.files)
            model.functions.extend(pooling_functions())
            model = onnx.inliner.inline_local_functions(model)
            _rename_tensors(model.graph, self.inputs, self.outputs, self.prefix)
        _drop_unread_features(model.graph)
        # The exporter notes each node's stack trace, with the paths of the user's files.
        for scope in graphs_in(model.graph):
            for part in (scope, *scope.node, *scope.input, *scope.output, *scope.value_info):
                del part.metadata_props[:]
        # It also writes a size that the trace has fixed as an axis whose name is that number.
        for dim in (dim for value in model.graph.input for dim in value.type.tensor_type.shape.dim):
            if dim.dim_param.isdecimal():
                dim.dim_value = int(dim.dim_param)
        return model

    def save(self, model: onnx.ModelProto) -> Path:
        assert self.files
        path = self.files.folder / "model.onnx"
        path.write_bytes(model.SerializeToString())
        return path
