"""The check with which `hotrow convert` ends."""

import numpy as np
import pytest

import hotrow
from hotrow.bundle.bundle import Bundle
from hotrow.serving.verify.conversion import compare_with_source
from support.graphs import save_model, to_bundle, weights

TABLE = weights(50, 4)
CONSTANTS = {"t": TABLE, "n": 50, "zero": [0], "one": [1], "ten": [10], "shape": [3, -1, 4]}


def check(source, sample=None):
    return compare_with_source(Bundle.open(to_bundle(source)[0]), source, sample, None)


@pytest.mark.parametrize(
    "text",
    [
        """(int64[B, N] k) => (float[B, 10, 4] y) {
            e = Gather(t, k) y, i = TopK<axis = 1>(e, ten) }""",
        # Jagged values of three features, whose lengths must add up.
        """(float[B, 4] dense, int64[V] values, int64[L] lengths) => (float[B, 4] y) {
            e = Gather(t, values) total = ReduceSum(lengths) used = Slice(e, zero, total)
            count = Shape(lengths) wanted = Concat<axis = 0>(count, minus)
            bags = Reshape(used, wanted)
            rows = Shape(dense) all = Concat<axis = 0>(three, rows) grid = Reshape(bags, all)
            sum = ReduceSum<keepdims = 0>(grid, zero) y = Add(sum, dense) }""",
    ],
    ids=["top-k", "jagged"],
)
def test_inputs_are_found_for_models_that_refuse_the_plainest(tmp_path, text):
    source = save_model(tmp_path, text, **CONSTANTS, minus=[-1], three=[3])
    assert check(source).difference == 0


def test_a_model_that_takes_no_made_up_input_needs_a_sample(tmp_path):
    text = "(int64[N] k) => (float[37, M, 4] y) { e = Gather(t, k) y = Reshape(e, shape) }"
    source = save_model(tmp_path, text, t=TABLE, shape=[37, -1, 4])
    with pytest.raises(hotrow.HotrowError, match="give a real request with --data"):
        check(source)
    assert check(source, {"k": np.arange(37)}).difference == 0


@pytest.mark.parametrize(
    ("changed", "ids"),
    [
        ("j = Abs(k)", "-1"),
        ("f = Cast<to = 1>(k) j = Cast<to = 7>(f)", "16777217"),
        ("i = Cast<to = 6>(k) j = Cast<to = 7>(i)", "-1099511627777"),
    ],
)
def test_a_difference_on_unusual_ids_is_caught(tmp_path, changed, ids):
    text = """(int64[N] k, int64[N] other) => (float[N, 4] y) {{
        {} m = Mod(j, n) a = Gather(t, m) b = Gather(t, other) y = Add(a, b) }}"""
    bundle, _ = to_bundle(save_model(tmp_path, text.format(changed), **CONSTANTS))
    source = save_model(tmp_path, text.format("j = Identity(k)"), **CONSTANTS)
    with pytest.raises(hotrow.HotrowError, match=f"differs from this one for ids k = {ids}"):
        compare_with_source(Bundle.open(bundle), source, None, None)


def test_a_vocabulary_and_a_pooled_lookup_are_read_from_the_files(tmp_path):
    text = """(int64[N, 3] k) => (float[N, 4] y) {
        r = ai.onnx.ml.LabelEncoder<keys_int64s = [-3, 4294967296, 0], values_int64s = [2, 0, 1],
                                    default_int64 = 3>(k)
        e = Gather(t, r) y = ReduceMean<axes = [1], keepdims = 0>(e) }"""
    table = np.concatenate([TABLE[:3], np.full((1, 4), 0.5, np.float32)])
    assert check(save_model(tmp_path, text, t=table)).difference < 1e-6
