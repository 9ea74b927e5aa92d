"""Helpers that read and edit a GraphSurgeon graph and its subgraphs."""

from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import ml_dtypes
import numpy as np
import onnx_graphsurgeon as gs
from numpy.typing import NDArray
from onnx import helper

LOOKUP, INTERACTION = "HPS_TRT", "HPS_DOT_TRT"
# onnx.checker rejects unknown operators in the default domain. TensorRT ignores the domain.
DOMAIN = "hotrow"
ML_DOMAIN = "ai.onnx.ml"
PADDING_COLUMN = -1
FLOAT32, INT64 = np.dtype(np.float32), np.dtype(np.int64)
FLOAT8 = np.dtype(ml_dtypes.float8_e4m3fn)
REARRANGING = (
    *("Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice"),
    *("Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
)
"""The operators whose outputs hold only elements of their first input."""


def scopes(graph: gs.Graph) -> list[gs.Graph]:
    return [graph, *graph.subgraphs(recursive=True)]


def all_nodes(graph: gs.Graph, *ops: str) -> list[tuple[gs.Graph, gs.Node]]:
    """List the nodes of these `ops`, or all nodes, each with the graph or subgraph that has it."""
    return [(s, node) for s in scopes(graph) for node in s.nodes if not ops or node.op in ops]


def constants_of(graph: gs.Graph) -> list[gs.Constant]:
    read = (tensor for _, node in all_nodes(graph) for tensor in node.inputs)
    return list({t.name: t for t in read if isinstance(t, gs.Constant)}.values())


def has_narrow_arithmetic(graph: gs.Graph) -> bool:
    """Tell whether the graph computes in 16 bits or fewer, so that rounding shows in its scores."""
    for _, node in all_nodes(graph):
        if "Quantize" in node.op:
            return True
        is_half = any(str(tensor.dtype) in ("float16", "bfloat16") for tensor in node.outputs)
        if is_half and node.op not in (*REARRANGING, "Cast", "Concat"):
            return True
    return False


def reads(node: gs.Node) -> list[gs.Tensor]:
    """List a node's inputs, and the outer tensors that its subgraphs capture."""
    found = {tensor.name: tensor for tensor in node.inputs if tensor.name}
    for body in node.subgraphs():
        found |= {tensor.name: tensor for tensor in captured_by(body)}
    return list(found.values())


def captured_by(body: gs.Graph) -> list[gs.Tensor]:
    """List the tensors that a subgraph reads from the graphs around it."""
    own = {tensor.name for tensor in body.inputs}
    own |= {tensor.name for node in body.nodes for tensor in node.outputs}
    captured = {t.name: t for node in body.nodes for t in reads(node) if t.name not in own}
    return list(captured.values())


def upstream(tensors: Iterable[gs.Tensor], known: Collection[str] = ()) -> list[gs.Node]:
    """List the nodes that compute `tensors` from the `known` ones, in topological order."""

    def producers(made: Iterable[gs.Tensor]) -> Iterator[gs.Node]:
        return (tensor.inputs[0] for tensor in made if tensor.inputs and tensor.name not in known)

    order, seen = [], set()
    # This depth-first search keeps its own stack, because a graph can be deeper than Python's.
    path: list[tuple[gs.Node | None, Iterator[gs.Node]]] = [(None, producers(tensors))]
    while path:
        node, pending = path[-1]
        if (parent := next(pending, None)) is None:
            path.pop()
            order.append(node)
        elif id(parent) not in seen:
            seen.add(id(parent))
            path.append((parent, producers(reads(parent))))
    return order[:-1]


def group_by_depth(
    nodes: Iterable[gs.Node], chosen: Callable[[gs.Node], bool]
) -> list[list[gs.Node]]:
    """Group the nodes that `chosen` accepts, so that each depends only on earlier groups."""
    groups: list[list[gs.Node]] = []
    depth_of: dict[str, int] = {}
    for node in nodes:
        depth = max((depth_of.get(tensor.name, 0) for tensor in reads(node)), default=0)
        if chosen(node):
            if depth == len(groups):
                groups.append([])
            groups[depth].append(node)
            depth += 1
        depth_of |= {tensor.name: depth for tensor in node.outputs}
    return groups


def replace_input(node: gs.Node, old: gs.Tensor, new: gs.Tensor) -> None:
    node.inputs = [new if tensor is old else tensor for tensor in node.inputs]


def producer(tensor: gs.Tensor, *ops: str) -> gs.Node | None:
    """Return the node that makes `tensor`, if it is one of `ops`."""
    return tensor.inputs[0] if tensor.inputs and tensor.inputs[0].op in ops else None


def skip(tensor: gs.Tensor, *ops: str) -> gs.Tensor:
    """Walk back through any number of `ops`, following their first inputs."""
    while node := producer(tensor, *ops):
        tensor = node.inputs[0]
    return tensor


def only_consumer(
    graph: gs.Graph, tensor: gs.Tensor, *ops: str, ignoring: str = ""
) -> gs.Node | None:
    """Return the only node that reads `tensor`, if it is one of `ops` and not in a subgraph."""
    users = [node for node in tensor.outputs if node.op != ignoring]
    if len(users) != 1 or any(tensor is output for output in graph.outputs):
        return None
    (node,) = users
    return node if node.op in ops and any(node is own for own in graph.nodes) else None


def constant_value(tensor: gs.Tensor) -> NDArray[Any] | None:
    return np.asarray(tensor.values) if isinstance(tensor, gs.Constant) else None


def scalar_value(tensor: gs.Tensor) -> Any:
    """Return the value of a constant that has one element, and otherwise None."""
    is_scalar = isinstance(tensor, gs.Constant) and all(size == 1 for size in tensor.shape)
    return tensor.values.item() if is_scalar else None


def axes_of(node: gs.Node) -> list[int] | None:
    """Read `axes` from the attribute or the second input. None if absent or not constant."""
    given = constant_value(node.inputs[1]) if len(node.inputs) > 1 else node.attrs.get("axes")
    return None if given is None else np.ravel(given).tolist()


def add_node(
    graph: gs.Graph, op: str, inputs: list[Any], output: gs.Variable | str, **attributes: Any
) -> gs.Variable:
    """Append a node, which replaces any old producer of `output`. Arrays become constants."""
    result = gs.Variable(output) if isinstance(output, str) else output
    result.inputs.clear()
    tensors = [
        value if isinstance(value, gs.Tensor) else gs.Constant(f"{result.name}/{position}", value)
        for position, value in enumerate(inputs)
    ]
    domain = DOMAIN if op in (LOOKUP, INTERACTION) else None
    graph.nodes.append(gs.Node(op, f"{result.name}/{op}", attributes, tensors, [result], domain))
    return result


def add_cast(graph: gs.Graph, tensor: gs.Tensor, dtype: np.dtype[Any], name: str) -> gs.Tensor:
    if tensor.dtype is not None and tensor.dtype == dtype:
        return tensor
    cast = gs.Variable(name, dtype, tensor.shape)
    return add_node(graph, "Cast", [tensor], cast, to=onnx_type(dtype))


def add_unsqueeze(
    graph: gs.Graph, tensor: gs.Tensor, axis: int, output: gs.Variable | str
) -> gs.Variable:
    if graph.opset >= 13:
        return add_node(graph, "Unsqueeze", [tensor, np.array([axis])], output)
    return add_node(graph, "Unsqueeze", [tensor], output, axes=[axis])


def add_shape(graph: gs.Graph, tensor: gs.Tensor, further: Iterable[int], name: str) -> gs.Variable:
    """Add nodes that compute the shape of `tensor` followed by the `further` sizes."""
    shape = add_node(graph, "Shape", [tensor], f"{name}/leading")
    return add_node(graph, "Concat", [shape, np.array([*further], INT64)], name, axis=0)


def onnx_type(dtype: np.dtype[Any]) -> int:
    return int(helper.np_dtype_to_tensor_dtype(dtype))
