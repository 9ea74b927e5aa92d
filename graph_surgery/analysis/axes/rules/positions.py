"""Tensors that number the rows, as `arange(batch)` does.

A row's position changes when requests are split or joined, so it must never reach a score. It has
two harmless uses: selecting a row's own data, as in `x[arange(batch), index]`, and marking where
each row's bag of keys starts.
"""

from dataclasses import replace

from hotrow.graph_surgery.analysis.axes.facts import Content, Facts, UnprovedError
from hotrow.graph_surgery.analysis.axes.rules import elementwise, reshaping
from hotrow.graph_surgery.analysis.axes.rules.call import (
    Call,
    Rule,
    as_integers,
    positive_axis,
    repeated_for_rows,
)
from hotrow.graph_surgery.analysis.axes.rules.shape_values import WIDE_INTEGERS
from hotrow.graph_surgery.analysis.axes.sizes import ONE, ZERO

POSITIONAL = (Content.POSITIONS, Content.POSITIONS_FIRST, Content.BOUNDS)
_REARRANGING = ("Expand", "Flatten", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
_LEAKS = "uses the position of a row in its batch"


def _range(call: Call) -> Facts:
    (start,), (limit,), (step,) = call.sizes(0), call.sizes(1), call.sizes(2)
    count = (limit - start).divided_by(step)
    if not any(size.depends_on_rows for size in (start, limit, step)):
        is_known = count is not None and count.minimum >= 0
        return Facts.of([count if count and is_known else call.unknown_size("count")])
    if start != ZERO or step.depends_on_rows or count is None or count.minimum < 0:
        raise UnprovedError(_LEAKS)
    return replace(repeated_for_rows([count]), content=Content.POSITIONS, step=step)


def _rearranged(call: Call) -> Facts:
    positions, result = call.input(0), reshaping.RULES[call.node.op](call)
    assert isinstance(result, Facts)
    if positions.content is not Content.POSITIONS or not positions.rows or not result.rows:
        raise UnprovedError(_LEAKS)
    if result.rows.moved_to(0) != positions.rows.moved_to(0):
        raise UnprovedError(_LEAKS)
    return replace(result, content=Content.POSITIONS, step=positions.step)


def _concatenated(call: Call) -> Facts:
    first, *others = call.given_inputs
    if first.content is not Content.POSITIONS or first.rows is None:
        raise UnprovedError(_LEAKS)
    if first.rank == 1 and len(others) == 1 and others[0].values is not None:
        if others[0].values.tolist() != [first.rows.size * first.step]:
            raise UnprovedError(_LEAKS)
        return replace(first, content=Content.BOUNDS, shape=(first.rows.size + ONE,))
    on_last_axis = positive_axis(call.attribute("axis"), first.rank) == first.rank - 1
    if not on_last_axis or first.dims[-1] != ONE or first.step != ONE:
        raise UnprovedError(_LEAKS)
    if any(other.content is not Content.PER_ROW for other in others):
        raise UnprovedError(_LEAKS)
    result = reshaping.RULES["Concat"](call)
    assert isinstance(result, Facts)
    return replace(result, content=Content.POSITIONS_FIRST, step=ONE)


def _gathered_from_own_row(call: Call) -> Facts:
    data, indices = call.input(0), call.input(1)
    if (
        data.content is not Content.PER_ROW
        or indices.content is not Content.POSITIONS_FIRST
        or indices.rows is None
        or data.rows != indices.rows.moved_to(0)
        or call.attribute("batch_dims", 0)
    ):
        raise UnprovedError(_LEAKS)
    (depth,) = as_integers(indices.dims[-1:])
    return Facts.of([*indices.dims[:-1], *data.dims[depth:]], indices.rows)


def _ignoring_values(call: Call) -> Facts:
    """Exporters take the Max of several indices only to read its broadcast shape."""
    result = elementwise.RULES["Max"](call)
    assert isinstance(result, Facts)
    return replace(result, content=Content.MIXED)


def apply_to_positions(call: Call) -> Facts:
    """This is the rule for any standard operator that has positions among its inputs."""
    op = call.node.op
    if op == "Identity" or (op == "Cast" and call.attribute("to") in WIDE_INTEGERS):
        return call.input(0)
    if op in _REARRANGING:
        return _rearranged(call)
    if op == "Concat":
        return _concatenated(call)
    if op == "GatherND":
        return _gathered_from_own_row(call)
    if op in elementwise.BROADCASTING:
        return _ignoring_values(call)
    raise UnprovedError(_LEAKS)


RULES: dict[str, Rule] = {"Range": _range}
