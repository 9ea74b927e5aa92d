"""Converts between ONNX files and GraphSurgeon graphs, with all constants in the main graph."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from google.protobuf.message import DecodeError, Message
from onnx import helper, numpy_helper

from hotrow.bundle.bundle import Bundle
from hotrow.common.errors import HotrowError
from hotrow.graph_surgery.ir.nodes import DOMAIN, ML_DOMAIN, all_nodes, replace_input

_PLAIN_CONSTANTS = {
    "value_int": np.int64,
    "value_ints": np.int64,
    "value_float": np.float32,
    "value_floats": np.float32,
}


def read_model(path: Path) -> onnx.ModelProto:
    """Parse an ONNX file, leaving its external data on disk."""
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except OSError as error:
        raise HotrowError(f"{path}: cannot open: {error.strerror}") from None
    except DecodeError:
        raise HotrowError(f"{path}: not an ONNX model, or a truncated one") from None
    if not model.graph.node or not model.opset_import:
        raise HotrowError(f"{path}: not an ONNX model, or an empty or truncated one")
    return model


def _tensors_in(message: Message) -> Iterator[onnx.TensorProto]:
    """Yield every tensor, also those in attributes, subgraphs, functions and sparse tensors."""
    if isinstance(message, onnx.TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type:
            for part in [value] if isinstance(value, Message) else value:
                yield from _tensors_in(part)


def read_self_contained_model(path: Path) -> onnx.ModelProto:
    """Refuse external data, because libraries would follow it to any file that it names."""
    model = read_model(path)
    for tensor in _tensors_in(model):
        if tensor.external_data or tensor.data_location == onnx.TensorProto.EXTERNAL:
            raise HotrowError(
                f"{path}: tensor {tensor.name}: found external data, which a bundle may not have"
            )
    return model


def read_bundle_graph(bundle: Bundle) -> onnx.ModelProto:
    return read_self_contained_model(bundle.graph_path)


def _bodies(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    return (a.g for node in graph.node for a in node.attribute if a.HasField("g"))


def graphs_in(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for body in _bodies(graph):
        yield from graphs_in(body)


def _make_names_unique(graph: onnx.GraphProto, taken: set[str], outer: dict[str, str]) -> None:
    """Sibling subgraphs may use one name for different tensors, but our passes go by name."""
    names = dict(outer)
    defined = [value.name for value in (*graph.input, *graph.initializer)]
    defined += [name for node in graph.node for name in node.output]
    for name in dict.fromkeys(defined):
        names[name] = f"{name}#{len(taken)}" if name and name in taken else name
        taken.add(names[name])
    for value in (*graph.input, *graph.initializer, *graph.value_info, *graph.output):
        value.name = names.get(value.name, value.name)
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names[name] for name in node.output]
    for body in _bodies(graph):
        _make_names_unique(body, taken, names)


def _constant_of(node: onnx.NodeProto) -> onnx.TensorProto | None:
    if node.op_type != "Constant" or len(node.attribute) != 1:
        return None
    (attribute,) = node.attribute
    if attribute.name in _PLAIN_CONSTANTS:
        values = np.array(helper.get_attribute_value(attribute), _PLAIN_CONSTANTS[attribute.name])
        return numpy_helper.from_array(values)
    return attribute.t if attribute.name == "value" else None


def _hoist_initialisers(model: onnx.ModelProto) -> None:
    top = model.graph
    present = {tensor.name for tensor in top.initializer}
    for body in list(graphs_in(top))[1:]:
        top.initializer.extend(t for t in body.initializer if t.name not in present)
        present.update(tensor.name for tensor in body.initializer)
        del body.initializer[:]


def hoist_constants(model: onnx.ModelProto) -> None:
    """Make every constant an initialiser of the main graph, however the exporter wrote it."""
    _make_names_unique(model.graph, set(), {})
    for graph in graphs_in(model.graph):
        for position in reversed(range(len(graph.node))):
            if (tensor := _constant_of(graph.node[position])) is not None:
                tensor.name = graph.node[position].output[0]
                graph.initializer.append(tensor)
                del graph.node[position]
        # An output must still come from a node of its own graph.
        outputs = {value.name for value in graph.output}
        for tensor in graph.initializer:
            if tensor.name in outputs:
                name = tensor.name
                tensor.name = f"{name}/value"
                graph.node.insert(0, helper.make_node("Identity", [tensor.name], [name]))
    _hoist_initialisers(model)
    # Before IR version 4, every initialiser had to be listed as an input too.
    model.ir_version = max(model.ir_version, 4)


def import_graph(model: onnx.ModelProto) -> gs.Graph:
    hoist_constants(model)
    graph = gs.import_onnx(model).toposort()
    for _, node in all_nodes(graph, "Identity"):
        if isinstance(node.inputs[0], gs.Constant):
            for consumer in list(node.outputs[0].outputs):
                replace_input(consumer, node.outputs[0], node.inputs[0])
    return graph.cleanup()


def export_graph(graph: gs.Graph, like: onnx.ModelProto) -> onnx.ModelProto:
    """The result keeps the IR version and opsets of `like`, which the user's runtimes can read."""
    model: onnx.ModelProto = gs.export_onnx(graph, do_type_check=False)
    _hoist_initialisers(model)
    model.ir_version = like.ir_version
    used = {node.domain for _, node in all_nodes(graph)}
    opsets = {opset.domain: opset.version for opset in like.opset_import} | {DOMAIN: 1}
    del model.opset_import[:]
    model.opset_import.extend(
        helper.make_opsetid(domain, version)
        for domain, version in opsets.items()
        if domain in used or domain not in (DOMAIN, ML_DOMAIN)
    )
    return model
