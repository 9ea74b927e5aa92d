"""Loads a SavedModel or a .keras file, to convert it with tf2onnx or to run it in TensorFlow."""

import logging
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from onnx import ModelProto, TensorProto

from hotrow.bundle.signature import Arrays
from hotrow.common.errors import HotrowError, require, wrapping_errors
from hotrow.graph_surgery.importers.export import OPSET
from hotrow.graph_surgery.importers.raw_inputs import RawInputs
from hotrow.graph_surgery.importers.tensorflow_counts import replace_counting
from hotrow.graph_surgery.importers.tensorflow_graph import FrozenGraph, freeze_gathers_in_functions
from hotrow.graph_surgery.importers.tensorflow_handlers import handlers_for
from hotrow.graph_surgery.importers.tensorflow_sparse import replace_sparse_lookups
from hotrow.graph_surgery.importers.tensorflow_strings import replace_strings
from hotrow.graph_surgery.importers.tensorflow_vocabularies import (
    Vocabularies,
    give_refused_ids_no_row,
    read_vocabularies,
    table_handles,
)
from hotrow.graph_surgery.ir.nodes import onnx_type
from hotrow.graph_surgery.ir.protos import graphs_in

_SERVING_SIGNATURE = "serving_default"
_KERAS_OPTIMISERS = "keras.src.optimizers"


def is_tensorflow_model(path: Path) -> bool:
    return path.is_dir() or path.suffix == ".keras"


def import_tensorflow() -> Any:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
    return require("tensorflow", "train")


def import_tensorflow_without_keras() -> None:
    """This takes half as long. Keras still loads when it is first used.

    TensorFlow imports Keras only to register its optimisers for SavedModels, and goes on if that
    import fails.
    """
    sys.modules[_KERAS_OPTIMISERS] = None  # type: ignore[assignment]
    try:
        import_tensorflow()
    finally:
        del sys.modules[_KERAS_OPTIMISERS]


def _trace_keras(path: Path) -> tuple[Any, Any]:
    tf, keras = import_tensorflow(), require("keras", "train")
    # Safe mode refuses a file that carries code.
    model = keras.saving.load_model(path, compile=False, safe_mode=True)
    if not getattr(model, "inputs", None):
        raise HotrowError(
            f"{path}: the model has no keras.Input layers, so its inputs are unknown; "
            "write it as a SavedModel with model.export(FOLDER)"
        )

    def call(*tensors: Any) -> dict[str, Any]:
        inputs = keras.tree.pack_sequence_as(getattr(model, "input", model.inputs[0]), tensors)
        outputs = model(inputs, training=False)
        if isinstance(outputs, dict):
            return outputs
        flat = keras.tree.flatten(outputs)
        return dict(zip(getattr(model, "output_names", ["output_0"]), flat, strict=True))

    specs = [tf.TensorSpec(given.shape, given.dtype, given.name) for given in model.inputs]
    return model, tf.function(call).get_concrete_function(*specs)


def _load_saved_model(path: Path) -> tuple[Any, Any]:
    if not (path / "saved_model.pb").is_file():
        raise HotrowError(f"{path} has no saved_model.pb, so it is not a SavedModel")
    model = import_tensorflow().saved_model.load(str(path))
    names = list(model.signatures)
    if _SERVING_SIGNATURE not in names and len(names) != 1:
        raise HotrowError(f"{path}: none of its signatures {names} is {_SERVING_SIGNATURE}")
    return model, model.signatures[names[0] if len(names) == 1 else _SERVING_SIGNATURE]


def _move_matrices_to_files(function: Any, folder: Path) -> dict[str, TensorProto]:
    """Write the weight matrices to files, empty their variables, and return them by placeholder.

    Freezing the graph would otherwise copy them through protobuf, using ten times their size.
    """
    tf = import_tensorflow()
    variables = {id(variable.handle): variable for variable in function.variables}
    matrices: dict[str, TensorProto] = {}
    for handle, placeholder in function.graph.captures:
        variable = variables.get(id(handle))
        if variable is None or variable.shape.rank < 2 or not variable.dtype.is_floating:
            continue
        values, name = variable.numpy(), variable.name.removesuffix(":0")
        if any(name == matrix.name for matrix in matrices.values()):
            name += f"_{len(matrices)}"
        matrix = TensorProto(
            name=name,
            data_type=onnx_type(values.dtype),
            dims=values.shape,
            data_location=TensorProto.EXTERNAL,
        )
        matrices[placeholder.name] = matrix
        location = matrix.external_data.add(key="location", value=f"matrix{len(matrices)}")
        values.tofile(folder / location.value)
        tf.raw_ops.AssignVariableOp(resource=handle, value=tf.zeros([1], variable.dtype))
    return matrices


def _restore_matrix_shapes(definition: Any, matrices: dict[str, TensorProto]) -> None:
    """Freezing made the emptied variables constants. Turn them into inputs of full shape."""
    for node in definition.node:
        matrix = matrices.get(f"{node.name}:0")
        if matrix is not None:
            node.op = "Placeholder"
            del node.attr["value"]
            for size in matrix.dims:
                node.attr["shape"].shape.dim.add(size=size)


def _replace_preprocessing(
    frozen: FrozenGraph, names: list[str], handles: dict[str, Any]
) -> tuple[Vocabularies, RawInputs]:
    """Rewrite what ONNX lacks, or has in a form that few runtimes can run."""
    types = [frozen.graph.get_tensor_by_name(name).dtype.name for name in frozen.inputs]
    give_refused_ids_no_row(frozen)
    frozen.prune()
    vocabularies, examples = read_vocabularies(frozen, handles)
    sources = replace_strings(frozen, names)
    replace_sparse_lookups(frozen)
    replace_counting(frozen)
    raw_inputs = {
        name: {"dtype": types[i], "sources": sources[name], "examples": examples.get(i, [])}
        for i, name in enumerate(names)
        if name in sources
    }
    return vocabularies, RawInputs.model_validate({"by_name": raw_inputs})


def _forget_shapes_in_subgraphs(model: ModelProto) -> None:
    """A loop's body declares the weights that it takes with the emptied variables' shape, [1]."""
    for body in list(graphs_in(model.graph))[1:]:
        del body.value_info[:]
        for value in (*body.input, *body.output):
            if [size.dim_value for size in value.type.tensor_type.shape.dim] == [1]:
                value.type.tensor_type.ClearField("shape")


@dataclass(frozen=True)
class TensorFlowModel:
    path: Path
    model: Any
    function: Any

    @classmethod
    def load(cls, path: Path) -> Self:
        if not path.exists():
            raise HotrowError(f"{path}: cannot open: No such file or directory")
        with wrapping_errors(path, "load the model"):
            return cls(path, *(_load_saved_model if path.is_dir() else _trace_keras)(path))

    @property
    def inputs(self) -> list[str]:
        specs = import_tensorflow().nest.flatten(self.function.structured_input_signature)
        return [spec.name for spec in specs]

    def run(self, inputs: Arrays) -> Arrays:
        tf = import_tensorflow()
        structure = self.function.structured_input_signature
        # On a GPU, TensorFlow answers an index out of range with zeros instead of an error.
        with wrapping_errors(self.path, "run the model"), tf.device("/CPU:0"):
            args, kwargs = tf.nest.map_structure(lambda s: tf.constant(inputs[s.name]), structure)
            return {name: out.numpy() for name, out in self.function(*args, **kwargs).items()}

    def write_onnx(self, folder: Path) -> Path:
        """This empties the model's variables, so the model cannot be run afterwards."""
        tf2onnx = require("tf2onnx", "train")
        logging.getLogger("tf2onnx").setLevel(logging.CRITICAL)
        logging.getLogger("tensorflow").setLevel(logging.ERROR)
        function, names = self.function, self.inputs
        inputs = [tensor.name for tensor in function.inputs[: len(names)]]
        outputs = [tensor.name for tensor in function.outputs]
        public = dict(zip(outputs, sorted(function.structured_outputs), strict=True))
        for tensor in function.outputs:
            if tensor.dtype.name == "string":
                raise HotrowError(
                    f"{self.path}: the output {public[tensor.name]} is a string tensor, "
                    "but outputs must be numbers"
                )
        with wrapping_errors(self.path, "convert the model to ONNX"):
            tf = import_tensorflow()
            handles = table_handles(function, tf)
            matrices = _move_matrices_to_files(function, folder)
            definition, _ = tf2onnx.tf_loader.from_trackable(
                self.model, function, inputs, outputs, large_model=True
            )
            _restore_matrix_shapes(definition, matrices)
            freeze_gathers_in_functions(definition, tf)
            frozen = FrozenGraph(definition, [*inputs, *matrices], outputs, tf)
            try:
                vocabularies, raw_inputs = _replace_preprocessing(frozen, names, handles)
            except HotrowError as error:
                raise HotrowError(f"{self.path}: {error}") from None
            public |= zip(
                frozen.inputs, [*names, *(m.name for m in matrices.values())], strict=True
            )
            model, _ = tf2onnx.convert._convert_common(
                frozen.definition(),
                opset=OPSET,
                input_names=frozen.inputs,
                output_names=outputs,
                tensors_to_rename=public,
                custom_op_handlers=handlers_for(vocabularies),
            )
        raw_inputs.record_in(model)
        _forget_shapes_in_subgraphs(model)
        # ONNX treats an input that has an initialiser as a weight.
        model.graph.initializer.extend(matrices.values())
        (folder / "model.onnx").write_bytes(model.SerializeToString())
        return folder / "model.onnx"
