import numpy as np
import pytest

import hotrow
from support.graphs import assert_close, operators, run_original, save_model, to_bundle, weights

DLRM = """(int64[N, {slots}] k, float[N, 8] d) => (float[N, W] y) {{
    e = Gather(t, k) lifted = Unsqueeze(d, one) x = Concat<axis = 1>({stack})
    turned = Transpose<perm = [0, 2, 1]>(x) z = MatMul({left}, turned) flat = Flatten(z)
    pairs = Gather<axis = 1>(flat, picks) {ending} }}"""


@pytest.mark.parametrize("runtime", ["onnxruntime", "torch"])
@pytest.mark.parametrize(
    ("changes", "fused"),
    [
        ({}, True),
        ({"stack": "e, lifted"}, True),
        ({"ending": "y = Concat<axis = -1>(pairs, d)"}, True),
        ({"ending": "y = Relu(pairs)"}, True),
        ({"ending": "o = Neg(d) y = Concat<axis = 1>(o, pairs)"}, True),
        ({"ending": "c = Concat<axis = 1>(d, pairs) y = MatMul(c, w)"}, True),
        ({"slots": 31}, True),
        ({"slots": 32}, False),
        ({"left": "other", "stack": "lifted, e) other = Neg(x"}, False),
        ({"ending": "f = Flatten(e) y = Concat<axis = 1>(f, pairs)"}, False),
    ],
)
def test_the_pattern_is_fused_and_scores_the_same(tmp_path, runtime, changes, fused):
    parts = {
        "slots": 3,
        "stack": "lifted, e",
        "left": "x",
        "ending": "y = Concat<axis = 1>(d, pairs)",
    } | changes
    constants = {
        "t": weights(50, 8),
        "one": [1],
        "picks": [4, 1, 0, 14, 7, -1],
        "w": weights(14, 3),
    }
    source = save_model(tmp_path, DLRM.format(**parts), **constants)
    bundle, conversion = to_bundle(source)
    assert conversion.fused_interactions == fused
    assert ("HPS_DOT_TRT" in operators(bundle), "HPS_TRT" in operators(bundle)) == (
        fused,
        not fused,
    )
    inputs = {
        "k": np.random.default_rng(0).integers(50, size=(5, parts["slots"])),
        "d": weights(5, 8),
    }
    assert_close(hotrow.load(bundle, runtime).predict(inputs), run_original(source, inputs))
