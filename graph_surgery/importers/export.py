"""Exports a TensorFlow function to ONNX, without passing its tables through protobuf."""

import copy
import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from hotrow.bundle.table_files import chunk_slices
from hotrow.common.atomic import replacing_file
from hotrow.common.errors import require
from hotrow.graph_surgery.ir.nodes import ML_DOMAIN

OPSET = 17
Keys = NDArray[np.integer[Any]]
Tables = Mapping[str, tuple[Keys, NDArray[np.float32]]]
"""The keys and the rows of each table, by the name of its input."""


def trace_tensorflow(
    function: Callable[..., Any], inputs: Sequence[Any], output_name: str
) -> onnx.ModelProto:
    """Convert a function with one output. `inputs` are `tf.TensorSpec`s with a free first axis."""
    tf, tf2onnx = require("tensorflow", "train"), require("tf2onnx", "train")
    logging.getLogger("tf2onnx").setLevel(logging.ERROR)
    traced = tf.function(lambda *tensors: {output_name: function(*tensors)}, autograph=False)
    model: onnx.ModelProto = tf2onnx.convert.from_function(traced, inputs, opset=OPSET)[0]
    _canonicalise(model.graph)
    return model


def _canonicalise(graph: onnx.GraphProto) -> None:
    """Reorder and rename the nodes, which tf2onnx does differently in each run.

    Otherwise one model would get a different bundle id each time.
    """
    producers = {output: node for node in graph.node for output in node.output}
    constants = {tensor.name: tensor for tensor in graph.initializer}
    kept_names = {"", *(value.name for value in (*graph.input, *graph.output))}
    names: dict[str, str] = {}
    nodes, used = [], []

    def visit(name: str) -> str:
        if name not in names:
            node = producers.get(name)
            inputs = [visit(source) for source in node.input] if node else []
            for made in node.output if node else [name]:
                names[made] = made if made in kept_names else f"t{len(names)}"
            if node:
                renamed = helper.make_node(node.op_type, inputs, [names[o] for o in node.output])
                renamed.attribute.extend(sorted(node.attribute, key=lambda a: a.name))
                nodes.append(renamed)
            elif name in constants:
                values = numpy_helper.to_array(constants[name])
                used.append(numpy_helper.from_array(values, names[name]))
        return names[name]

    for value in graph.output:
        visit(value.name)
    graph.CopyFrom(helper.make_graph(nodes, "model", graph.input, graph.output, used))
    for value in (*graph.input, *graph.output):
        for size in value.type.tensor_type.shape.dim[:1]:
            size.dim_param = "batch"


def _declare_constant(model: onnx.ModelProto, name: str, rows: int, width: int) -> TensorProto:
    """Turn the input `name` into an initialiser, and return it for the caller to fill."""
    graph = model.graph
    graph.input.remove(next(value for value in graph.input if value.name == name))
    graph.initializer.append(
        TensorProto(name=name, data_type=TensorProto.FLOAT, dims=(rows, width))
    )
    return cast(TensorProto, graph.initializer[-1])


def save_with_stubs(traced: onnx.ModelProto, path: Path, tables: Tables) -> None:
    """Save a model that was traced with its tables as inputs, for `convert` to attach them to."""
    model = copy.deepcopy(traced)
    for name, (_, rows) in tables.items():
        _declare_constant(model, name, 1, rows.shape[1]).raw_data = bytes(rows.shape[1] * 4)
    onnx.save(model, path)


def _find_rows_by_key(model: onnx.ModelProto, gather: onnx.NodeProto, keys: Keys) -> None:
    """Put a LabelEncoder from keys to row numbers in front of the Gather."""
    wide, rows = f"{gather.output[0]}/int64", f"{gather.output[0]}/rows"
    widen = helper.make_node("Cast", [gather.input[1]], [wide], to=TensorProto.INT64)
    encoder = helper.make_node(
        "LabelEncoder",
        [wide],
        [rows],
        domain=ML_DOMAIN,
        keys_int64s=keys.tolist(),
        values_int64s=range(len(keys)),
        default_int64=len(keys),
    )
    gather.input[1] = rows
    position = list(model.graph.node).index(gather)
    for node in (encoder, widen):
        model.graph.node.insert(position, node)


def save_whole(traced: onnx.ModelProto, path: Path, tables: Tables) -> None:
    """Save a model that was traced with its tables as inputs, as ONNX that any runtime runs.

    The rows go into `path`.data. Each table gets a last row of zeros, for the keys that it lacks.
    """
    model, data_path = copy.deepcopy(traced), path.with_name(f"{path.name}.data")
    for node in [n for n in model.graph.node if n.op_type == "Gather" and n.input[0] in tables]:
        _find_rows_by_key(model, node, tables[node.input[0]][0])
    if all(opset.domain != ML_DOMAIN for opset in model.opset_import):
        model.opset_import.append(helper.make_opsetid(ML_DOMAIN, 2))
    with replacing_file(path) as draft, replacing_file(data_path) as data, data.open("wb") as file:
        for name, (_, rows) in tables.items():
            tensor = _declare_constant(model, name, len(rows) + 1, rows.shape[1])
            offset = file.tell()
            for part in chunk_slices(*rows.shape):
                file.write(np.ascontiguousarray(rows[part]).data)
            file.write(bytes(rows.shape[1] * 4))
            tensor.data_location = TensorProto.EXTERNAL
            place = {"location": data_path.name, "offset": offset, "length": file.tell() - offset}
            for key, setting in place.items():
                tensor.external_data.add(key=key, value=str(setting))
        draft.write_bytes(model.SerializeToString())
