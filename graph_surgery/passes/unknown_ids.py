"""Keeps one item from failing a whole request in a table that stays in the graph.

An item's id, or an id among its features, may be newer than the model. A lookup gives a row of
zeros for an id that its table lacks, but a Gather fails. So each constant that such ids index gets
one more row, of zeros, and indices out of range are sent there.
"""

import numpy as np
import onnx_graphsurgeon as gs

from hotrow.common.errors import HotrowError
from hotrow.graph_surgery.ir.item_nodes import BELOW_END
from hotrow.graph_surgery.ir.nodes import INT64, add_cast, add_node, all_nodes, reads, upstream

_BOOL = np.dtype(np.bool_)


def _inputs_behind(tensor: gs.Tensor) -> set[str]:
    """Name the graph inputs that `tensor` is computed from."""
    read = [tensor, *(each for node in upstream([tensor]) for each in reads(node))]
    return {each.name for each in read if isinstance(each, gs.Variable) and not each.inputs}


def _indexed_axis(node: gs.Node) -> int | None:
    """PyTorch's exporter writes `table[ids]` as a GatherND whose indices have one coordinate."""
    if node.op == "Gather":
        return int(node.attrs.get("axis", 0))
    has_one_coordinate = list(node.inputs[1].shape or [])[-1:] == [1]
    return 0 if has_one_coordinate and not node.attrs.get("batch_dims") else None


def _add_row_of_zeros(graph: gs.Graph, node: gs.Node, axis: int) -> None:
    (table, indices), name = node.inputs, node.outputs[0].name
    rows, shape = table.shape[axis], list(table.shape)

    def compute(op: str, inputs: list[object], suffix: str) -> gs.Variable:
        dtype = _BOOL if op in ("Less", "Greater", "And") else INT64
        return add_node(graph, op, inputs, gs.Variable(name + suffix, dtype, indices.shape))

    index, end = add_cast(graph, indices, INT64, f"{name}/index"), np.array(rows)
    below_end = compute("Less", [index, end], BELOW_END)
    above_start = compute("Greater", [index, np.array(-rows - 1)], "/above_start")
    in_range = compute("And", [below_end, above_start], "/in_range")
    # A negative index counts from the end, which the new row would move.
    is_negative = compute("Less", [index, np.array(0)], "/is_negative")
    from_end = compute("Add", [index, end], "/from_end")
    position = compute("Where", [is_negative, from_end, index], "/position")
    safe = compute("Where", [in_range, position, end], "/safe_index")

    shape[axis] = 1
    zeros = np.zeros(shape, table.dtype)
    shape[axis] = rows + 1
    longer = gs.Variable(f"{name}/with_zeros", table.dtype, shape)
    node.inputs = [add_node(graph, "Concat", [table, zeros], longer, axis=axis % len(shape)), safe]


def allow_unknown_ids(graph: gs.Graph, item_inputs: set[str]) -> None:
    for scope, node in all_nodes(graph, "Gather", "GatherND"):
        (table, indices), axis = node.inputs, _indexed_axis(node)
        has_sizes = table.shape and all(isinstance(size, int) for size in table.shape)
        if axis is None or not has_sizes or table.dtype is None:
            continue
        if not item_inputs & _inputs_behind(indices) or _inputs_behind(table):
            continue
        if graph.opset < 9:
            raise HotrowError(
                f"--items: in opset {graph.opset}, an unknown id would fail in the table "
                f"{table.name}; move it with --min-rows 1, or export with opset 9 or later"
            )
        _add_row_of_zeros(scope, node, axis)
    graph.cleanup().toposort()
