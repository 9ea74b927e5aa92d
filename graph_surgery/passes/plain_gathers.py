"""Rewrites the other ways of reading a table as a plain Gather from a constant of floats."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs
from numpy.typing import NDArray

from hotrow.common.errors import HotrowError
from hotrow.graph_surgery.ir.builder import Builder
from hotrow.graph_surgery.ir.interpreter import Interpreter, Session
from hotrow.graph_surgery.ir.nodes import (
    INT64,
    add_node,
    all_nodes,
    constants_of,
    only_consumer,
    onnx_type,
    reads,
    replace_input,
    scalar_value,
    upstream,
)
from hotrow.graph_surgery.ir.protos import export_graph

_RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")
# Larger constants are fed to ONNX Runtime as inputs, because a graph holds at most 2 GB.
_MOST_EMBEDDED_BYTES = 1 << 20
_QUANTISED = ("Dequantize", "QLinear", "Integer")
_AFTER = "so updates must give its rows after that"


def _constant_tensors(graph: gs.Graph) -> set[str]:
    """Name the tensors that are the same for every request."""
    names = {constant.name for constant in constants_of(graph)}
    for _, node in all_nodes(graph):
        is_plain = not node.op.startswith(_RANDOM) and not any(node.subgraphs())
        if is_plain and all(tensor.name in names for tensor in reads(node)):
            names.update(tensor.name for tensor in node.outputs)
    return names


def _is_fed(constant: gs.Constant) -> bool:
    """GraphSurgeon cannot write a type such as int4 again once it has read the values."""
    is_numpys_own = np.dtype(constant.dtype).isbuiltin == 1
    return bool(is_numpys_own and constant.values.nbytes > _MOST_EMBEDDED_BYTES)


def _evaluate(
    nodes: Sequence[gs.Node],
    interpreter: Interpreter,
    indices: gs.Tensor | None = None,
    rows: int = 0,
) -> NDArray[Any] | None:
    """Return the last node's output, with every row number for `indices`. None if that fails."""
    result = nodes[-1].outputs[0].name
    part = gs.Graph(list(nodes), [], list(nodes[-1].outputs[:1])).copy()
    given: dict[str, NDArray[Any]] = {}
    for name, tensor in part.tensors().items():
        if isinstance(tensor, gs.Variable):
            tensor.shape = None
        if indices is not None and name == indices.name:
            given[name] = np.arange(rows)
        elif isinstance(tensor, gs.Constant) and _is_fed(tensor):
            given[name] = tensor.values
        if name in given:
            part.inputs.append(gs.Variable(name, given[name].dtype))
            for reader in list(tensor.outputs):
                replace_input(reader, tensor, part.inputs[-1])
    model = export_graph(part, interpreter.model)
    del model.graph.value_info[:]
    model.graph.output[0].ClearField("type")
    try:
        return Session(model, interpreter.source).run(given)[result]
    except HotrowError:
        return None


def _fold_transformations(
    graph: gs.Graph, interpreter: Interpreter, min_rows: int
) -> dict[str, str]:
    """Compute each matrix that the graph derives from constants and then gathers from."""
    constant, notes = _constant_tensors(graph), {}
    for _, gather in all_nodes(graph, "Gather", "GatherND"):
        table, indices = gather.inputs
        if not table.inputs or table.name not in constant or indices.name in constant:
            continue
        is_small = table.shape and isinstance(table.shape[0], int) and table.shape[0] < min_rows
        nodes = upstream([table])
        stored = [t for node in nodes for t in node.inputs if isinstance(t, gs.Constant)]
        if is_small or not stored or table is not nodes[-1].outputs[0]:
            continue
        origin, values = (
            max(stored, key=lambda t: math.prod(t.shape)),
            _evaluate(nodes, interpreter),
        )
        if values is None or values.dtype.kind != "f" or not values.ndim:
            continue
        is_unchanged = values.dtype == origin.dtype and np.array_equal(values, origin.values)
        folded = origin if is_unchanged else gs.Constant(f"{origin.name}/computed", values)
        while folded is not origin and folded.name in notes:
            folded.name += "_again"
        for reader in list(table.outputs):
            replace_input(reader, table, folded)
        if not is_unchanged:
            steps = ", ".join(dict.fromkeys(node.op for node in nodes))
            notes[folded.name] = f"it is computed from {origin.name} by {steps}, {_AFTER}"
    return notes


def _replace_gather_nd(graph: gs.Graph, node: gs.Node) -> None:
    """Indices into several leading axes become row numbers of the table with those axes joined."""
    (table, indices), result = node.inputs, node.outputs[0]
    depth = indices.shape[-1] if indices.shape else None
    if not isinstance(depth, int) or node.attrs.get("batch_dims", 0):
        return
    if not 1 <= depth <= len(table.shape):
        return
    build, sizes = Builder(graph, f"{result.name}/row"), list(table.shape[:depth])
    if depth == 1:
        rows = build.with_axes("Squeeze", indices, [len(indices.shape) - 1])
    else:
        is_negative = build.add("Less", indices, np.array(0), dtype=np.dtype(bool))
        wrapped = build.add(
            "Add", indices, build.add("Mul", build.cast(is_negative, INT64), np.array(sizes))
        )
        strides = np.array([math.prod(sizes[axis + 1 :]) for axis in range(depth)])
        rows = build.with_axes("ReduceSum", build.add("Mul", wrapped, strides), [-1], keepdims=0)
        name = f"{table.name}/joined{depth}"
        known = [each for each in constants_of(graph) if each.name == name]
        table = (
            known[0] if known else gs.Constant(name, table.values.reshape(-1, *table.shape[depth:]))
        )
    rows.dtype, rows.shape = INT64, list(indices.shape[:-1])
    add_node(graph, "Gather", [table, rows], result)


def _quantised_read(graph: gs.Graph, node: gs.Node) -> list[gs.Node] | None:
    """Return the nodes that gather quantised rows and turn them into floats."""
    if node.op == "GatherBlockQuantized":
        others = [*node.inputs[2:]]
        nodes = [node] if node.attrs.get("gather_axis", 0) == 0 else None
    else:
        last = only_consumer(graph, node.outputs[0], "DequantizeLinear")
        if last is None or any(scalar_value(tensor) is None for tensor in last.inputs[1:]):
            return None
        others, nodes = [], [node, last]
    return nodes if all(isinstance(tensor, gs.Constant) for tensor in others) else None


def _dequantise(graph: gs.Graph, interpreter: Interpreter, min_rows: int) -> dict[str, str]:
    """Give each table that ONNX Runtime has quantised the values that the graph reads from it."""
    notes: dict[str, str] = {}
    tables: dict[tuple[str, ...], gs.Constant] = {}
    is_quantised = any(word in node.op for _, node in all_nodes(graph) for word in _QUANTISED)
    for scope, node in all_nodes(graph, "Gather", "GatherBlockQuantized"):
        (codes, indices), result = node.inputs[:2], node.outputs[0]
        if not isinstance(codes, gs.Constant) or not isinstance(indices, gs.Variable):
            continue
        if len(codes.shape) < 2 or node.attrs.get("axis", 0):
            continue
        # Only ONNX Runtime has GatherBlockQuantized, so even a small table is better without it.
        if codes.shape[0] < min_rows and node.op == "Gather":
            continue
        if nodes := _quantised_read(scope, node):
            key = tuple(t.name for each in nodes for t in each.inputs if isinstance(t, gs.Constant))
            if key not in tables:
                if (values := _evaluate(nodes, interpreter, indices, codes.shape[0])) is None:
                    continue
                tables[key] = gs.Constant(f"{codes.name}/dequantised{len(tables) or ''}", values)
            table, result = tables[key], nodes[-1].outputs[0]
            notes[table.name] = f"it holds the values that {codes.name} stands for"
            result.dtype = table.dtype
            result.shape = None if indices.shape is None else [*indices.shape, *table.shape[1:]]
            add_node(scope, "Gather", [table, indices], result)
        elif is_quantised and node.op == "Gather" and str(codes.dtype) in ("int8", "uint8"):
            # The graph goes on in integers, which float16 holds exactly.
            if (codes.name,) not in tables:
                tables[codes.name,] = gs.Constant(f"{codes.name}/codes", codes.values.astype("f2"))
            table = tables[codes.name,]
            notes[table.name] = f"it holds the {codes.dtype} codes, on which the graph computes"
            rows = gs.Variable(f"{result.name}/codes", table.dtype, result.shape)
            add_node(scope, "Gather", [table, indices], rows)
            add_node(scope, "Cast", [rows], result, to=onnx_type(codes.dtype))
    return notes


def make_gathers_plain(graph: gs.Graph, interpreter: Interpreter, min_rows: int) -> dict[str, str]:
    """Return, by its name, a note on each table whose rows had to be computed."""
    notes = _fold_transformations(graph, interpreter, min_rows)
    for scope, node in all_nodes(graph, "GatherND"):
        table, indices = node.inputs
        is_table = isinstance(table, gs.Constant) and "float" in str(table.dtype)
        if is_table and isinstance(indices, gs.Variable):
            _replace_gather_nd(scope, node)
    graph.cleanup().toposort()
    notes |= _dequantise(graph, interpreter, min_rows)
    graph.cleanup().toposort()
    return notes
