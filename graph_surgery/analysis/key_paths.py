"""Recognises what a graph does to ids on their way from an input to a table."""

from dataclasses import dataclass

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from hotrow.graph_surgery.analysis.axes.rules.elementwise import BROADCASTING, UNARY
from hotrow.graph_surgery.ir.lookup_nodes import lookups_of, wrapping_offset
from hotrow.graph_surgery.ir.nodes import (
    INTERACTION,
    LOOKUP,
    REARRANGING,
    all_nodes,
    producer,
    reads,
    scalar_value,
    skip,
    upstream,
)

EXACT_INTEGER_LIMITS = {"float64": 2**53, "float32": 2**24, "float16": 2**11, "bfloat16": 2**8}
"""Each float type holds all integers up to this magnitude exactly."""


def _operands(tensor: gs.Tensor, op: str) -> list[tuple[gs.Tensor, gs.Tensor]]:
    """If the commutative `op` makes `tensor`, return its operands in both orders."""
    node = producer(tensor, op)
    return [(node.inputs[0], node.inputs[1]), (node.inputs[1], node.inputs[0])] if node else []


def _match_where(tensor: gs.Tensor) -> tuple[gs.Tensor, gs.Tensor, gs.Tensor] | None:
    """Match Where(c, a, b), which tf2onnx writes as c * a + Not(c) * b."""
    if where := producer(tensor, "Where"):
        return where.inputs[0], where.inputs[1], where.inputs[2]
    for left, right in _operands(tensor, "Add"):
        for flag, chosen in _operands(left, "Mul"):
            for opposite, otherwise in _operands(right, "Mul"):
                negation = producer(skip(opposite, "Cast"), "Not")
                if negation and negation.inputs[0] is skip(flag, "Cast"):
                    return negation.inputs[0], chosen, otherwise
    return None


def before_wrapping(indices: gs.Tensor, rows: int) -> gs.Tensor:
    """Skip the nodes in which Keras computes `k + rows if k < 0 else k`, as Gather does anyway."""
    choice = _match_where(indices)
    if choice is None:
        return indices
    condition, wrapped, keys = choice
    less = producer(condition, "Less")
    if less is None or scalar_value(less.inputs[1]) != 0:
        return indices
    cast = producer(less.inputs[0], "Cast")
    tests_keys = less.inputs[0] is keys or (cast is not None and cast.inputs[0] is keys)
    adds_rows = any(k is keys and scalar_value(n) == rows for k, n in _operands(wrapped, "Add"))
    return keys if tests_keys and adds_rows else indices


def before_widening(keys: gs.Tensor) -> gs.Tensor:
    """Skip a Cast from int32 to int64, because a lookup accepts int32 keys."""
    cast = producer(keys, "Cast")
    if cast and cast.inputs[0].dtype == np.int32 and keys.dtype == np.int64:
        return cast.inputs[0]
    return keys


def float_type_on_path(keys: gs.Tensor) -> str | None:
    """Name a float type that the ids pass through on their way to `keys`, if there is one."""
    pending, seen = [keys], set()
    while pending:
        tensor = pending.pop()
        if tensor.name in seen or isinstance(tensor, gs.Constant) or tensor.dtype == np.bool_:
            continue
        seen.add(tensor.name)
        if str(tensor.dtype) in EXACT_INTEGER_LIMITS:
            return str(tensor.dtype)
        # These operators make positions or sizes, which never were floats.
        if tensor.inputs and not producer(tensor, "ArgMax", "ArgMin", "TopK", "Shape", "NonZero"):
            pending += reads(tensor.inputs[0])
    return None


def is_behind_vocabulary(keys: gs.Tensor) -> bool:
    """In a bundle's graph, `search_vocabularies` has named the nodes that replace a vocabulary."""
    nodes = upstream([keys])
    return any(n.op == "LabelEncoder" or "/search" in n.outputs[0].name for n in nodes)


@dataclass(frozen=True)
class KeyReading:
    """How a bundle's graph makes the keys of one of its tables."""

    negative_offset: int = 0
    may_be_ids: bool = True
    """Otherwise they are row numbers: the source's own, or those of a vocabulary in the graph."""


def key_readings(graph: gs.Graph) -> dict[int, KeyReading]:
    """The result goes by the tables' ids."""
    lookups = [(n.attrs["table_id"], n.inputs[0], 0) for _, n in all_nodes(graph, INTERACTION)]
    for _, node in all_nodes(graph, LOOKUP):
        lookups += [(each.table_id, each.keys, each.negative_offset) for each in lookups_of(node)]
    readings = {}
    for table_id, keys, own_offset in lookups:
        offset = own_offset or wrapping_offset(keys)
        readings[table_id] = KeyReading(offset, not offset and not is_behind_vocabulary(keys))
    return readings


def gathers_from_constant(node: gs.Node) -> bool:
    return node.op == "Gather" and isinstance(node.inputs[0], gs.Constant)


def id_inputs(graph: gs.Graph) -> list[str]:
    """Name the inputs whose values become keys, directly or through arithmetic."""
    pending = []
    for _, node in all_nodes(graph):
        if node.op == LOOKUP:
            pending += [lookup.keys for lookup in lookups_of(node)]
        elif gathers_from_constant(node):
            pending.append(node.inputs[1])
    seen = set()
    while pending:
        tensor = pending.pop()
        if tensor.name in seen:
            continue
        seen.add(tensor.name)
        if node := producer(tensor, *UNARY, *BROADCASTING, "Concat"):
            pending += node.inputs
        elif node := producer(tensor, *REARRANGING):
            pending.append(node.inputs[0])
    return [t.name for t in graph.inputs if t.name in seen and t.dtype != np.bool_]


def floats_used_as_integers(graph: gs.Graph) -> set[str]:
    """Name the float inputs that the graph casts to integers, such as lengths sent as floats."""
    names = set()
    for _, cast in all_nodes(graph, "Cast"):
        if cast.attrs["to"] in (onnx.TensorProto.INT32, onnx.TensorProto.INT64):
            names.add(skip(cast.inputs[0], *REARRANGING).name)
    return {t.name for t in graph.inputs if t.name in names and "float" in str(t.dtype)}
