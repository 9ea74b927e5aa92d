"""Fuses a lookup with the sum or mean over its keys' last axis, and with any weights or masks."""

from dataclasses import dataclass, replace

import numpy as np
import onnx_graphsurgeon as gs

from hotrow.graph_surgery.ir.lookup_nodes import Lookup, add_lookups, lookups_of
from hotrow.graph_surgery.ir.nodes import (
    FLOAT32,
    LOOKUP,
    add_cast,
    add_node,
    add_shape,
    add_unsqueeze,
    all_nodes,
    axes_of,
    only_consumer,
    producer,
    replace_input,
    scalar_value,
)

_SCALINGS = ("Mul", "Where", "Add")
_REDUCTIONS = ("ReduceSum", "ReduceMean")


@dataclass(frozen=True)
class _Factor:
    """A weight or a mask that has at most one value for each key."""

    tensor: gs.Tensor
    negated: bool = False


def _per_key_source(tensor: gs.Tensor, keys: gs.Tensor) -> gs.Tensor | None:
    """Return `tensor` as it was before being expanded to the rows' width, or None if it varies."""
    while True:
        shape = tensor.shape
        if shape is not None and list(shape[-1:]) in ([], [1]):
            # It must not make the rows larger by broadcasting.
            pairs = zip(reversed(shape[:-1]), reversed(keys.shape), strict=False)
            widens = len(shape) > len(keys.shape) + 1 or any(k == 1 and n != 1 for n, k in pairs)
            return None if widens else tensor
        node = producer(tensor, "Expand", "Cast")
        if node is None or (node.op == "Cast" and node.inputs[0].dtype not in (np.bool_, np.int64)):
            return None
        if node.op == "Cast" and tensor.dtype != FLOAT32:
            return None
        tensor = node.inputs[0]


def _factors_of(node: gs.Node, rows: gs.Tensor, keys: gs.Tensor) -> list[_Factor] | None:
    """Return the factors by which `node` scales each row, or None if it does anything else."""
    if node.op == "Where":
        condition, chosen, otherwise = node.inputs
        mask, negated = _per_key_source(condition, keys), otherwise is rows
        is_mask = mask is not None and scalar_value(chosen if negated else otherwise) == 0
        return [_Factor(mask, negated)] if is_mask else None
    operand = node.inputs[1] if node.inputs[0] is rows else node.inputs[0]
    other = _per_key_source(operand, keys)
    if other is None:
        return None
    if node.op == "Mul":
        return [_Factor(other)]
    # tf2onnx writes Where(mask, rows, 0) as mask * rows + Not(mask) * 0.
    product = producer(other, "Mul")
    adds_zero = product is not None and any(scalar_value(each) == 0 for each in product.inputs)
    return [] if adds_zero else None


def _add_weights(graph: gs.Graph, factors: list[_Factor], keys: gs.Tensor, name: str) -> gs.Tensor:
    product = None
    for i, factor in enumerate(factors):
        part = factor.tensor
        if factor.negated:
            part = add_node(graph, "Not", [part], f"{name}/kept{i}")
        part = add_cast(graph, part, FLOAT32, f"{name}/factor{i}")
        product = part if i == 0 else add_node(graph, "Mul", [product, part], f"{name}/product{i}")
    shape = add_shape(graph, keys, [1], f"{name}/weights_shape")
    return add_node(graph, "Expand", [product, shape], gs.Variable(f"{name}/weights", FLOAT32))


def _shapes_from_keys(graph: gs.Graph, unpooled: list[gs.Tensor], lookup: Lookup) -> None:
    """Compute shapes from the keys, so that no Shape node still needs the unpooled rows."""
    for node in [node for rows in unpooled for node in rows.outputs if node.op == "Shape"]:
        result = node.outputs[0]
        all_axes = np.arange(len(lookup.keys.shape) + 1)
        axes = all_axes[node.attrs.get("start") : node.attrs.get("end")]
        whole = add_shape(graph, lookup.keys, [lookup.width], f"{result.name}/whole")
        add_node(graph, "Gather", [whole, axes], result)


def _pool(graph: gs.Graph, lookup: Lookup) -> bool:
    """Follow the rows through their scalings to a reduction, and fuse them all if possible."""
    keys, unpooled, factors = lookup.keys, [lookup.rows], []
    while node := only_consumer(graph, unpooled[-1], *_SCALINGS, *_REDUCTIONS, ignoring="Shape"):
        if node.op in _REDUCTIONS:
            break
        if (found := _factors_of(node, unpooled[-1], keys)) is None:
            return False
        factors += found
        unpooled.append(node.outputs[0])
    if node is None or (factors and graph.opset < 9):
        return False
    bag_axis = len(keys.shape) - 1
    axes = {axis % (bag_axis + 2) for axis in axes_of(node) or []}
    shapes = [user for rows in unpooled for user in rows.outputs if user.op == "Shape"]
    if bag_axis not in axes or not all(any(s is own for own in graph.nodes) for s in shapes):
        return False

    _shapes_from_keys(graph, unpooled, lookup)
    result, name = node.outputs[0], f"{node.outputs[0].name}/bags"
    is_mean = node.op == "ReduceMean"
    if is_mean and factors:
        # The pooled mean divides by the weights' sum, but ReduceMean by the keys' count.
        shape = add_node(graph, "Shape", [keys], f"{name}/shape")
        size = add_node(graph, "Gather", [shape, np.array(bag_axis)], f"{name}/size")
        count = add_cast(graph, size, FLOAT32, f"{name}/count")
        factors.append(_Factor(add_node(graph, "Reciprocal", [count], f"{name}/share")))
    replaces_reduction = len(axes) == 1 and not node.attrs.get("keepdims", 1)
    bags = result if replaces_reduction else gs.Variable(name)
    bags.dtype, bags.shape = FLOAT32, [*keys.shape[:-1], lookup.width]
    pooled = replace(
        lookup,
        rows=bags,
        combiner="mean" if is_mean and not factors else "sum",
        weights=_add_weights(graph, factors, keys, name) if factors else None,
    )
    add_lookups(graph, [pooled])
    if len(axes) > 1:  # The reduction stays for its other axes, and sees bags of one row.
        replace_input(
            node, unpooled[-1], add_unsqueeze(graph, bags, bag_axis, f"{name}/unsqueezed")
        )
    elif not replaces_reduction:
        add_unsqueeze(graph, bags, bag_axis, result)
    return True


def pool_lookups(graph: gs.Graph) -> int:
    """Return how many were pooled. A lookup whose rows have another user is left as it is."""
    pooled = 0
    for scope, node in all_nodes(graph, LOOKUP):
        (lookup,) = lookups_of(node)
        if lookup.combiner == "none" and lookup.keys.shape and _pool(scope, lookup):
            pooled += 1
    graph.cleanup().toposort()
    return pooled
