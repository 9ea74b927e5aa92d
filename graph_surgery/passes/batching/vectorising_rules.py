"""How each operator computes, for every entry of a new leading axis, what it computed for one.

A rule edits its node in place, or redefines the node's outputs. An operator that has no rule here
keeps its model's requests from being joined.
"""

import string
from collections.abc import Callable, Sequence

import numpy as np
import onnx_graphsurgeon as gs

from hotrow.graph_surgery.analysis.axes.rules.elementwise import BROADCASTING, UNARY
from hotrow.graph_surgery.analysis.axes.rules.reductions import REDUCTIONS
from hotrow.graph_surgery.analysis.axes.sizes import ONE
from hotrow.graph_surgery.ir.builder import integers
from hotrow.graph_surgery.ir.nodes import INT64, INTERACTION
from hotrow.graph_surgery.passes.batching.stacking import Level, NotVectorisedError, Stacking

Rule = Callable[[Stacking, gs.Node, Level], None]

# The operators that work along one axis, each with its default axis.
_ALONG_AXIS = {
    **dict.fromkeys(("ArgMax", "ArgMin", "Split"), 0),
    **dict.fromkeys(("LayerNormalization", "LpNormalization", "RMSNormalization"), -1),
    **dict.fromkeys(("DequantizeLinear", "QuantizeLinear"), 1),
    **dict.fromkeys(("OneHot", "TopK"), -1),
}
_SOFTMAXES = ("Hardmax", "LogSoftmax", "Softmax")
# These have a batch axis of their own. It is given for each input that has it, and each output.
_ON_FIRST_AXIS = ({0: 0}, (0,))
_OWN_BATCH_AXES: dict[str, tuple[dict[int, int], tuple[int, ...]]] = {
    **dict.fromkeys(("AveragePool", "Conv", "MaxPool"), _ON_FIRST_AXIS),
    **dict.fromkeys(("GlobalAveragePool", "GlobalMaxPool"), _ON_FIRST_AXIS),
    **dict.fromkeys(("GroupNormalization", "InstanceNormalization"), _ON_FIRST_AXIS),
    **dict.fromkeys(("GRU", "LSTM", "RNN"), ({0: 1, 4: 0, 5: 1, 6: 1}, (2, 1, 1))),
    "BatchNormalization": _ON_FIRST_AXIS,
    INTERACTION: ({0: 0, 1: 0}, (0,)),
}


def _shifted(axis: int) -> int:
    return axis + 1 if axis >= 0 else axis


def _check_constant(stacking: Stacking, node: gs.Node, tensors: Sequence[gs.Tensor]) -> None:
    if any(stacking.level_of(tensor) for tensor in tensors):
        raise NotVectorisedError(f"{node.op} takes a parameter from the request")


def _on_first_input(stacking: Stacking, node: gs.Node, level: Level) -> None:
    _check_constant(stacking, node, node.inputs[1:])
    node.inputs[0] = stacking.stacked(node.inputs[0], level)


def _cast_like(stacking: Stacking, node: gs.Node, level: Level) -> None:
    node.inputs[0] = stacking.stacked(node.inputs[0], level)


def _broadcasting(stacking: Stacking, node: gs.Node, level: Level) -> None:
    rank = max(stacking.rank_of(tensor) for tensor in node.inputs)
    node.inputs = [stacking.aligned(tensor, level, rank) for tensor in node.inputs]


def _along_axis(stacking: Stacking, node: gs.Node, level: Level) -> None:
    _on_first_input(stacking, node, level)
    default = _ALONG_AXIS.get(node.op, -1 if stacking.builder.graph.opset >= 13 else 1)
    if "axis" in node.attrs or default >= 0:
        node.attrs["axis"] = _shifted(node.attrs.get("axis", default))


def _all_along_axis(stacking: Stacking, node: gs.Node, level: Level) -> None:
    node.inputs = [stacking.stacked(tensor, level) for tensor in node.inputs]
    node.attrs["axis"] = _shifted(node.attrs.get("axis", 0))


def _along_axes(stacking: Stacking, node: gs.Node, level: Level) -> None:
    data, given = node.inputs[0], [tensor for tensor in node.inputs[1:] if tensor.name]
    axes = stacking.numbers_in(given[0]) if given else list(node.attrs.get("axes", []))
    if not axes and node.op == "Squeeze":
        dims = stacking.analysis[data].shape
        if dims is None or any(size.number is None for size in dims):
            raise NotVectorisedError("Squeeze names no axes")
        axes = [axis for axis, size in enumerate(dims) if size == ONE]
    elif not axes and not node.attrs.get("noop_with_empty_axes"):
        axes = list(range(stacking.rank_of(data)))
    stacked, shifted = stacking.stacked(data, level), [_shifted(axis) for axis in axes]
    first_with_input = 13 if node.op in ("ReduceSum", "Squeeze", "Unsqueeze") else 18
    if not axes:
        stacking.builder.redefine(node.outputs[0], stacked)
    elif stacking.builder.graph.opset >= first_with_input:
        node.inputs = [stacked, stacking.builder.constant(integers(*shifted))]
    else:
        node.inputs, node.attrs["axes"] = [stacked], shifted


def _cumulative_sum(stacking: Stacking, node: gs.Node, level: Level) -> None:
    (axis,) = stacking.numbers_in(node.inputs[1])
    _on_first_input(stacking, node, level)
    node.inputs[1] = stacking.builder.constant(np.int64(_shifted(axis)))


def _transpose(stacking: Stacking, node: gs.Node, level: Level) -> None:
    order = node.attrs.get("perm") or reversed(range(stacking.rank_of(node.inputs[0])))
    _on_first_input(stacking, node, level)
    node.attrs["perm"] = [0, *(axis + 1 for axis in order)]


def _reshape(stacking: Stacking, node: gs.Node, level: Level) -> None:
    """A 0 in the target copies the size at its own position, and both positions move by one."""
    _on_first_input(stacking, node, level)
    node.inputs[1] = stacking.builder.vector(stacking.count(level), node.inputs[1])


def _flatten(stacking: Stacking, node: gs.Node, level: Level) -> None:
    builder, data = stacking.builder, stacking.stacked(node.inputs[0], level)
    axes = range(stacking.rank_of(node.inputs[0]))[: node.attrs.get("axis", 1)]
    rows = builder.vector(1)
    for axis in axes:
        rows = builder.add("Mul", rows, builder.sizes(data, [axis + 1]))
    builder.redefine(node.outputs[0], builder.reshape(data, stacking.count(level), rows, -1))


def _expand(stacking: Stacking, node: gs.Node, level: Level) -> None:
    _check_constant(stacking, node, node.inputs[1:])
    node.inputs[0] = stacking.aligned(node.inputs[0], level, stacking.rank_of(node.outputs[0]))


def _tile(stacking: Stacking, node: gs.Node, level: Level) -> None:
    _on_first_input(stacking, node, level)
    node.inputs[1] = stacking.builder.vector(1, node.inputs[1])


def _slice(stacking: Stacking, node: gs.Node, level: Level) -> None:
    if len(node.inputs) > 3 and node.inputs[3].name:
        axes = stacking.numbers_in(node.inputs[3])
    else:
        axes = list(range(stacking.analysis[node.inputs[1]].dims[0].at(0)))
    _on_first_input(stacking, node, level)
    dtype = node.inputs[1].dtype or INT64
    shifted = stacking.builder.constant(np.array([_shifted(axis) for axis in axes], dtype))
    node.inputs = [*node.inputs[:3], shifted, *node.inputs[4:]]


def _pad(stacking: Stacking, node: gs.Node, level: Level) -> None:
    builder = stacking.builder
    if len(node.inputs) > 3 and node.inputs[3].name:
        axes = stacking.numbers_in(node.inputs[3])
        node.inputs[3] = builder.constant(integers(*map(_shifted, axes)))
    else:
        pads = stacking.numbers_in(node.inputs[1])
        node.inputs[1] = builder.vector(0, *pads[: len(pads) // 2], 0, *pads[len(pads) // 2 :])
    _on_first_input(stacking, node, level)


def _gather(stacking: Stacking, node: gs.Node, level: Level) -> None:
    builder, (data, indices) = stacking.builder, node.inputs
    axis = node.attrs.get("axis", 0) % stacking.rank_of(data)
    if not stacking.level_of(indices):
        node.inputs[0], node.attrs["axis"] = stacking.at_level(data, level), axis + 1
    elif axis != 0:
        raise NotVectorisedError("Gather picks along a later axis by the request's values")
    elif not stacking.level_of(data):
        node.inputs[1] = stacking.at_level(indices, level)
    else:
        wide = builder.cast(stacking.at_level(indices, level), INT64)
        tuples = builder.with_axes("Unsqueeze", wide, [-1])
        picked = builder.add("GatherND", stacking.at_level(data, level), tuples, batch_dims=1)
        builder.redefine(node.outputs[0], picked)


def _gather_nd(stacking: Stacking, node: gs.Node, level: Level) -> None:
    node.inputs = [stacking.stacked(tensor, level) for tensor in node.inputs]
    node.attrs["batch_dims"] = node.attrs.get("batch_dims", 0) + 1


def _matmul(stacking: Stacking, node: gs.Node, level: Level) -> None:
    """A vector with a leading axis would be taken for a matrix, so it is made into one."""
    builder, ranks = stacking.builder, [stacking.rank_of(tensor) for tensor in node.inputs]
    rank = max(2, *ranks)
    operands = [stacking.aligned(tensor, level, rank) for tensor in node.inputs]
    added = []
    if ranks[1] == 1 and stacking.level_of(node.inputs[1]):
        operands[1] = builder.add("Transpose", operands[1], perm=[*range(rank - 1), rank, rank - 1])
        added.append(-1)
    elif ranks[1] == 1:
        operands[1] = builder.with_axes("Unsqueeze", operands[1], [1])
        added.append(-1)
    if ranks[0] == 1:
        if not stacking.level_of(node.inputs[0]):
            operands[0] = builder.with_axes("Unsqueeze", operands[0], [0])
        added.append(-2)
    product = builder.add("MatMul", *operands)
    builder.redefine(node.outputs[0], builder.with_axes("Squeeze", product, added))


def _gemm(stacking: Stacking, node: gs.Node, level: Level) -> None:
    builder = stacking.builder

    def operand(position: int, is_transposed: bool, factor: float) -> gs.Tensor:
        tensor = node.inputs[position]
        if isinstance(tensor, gs.Constant):
            values = tensor.values.T if is_transposed else tensor.values
            return builder.constant(values * np.array(factor, values.dtype))
        result = stacking.aligned(tensor, level, 2)
        if is_transposed:
            order = [0, 2, 1] if stacking.level_of(tensor) else [1, 0]
            result = builder.add("Transpose", result, perm=order)
        return result if factor == 1 else builder.add("Mul", result, np.array(factor, tensor.dtype))

    attribute = node.attrs.get
    left = operand(0, attribute("transA"), 1)
    result = builder.add("MatMul", left, operand(1, attribute("transB"), attribute("alpha", 1)))
    if len(node.inputs) > 2 and node.inputs[2].name:
        result = builder.add("Add", result, operand(2, False, attribute("beta", 1)))
    builder.redefine(node.outputs[0], result)


def _einsum(stacking: Stacking, node: gs.Node, level: Level) -> None:
    left, arrow, result = node.attrs["equation"].partition("->")
    if not arrow:
        raise NotVectorisedError("Einsum does not name its result's axes")
    label = min(set(string.ascii_lowercase) - set(left))
    pairs = zip(node.inputs, left.split(","), strict=True)
    terms = [label + term if stacking.level_of(tensor) else term for tensor, term in pairs]
    node.attrs["equation"] = f"{','.join(terms)}->{label}{result}"
    node.inputs = [stacking.at_level(tensor, level) for tensor in node.inputs]


def _into_own_batch(stacking: Stacking, node: gs.Node, level: Level) -> None:
    """The leading axis is merged into the operator's own batch axis, and split off again."""
    builder, (input_axes, output_axes) = stacking.builder, _OWN_BATCH_AXES[node.op]
    if node.attrs.get("layout") or node.attrs.get("training_mode"):
        raise NotVectorisedError(f"{node.op} has a layout or a mode that is not known")

    def sizes(
        tensor: gs.Tensor, original: gs.Tensor, axes: range, by: int
    ) -> list[int | gs.Tensor]:
        dims = stacking.analysis[original].dims
        return [dims[axis].number or builder.sizes(tensor, [axis + by]) for axis in axes]

    for position, tensor in enumerate(list(node.inputs)):
        if position not in input_axes or not tensor.name:
            _check_constant(stacking, node, [tensor])
            continue
        axis, rank, data = (
            input_axes[position],
            stacking.rank_of(tensor),
            stacking.stacked(tensor, level),
        )
        shape = [
            *sizes(data, tensor, range(axis), 1),
            -1,
            *sizes(data, tensor, range(axis + 1, rank), 1),
        ]
        if axis:
            data = builder.add(
                "Transpose", data, perm=[*range(1, axis + 1), 0, *range(axis + 1, rank + 1)]
            )
        node.inputs[position] = merged = builder.reshape(data, *shape)
        merged.shape = [size if isinstance(size, int) and size > 0 else None for size in shape]
    for position, (output, axis) in enumerate(zip(list(node.outputs), output_axes, strict=False)):
        if not output.name:
            continue
        rank = stacking.rank_of(output)
        node.outputs[position] = merged = builder.variable(output.dtype)
        before, after = (
            sizes(merged, output, range(axis), 0),
            sizes(merged, output, range(axis + 1, rank), 0),
        )
        split = builder.reshape(merged, *before, stacking.count(level), -1, *after)
        if axis:
            split = builder.add(
                "Transpose", split, perm=[axis, *range(axis), *range(axis + 1, rank + 1)]
            )
        builder.redefine(output, split)


RULES: dict[str, Rule] = {
    **dict.fromkeys(BROADCASTING, _broadcasting),
    **dict.fromkeys((*UNARY, "Clip", "Dropout", "Trilu"), _on_first_input),
    **dict.fromkeys((*_ALONG_AXIS, *_SOFTMAXES), _along_axis),
    **dict.fromkeys(("Concat", "GatherElements", "ScatterElements"), _all_along_axis),
    **dict.fromkeys((*REDUCTIONS, "Squeeze", "Unsqueeze"), _along_axes),
    **dict.fromkeys(_OWN_BATCH_AXES, _into_own_batch),
    "CastLike": _cast_like,
    "CumSum": _cumulative_sum,
    "Einsum": _einsum,
    "Expand": _expand,
    "Flatten": _flatten,
    "Gather": _gather,
    "GatherND": _gather_nd,
    "Gemm": _gemm,
    "MatMul": _matmul,
    "Pad": _pad,
    "Reshape": _reshape,
    "Slice": _slice,
    "Tile": _tile,
    "Transpose": _transpose,
}
