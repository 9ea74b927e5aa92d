"""The two operators that a bundle adds to ONNX. docs/formats.md defines them."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from hotrow.common.errors import HotrowError

LOOKUP, INTERACTION = "HPS_TRT", "HPS_DOT_TRT"
# onnx.checker rejects unknown operators in the default domain. TensorRT ignores the domain.
DOMAIN = "hotrow"
PADDING_COLUMN = -1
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


def _inline_constants(graph: gs.Graph) -> None:
    """Exporters spell a constant as an initialiser, a Constant node or an Identity of either."""
    for node in graph.nodes:
        if node.op == "Constant" and isinstance(node.attrs.get("value"), gs.Constant):
            constant = node.attrs["value"].copy()
            constant.name = f"{node.outputs[0].name}/value"
        elif node.op == "Constant" and (plain := node.attrs.keys() & _PLAIN_CONSTANTS.keys()):
            (attribute,) = plain
            values = np.array(node.attrs[attribute], _PLAIN_CONSTANTS[attribute])
            constant = gs.Constant(f"{node.outputs[0].name}/value", values)
        elif node.op == "Identity" and isinstance(node.inputs[0], gs.Constant):
            constant = node.inputs[0]
        else:
            continue
        for consumer in list(node.outputs[0].outputs):
            replace_input(consumer, node.outputs[0], constant)
        # If a subgraph or an output still needs the node, it keeps its name and its own copy.
    graph.cleanup()


def import_graph(model: onnx.ModelProto) -> gs.Graph:
    graph = gs.import_onnx(model).toposort()
    _inline_constants(graph)
    return graph


def export_graph(graph: gs.Graph, like: onnx.ModelProto) -> onnx.ModelProto:
    """Drop what is unused, and keep `like`'s IR version, which its runtimes are known to read."""
    model: onnx.ModelProto = gs.export_onnx(graph.cleanup().toposort())
    # From version 4, initialisers need not be listed as inputs, and GraphSurgeon does not.
    model.ir_version = max(like.ir_version, 4)
    used = {node.domain for node in graph.nodes} | {"", "ai.onnx"}
    opsets = {opset.domain: opset.version for opset in like.opset_import} | {DOMAIN: 1}
    del model.opset_import[:]
    model.opset_import.extend(
        onnx.helper.make_opsetid(domain, version)
        for domain, version in opsets.items()
        if domain in used or domain not in (DOMAIN, "ai.onnx.ml")
    )
    return model


def replace_input(node: gs.Node, old: gs.Tensor, new: gs.Tensor) -> None:
    node.inputs = [new if tensor is old else tensor for tensor in node.inputs]


def producer(tensor: gs.Tensor, *ops: str) -> gs.Node | None:
    """The node that makes `tensor`, if it is one of `ops`."""
    return tensor.inputs[0] if tensor.inputs and tensor.inputs[0].op in ops else None


def constant_value(tensor: gs.Tensor) -> NDArray[Any] | None:
    return np.asarray(tensor.values) if isinstance(tensor, gs.Constant) else None


def add_node(
    graph: gs.Graph, op: str, inputs: list[Any], output: gs.Variable | str, **attributes: Any
) -> gs.Variable:
    """Append a node, which takes `output` over from its old producer. Arrays become constants."""
    result = gs.Variable(output) if isinstance(output, str) else output
    result.inputs.clear()
    tensors = [
        value if isinstance(value, gs.Tensor) else gs.Constant(f"{result.name}/{position}", value)
        for position, value in enumerate(inputs)
    ]
    domain = DOMAIN if op in (LOOKUP, INTERACTION) else None
    graph.nodes.append(gs.Node(op, f"{result.name}/{op}", attributes, tensors, [result], domain))
    return result
