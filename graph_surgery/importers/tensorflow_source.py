"""A SavedModel or a .keras file as a source: converted by tf2onnx, or run by TensorFlow itself."""

import contextlib
import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from onnx import TensorProto

from hotrow.bundle.signature import Arrays
from hotrow.common.errors import HotrowError, blaming, require
from hotrow.graph_surgery.importers.export import OPSET
from hotrow.graph_surgery.ir.nodes import ML_DOMAIN, onnx_type

_SERVING_SIGNATURE = "serving_default"


def is_tensorflow_model(path: Path) -> bool:
    return path.is_dir() or path.suffix == ".keras"


def import_tensorflow() -> Any:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
    return require("tensorflow", "train")


def _trace_keras(path: Path) -> tuple[Any, Any]:
    tf, keras = import_tensorflow(), require("keras", "train")
    # Safe mode refuses a file that carries code.
    model = keras.saving.load_model(path, compile=False, safe_mode=True)
    if not getattr(model, "inputs", None):
        raise HotrowError(
            f"{path}: found a model without keras.Input layers, expected one that declares its "
            "inputs; write it as a SavedModel with model.export(FOLDER)"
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
        raise HotrowError(f"{path}: found a folder with no saved_model.pb, expected a SavedModel")
    model = import_tensorflow().saved_model.load(str(path))
    names = list(model.signatures)
    if _SERVING_SIGNATURE not in names and len(names) != 1:
        raise HotrowError(f"{path}: found signatures {names}, expected {_SERVING_SIGNATURE}")
    return model, model.signatures[names[0] if len(names) == 1 else _SERVING_SIGNATURE]


def _handlers(function: Any) -> dict[str, Any]:
    """For what tf2onnx lacks: an integer vocabulary, and the Erfc of Keras's GELU."""
    tf = import_tensorflow()
    vocabularies = {}
    for handle, placeholder in function.graph.captures:
        # Any other resource, such as a variable or a vocabulary of strings, refuses this.
        with contextlib.suppress(tf.errors.OpError):
            if handle.dtype == tf.resource:
                vocabularies[placeholder.op.name] = [
                    part.numpy()
                    for part in tf.raw_ops.LookupTableExportV2(
                        table_handle=handle, Tkeys=tf.int64, Tvalues=tf.int64
                    )
                ]

    def find(graph: Any, node: Any, *_: Any) -> None:
        table = node.inputs[0]
        while table.type == "Identity":
            table = table.inputs[0]
        if table.name not in vocabularies:
            raise ValueError(f"{node.name}: expected a vocabulary of int64 ids")
        keys, rows = vocabularies[table.name]
        order = np.argsort(rows)
        default = node.inputs[2].get_tensor_value()
        graph.replace_inputs(node, node.input[1:2])
        graph.set_shape(node.output[0], graph.get_shape(node.input[0]))
        node.type, node.domain = "LabelEncoder", ML_DOMAIN
        node.attr.clear()
        node.set_attr("keys_int64s", keys[order].tolist())
        node.set_attr("values_int64s", rows[order].tolist())
        node.set_attr("default_int64", default)

    def erfc(graph: Any, node: Any, *_: Any) -> None:
        one = graph.make_const(f"{node.name}/one", np.array(1, np.float32))
        graph.replace_inputs(node, [one.output[0], graph.make_node("Erf", node.input).output[0]])
        node.type = "Sub"

    return {"LookupTableFindV2": (find, []), "Erfc": (erfc, [])}


def _take_matrices(function: Any, folder: Path) -> dict[str, TensorProto]:
    """Move the weight matrices into files, leaving their variables empty. Keyed by placeholder.

    Freezing would copy them through protobuf many times over: ten times a table's size in memory.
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
        matrix = matrices[placeholder.name] = TensorProto(
            name=name,
            data_type=onnx_type(values.dtype),
            dims=values.shape,
            data_location=TensorProto.EXTERNAL,
        )
        location = matrix.external_data.add(key="location", value=f"matrix{len(matrices)}")
        values.tofile(folder / location.value)
        tf.raw_ops.AssignVariableOp(resource=handle, value=tf.zeros([1], variable.dtype))
    return matrices


@dataclass(frozen=True)
class TensorFlowModel:
    path: Path
    model: Any
    function: Any

    @classmethod
    def load(cls, path: Path) -> Self:
        if not path.exists():
            raise HotrowError(f"{path}: cannot open: No such file or directory")
        with blaming(path, "load the model"):
            return cls(path, *(_load_saved_model if path.is_dir() else _trace_keras)(path))

    @property
    def inputs(self) -> list[str]:
        specs = import_tensorflow().nest.flatten(self.function.structured_input_signature)
        return [spec.name for spec in specs]

    def run(self, inputs: Arrays) -> Arrays:
        tf = import_tensorflow()
        structure = self.function.structured_input_signature
        with blaming(self.path, "run the model"):
            args, kwargs = tf.nest.map_structure(lambda s: tf.constant(inputs[s.name]), structure)
            return {name: out.numpy() for name, out in self.function(*args, **kwargs).items()}

    def write_onnx(self, folder: Path) -> Path:
        """This takes the model apart, so it cannot be run afterwards."""
        tf2onnx = require("tf2onnx", "train")
        logging.getLogger("tf2onnx").setLevel(logging.CRITICAL)
        function, names = self.function, self.inputs
        inputs = [tensor.name for tensor in function.inputs[: len(names)]]
        outputs = [tensor.name for tensor in function.outputs]
        public = dict(zip(inputs, names, strict=True))
        public |= dict(zip(outputs, sorted(function.structured_outputs), strict=True))
        with blaming(self.path, "convert the model to ONNX"):
            handlers, matrices = _handlers(function), _take_matrices(function, folder)
            frozen, _ = tf2onnx.tf_loader.from_trackable(
                self.model, function, inputs, outputs, large_model=True
            )
            for node in frozen.node:
                if (matrix := matrices.get(f"{node.name}:0")) is not None:
                    node.op = "Placeholder"
                    del node.attr["value"]
                    for size in matrix.dims:
                        node.attr["shape"].shape.dim.add(size=size)
            model, _ = tf2onnx.convert._convert_common(
                frozen,
                opset=OPSET,
                input_names=[*inputs, *matrices],
                output_names=outputs,
                tensors_to_rename=public | {name: m.name for name, m in matrices.items()},
                custom_op_handlers=handlers,
            )
        # An input that has an initialiser is a weight.
        model.graph.initializer.extend(matrices.values())
        (folder / "model.onnx").write_bytes(model.SerializeToString())
        return folder / "model.onnx"
