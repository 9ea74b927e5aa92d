"""A retrained model's weights, put into the graph of a bundle that has been converted already."""

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hotrow
from hotrow.bundle.bundle import Bundle
from hotrow.graph_surgery.new_weights import weights_by_name, weights_of_bundle, weights_of_model
from support.graphs import hps_graph, save_model, to_bundle, weights
from support.rankers import CASES, CONSTANTS
from support.tables import make_case

TEXT = """(int64[N, 2] k, int64[N] j, int64[N] c) => (float[N, 3] y) {
    e = Gather(t, k) s = ReduceSum<keepdims = 0>(e, one) f = Gather(u, j) g = Gather(small, c)
    x = Concat<axis = 1>(s, f, g) m = MatMul(x, w) h = Add(m, b) y = Relu(h) }"""
TABLES = {"t": weights(50, 4), "u": weights(60, 4), "one": [1]}
STUBS = {"t": weights(1, 4), "u": weights(1, 4, seed=1), "one": [1]}


def dense(seed):
    shapes = {"small": (5, 4), "w": (12, 3), "b": (3,)}
    return {name: weights(*shape, seed=seed) for name, shape in shapes.items()}


def model(folder, text=TEXT, **constants):
    folder.mkdir(exist_ok=True)
    return save_model(folder, text, **constants)


def assert_same_graph(new, converted):
    """The strongest check there is: `convert` writes the very same model for these weights."""
    assert onnx.load_from_string(new.graph) == onnx.load(converted / "model.onnx")


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    source = model(tmp_path_factory.mktemp("served"), **TABLES, **dense(0))
    return Bundle.open(to_bundle(source, min_rows=10)[0])


@pytest.mark.parametrize("tables", [TABLES, STUBS], ids=["whole", "stubs"])
@pytest.mark.parametrize(
    "options",
    [{"min_rows": 10}, {"min_rows": 55, "fuse": False}, {"min_rows": 10, "shared": ["j"]}],
    ids=["fused", "unfused", "shared"],
)
def test_the_bundles_own_options_are_found(tmp_path, tables, options):
    old, _ = to_bundle(model(tmp_path / "old", **TABLES, **dense(0)), **options)
    wanted, _ = to_bundle(model(tmp_path / "wanted", **TABLES, **dense(1)), **options)
    if options["min_rows"] == 55:  # A table that stays in the graph is a weight like any other.
        tables = tables | {"t": TABLES["t"]}
    new = weights_of_model(Bundle.open(old), model(tmp_path, **tables, **dense(1)))
    assert_same_graph(new, wanted)
    assert new.changed == 5 * 4 + 12 * 3 + 3


def test_attached_tables_keep_their_keys_when_the_model_has_whole_ones(tmp_path):
    hotrow.write_table(tmp_path / "rows", [-7, 3], weights(2, 4))
    options = {"min_rows": 10, "tables": {"t": tmp_path / "rows"}}
    constants = TABLES | {"t": STUBS["t"]}
    old, _ = to_bundle(model(tmp_path / "old", **constants, **dense(0)), **options)
    wanted, _ = to_bundle(model(tmp_path / "wanted", **constants, **dense(1)), **options)
    assert_same_graph(
        weights_of_model(Bundle.open(old), model(tmp_path, **TABLES, **dense(1))), wanted
    )


@pytest.mark.parametrize("name", ["attention", "one user broadcast", "users by candidates"])
def test_rankers_whose_layers_were_split_between_their_sides(tmp_path, name):
    case = CASES[name]
    _, old, _ = case.convert(tmp_path / "old")
    retrained = CONSTANTS | {each: -CONSTANTS[each] for each in ("w", "b", "v", "v8")}
    source = model(tmp_path, case.graph, **retrained)
    wanted, _ = to_bundle(source, shared=case.shared, min_rows=100)
    assert_same_graph(weights_of_model(Bundle.open(old), source), wanted)


def test_a_graph_made_for_hps(tmp_path):
    source = hps_graph(tmp_path, make_case(tmp_path, 20, 16).config)
    old, _ = to_bundle(source)
    retrained = onnx.load(source)
    retrained.graph.initializer[0].CopyFrom(
        onnx.numpy_helper.from_array(weights(16, 2, seed=1), "w")
    )
    onnx.save(retrained, source)
    assert_same_graph(
        weights_of_model(Bundle.open(old), source), to_bundle(source, tmp_path / "b")[0]
    )


@settings(max_examples=10)
@given(seed=st.integers(0, 2**32), is_stub=st.booleans())
def test_names_do_not_matter(served, tmp_path_factory, seed, is_stub):
    path = model(tmp_path_factory.mktemp("renamed"), **(STUBS if is_stub else TABLES), **dense(1))
    expected, proto = weights_of_model(served, path), onnx.load(path)
    inner = sorted({name for node in proto.graph.node for name in node.input} - {"k", "j", "c"})
    shuffled = np.random.default_rng(seed).permutation(len(inner))
    names = {old: f"n{number}" for old, number in zip(inner, shuffled, strict=True)}
    for tensor in proto.graph.initializer:
        tensor.name = names[tensor.name]
    for node in proto.graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
    onnx.save(proto, path)
    assert weights_of_model(served, path).graph == expected.graph


@pytest.mark.parametrize(
    ("old", "new", "constants", "cause"),
    [
        ("Relu", "Tanh", {}, r"it has Tanh \(y\), where the bundle has Relu"),
        ("Sum<keepdims = 0>(e, one)", "Max<keepdims = 0, axes = [1]>(e)", {}, "has ReduceMax"),
        ("(s, f, g)", "(f, s, g)", {}, "has table_id = 0"),
        ("f = Gather(u, j)", "f = Gather(t, j)", {}, "it lacks the table u"),
        ("(t, k) s = ReduceSum<keepdims = 0>(e, one) f = Gather(u, j)",
         "(u, k) s = ReduceSum<keepdims = 0>(e, one) f = Gather(t, j)", {}, "has table_id = "),
        ("int64[N] c", "int32[N] c", {}, "its inputs are"),
        ("", "", {"b": weights(1, 3)}, r"the constant b, float32 \[1, 3\], where"),
        ("", "", {"u": weights(60, 5), "w": weights(13, 3)}, "its table u has width 5"),
        ("", "", {"b": np.float32([1, np.nan, 2])}, "weight b holds nan"),
        ("", "", {"small": np.full((5, 4), np.inf, "f4")}, "weight small holds inf"),
    ],
)  # fmt: skip
def test_refusals_name_the_cause(served, tmp_path, old, new, constants, cause):
    source = model(tmp_path, TEXT.replace(old, new), **(TABLES | dense(1) | constants))
    with pytest.raises(hotrow.HotrowError, match=cause):
        weights_of_model(served, source)


def test_indices_are_part_of_the_graph_and_a_masks_infinity_may_stay(tmp_path):
    text = """(int64[N] k) => (float[N, 2] y) {
        e = Gather(t, k) m = Add(e, mask) y = Gather<axis = 1>(m, columns) }"""

    def source(folder, columns, first):
        mask = np.float32([first, 0, -np.inf, 0])
        return model(tmp_path / folder, text, t=TABLES["t"], mask=mask, columns=columns)

    bundle = Bundle.open(to_bundle(source("old", [0, 1], 1))[0])
    assert weights_of_model(bundle, source("new", [0, 1], 2)).changed == 1
    with pytest.raises(hotrow.HotrowError, match="its columns has other values"):
        weights_by_name(bundle, {"mask": weights(4), "columns": np.array([1, 0])})
    with pytest.raises(
        hotrow.HotrowError, match=r"columns is \[1 0\], where the bundle has \[0 1\]"
    ):
        weights_of_model(bundle, source("other", [1, 0], 1))


def test_one_weight_takes_two_values_only_if_it_was_untrained(tmp_path):
    text = "(int64[N] k) => (float[N, 4] y) { e = Gather(t, k) h = Add(e, a) y = Mul(h, %s) }"
    constants = {"t": TABLES["t"], "a": weights(4), "b": weights(4, seed=1)}
    bundle = Bundle.open(to_bundle(model(tmp_path / "old", text % "a", **constants))[0])
    with pytest.raises(hotrow.HotrowError, match="where the bundle has a for both"):
        weights_of_model(bundle, model(tmp_path, text % "b", **constants))
    untrained = model(tmp_path / "untrained", text % "a", **constants | {"a": np.ones(4, "f4")})
    new = weights_of_model(Bundle.open(to_bundle(untrained)[0]), tmp_path / "source.onnx")
    found = map(onnx.numpy_helper.to_array, onnx.load_from_string(new.graph).graph.initializer)
    assert [*map(list, filter(np.ndim, found))] == [list(constants["a"]), list(constants["b"])]


def test_another_bundle_or_a_state_dict_gives_the_same_graph(served, tmp_path, fixtures):
    wanted, _ = to_bundle(model(tmp_path, **TABLES, **dense(1)), min_rows=10)
    assert_same_graph(weights_of_bundle(served, Bundle.open(wanted)), wanted)
    assert_same_graph(weights_by_name(served, dense(1) | {"steps": np.array(7)}), wanted)
    with pytest.raises(hotrow.HotrowError, match="its tables are"):
        weights_of_bundle(served, Bundle.open(fixtures / "bundle_v1"))
    with pytest.raises(hotrow.HotrowError, match="found no w, which"):
        weights_by_name(served, {"b": weights(3), "small": weights(5, 4)})
    with pytest.raises(hotrow.HotrowError, match=r"has no weight norm\.scale"):
        weights_by_name(served, dense(1) | {"norm.scale": weights(3)})
