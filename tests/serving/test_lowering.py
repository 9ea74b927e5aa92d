"""Each operator of the torch runtime against ONNX Runtime; on a GPU, through a captured graph."""

import re

import numpy as np
import pytest

import hotrow
from hotrow.hps_config.bundle import Bundle
from hotrow.serving.runtimes.lowering.operators import OPERATORS
from hotrow.serving.runtimes.torch import TorchRuntime
from support.graphs import assert_close, run_original, save_model, to_bundle, weights

CONSTANTS = {
    "t": weights(20, 6),
    "w": weights(6, 5),
    "b": weights(5),
    "square": weights(18, 18),
    "three": np.abs(weights(3)),
    "low": np.float32(-0.5),
    "high": np.float32(0.7),
    "seven": np.int64(7),
    "zero": [0],
    "one": [1],
    "last": [-1],
    "far": [-(2**63)],
    "back": [-2],
    "sizes": [2, 4],
    "rest": [0, -1],
    "picks": [[-1, 0], [2, 2]],
}
# Each has x [N, 3, 6] and k [N, 3] to work on.
CASES = [
    *(
        (f"y = {op}(x)", 3)
        for op in ["Abs", "Erf", "Exp", "Neg", "Relu", "Sigmoid", "Tanh", "Identity", "Dropout"]
    ),
    *((f"a = Exp(x) y = {op}(a)", 3) for op in ["Log", "Sqrt", "Reciprocal"]),
    *(
        (f"a = Exp(x) y = {op}(a, x)", 3)
        for op in ["Add", "Sub", "Mul", "Pow", "Min", "Max", "Sum"]
    ),
    *(
        (f"c = {op}(k, seven) y = Cast<to = 1>(c)", 2)
        for op in ["Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"]
    ),
    (
        "a = Less(x, high) c = Not(a) d = Less(x, low) "
        "e = Or(c, d) f = And(e, a) y = Where(f, x, low)",
        3,
    ),
    ("n = Neg(k) q = Div(n, seven) f = Cast<to = 1>(q) y = Div(f, high)", 2),
    ("y = LeakyRelu<alpha = 0.2>(x)", 3),
    ("y = Clip(x, low, high)", 3),
    ("y = Clip(x, , high)", 3),
    ("y = Softmax<axis = 1>(x)", 3),
    ("y = BatchNormalization(x, three, three, three, three)", 3),
    ("y = ReduceSum<keepdims = 0>(x, one)", 2),
    ("y = ReduceMean<axes = [1, 2]>(x)", 3),
    ("y = ReduceMax<axes = [-1], keepdims = 0>(x)", 2),
    ("y = Reshape(x, rest)", 2),
    ("y = Transpose<perm = [0, 2, 1]>(x)", 3),
    ("u = Unsqueeze(x, last) y = Squeeze(u, last)", 3),
    ("p, q = Split<axis = 2>(x, sizes) y = Concat<axis = 2>(q, p)", 3),
    ("p, q, r = Split<axis = 1>(x) y = Sub(p, r)", 3),
    ("y = Slice(x, one, last, last)", 3),
    ("y = Slice(x, last, far, last, back)", 3),
    ("y = Gather<axis = 1>(x, picks)", 4),
    ("s = Shape(x) c = ConstantOfShape<value = float[1] {2}>(s) y = Mul(x, c)", 3),
    ("s = Shape(x) m = ReduceSum(x, one) y = Expand(m, s)", 3),
    ("s = Shape(x) n = Gather(s, zero) c = Concat<axis = 0>(n, last) y = Reshape(x, c)", 2),
    ("m = MatMul(x, w) a = Add(b, m) y = Relu(a)", 3),
    ("m = MatMul(x, w) r = Relu(m) y = Add(m, r)", 3),
    ("u = Transpose<perm = [0, 2, 1]>(x) y = MatMul(x, u)", 3),
    ("f = Flatten(x) y = Gemm<transB = 1, alpha = 0.5, beta = 2.0>(f, square, low)", 2),
    ("f = Flatten(x) y = Gemm<transB = 1, alpha = 0.5, beta = 2.0>(f, square, f)", 2),
]


def build(folder, body, rank):
    shape = ", ".join(["N", *"ABC"[: rank - 1]])
    outputs = f"float[{shape}] y, float[N, 3, 6] x"
    text = f"(int64[N, 3] k) => ({outputs}) {{ x = Gather(t, k) {body} }}"
    used = set(re.findall(r"\w+", text))
    source = save_model(folder, text, **{n: c for n, c in CONSTANTS.items() if n in used})
    return source, Bundle.open(to_bundle(source)[0])


@pytest.mark.parametrize(("body", "rank"), CASES)
def test_operator(tmp_path, device, body, rank):
    source, bundle = build(tmp_path, body, rank)
    runtime = TorchRuntime(bundle, device, "fp32")
    for rows in (4, 40, 1):
        inputs = {"k": np.random.default_rng(rows).integers(20, size=(rows, 3))}
        assert_close(runtime.predict(inputs), run_original(source, inputs))


def test_every_operator_has_a_case():
    assert [
        op for op in OPERATORS if not any(f"= {op}{c}" in body for body, _ in CASES for c in "(<")
    ] == []


def test_an_operator_that_is_lacking_is_named_at_load(tmp_path):
    with pytest.raises(hotrow.HotrowError, match="has no operator Sin"):
        TorchRuntime(build(tmp_path, "y = Sin(x)", 3)[1], None, "fp32")
