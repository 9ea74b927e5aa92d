"""From a framework's model to plain ONNX that takes keys. Tables never pass through protobuf."""

import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper

from hotrow.common.atomic import replacing_file
from hotrow.common.errors import require

OPSET = 17


def trace_tensorflow(
    function: Callable[..., Any], inputs: Sequence[Any], output_name: str
) -> onnx.ModelProto:
    """Convert a function of `tf.TensorSpec` inputs and one output."""
    tf, tf2onnx = require("tensorflow", "train"), require("tf2onnx", "train")
    logging.getLogger("tf2onnx").setLevel(logging.ERROR)
    traced = tf.function(lambda *tensors: {output_name: function(*tensors)}, autograph=False)
    model: onnx.ModelProto = tf2onnx.convert.from_function(traced, inputs, opset=OPSET)[0]
    return model


def _prepend_vocabulary(
    model: onnx.ModelProto, key_input: str, keys: NDArray[np.integer[Any]]
) -> None:
    graph = model.graph
    wide, rows = f"{key_input}/int64", f"{key_input}/rows"
    for node in graph.node:
        node.input[:] = [rows if name == key_input else name for name in node.input]
    encoder = helper.make_node(
        "LabelEncoder",
        [key_input if keys.dtype == np.int64 else wide],
        [rows],
        domain="ai.onnx.ml",
        keys_int64s=keys.tolist(),
        values_int64s=range(len(keys)),
        default_int64=len(keys),
    )
    graph.node.insert(0, encoder)
    if keys.dtype != np.int64:
        graph.node.insert(0, helper.make_node("Cast", [key_input], [wide], to=TensorProto.INT64))
    declared = next(value for value in graph.input if value.name == key_input)
    declared.type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(keys.dtype)
    if all(opset.domain != "ai.onnx.ml" for opset in model.opset_import):
        model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 2))


def save_with_tables(
    model: onnx.ModelProto,
    path: Path,
    tables: Mapping[str, NDArray[np.float32]],
    key_input: str,
    keys: NDArray[np.integer[Any]],
) -> None:
    """Save a model that was traced with its tables as inputs and with row numbers for keys.

    The tables go into `path`.data, and `key_input` then takes `keys`: key i finds row i, and any
    other finds the extra last row that each table has.
    """
    graph = model.graph
    _prepend_vocabulary(model, key_input, keys)
    for value in [value for value in graph.input if value.name in tables]:
        graph.input.remove(value)
    data_path = path.with_name(f"{path.name}.data")
    with replacing_file(path) as draft, replacing_file(data_path) as data, data.open("wb") as file:
        for name, table in tables.items():
            tensor = graph.initializer.add(
                name=name,
                data_type=TensorProto.FLOAT,
                dims=table.shape,
                data_location=TensorProto.EXTERNAL,
            )
            place = {"location": data_path.name, "offset": file.tell(), "length": table.nbytes}
            for key, setting in place.items():
                tensor.external_data.add(key=key, value=str(setting))
            file.write(np.ascontiguousarray(table).data)
        draft.write_bytes(model.SerializeToString())
