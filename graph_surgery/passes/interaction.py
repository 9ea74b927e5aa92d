"""A DLRM's dot interaction, fused with its lookup into one HPS_DOT_TRT node, and taken apart again.

stack = Concat(dense as [batch, 1, D], HPS_TRT(keys))      in either order
pairs = Gather(Flatten(MatMul(stack, Transpose(stack))), constant)
out   = Concat(dense, pairs)                               in either order, or absent
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from hotrow.graph_surgery.ir.lookup_nodes import Lookup, hps_attributes, lookups_of, without_offset
from hotrow.graph_surgery.ir.nodes import (
    INTERACTION,
    LOOKUP,
    PADDING_COLUMN,
    add_node,
    constant_value,
    producer,
)

# One warp holds a sample's vectors, with the dense one in its shared memory.
MAX_VECTORS, MAX_WIDTH = 32, 1024


@dataclass(frozen=True)
class _Stack:
    lookup: Lookup
    dense: gs.Tensor
    order: list[int]
    """For each stacked vector, its number in the fused node: 0 is the dense one."""


def _dims_after_batch(tensor: gs.Tensor) -> list[Any] | None:
    return None if tensor.shape is None else list(tensor.shape[1:])


def _match_stack(stack: gs.Tensor) -> _Stack | None:
    concat = producer(stack, "Concat")
    if concat is None or concat.attrs["axis"] not in (1, -2) or len(concat.inputs) != 2:
        return None
    dense_first = producer(concat.inputs[1], LOOKUP) is not None
    lifted, rows = concat.inputs if dense_first else concat.inputs[::-1]
    node, lift = producer(rows, LOOKUP), producer(lifted, "Unsqueeze", "Reshape")
    # Were the rows needed elsewhere too, fusing would look them up twice.
    if node is None or lift is None or len(rows.outputs) != 1:
        return None
    (lookup,) = lookups_of(node)
    width, slots = lookup.width, _dims_after_batch(lookup.keys)
    if slots is None or len(slots) != 1 or slots[0] not in range(1, MAX_VECTORS):
        return None
    if width > MAX_WIDTH or lookup.combiner != "none":
        return None
    if _dims_after_batch(lift.inputs[0]) != [width] or _dims_after_batch(lifted) != [1, width]:
        return None
    keyed = list(range(1, slots[0] + 1))
    return _Stack(lookup, lift.inputs[0], [0, *keyed] if dense_first else [*keyed, 0])


def _match_pairs(gather: gs.Node) -> tuple[_Stack, list[int]] | None:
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
    return stack, [
        stack.order[i // n] * n + stack.order[i % n] for i in (indices % (n * n)).tolist()
    ]


def fuse_interactions(graph: gs.Graph) -> int:
    """Returns how many were fused. The graph must carry inferred shapes, and unmerged lookups."""
    fused = 0
    for gather in [node for node in graph.nodes if node.op == "Gather" and node.outputs]:
        if (match := _match_pairs(gather)) is None:
            continue
        (stack, columns), output = match, gather.outputs[0]
        joint = output.outputs[0] if len(output.outputs) == 1 else None
        if (
            joint is not None
            and joint.op == "Concat"
            and joint.attrs["axis"] in (1, -1)
            and all(part is output or part is stack.dense for part in joint.inputs)
            and all(output is not result for result in graph.outputs)
        ):
            first = len(stack.order) ** 2
            dense = range(first, first + stack.lookup.width)
            columns = [c for part in joint.inputs for c in (columns if part is output else dense)]
            output = joint.outputs[0]
        inputs = [without_offset(graph, stack.lookup).keys, stack.dense]
        attributes = hps_attributes(stack.lookup)
        add_node(graph, INTERACTION, inputs, output, **attributes, columns=columns)
        fused += 1
    graph.cleanup().toposort()
    return fused


def expand_interactions(graph: gs.Graph) -> None:
    """Spell each fused node as HPS_TRT and standard operators, for runtimes on the CPU."""
    for node in [node for node in graph.nodes if node.op == INTERACTION]:
        (keys, dense), output, attributes = node.inputs, node.outputs[0], dict(node.attrs)
        columns, width = np.array(attributes.pop("columns")), attributes["emb_vec_size"]
        name = output.name
        rows = add_node(graph, LOOKUP, [keys], f"{name}/rows", **attributes)
        rows.dtype, rows.shape = np.dtype(np.float32), [*keys.shape, width]
        lifted = add_node(graph, "Reshape", [dense, np.array([-1, 1, width])], f"{name}/dense")
        stack = add_node(graph, "Concat", [lifted, rows], f"{name}/stack", axis=1)
        turned = add_node(graph, "Transpose", [stack], f"{name}/turned", perm=[0, 2, 1])
        products = add_node(graph, "MatMul", [stack, turned], f"{name}/products")
        parts = [add_node(graph, "Flatten", [products], f"{name}/flat", axis=1), dense]
        if PADDING_COLUMN in columns:
            # Index -1 then finds a zero in the last column.
            zeros = np.zeros((width, 1), np.float32)
            parts.append(add_node(graph, "MatMul", [dense, zeros], f"{name}/zero"))
        sources = add_node(graph, "Concat", parts, f"{name}/sources", axis=1)
        add_node(graph, "Gather", [sources, columns], output, axis=1)
    graph.cleanup().toposort()
