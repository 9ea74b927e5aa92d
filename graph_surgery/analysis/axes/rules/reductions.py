"""Operators that combine elements along an axis: reductions, scans and normalisations."""

from collections.abc import Collection

from hotrow.graph_surgery.analysis.axes.facts import Facts, UnprovedError
from hotrow.graph_surgery.analysis.axes.rules.call import (
    Call,
    Rule,
    broadcast,
    check_off_row_axis,
    check_shared,
    positive_axis,
)
from hotrow.graph_surgery.analysis.axes.sizes import ONE

REDUCTIONS = (
    *("ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceMax", "ReduceMean"),
    *("ReduceMin", "ReduceProd", "ReduceSum", "ReduceSumSquare"),
)


def _reduced(data: Facts, axes: Collection[int], keep_dims: bool) -> Facts:
    check_off_row_axis(data, axes, "reduces along")
    if keep_dims:
        return Facts.of([ONE if i in axes else n for i, n in enumerate(data.dims)], data.rows)
    kept = [axis for axis in range(data.rank) if axis not in axes]
    rows = data.rows and data.rows.moved_to(kept.index(data.rows.index))
    return Facts.of([data.dims[axis] for axis in kept], rows)


def _reduce(call: Call) -> Facts:
    data = call.input(0)
    axes = [positive_axis(axis, data.rank) for axis in call.integers("axes", 1) or []]
    if not axes and not call.attribute("noop_with_empty_axes", 0):
        axes = list(range(data.rank))
    return _reduced(data, axes, call.attribute("keepdims", 1))


def _arg_extreme(call: Call) -> Facts:
    data = call.input(0)
    axis = positive_axis(call.attribute("axis", 0), data.rank)
    return _reduced(data, [axis], call.attribute("keepdims", 1))


def _normalised(data: Facts, axes: Collection[int]) -> Facts:
    check_off_row_axis(data, axes, "normalises along")
    return Facts.of(data.dims, data.rows)


def _softmax(call: Call) -> Facts:
    data = call.input(0)
    if call.opset < 13:  # Until then, it worked on `axis` and all later axes together.
        first = positive_axis(call.attribute("axis", 1), data.rank)
        return _normalised(data, range(first, data.rank))
    return _normalised(data, [positive_axis(call.attribute("axis", -1), data.rank)])


def _lp_normalisation(call: Call) -> Facts:
    data = call.input(0)
    return _normalised(data, [positive_axis(call.attribute("axis", -1), data.rank)])


def _layer_normalisation(call: Call) -> list[Facts]:
    data = call.input(0)
    axes = range(positive_axis(call.attribute("axis", -1), data.rank), data.rank)
    result = broadcast([_normalised(data, axes), *call.given_inputs[1:]])
    statistics = _reduced(data, axes, keep_dims=True)
    return [result, statistics, statistics]


def _batch_normalisation(call: Call) -> Facts:
    data = call.input(0)
    check_shared(call.inputs[1:])
    if call.attribute("training_mode", 0) or len(call.node.outputs) > 1:
        raise UnprovedError("is in training mode, so it uses the statistics of the batch")
    return _normalised(data, range(1, data.rank))


def _instance_normalisation(call: Call) -> Facts:
    check_shared(call.inputs[1:])
    return _normalised(call.input(0), range(1, call.input(0).rank))


def _cumulative_sum(call: Call) -> Facts:
    data = call.input(0)
    (axis,) = call.integers("axis", 1) or []
    check_off_row_axis(data, [positive_axis(axis, data.rank)], "accumulates along")
    return Facts.of(data.dims, data.rows)


def _top_k(call: Call) -> Facts:
    data = call.input(0)
    axis = positive_axis(call.attribute("axis", -1), data.rank)
    check_off_row_axis(data, [axis], "sorts along")
    shape = list(data.dims)
    shape[axis] = call.sizes(1)[0] if call.has_input(1) else call.unknown_size("k")
    return Facts.of(shape, data.rows)


RULES: dict[str, Rule] = {
    **dict.fromkeys(REDUCTIONS, _reduce),
    **dict.fromkeys(("ArgMax", "ArgMin"), _arg_extreme),
    **dict.fromkeys(("Hardmax", "LogSoftmax", "Softmax"), _softmax),
    **dict.fromkeys(("LayerNormalization", "RMSNormalization"), _layer_normalisation),
    **dict.fromkeys(("GroupNormalization", "InstanceNormalization"), _instance_normalisation),
    "BatchNormalization": _batch_normalisation,
    "CumSum": _cumulative_sum,
    "LpNormalization": _lp_normalisation,
    "TopK": _top_k,
}
