"""Whatever the axis analysis claims about a random graph must hold when its batch is split."""

from pathlib import Path

import numpy as np
import onnx
from hypothesis import example, given
from hypothesis import strategies as st

from hotrow.graph_surgery.analysis.axes.facts import Content
from hotrow.graph_surgery.ir.interpreter import Session
from support.random_graphs import INPUTS, PARTS, ROWS, RandomGraph


def own_part(value, facts, part):
    """Select the elements that the analysis says belong to these rows."""
    if facts.content is Content.SHARED:
        return value
    assert facts.content is Content.PER_ROW
    axis, outer = facts.rows.index, facts.rows.outer.number
    before, after = value.shape[:axis], value.shape[axis + 1 :]
    by_row = value.reshape(int(np.prod(before)), outer, ROWS, -1)
    return by_row[:, :, part].reshape(*before, -1, *after)


def check_graph(seed):
    graph = RandomGraph(seed)
    for _ in range(30):
        graph.grow()
    names = [name for name in graph.values if name not in INPUTS]
    facts, session = graph.facts(names), Session(graph.model(names), Path("g"))
    for part in PARTS:
        found = session.run({name: array[part] for name, array in INPUTS.items()})
        for name in names:
            rows = facts[name].rows
            if rows is None or rows.outer.number is not None:
                expected = own_part(graph.values[name], facts[name], part)
                where = f"{name} in {onnx.printer.to_text(graph.model(names))}"
                assert found[name].shape == expected.shape, where
                assert np.allclose(found[name], expected, 1e-3, 1e-3, equal_nan=True), where
    return graph, facts


@given(st.integers(0, 2**32))
@example(1019)
def test_proved_tensors_are_the_same_whole_and_in_parts(seed):
    check_graph(seed)


def test_the_graphs_have_both_proved_and_mixing_steps():
    results = [check_graph(seed) for seed in range(5)]
    row_axes = [each.rows for _, facts in results for each in facts.values() if each.rows]
    assert len(row_axes) > 30 and sum(graph.rejected for graph, _ in results) > 30
    assert any(rows.index > 0 for rows in row_axes)
    assert any(rows.inner.number != 1 for rows in row_axes)
