"""Replaces Gathers with HPS_TRT nodes, and merges the nodes that can share a kernel launch."""

import numpy as np
import onnx_graphsurgeon as gs

from hotrow.graph_surgery.analysis.key_paths import before_widening
from hotrow.graph_surgery.ir.item_nodes import is_item_lookup
from hotrow.graph_surgery.ir.lookup_nodes import Lookup, add_lookups, lookups_of, without_offset
from hotrow.graph_surgery.ir.nodes import (
    FLOAT32,
    INT64,
    LOOKUP,
    add_cast,
    add_node,
    add_shape,
    all_nodes,
    group_by_depth,
    scopes,
)
from hotrow.graph_surgery.passes.found_table import UNKNOWN_MARK, FoundTable, Use


def _keys_of(use: Use) -> gs.Tensor:
    name = use.gather.outputs[0].name
    keys = before_widening(use.encoded.add_keys(use.scope, name) if use.encoded else use.indices)
    return keys if keys.dtype == np.int32 else add_cast(use.scope, keys, INT64, f"{name}/int64")


def _fill_unknown_rows(graph: gs.Graph, rows: gs.Variable, table: FoundTable) -> gs.Variable:
    """Replace the marker that unknown ids get with the vocabulary's learned row for them."""
    assert table.vocabulary
    fallback = np.array(table.weights.values[table.vocabulary.fallback_row], FLOAT32).reshape(-1)
    mark = np.array(UNKNOWN_MARK, FLOAT32)
    is_unknown = add_node(graph, "Equal", [rows, mark], f"{rows.name}/unknown")
    filled = gs.Variable(f"{rows.name}/filled", FLOAT32)
    return add_node(graph, "Where", [is_unknown, fallback, rows], filled)


def _swap_lookup(table: FoundTable, use: Use, model: str, table_id: int) -> Lookup:
    graph, weights, result, keys = use.scope, table.weights, use.gather.outputs[0], _keys_of(use)
    name = result.name
    needs_filling = table.vocabulary is not None and table.default_value == UNKNOWN_MARK
    needs_reshape, needs_cast = len(weights.shape) != 2, weights.dtype != FLOAT32

    rows = gs.Variable(f"{name}/rows") if needs_filling or needs_reshape or needs_cast else result
    rows.dtype = FLOAT32
    rows.shape = None if keys.shape is None else [*keys.shape, table.width]
    lookup = Lookup(model, table_id, table.width, keys, rows, table.negative_offset)
    add_lookups(graph, [lookup])

    if needs_filling:
        rows = _fill_unknown_rows(graph, rows, table)
    if needs_reshape:
        shape = add_shape(graph, keys, weights.shape[1:], f"{name}/shape")
        rows = add_node(graph, "Reshape", [rows, shape], gs.Variable(f"{name}/reshaped", FLOAT32))
    if needs_cast:
        rows = add_cast(graph, rows, weights.dtype, f"{name}/cast")
    if rows is not result:
        # The last of those nodes takes over the Gather's output.
        last_node = rows.inputs[0]
        result.inputs.clear()
        last_node.outputs = [result]
    return lookup


def swap_lookups(table: FoundTable, model: str, table_id: int) -> list[Lookup]:
    """Replace each Gather with a lookup, and nodes that restore the rows' shape and type."""
    return [_swap_lookup(table, use, model, table_id) for use in table.uses]


def _may_merge(node: gs.Node) -> bool:
    """A node's outputs share one type, and only the items' features may never be narrowed."""
    return node.op == LOOKUP and not is_item_lookup(node)


def merge_lookups(graph: gs.Graph) -> int:
    """Merge lookups that do not depend on each other into one node, and return how many were."""
    merged = 0
    for scope in scopes(graph):
        for group in group_by_depth(scope.nodes, _may_merge):
            lookups = [each for node in group for each in lookups_of(node)]
            if len(lookups) > 1:
                add_lookups(scope, lookups)
                merged += len(lookups)
    graph.cleanup().toposort()
    return merged


def simplify_lone_lookups(graph: gs.Graph) -> None:
    """Write each lookup that is neither pooled nor merged as version 1 of the node, as HPS has."""
    for scope, node in all_nodes(graph, LOOKUP):
        first, *others = lookups_of(node)
        if not others and first.combiner == "none" and first.negative_offset:
            add_lookups(scope, [without_offset(scope, first)])
    graph.cleanup().toposort()
