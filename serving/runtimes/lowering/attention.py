"""Products of stacks of matrices, and their fusion into scaled dot-product attention."""

import math
from collections.abc import Callable
from typing import Any

import onnx_graphsurgeon as gs
from torch import Tensor
from torch.nn import functional

from hotrow.graph_surgery.analysis.axes.propagate import AxisAnalysis
from hotrow.graph_surgery.ir.nodes import FLOAT32, add_node, only_consumer, producer
from hotrow.serving.runtimes.lowering.tensors import in_row_order

ATTENTION = "FusedAttention"
"""Our operator for softmax(queries @ keys * scale) @ values. The keys come transposed."""

ScalarOf = Callable[[gs.Tensor], float | None]
"""Gives the value of a tensor that is one constant number."""


def _is_head_scale(factor: float) -> bool:
    """The scale becomes part of the compiled code, so a learned one must stay a weight."""
    if not 1e-2 < factor <= 1:
        return False
    return any(math.isclose(factor**-n, round(factor**-n), rel_tol=1e-5) for n in (2, 4))


def _before_scaling(tensor: gs.Tensor, scalar_of: ScalarOf) -> tuple[gs.Tensor, float]:
    if (node := producer(tensor, "Div", "Mul")) and (number := scalar_of(node.inputs[1])):
        factor = number if node.op == "Mul" else 1 / number
        if _is_head_scale(factor):
            return node.inputs[0], factor
    return tensor, 1.0


def fuse_attention(graph: gs.Graph, scalar_of: ScalarOf) -> None:
    """A fused kernel keeps the scores out of memory. Attention with a mask is left as it is."""
    analysis = AxisAnalysis(graph, [])
    for softmax in [node for node in graph.nodes if node.op == "Softmax"]:
        weights, rank = softmax.outputs[0], len(analysis[softmax.inputs[0]].shape or ())
        axis = softmax.attrs.get("axis", -1 if graph.opset >= 13 else 1)
        scores, scale = _before_scaling(softmax.inputs[0], scalar_of)
        first, second = producer(scores, "MatMul"), only_consumer(graph, weights, "MatMul")
        if not (first and second and second.inputs[0] is weights and axis in (-1, rank - 1)):
            continue
        operands = [*first.inputs, second.inputs[1]]
        if any(t.dtype != FLOAT32 or len(analysis[t].shape or ()) < 2 for t in operands):
            continue
        (queries, a), (keys, b) = (_before_scaling(t, scalar_of) for t in first.inputs)
        inputs = [queries, keys, second.inputs[1]]
        add_node(graph, ATTENTION, inputs, second.outputs[0], scale=scale * a * b)
    graph.cleanup().toposort()


def _is_one(size: Any) -> bool:
    return isinstance(size, int) and size == 1


def count_broadcast_axes(stack: Tensor, other: Tensor) -> int:
    """Count the leading axes along which `stack` has one matrix, and `other` may have several."""
    pairs = zip(reversed(stack.shape[:-2]), reversed(other.shape[:-2]), strict=False)
    return sum(_is_one(own) and not _is_one(theirs) for own, theirs in pairs)


def with_shared_operands(
    function: Callable[..., Tensor], rows: Tensor, *matrices: Tensor
) -> Tensor:
    """Apply a function that takes each row of `rows` through stacks of `matrices`.

    Along an axis where the matrices are broadcast, many rows meet the same ones, as when candidates
    attend to one history. Those rows are passed as one taller matrix, so nothing is repeated.
    """
    rank = max(each.ndim for each in (rows, *matrices))
    rows, *others = (each[(None,) * (rank - each.ndim)] for each in (rows, *matrices))
    leading = range(rank - 2)
    folded = [axis for axis in leading if all(_is_one(each.shape[axis]) for each in others)]
    if all(_is_one(rows.shape[axis]) for axis in folded):
        return function(rows, *others)
    order = [*(axis for axis in leading if axis not in folded), *folded, rank - 2, rank - 1]
    moved, kept = in_row_order(rows.permute(order)), rank - 2 - len(folded)
    result = function(moved.flatten(kept, -2), *(each.squeeze(tuple(folded)) for each in others))
    unfolded: Tensor = result.unflatten(kept, moved.shape[kept:-1])
    return unfolded.permute([order.index(axis) for axis in range(rank)])


def attend(queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
    def with_two_leading_axes(*operands: Tensor) -> Tensor:
        """The fused kernels take only [batch, heads, positions, width]."""
        stacks = zip(*(each.shape[:-2] for each in operands), strict=True)
        leading = [next((n for n in sizes if not _is_one(n)), 1) for sizes in stacks]
        heads = leading[-1] if len(leading) > 1 else 1
        q, k, v = (
            in_row_order(x.expand(*leading, -1, -1)).reshape(-1, heads, *x.shape[-2:])
            for x in operands
        )
        result = functional.scaled_dot_product_attention(q, k, v, scale=scale)
        return in_row_order(result).reshape(*leading, *result.shape[-2:])

    return with_shared_operands(with_two_leading_axes, queries, keys.mT, values)
