"""Swaps Gathers for HPS_TRT nodes, and merges the nodes that can share a launch."""

import numpy as np
import onnx_graphsurgeon as gs

from hotrow.graph_surgery.analysis.keys import before_widening
from hotrow.graph_surgery.ir.lookup_nodes import Lookup, add_lookups, lookups_of, without_offset
from hotrow.graph_surgery.ir.nodes import (
    FLOAT32,
    INT64,
    LOOKUP,
    add_cast,
    add_node,
    add_shape,
    all_nodes,
    in_waves,
    onnx_type,
    scopes,
)
from hotrow.graph_surgery.passes.tables import UNKNOWN_MARK, FoundTable, Use


def _keys_of(use: Use) -> gs.Tensor:
    name = use.gather.outputs[0].name
    keys = before_widening(use.encoded.add_keys(use.scope, name) if use.encoded else use.indices)
    return keys if keys.dtype == np.int32 else add_cast(use.scope, keys, INT64, f"{name}/int64")


def swap_lookups(table: FoundTable, model: str, table_id: int) -> list[Lookup]:
    """One node for each Gather, followed by whatever gives its rows their old form."""
    weights, lookups = table.weights, []
    keyed_by_number = not (table.folder or table.vocabulary)
    for use in table.uses:
        graph, result, keys = use.scope, use.gather.outputs[0], _keys_of(use)
        name = result.name
        steps: list[tuple[str, list[object], dict[str, int]]] = []
        if table.vocabulary and table.default_value == UNKNOWN_MARK:
            steps.append(("Where", [], {}))
        if len(weights.shape) != 2:
            shape = add_shape(graph, keys, weights.shape[1:], f"{name}/shape")
            steps.append(("Reshape", [shape], {}))
        if weights.dtype != FLOAT32:
            steps.append(("Cast", [], {"to": onnx_type(weights.dtype)}))

        rows = gs.Variable(f"{name}/rows") if steps else result
        rows.dtype, rows.shape = FLOAT32, None if keys.shape is None else [*keys.shape, table.width]
        offset = table.rows if keyed_by_number else 0
        lookups.append(Lookup(model, table_id, table.width, keys, rows, offset))
        add_lookups(graph, lookups[-1:])
        for step, (op, operands, attributes) in enumerate(steps, 1):
            inputs = _filling_unknown(graph, rows, table) if op == "Where" else [rows, *operands]
            output = result if step == len(steps) else gs.Variable(f"{name}/{op}ed", FLOAT32)
            rows = add_node(graph, op, inputs, output, **attributes)
    return lookups


def _filling_unknown(graph: gs.Graph, rows: gs.Variable, table: FoundTable) -> list[object]:
    assert table.vocabulary
    fallback = np.array(table.weights.values[table.vocabulary.fallback_row], FLOAT32).reshape(-1)
    mark = np.array(UNKNOWN_MARK, FLOAT32)
    return [add_node(graph, "Equal", [rows, mark], f"{rows.name}/unknown"), fallback, rows]


def merge_lookups(graph: gs.Graph) -> int:
    """Lookups that do not wait for each other become one node. Returns how many joined others."""
    merged = 0
    for scope in scopes(graph):
        for wave in in_waves(scope.nodes, lambda node: node.op == LOOKUP):
            if len(lookups := [each for node in wave for each in lookups_of(node)]) > 1:
                add_lookups(scope, lookups)
                merged += len(lookups)
    graph.cleanup().toposort()
    return merged


def simplify_lone_lookups(graph: gs.Graph) -> None:
    """A lookup that is neither pooled nor merged becomes the node that HPS users know."""
    for scope, node in all_nodes(graph, LOOKUP):
        first, *others = lookups_of(node)
        if not others and first.combiner == "none" and first.negative_offset:
            add_lookups(scope, [without_offset(scope, first)])
    graph.cleanup().toposort()
