"""Fuses a DLRM's dot interaction with its lookup into one HPS_DOT_TRT node. The pattern is:

stack = Concat(dense as [batch, 1, D], HPS_TRT(keys))      in either order
pairs = Gather(Flatten(MatMul(stack, Transpose(stack))), constant)
out   = Concat(dense, pairs)                               in either order, or absent
"""

from dataclasses import dataclass
from typing import Any

import onnx_graphsurgeon as gs

from hotrow.graph_surgery.ir.lookup_nodes import Lookup, hps_attributes, lookups_of, without_offset
from hotrow.graph_surgery.ir.nodes import (
    INTERACTION,
    LOOKUP,
    add_node,
    constant_value,
    producer,
)

# The kernel gives each sample one warp, and keeps the dense vector in shared memory.
MAX_VECTORS, MAX_WIDTH = 32, 1024


@dataclass(frozen=True)
class _Stack:
    lookup: Lookup
    dense: gs.Tensor
    order: list[int]
    """For each stacked vector, its number in the fused node, where 0 is the dense one."""


def _dims_after_batch(tensor: gs.Tensor) -> list[Any] | None:
    return None if tensor.shape is None else list(tensor.shape[1:])


def _match_stack(stack: gs.Tensor) -> _Stack | None:
    concat = producer(stack, "Concat")
    if concat is None or concat.attrs["axis"] not in (1, -2) or len(concat.inputs) != 2:
        return None
    dense_first = producer(concat.inputs[1], LOOKUP) is not None
    reshaped_dense, rows = concat.inputs if dense_first else concat.inputs[::-1]
    node, reshape = producer(rows, LOOKUP), producer(reshaped_dense, "Unsqueeze", "Reshape")
    # If another node needs the rows too, fusing would look them up twice.
    if node is None or reshape is None or len(rows.outputs) != 1:
        return None
    (lookup,) = lookups_of(node)
    width, slots = lookup.width, _dims_after_batch(lookup.keys)
    if slots is None or len(slots) != 1 or slots[0] not in range(1, MAX_VECTORS):
        return None
    if width > MAX_WIDTH or lookup.combiner != "none":
        return None
    dense = reshape.inputs[0]
    if _dims_after_batch(dense) != [width] or _dims_after_batch(reshaped_dense) != [1, width]:
        return None
    looked_up = list(range(1, slots[0] + 1))
    return _Stack(lookup, dense, [0, *looked_up] if dense_first else [*looked_up, 0])


def _match_pairs(gather: gs.Node) -> tuple[_Stack, list[int]] | None:
    """Return the stack, and the products that the Gather picks in the fused node's numbering."""
    indices, flat = constant_value(gather.inputs[1]), gather.inputs[0]
    flatten = producer(flat, "Reshape", "Flatten")
    if indices is None or indices.ndim != 1 or flatten is None:
        return None
    product = producer(flatten.inputs[0], "MatMul")
    transpose = product and producer(product.inputs[1], "Transpose")
    if not product or not transpose or transpose.inputs[0] is not product.inputs[0]:
        return None
    stack = _match_stack(product.inputs[0])
    if stack is None or list(transpose.attrs.get("perm", [])) != [0, 2, 1]:
        return None
    n = len(stack.order)
    if gather.attrs.get("axis", 0) not in (1, -1) or _dims_after_batch(flat) != [n * n]:
        return None
    if indices.size == 0 or not -n * n <= indices.min() <= indices.max() < n * n:
        return None
    if any(len(tensor.outputs) != 1 for tensor in (flat, flatten.inputs[0], product.inputs[1])):
        return None
    pairs = [divmod(index, n) for index in (indices % (n * n)).tolist()]
    return stack, [stack.order[row] * n + stack.order[column] for row, column in pairs]


def fuse_interactions(graph: gs.Graph) -> int:
    """Return how many were fused. The graph needs inferred shapes, and lookups not yet merged."""
    fused = 0
    for gather in [node for node in graph.nodes if node.op == "Gather" and node.outputs]:
        match = _match_pairs(gather)
        if match is None:
            continue
        stack, columns = match
        output = gather.outputs[0]
        concat = output.outputs[0] if len(output.outputs) == 1 else None
        if (
            concat is not None
            and concat.op == "Concat"
            and concat.attrs["axis"] in (1, -1)
            and all(part is output or part is stack.dense for part in concat.inputs)
            and all(output is not result for result in graph.outputs)
        ):
            # The fused node numbers the dense vector's columns after all the products.
            first = len(stack.order) ** 2
            dense_columns = range(first, first + stack.lookup.width)
            pair_columns, columns = columns, []
            for part in concat.inputs:
                columns += pair_columns if part is output else dense_columns
            output = concat.outputs[0]
        inputs = [without_offset(graph, stack.lookup).keys, stack.dense]
        attributes = hps_attributes(stack.lookup)
        add_node(graph, INTERACTION, inputs, output, **attributes, columns=columns)
        fused += 1
    graph.cleanup().toposort()
    return fused
