"""hotrow's own operators: the table lookup and the fused dot interaction."""

from hotrow.graph_surgery.analysis.axes.facts import Content, Facts, RowAxis, UnprovedError
from hotrow.graph_surgery.analysis.axes.rules.call import Call, Rule, check_off_row_axis
from hotrow.graph_surgery.analysis.axes.sizes import ONE, Size, product
from hotrow.graph_surgery.ir.lookup_nodes import lookups_of
from hotrow.graph_surgery.ir.nodes import INTERACTION, LOOKUP


def _flat_layout(facts: Facts) -> RowAxis | None:
    """Return the row axis that the tensor would have as a vector."""
    if facts.rows is None:
        return None
    before = product(facts.dims[: facts.rows.index]) * facts.rows.outer
    return RowAxis(0, before, facts.rows.inner * product(facts.dims[facts.rows.index + 1 :]))


def _check_weights(keys: Facts, weights: Facts) -> None:
    key_layout, weight_layout = _flat_layout(keys), _flat_layout(weights)
    # There is one weight for each key, so the inner sizes agree if the outer ones do.
    if (key_layout and key_layout.outer) != (weight_layout and weight_layout.outer):
        raise UnprovedError("has weights that do not line up with its keys")


def _bags_by_offsets(keys: Facts, offsets: Facts, width: Size) -> Facts:
    """Offsets keep rows apart only if they cut each row's keys into bags of equal length."""
    if offsets.content is Content.BOUNDS and offsets.rows is not None:
        bags = offsets.rows
        if _flat_layout(keys) == RowAxis(0, ONE, bags.inner * offsets.step):
            return Facts.of([bags.size, width], bags)
    raise UnprovedError("pools jagged values by their offsets")


def _lookup(call: Call) -> list[Facts]:
    facts_of = {tensor.name: call.input(i) for i, tensor in enumerate(call.node.inputs)}
    results = []
    for lookup in lookups_of(call.node):
        keys, width = facts_of[lookup.keys.name], Size.of(lookup.width)
        weights = keys if lookup.weights is None else facts_of[lookup.weights.name]
        if not {keys.content, weights.content} <= {Content.SHARED, Content.PER_ROW}:
            raise UnprovedError("looks up the position of a row or the number of rows")
        _check_weights(keys, weights)
        if lookup.combiner == "none":
            results.append(Facts.of([*keys.dims, width], keys.rows))
        elif lookup.offsets is None:
            check_off_row_axis(keys, [keys.rank - 1], "pools along")
            results.append(Facts.of([*keys.dims[:-1], width], keys.rows))
        else:
            results.append(_bags_by_offsets(keys, facts_of[lookup.offsets.name], width))
    return results


def _interaction(call: Call) -> Facts:
    keys, dense = call.input(0), call.input(1)
    check_off_row_axis(keys, [1], "multiplies pairs along")
    if keys.rows != dense.rows:
        raise UnprovedError("pairs each row with other rows")
    return Facts.of([keys.dims[0], Size.of(len(call.attribute("columns")))], keys.rows)


RULES: dict[str, Rule] = {INTERACTION: _interaction, LOOKUP: _lookup}
