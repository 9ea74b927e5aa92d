"""On random graphs, the rewrites for ranking requests must keep every tensor's values."""

from collections import Counter
from pathlib import Path

import numpy as np
import onnx
from hypothesis import given
from hypothesis import strategies as st

from hotrow.graph_surgery.analysis.axes.facts import Content, RowAxis
from hotrow.graph_surgery.analysis.axes.propagate import AxisAnalysis
from hotrow.graph_surgery.ir.interpreter import Session
from hotrow.graph_surgery.ir.protos import export_graph, import_graph
from hotrow.graph_surgery.passes.batching.masking import IS_PRESENT, mask_padding
from hotrow.graph_surgery.passes.batching.stacking import NotVectorisedError
from hotrow.graph_surgery.passes.batching.vectorising import REQUEST_OF_GROUP, vectorise
from hotrow.graph_surgery.passes.sharing.share import compute_once
from support.random_graphs import INPUTS, ROWS, SHAPES, RandomGraph


def grown(seed):
    made = RandomGraph(seed)
    for _ in range(30):
        made.grow()
    return made, [name for name in made.values if name not in INPUTS]


def imported(model):
    return import_graph(onnx.shape_inference.infer_shapes(model))


def run(graph, like, inputs):
    model = export_graph(graph, like)
    del model.graph.value_info[:]
    for output in model.graph.output:
        output.ClearField("type")
    return list(Session(model, Path("g")).run(inputs).values())


def assert_same(found, expected, model):
    where = onnx.printer.to_text(model)
    for one, other in zip(found, expected, strict=True):
        assert one.shape == other.shape, where
        assert np.allclose(one, other, 1e-3, 1e-3, equal_nan=True), where


def check_sharing(seed):
    """Returns which of the two rewrites were checked."""
    made, names = grown(seed)
    shared = made.random.sample(list(SHAPES), made.random.choice([1, 2]))
    own = [name for name in SHAPES if name not in shared]
    model, users = made.model(names), [slice(0, 1), slice(4, 5)]
    graph = imported(model)
    compute_once(graph, shared, own)
    expected = []
    for user in users:
        once = {name: INPUTS[name][user] for name in shared}
        repeated = INPUTS | {name: array.repeat(ROWS, 0) for name, array in once.items()}
        expected.append(list(Session(model, Path("g")).run(repeated).values()))
        assert_same(run(graph, model, INPUTS | once), expected[-1], model)

    analysis = AxisAnalysis(graph, own)
    kept = [
        position
        for position, output in enumerate(graph.outputs)
        if analysis[output].content is Content.PER_ROW and analysis[output].rows == RowAxis(0)
    ]
    graph.outputs = [graph.outputs[position] for position in kept]
    if not kept:
        return "shared"
    try:
        vectorise(graph.cleanup(), analysis, shared)
    except NotVectorisedError:
        return "shared"
    index = np.array([1, 0, 1])
    inputs = {name: np.stack([INPUTS[name][user] for user in users]) for name in shared}
    inputs |= {name: INPUTS[name].reshape(3, 2, *SHAPES[name]) for name in own}
    wanted = [
        np.stack([expected[user][at][2 * group :][:2] for group, user in enumerate(index)])
        for at in kept
    ]
    assert_same(run(graph, model, inputs | {REQUEST_OF_GROUP: index}), wanted, model)
    return "vectorised"


def check_masking(seed):
    """Returns how many tensors needed a mask."""
    made, names = grown(seed)
    checked = 0
    for name in names:
        model = made.model([name], SHAPES | {"b": ["L"]})
        graph = imported(model)
        if mask_padding(graph, ["b"], AxisAnalysis(graph, SHAPES)):
            padded = {"b": np.pad(INPUTS["b"], [(0, 0), (0, 3)], constant_values=50)}
            padded[IS_PRESENT] = np.broadcast_to(np.arange(9) < 6, (ROWS, 9)).copy()
            assert_same(run(graph, model, INPUTS | padded), [made.values[name]], model)
            checked += bool(graph.inputs[-1].outputs)
    return checked


@given(st.integers(0, 2**32))
def test_a_shared_input_gives_what_its_repeats_gave_alone_and_in_a_batch(seed):
    check_sharing(seed)


@given(st.integers(0, 2**32))
def test_masked_padding_changes_nothing(seed):
    check_masking(seed)


def test_the_graphs_reach_the_rewrites():
    assert Counter(map(check_sharing, range(6)))["vectorised"] >= 3
    assert sum(map(check_masking, range(12))) > 0
