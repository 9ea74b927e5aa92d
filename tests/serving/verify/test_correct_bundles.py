"""verify passes a bundle that is right, however its model rounds, and only one that it has run."""

import numpy as np
import pytest

from hotrow import HotrowError
from hotrow.bundle.bundle import Bundle
from hotrow.pipelines.verify import VerifyOptions, verify_bundle
from hotrow.serving.verify import checks
from hotrow.serving.verify.checks import Skipped, check_nothing_in_use_was_skipped
from hotrow.serving.verify.comparison import compare
from hotrow.serving.verify.mapped_tables import MappedTables
from hotrow.serving.verify.near_ties import NearTies
from support.graphs import run_original, save_model, to_bundle, weights


def verify(bundle, against=None, **options):
    options = VerifyOptions(against=against and str(against), **options)
    return "\n".join(map(str, verify_bundle(Bundle.open(bundle), options)))


def test_a_source_in_fp16_is_held_to_fp16s_tolerance_and_no_wider(tmp_path):
    text = """(int64[N] k) => (float[N, 4] y) { rows = Gather(t, k) a = MatMul(rows, w)
        r = Relu(a) s = MatMul(r, w) p = Sigmoid(s) y = Cast<to = 1>(p) }"""
    table, dense = weights(50, 4).astype(np.float16), weights(4, 4).astype(np.float16)
    bundle, _ = to_bundle(source := save_model(tmp_path, text, t=table, w=dense))
    assert "torch runtime on" in verify(bundle, source)
    with pytest.raises(HotrowError, match=r"within 0\.01"):
        verify(bundle, save_model(tmp_path, text, t=table[::-1], w=dense))


def test_rows_that_are_only_stored_in_fp16_are_held_to_fp32s(tmp_path):
    text = "(int64[N] k) => (float[N, 4] y) { h = Gather(t, k) x = Cast<to = 1>(h) y = Mul(x, w) }"
    table = weights(50, 4).astype(np.float16)
    bundle, _ = to_bundle(save_model(tmp_path, text, t=table, w=np.float32(1)))
    with pytest.raises(HotrowError, match="within 1e-05"):
        verify(bundle, save_model(tmp_path, text, t=table, w=np.float32(1.001)))


RETRIEVAL = """(int64[N] user) => (int64[N, 5] best, float[N, 5] price, int64[N] first) {
    rows = Gather(t, user) scores = MatMul(rows, items) top, at = TopK(scores, five)
    best = Gather(ids, at) price = Gather(prices, at)
    first = ArgMax<axis = 1, keepdims = 0>(scores) }"""


def retrieval_model(folder, noise=0.0):
    """Each item has a twin, whose score is within rounding of its own."""
    items = np.repeat(weights(4, 20), 2, axis=1) / 4
    items += np.float32(noise) * weights(4, 40)
    constants = {"five": [5], "ids": 10**7 + np.arange(40), "prices": weights(40)}
    return save_model(folder, RETRIEVAL, t=weights(50, 4), items=items, **constants)


def test_near_ties_may_come_in_either_order(tmp_path):
    bundle, _ = to_bundle(retrieval_model(tmp_path, 2e-7), min_rows=50)
    source, request = retrieval_model(tmp_path, -2e-7), {"user": np.arange(50)}
    theirs = run_original(source, request)
    assert all((theirs[n] != a).any() for n, a in hotrow_scores(bundle, request).items())
    printed = verify(bundle, source, precision="fp16")
    assert "in fp16: within" in printed and "in bf16: within" in printed
    with pytest.raises(HotrowError, match=r"best\[.*found 100000\d\d, expected 100000\d\d"):
        verify(bundle, retrieval_model(tmp_path, 1e-2))


def hotrow_scores(bundle, request):
    return checks.open_runtime(Bundle.open(bundle), "onnxruntime", None, None).predict(request)


def test_a_tie_excuses_only_the_tied_candidate(tmp_path):
    source = retrieval_model(tmp_path)
    bundle, request = Bundle.open(to_bundle(source, min_rows=50)[0]), {"user": np.arange(3)}
    expected, ties = run_original(source, request), NearTies(bundle, MappedTables(bundle))
    twin, stranger = expected["first"] ^ 1, expected["first"] ^ 2
    excused = ties.excuse(request, expected | {"first": twin}, expected, 1e-5)
    assert compare("a", excused, "b", expected, 1e-5).difference == 0
    kept = ties.excuse(request, expected | {"first": stranger}, expected, 1e-5)
    assert kept["first"].tolist() == stranger.tolist()


@pytest.mark.parametrize("k", [10, 1500])
def test_enough_candidates_are_made_up_for_a_top_k(tmp_path, k):
    text = f"""(int64[N, C] items) => (float[N, {k}] y) {{ rows = Gather(t, items)
        scores = ReduceMean<axes = [2], keepdims = 0>(rows) y, at = TopK(scores, k) }}"""
    bundle, _ = to_bundle(
        source := save_model(tmp_path, text, t=weights(50, 4), k=[k]), max_batch=40
    )
    assert f"of {source}" in verify(bundle, source)


def test_inputs_and_outputs_that_surgery_renamed_reordered_and_narrowed(tmp_path):
    def model(ids, dense, y, declared, sign=1):
        text = f"({declared}) => (float[N, 4] {y}) {{ x = Gather(t, {ids}) {y} = Add(x, {dense}) }}"
        return save_model(tmp_path, text, t=sign * weights(50, 4))

    bundle, _ = to_bundle(model("keys", "numbers", "y", "float[N, 4] numbers, int32[N] keys"))
    original = "args_0", "args_1", "output_1", "int64[N] args_0, float[N, 4] args_1"
    assert "bundle: within 0.0e+00" in verify(bundle, model(*original))
    with pytest.raises(HotrowError, match="bundle differs from"):
        verify(bundle, model(*original, sign=-1))
    with pytest.raises(HotrowError, match=r"found inputs \['k'\]"):
        verify(bundle, model("k", "x", "y", "int64[N] k"))


def test_a_precision_in_use_must_have_run(tmp_path):
    text = "(int64[N] k) => (float[N, 4] y) { x = Gather(t, k) y = Hardmax(x) }"
    bundle, _ = to_bundle(save_model(tmp_path, text, t=weights(9, 4)))
    assert "torch runtime in fp16: not run" in verify(bundle)
    cause = "fp16 is in use, but the torch runtime in fp16 could not be run: .* Hardmax"
    with pytest.raises(HotrowError, match=cause):
        verify(bundle, precision="fp16")
    (bundle / "serving.json").write_text('{"format_version": 1, "precision": "fp16"}')
    with pytest.raises(HotrowError, match=cause):
        verify(bundle)


def test_so_must_an_engine_wherever_there_is_a_gpu(monkeypatch):
    no_engine = Skipped("tensorrt runtime", "built elsewhere", "tensorrt")
    no_torch = Skipped("torch runtime in fp16", "no operator", "torch", "fp16")
    monkeypatch.setattr(checks, "why_no_gpu", lambda: "")
    check_nothing_in_use_was_skipped([no_engine], ["fp32"], None)
    check_nothing_in_use_was_skipped([no_torch], ["fp16"], "fp16")
    with pytest.raises(
        HotrowError, match="engine is in use, but could not be run: built elsewhere"
    ):
        check_nothing_in_use_was_skipped([no_engine], ["fp32"], "fp32")
    monkeypatch.setattr(checks, "why_no_gpu", lambda: "no driver")
    check_nothing_in_use_was_skipped([no_engine], ["fp16"], "fp16")
    with pytest.raises(HotrowError, match="fp16 is in use"):
        check_nothing_in_use_was_skipped([no_torch, no_engine], ["fp16"], "fp16")
