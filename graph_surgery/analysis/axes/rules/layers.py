"""Matrix products, convolutions, pooling and recurrent layers."""

import math
from collections.abc import Sequence

from hotrow.graph_surgery.analysis.axes.facts import Facts, UnprovedError
from hotrow.graph_surgery.analysis.axes.rules.call import (
    Call,
    Rule,
    as_integers,
    broadcast,
    broadcast_size,
    check_off_row_axis,
    check_shared,
    common_row_axis,
)
from hotrow.graph_surgery.analysis.axes.sizes import ONE, Size

_Labels = Sequence[str]


def _contract(operands: Sequence[tuple[Facts, _Labels]], result: _Labels) -> Facts:
    """Apply an Einstein summation, in which each axis has a label."""
    sizes: dict[str, list[Size]] = {}
    row_axes = []
    for facts, labels in operands:
        for label, size in zip(labels, facts.dims, strict=True):
            sizes.setdefault(label, []).append(size)
        if facts.rows is not None:
            label = labels[facts.rows.index]
            if label not in result:
                raise UnprovedError("sums along the row axis")
            row_axes.append(facts.rows.moved_to(result.index(label)))
    return Facts.of([broadcast_size(sizes[label]) for label in result], common_row_axis(row_axes))


def _leading_labels(count: int) -> list[str]:
    """Label broadcast axes from the right, so that operands of different ranks line up."""
    return [str(axis) for axis in range(-count, 0)]


def _matmul(call: Call) -> Facts:
    left, right = call.input(0), call.input(1)
    left_kept = ["m"] if left.rank > 1 else []
    right_kept = ["n"] if right.rank > 1 else []
    operands = [
        (left, [*_leading_labels(left.rank - 2), *left_kept, "k"]),
        (right, [*_leading_labels(right.rank - 2), "k", *right_kept]),
    ]
    leading = _leading_labels(max(left.rank, right.rank) - 2)
    return _contract(operands, [*leading, *left_kept, *right_kept])


def _gemm(call: Call) -> Facts:
    left = (call.input(0), "km" if call.attribute("transA", 0) else "mk")
    right = (call.input(1), "nk" if call.attribute("transB", 0) else "kn")
    return broadcast([_contract([left, right], "mn"), *call.given_inputs[2:]])


def _einsum_labels(term: str, ellipsis_rank: int) -> list[str]:
    before, ellipsis, after = term.partition("...")
    return [*before, *_leading_labels(ellipsis_rank if ellipsis else 0), *after]


def _einsum(call: Call) -> Facts:
    left, arrow, result = call.attribute("equation").replace(" ", "").partition("->")
    if not arrow:
        once = [letter for letter in left if letter.isalpha() and left.count(letter) == 1]
        result = "..." + "".join(sorted(once))
    operands, widest = [], 0
    for facts, term in zip(call.given_inputs, left.split(","), strict=True):
        ellipsis_rank = facts.rank - len(term.replace("...", ""))
        operands.append((facts, _einsum_labels(term, ellipsis_rank)))
        widest = max(widest, ellipsis_rank)
    return _contract(operands, _einsum_labels(result, widest))


def _window_count(call: Call, axis: int) -> Size:
    """Compute the output's size along the spatial axis with this number, which counts from 0."""
    data = call.input(0)
    spatial_rank, size = data.rank - 2, data.dims[2 + axis].number
    if call.node.op.startswith("Global"):
        return ONE
    if size is None or call.attribute("ceil_mode", 0):
        return call.unknown_size(axis)
    stride = call.attribute("strides", [1] * spatial_rank)[axis]
    if call.attribute("auto_pad", "NOTSET").startswith("SAME"):
        return Size.of(math.ceil(size / stride))
    kernel = call.attribute("kernel_shape") or as_integers(call.input(1).dims[2:])
    dilation = call.attribute("dilations", [1] * spatial_rank)[axis]
    pads = call.attribute("pads", [0] * 2 * spatial_rank)
    padded = size + pads[axis] + pads[spatial_rank + axis]
    return Size.of((padded - dilation * (kernel[axis] - 1) - 1) // stride + 1)


def _sliding_window(call: Call) -> Facts:
    """These take [batch, channels, ...], and work on each batch entry separately."""
    data = call.input(0)
    check_shared(call.inputs[1:])
    check_off_row_axis(data, range(1, data.rank), "slides a window along")
    if len(call.node.outputs) > 1:
        raise UnprovedError("gives indices that count from the start of the batch")
    channels = call.input(1).dims[0] if call.node.op == "Conv" else data.dims[1]
    spatial = [_window_count(call, axis) for axis in range(data.rank - 2)]
    return Facts.of([data.dims[0], channels, *spatial], data.rows)


def _recurrent(call: Call) -> list[Facts]:
    """The inputs are X [steps, batch, features], three weights, lengths and initial states."""
    data = call.input(0)
    if call.attribute("layout", 0):
        raise UnprovedError("has a layout that the analysis does not know")
    check_shared([*call.inputs[1:4], *call.inputs[7:]])
    check_off_row_axis(data, [0, 2], "recurs along")
    for position, batch_axis in ((4, 0), (5, 1), (6, 1)):
        expected = data.rows and data.rows.moved_to(batch_axis)
        if call.has_input(position) and call.input(position).rows != expected:
            raise UnprovedError("lines the rows up with an axis of another meaning")
    steps, batch, _ = data.dims
    directions, _, hidden = call.input(2).dims
    state = Facts.of([directions, batch, hidden], data.rows)
    sequence = Facts.of([steps, directions, batch, hidden], data.rows and data.rows.moved_to(2))
    return [sequence, state, state]


RULES: dict[str, Rule] = {
    **dict.fromkeys(("AveragePool", "Conv", "MaxPool"), _sliding_window),
    **dict.fromkeys(("GlobalAveragePool", "GlobalMaxPool"), _sliding_window),
    **dict.fromkeys(("GRU", "LSTM", "RNN"), _recurrent),
    "Einsum": _einsum,
    "Gemm": _gemm,
    "MatMul": _matmul,
}
