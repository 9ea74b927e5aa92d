import json

import numpy as np
import onnx
import pytest

import hotrow
from hotrow.bundle.bundle import Bundle
from hotrow.graph_surgery.analysis.axes.facts import Content
from hotrow.graph_surgery.analysis.axes.propagate import AxisAnalysis
from hotrow.graph_surgery.analysis.batching import why_unbatched, with_batching_verdict
from hotrow.graph_surgery.ir.protos import import_graph
from support.graphs import assert_scores_as, run_original, save_model, to_bundle, weights
from support.long_run import IS_LONG_RUN

TABLE = weights(5000, 4)
# A candidate is penalised for each other one that has the same advertiser.
SLATE = """(int64[N, 1] k) => (float[N, 1] y) {
    e = Gather(t, k) s = ReduceSum<keepdims = 0>(e, last) kt = Transpose(k) same = Equal(k, kt)
    f = Cast<to = 1>(same) repeats = ReduceSum(f, last) y = Sub(s, repeats) }"""
# Reversing the rows twice changes nothing, but the analysis cannot tell.
TWICE_REVERSED = """(int64[N] k) => (float[N, 4] y) {
    e = Gather(t, k) r = Slice(e, last, far, first, last) y = Slice(r, last, far, first, last) }"""
CONSTANTS = {"t": TABLE, "last": [-1], "first": [0], "far": [-(2**62)], "one": [1]}


def graph_of(tmp_path, text):
    return import_graph(onnx.load(save_model(tmp_path, text, **CONSTANTS)))


def verdict(folder):
    return with_batching_verdict(Bundle.open(folder)).manifest


@pytest.mark.parametrize(
    ("body", "culprit"),
    [
        ("y = Softmax<axis = 0>(x)", "Softmax"),
        ("m = ReduceMean<axes = [0]>(x) y = Sub(x, m)", "ReduceMean"),
        ("s = Shape<end = 1>(x) n = Cast<to = 1>(s) y = Div(x, n)", "Cast"),
        ("u = Transpose(x) g = MatMul(u, x) y = MatMul(x, g)", "MatMul"),
        ("y = RandomUniformLike(x)", "RandomUniformLike"),
        ("y = other.Relu(x)", "Relu"),
        ("y = Transpose(x)", "Transpose"),
        ("s = Shape(x) u = Transpose(x) y = Reshape(u, s)", "Reshape"),
        ("y = Concat<axis = 0>(x, x)", "Concat"),
        (
            """s = Shape<end = 1>(x) c = Equal(s, one) y = If(c) <
            then_branch = a () => (r) { r = Neg(x) }, else_branch = b () => (q) { q = Abs(x) }>""",
            "Equal",
        ),
    ],
)
def test_the_operator_at_fault_is_named(tmp_path, body, culprit):
    text = f"(float[N, 4] x) => (float[N, 4] y) {{ {body} }}"
    assert culprit in why_unbatched(graph_of(tmp_path, text))


def test_facts_about_merged_axes_and_shared_inputs(tmp_path):
    text = """(int64[1] user, int64[N, 5] history) => (float[M, 4] y) {
        u = Gather(t, user) flat = Reshape(history, last) h = Gather(t, flat) y = Mul(u, h) }"""
    graph = graph_of(tmp_path, text)
    analysis, tensors = AxisAnalysis(graph, ["history"]), graph.tensors()
    user, product = analysis[tensors["u"]], analysis[tensors["y"]]
    assert (user.content, user.inputs) == (Content.SHARED, {"user"})
    assert (product.content, product.inputs) == (Content.PER_ROW, {"user", "history"})
    assert (product.rows.index, product.rows.inner.number) == (0, 5)


@pytest.mark.parametrize(
    ("axes", "combine", "is_batched"),
    [
        ("N N", "Mul", True),
        ("unk__1 unk__2", "Mul", True),
        ("U N", "Concat<axis = 1>", True),
        ("U N", "Mul", False),
    ],
)
def test_one_user_may_be_broadcast_over_many_items(tmp_path, axes, combine, is_batched):
    user_axis, item_axis = axes.split()
    text = f"""(int64[{user_axis}] user, int64[{item_axis}] items) => (float[{item_axis}, W] y) {{
        u = Gather(t, user) i = Gather(t, items) y = {combine}(u, i) }}"""
    source = save_model(tmp_path, text, t=TABLE)
    bundle, conversion = to_bundle(source, max_batch=4)
    assert conversion.is_batched == verdict(bundle).is_batched == is_batched
    users = np.arange(9 if is_batched else 1)
    assert_scores_as(source, bundle, {"user": users, "items": np.arange(9) + 20})


def test_a_broadcast_over_unnamed_axes_is_refused_with_its_remedy(tmp_path):
    text = """(int64[unk__1] user, int64[unk__2] items) => (float[unk__3, 4] y) {
        u = Gather(t, user) i = Gather(t, items) y = Mul(u, i) }"""
    source, inputs = (
        save_model(tmp_path, text, t=TABLE),
        {"user": np.array([7]), "items": np.arange(9)},
    )
    with pytest.raises(hotrow.HotrowError, match="--no-independent-rows"):
        hotrow.load(to_bundle(source)[0], "onnxruntime").predict(inputs)
    assert_scores_as(source, to_bundle(source, independent_rows=False)[0], inputs)


def test_jagged_values_may_outnumber_their_lengths(tmp_path):
    text = """(int64[V] values, int64[N] lengths) => (float[N, 4] y) {
        e = Gather(t, values) sums = CumSum(e, zero) ends = CumSum(lengths, zero)
        final = Sub(ends, one) y = Gather(sums, final) }"""
    source = save_model(tmp_path, text, **CONSTANTS, zero=np.int64(0))
    bundle, conversion = to_bundle(source, max_batch=4)
    assert "CumSum" in conversion.why_unbatched
    assert_scores_as(source, bundle, {"values": np.arange(11), "lengths": np.array([2, 1, 8])})


def test_a_stored_bundle_gets_the_new_verdict(tmp_path):
    source = save_model(tmp_path, SLATE, **CONSTANTS)
    bundle, conversion = to_bundle(source, max_batch=4)
    assert "Equal" in conversion.why_unbatched
    stored = json.loads((bundle / "manifest.json").read_text())
    del stored["why_unbatched"], stored["rows_vouched_for"]
    (bundle / "manifest.json").write_text(json.dumps(stored | {"independent_rows": True}))
    assert Bundle.open(bundle).manifest.is_batched
    assert "Equal" in verdict(bundle).why_unbatched
    assert_scores_as(source, bundle, {"k": np.arange(10)[:, None] % 3})


@pytest.mark.parametrize("name", ["bundle_v1", "trained_v2", "text_v1"])
def test_stored_ordinary_models_stay_batched(fixtures, name):
    assert verdict(fixtures / name).is_batched


def test_a_user_can_vouch_for_a_model_unless_a_trial_contradicts_them(tmp_path):
    source = save_model(tmp_path, TWICE_REVERSED, **CONSTANTS)
    assert "Slice" in verdict(to_bundle(source)[0]).why_unbatched
    assert verdict(to_bundle(source, independent_rows=True)[0]).is_batched
    once_reversed = TWICE_REVERSED.replace("Slice(e, last, far, first, last)", "Neg(e)")
    with pytest.raises(hotrow.HotrowError, match="--independent-rows cannot be true: a trial"):
        to_bundle(save_model(tmp_path, once_reversed, **CONSTANTS), independent_rows=True)


def test_a_user_can_turn_batching_off(tmp_path):
    source = save_model(tmp_path, "(int64[N] k) => (float[N, 4] y) { y = Gather(t, k) }", t=TABLE)
    assert not verdict(to_bundle(source, independent_rows=False)[0]).is_batched


def test_a_split_may_leave_one_row_of_a_model_that_squeezes(tmp_path):
    text = "(int64[N] k) => (float[N] y) { e = Gather(t, k) s = MatMul(e, w) y = Squeeze(s) }"
    source = save_model(tmp_path, text, t=TABLE, w=weights(4, 1))
    bundle, conversion = to_bundle(source)
    assert conversion.is_batched
    assert_scores_as(source, bundle, {"k": np.arange(1025)})


def test_a_model_that_stays_unbatched_keeps_its_squeeze(tmp_path):
    text = """(int64[N] k) => (float[N] y) {
        e = Gather(t, k) s = MatMul(e, w) q = Squeeze(s) m = ReduceMax<keepdims = 0>(q)
        y = Sub(q, m) }"""
    source = save_model(tmp_path, text, t=TABLE, w=weights(4, 1))
    assert_scores_as(source, to_bundle(source)[0], {"k": np.array([3])})


def zoo():
    """Exporting all of them takes minutes, so only `make test-long` does."""
    if not IS_LONG_RUN:
        return [("DCNMix", False), ("BST", False), ("MMOE", False), ("DIN", True)]
    from support.rechub_models import NAMES

    # The dynamo exporter writes FatDeepFFM with an invalid Squeeze, which nothing can load.
    return [(name, False) for name in NAMES] + [(n, True) for n in NAMES if n != "FatDeepFFM"]


@pytest.mark.parametrize(("name", "dynamo"), zoo())
def test_torch_rechubs_models_are_batched(tmp_path, name, dynamo):
    pytest.importorskip("torch_rechub")
    from support.rechub_models import export, rows_for

    source = export(name, tmp_path / "m.onnx", dynamo)
    bundle, conversion = to_bundle(source, max_batch=4)
    manifest = verdict(bundle)
    assert (conversion.why_unbatched, manifest.why_unbatched) == ("", "")
    inputs = {spec.name: rows_for(9)[spec.name] for spec in manifest.inputs}
    found = hotrow.load(bundle, "onnxruntime").predict(inputs)["score"]
    np.testing.assert_allclose(found, run_original(source, inputs)["score"], atol=1e-5)
