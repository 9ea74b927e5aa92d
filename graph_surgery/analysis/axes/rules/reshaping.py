"""Operators that rearrange or repeat a tensor's elements."""

from collections.abc import Sequence

from hotrow.graph_surgery.analysis.axes.facts import Facts, RowAxis, UnprovedError
from hotrow.graph_surgery.analysis.axes.rules.call import (
    Call,
    Rule,
    broadcast,
    check_off_row_axis,
    check_shared,
    common_row_axis,
    positive_axis,
    repeated_for_rows,
)
from hotrow.graph_surgery.analysis.axes.sizes import ONE, ROWS, ZERO, Size, product


def _reshaped(data: Facts, shape: Sequence[Size]) -> Facts:
    """In row-major order, the elements form `before` blocks, each with one run for every row.

    The new shape keeps rows apart if one of its axes spans those runs exactly.
    """
    if data.rows is None:
        return Facts.of(list(shape))
    # Symbolic counts must agree or the Reshape fails, but fixed ones can be checked here.
    surplus = (product(shape) - product(data.dims)).divided_by(ROWS)
    if surplus is not None and surplus.number not in (0, None):
        raise UnprovedError("regroups elements across rows")
    before = product(data.dims[: data.rows.index]) * data.rows.outer
    for index, size in enumerate(shape):
        if size.depends_on_rows:
            outer = before.divided_by(product(shape[:index]))
            inner = None if outer is None else size.divided_by(outer * ROWS)
            if outer is not None and inner is not None and not inner.depends_on_rows:
                return Facts.of(list(shape), RowAxis(index, outer, inner))
    raise UnprovedError("regroups elements across rows")


def _inferred_size(call: Call, data: Facts, others: Sequence[Size]) -> Size:
    """Compute the size that -1 stands for in the target of a Reshape."""
    total, known = product(data.dims), product(others)
    quotient = total.divided_by(known)
    if quotient is not None:
        return quotient
    if total.depends_on_rows != known.depends_on_rows:
        raise UnprovedError("regroups elements across rows")
    return call.unknown_size("inferred")


def _reshape(call: Call) -> Facts:
    data, shape = call.input(0), call.sizes(1)
    if not call.attribute("allowzero", 0):
        shape = [data.dims[i] if size == ZERO else size for i, size in enumerate(shape)]
    if -ONE in shape:
        index = shape.index(-ONE)
        shape[index] = _inferred_size(call, data, shape[:index] + shape[index + 1 :])
    # A computed size that may be 0 or -1 at run time could stand for another size.
    for index, size in enumerate(shape):
        if size.minimum < 0 and not size.depends_on_rows:
            shape[index] = call.unknown_size(index)
    return _reshaped(data, shape)


def _flatten(call: Call) -> Facts:
    data, axis = call.input(0), call.attribute("axis", 1)
    return _reshaped(data, [product(data.dims[:axis]), product(data.dims[axis:])])


def _permuted(data: Facts, axes: Sequence[int | None]) -> Facts:
    """`axes` gives the input axis behind each output axis, or None for a new axis of size 1."""
    shape = [ONE if axis is None else data.dims[axis] for axis in axes]
    if data.rows is None:
        return Facts.of(shape)
    if data.rows.index not in axes:
        raise UnprovedError("removes the row axis")
    return Facts.of(shape, data.rows.moved_to(axes.index(data.rows.index)))


def _squeeze(call: Call) -> Facts:
    data, axes = call.input(0), call.integers("axes", 1)
    if not axes:
        if any(size.number is None and size.minimum <= 1 for size in data.dims):
            raise UnprovedError("names no axes, so it would remove any axis of one row")
        axes = [axis for axis, size in enumerate(data.dims) if size == ONE]
    removed = {positive_axis(axis, data.rank) for axis in axes}
    return _permuted(data, [axis for axis in range(data.rank) if axis not in removed])


def _unsqueeze(call: Call) -> Facts:
    data, added = call.input(0), call.integers("axes", 1) or []
    axes: list[int | None] = list(range(data.rank))
    for axis in sorted(positive_axis(axis, data.rank + len(added)) for axis in added):
        axes.insert(axis, None)
    return _permuted(data, axes)


def _transpose(call: Call) -> Facts:
    data = call.input(0)
    return _permuted(data, list(call.attribute("perm", reversed(range(data.rank)))))


def _expand(call: Call) -> Facts:
    return broadcast([call.input(0), repeated_for_rows(call.sizes(1))])


def _constant_of_shape(call: Call) -> Facts:
    return repeated_for_rows(call.sizes(0))


def _tile(call: Call) -> Facts:
    data, repeats = call.input(0), call.sizes(1)
    shape = [size * count for size, count in zip(data.dims, repeats, strict=True)]
    if data.rows is None:
        return repeated_for_rows(shape)
    if any(count.depends_on_rows for count in repeats):
        raise UnprovedError("repeats each row once for every row")
    index = data.rows.index
    return Facts.of(shape, RowAxis(index, repeats[index] * data.rows.outer, data.rows.inner))


def _concat(call: Call) -> Facts:
    parts = call.given_inputs
    axis = positive_axis(call.attribute("axis"), parts[0].rank)
    rows = common_row_axis(part.rows for part in parts)
    if rows is not None and any(part.rows is None for part in parts):
        raise UnprovedError("joins rows with a tensor that has no row axis")
    shape = list(parts[0].dims)
    shape[axis] = sum((part.dims[axis] for part in parts), ZERO)
    if rows is not None and rows.index == axis:
        rows = RowAxis(axis, rows.outer * Size.of(len(parts)), rows.inner)
    return Facts.of(shape, rows)


def _split(call: Call) -> list[Facts]:
    data, count = call.input(0), len(call.node.outputs)
    axis = positive_axis(call.attribute("axis", 0), data.rank)
    check_off_row_axis(data, [axis], "cuts")
    if call.has_input(1):
        sizes = call.sizes(1)
    elif call.attribute("split") is not None:
        sizes = [Size.of(size) for size in call.attribute("split")]
    elif (even := data.dims[axis].divided_by(Size.of(count))) is not None:
        sizes = [even] * count
    else:
        sizes = [call.unknown_size(i) for i in range(count)]
    return [Facts.of([*data.dims[:axis], n, *data.dims[axis + 1 :]], data.rows) for n in sizes]


def _pad(call: Call) -> Facts:
    data = call.input(0)
    check_shared(call.inputs[1:])
    pads = call.sizes(1) if call.has_input(1) else [Size.of(n) for n in call.attribute("pads")]
    axes = call.integers("axes", 3) or range(data.rank)
    shape = list(data.dims)
    for axis, first, last in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        if first != ZERO or last != ZERO:
            check_off_row_axis(data, [positive_axis(axis, data.rank)], "pads")
            shape[axis] += first + last
    return Facts.of(shape, data.rows)


RULES: dict[str, Rule] = {
    "Concat": _concat,
    "ConstantOfShape": _constant_of_shape,
    "Expand": _expand,
    "Flatten": _flatten,
    "Pad": _pad,
    "Reshape": _reshape,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
}
