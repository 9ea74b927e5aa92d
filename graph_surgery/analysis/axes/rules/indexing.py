"""Operators that select or place elements by index."""

from hotrow.graph_surgery.analysis.axes.facts import Facts, UnprovedError
from hotrow.graph_surgery.analysis.axes.rules.call import (
    Call,
    Rule,
    as_integers,
    check_off_row_axis,
    check_shared,
    common_row_axis,
    positive_axis,
    shifted,
)
from hotrow.graph_surgery.analysis.axes.sizes import ONE, ZERO, Size

# Exporters write "to the end of the axis" as the largest int32 or int64.
# tf2onnx ends an open slice here, and other exporters further on. No request has a longer axis.
_END_OF_AXIS = 10**9


def slice_settings(call: Call) -> list[tuple[int, Size, Size, int]]:
    """Return the axis, start, end and step of each axis that a Slice cuts."""
    if call.has_input(1):
        starts, ends = call.sizes(1), call.sizes(2)
    else:
        starts = [Size.of(start) for start in call.attribute("starts")]
        ends = [Size.of(end) for end in call.attribute("ends")]
    given_axes = call.integers("axes", 3) or range(len(starts))
    axes = [positive_axis(axis, call.input(0).rank) for axis in given_axes]
    steps = call.integers("steps", 4) or [1] * len(starts)
    return list(zip(axes, starts, ends, steps, strict=True))


def _slice(call: Call) -> Facts:
    data = call.input(0)
    shape = list(data.dims)
    for axis, start, end, step in slice_settings(call):
        size = shape[axis]
        reaches_end = end.minimum >= _END_OF_AXIS or (end - size).minimum >= 0
        if start == ZERO and step == 1 and reaches_end:
            continue
        check_off_row_axis(data, [axis], "cuts")
        if start.depends_on_rows or end.depends_on_rows:
            raise UnprovedError("cuts at a position that depends on the number of rows")
        if size.number is not None and start.number is not None and end.number is not None:
            shape[axis] = Size.of(len(range(size.number)[start.number : end.number : step]))
        elif start == -ONE and step == 1 and reaches_end and size.minimum >= 1:
            shape[axis] = ONE
        else:
            shape[axis] = Size.named(f"slice({size}, {start}, {end}, {step})")
    return Facts.of(shape, data.rows)


def _gather(call: Call) -> Facts:
    data, indices = call.input(0), call.input(1)
    axis = positive_axis(call.attribute("axis", 0), data.rank)
    check_off_row_axis(data, [axis], "selects along")
    data_rows = data.rows
    if data_rows is not None and data_rows.index > axis:
        data_rows = shifted(data_rows, indices.rank - 1)
    rows = common_row_axis([data_rows, shifted(indices.rows, axis)])
    return Facts.of([*data.dims[:axis], *indices.dims, *data.dims[axis + 1 :]], rows)


def _gather_elements(call: Call) -> Facts:
    data, indices = call.input(0), call.input(1)
    axis = positive_axis(call.attribute("axis", 0), data.rank)
    check_off_row_axis(data, [axis], "selects along")
    # On every other axis, an index reads the data at its own position.
    if data.rows != indices.rows:
        picks_from_shared = data.rows is None and indices.rows and indices.rows.index == axis
        if not picks_from_shared:
            raise UnprovedError("lines the rows up with an axis of another meaning")
    return Facts.of(indices.dims, indices.rows)


def _gather_nd(call: Call) -> Facts:
    data, indices = call.input(0), call.input(1)
    batch_dims = call.attribute("batch_dims", 0)
    (depth,) = as_integers(indices.dims[-1:])
    first_kept = batch_dims + depth
    check_off_row_axis(data, range(batch_dims, first_kept), "selects along")
    in_batch = [rows for rows in (data.rows, indices.rows) if rows and rows.index < batch_dims]
    if in_batch and data.rows != indices.rows:
        raise UnprovedError("lines the rows up with an axis of another meaning")
    data_rows = data.rows
    if data_rows is not None and data_rows.index >= first_kept:
        data_rows = shifted(data_rows, indices.rank - 1 - first_kept)
    rows = common_row_axis([data_rows, indices.rows])
    return Facts.of([*indices.dims[:-1], *data.dims[first_kept:]], rows)


def _scatter_elements(call: Call) -> Facts:
    data, indices, updates = call.given_inputs
    axis = positive_axis(call.attribute("axis", 0), data.rank)
    check_off_row_axis(data, [axis], "writes along")
    if not data.rows == indices.rows == updates.rows:
        raise UnprovedError("lines the rows up with an axis of another meaning")
    return Facts.of(data.dims, data.rows)


def _one_hot(call: Call) -> Facts:
    indices = call.input(0)
    check_shared(call.inputs[1:])
    axis = positive_axis(call.attribute("axis", -1), indices.rank + 1)
    rows = indices.rows
    if rows is not None and rows.index >= axis:
        rows = shifted(rows, 1)
    return Facts.of([*indices.dims[:axis], *call.sizes(1), *indices.dims[axis:]], rows)


def _triangle(call: Call) -> Facts:
    data = call.input(0)
    check_shared(call.inputs[1:])
    check_off_row_axis(data, [data.rank - 2, data.rank - 1], "masks by position along")
    return Facts.of(data.dims, data.rows)


RULES: dict[str, Rule] = {
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "OneHot": _one_hot,
    "ScatterElements": _scatter_elements,
    "Slice": _slice,
    "Trilu": _triangle,
}
