import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.graphs import assert_scores_as, operators, save_model, to_bundle, weights

CONSTANTS = {
    "t": weights(50, 6),
    "one": [1],
    "last": [-1],
    "both": [1, 2],
    "pad": np.int64(0),
    "nothing": np.float32(0),
    "half": np.float32(0.5),
    "columns": weights(6),
}
START = """x = Gather(t, k) lifted = Unsqueeze(w, last)
    is_pad = Equal(k, pad) pads = Unsqueeze(is_pad, last) mask = Not(pads) """
POOLED = [
    ("y = ReduceSum<keepdims = 0>(x, one)", 2),
    ("y = ReduceMean<axes = [-2]>(x)", 3),
    ("y = ReduceSum<keepdims = 0>(x, both)", 1),
    ("y = ReduceMean<axes = [1, 2]>(x)", 3),
    ("a = Mul(lifted, x) y = ReduceSum(a, one)", 3),
    ("a = Mul(x, lifted) b = Mul(a, half) y = ReduceMean<axes = [1], keepdims = 0>(b)", 2),
    ("a = Where(mask, x, nothing) y = ReduceSum<keepdims = 0>(a, one)", 2),
    ("a = Where(pads, nothing, x) b = Mul(a, lifted) y = ReduceSum<keepdims = 0>(b, one)", 2),
    ("s = Shape(x) e = Expand(mask, s) f = Cast<to = 1>(e) a = Mul(x, f) y = ReduceSum(a, one)", 3),
]
LEFT = [
    ("y = ReduceSum<keepdims = 0>(x, last)", 2),
    ("a = Mul(x, columns) y = ReduceSum(a, one)", 3),
    ("a = Mul(x, x) y = ReduceSum(a, one)", 3),
    ("a = Add(x, lifted) y = ReduceSum(a, one)", 3),
    ("a = Where(mask, x, half) y = ReduceSum(a, one)", 3),
    ("a = ReduceSum(x, one) y = Sub(x, a)", 3),
]


def convert(folder, body, rank):
    shape = ", ".join(["N", *"AB"[: rank - 1]])
    text = f"(int64[N, L] k, float[N, L] w) => (float[{shape}] y) {{ {START} {body} }}"
    used = set(re.findall(r"\w+", text))
    source = save_model(folder, text, **{n: c for n, c in CONSTANTS.items() if n in used})
    return source, *to_bundle(source)


def rows(count, length):
    random = np.random.default_rng([count, length])
    keys = random.integers(-50, 50, (count, length)) * random.integers(2, size=(count, length))
    return {"k": keys, "w": random.standard_normal((count, length), np.float32)}


@pytest.mark.parametrize(("body", "rank"), POOLED + LEFT)
def test_only_a_sum_or_mean_over_the_keys_is_pooled(tmp_path, device, body, rank):
    source, bundle, conversion = convert(tmp_path, body, rank)
    assert conversion.pooled == ((body, rank) in POOLED)
    assert operators(bundle).count("HPS_TRT") == 1
    assert_scores_as(source, bundle, rows(5, 11), device)


@settings(max_examples=12)
@given(st.sampled_from(POOLED), st.integers(1, 40), st.integers(1, 20))
def test_any_number_and_size_of_bags(tmp_path_factory, case, count, length):
    source, bundle, _ = convert(tmp_path_factory.mktemp("bags"), *case)
    assert_scores_as(source, bundle, rows(count, length))
