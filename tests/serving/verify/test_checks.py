import numpy as np
import pytest

from hotrow import HotrowError
from hotrow.bundle.bundle import Bundle
from hotrow.graph_surgery.analysis.sample_inputs import draw_inputs
from hotrow.serving.verify.comparison import compare
from support.cli import hotrow, hotrow_error
from support.graphs import save_model, to_bundle, weights


def test_one_altered_row_fails(bundle):
    assert "torch runtime on" in hotrow("verify", bundle)
    values = np.memmap(bundle / "tables" / "embedding" / "emb_vector", np.float32, "r+")
    values[-1] = np.nextafter(values[-1], 1)
    values.flush()
    assert "embedding/emb_vector: changed since the bundle was written" in hotrow_error(
        "verify", bundle
    )


def test_a_source_model_with_one_other_row_fails(tmp_path):
    text, table = (
        "(int64[N] k) => (float[N, 4] y) { rows = Gather(t, k) y = Neg(rows) }",
        weights(20, 4),
    )
    bundle, _ = to_bundle(save_model(tmp_path, text, t=table))
    assert "within 0.0e+00" in hotrow("verify", bundle, "--against", tmp_path / "source.onnx")
    table[7, 2] += 1e-3
    said = hotrow_error("verify", bundle, "--against", save_model(tmp_path, text, t=table))
    assert "bundle differs from" in said
    assert "the first tensor to diverge is rows[" in said


def test_a_nan_never_passes():
    with pytest.raises(HotrowError, match=r"y\[1\]: found nan"):
        compare("a", {"y": np.array([0, np.nan])}, "b", {"y": np.zeros(2)}, 1.0)
    with pytest.raises(HotrowError, match="found nan"):
        compare("a", {"y": np.full(2, np.nan)}, "b", {"y": np.full(2, np.nan)}, 1.0)


DENSE = """(int64[N] k) => (float[N, 4] y) {
    rows = Gather(t, k) hidden = MatMul(rows, w) small = MatMul(hidden, v) y = Sigmoid(small) }"""


def test_a_table_value_past_fp16_is_named_though_no_drawn_key_meets_it(tmp_path):
    table = weights(100_000, 4)
    table[54321, 3] = 70_000
    bundle, _ = to_bundle(
        save_model(tmp_path, DENSE, t=table, w=weights(4, 4), v=weights(4, 4) / 9)
    )
    cause = "table t: key 54321, column 3: found 70000, expected at most 65504 under fp16"
    printed = hotrow("verify", bundle)
    assert f"do not use fp16: {cause}" in printed
    assert "in bf16: within" in printed
    assert cause in hotrow_error("verify", bundle, "--precision", "fp16")
    (bundle / "serving.json").write_text('{"format_version": 1, "precision": "fp16"}')
    assert cause in hotrow_error("verify", bundle)


def test_an_overflow_inside_the_model_is_traced_to_its_tensor(tmp_path):
    constants = {"t": weights(20, 4) * 1e3, "w": weights(4, 4) * 1e3, "v": weights(4, 4) * 1e-4}
    bundle, _ = to_bundle(save_model(tmp_path, DENSE, **constants))
    said = hotrow_error("verify", bundle, "--precision", "fp16")
    assert "the first tensor to diverge is hidden[" in said


def test_drawn_ids_suit_each_column_and_the_tables_that_stayed(tmp_path):
    text = """(float[N, 3] ids, float[N] dense) => (float[N, 4] y) {
        k = Cast<to = 7>(ids) shifted = Add(k, starts) a, b, c = Split<axis = 1>(shifted)
        p = Gather(t, a) q = Gather(t, b) r = Gather(small, c) s = Sum(p, q, r) y = Flatten(s) }"""
    source = save_model(tmp_path, text, t=weights(90, 4), small=weights(5, 4), starts=[0, 70, 0])
    inputs = draw_inputs(Bundle.open(to_bundle(source, min_rows=10)[0]))
    assert inputs["ids"].max(axis=0).tolist() == [89, 19, 4]
    assert 0 < inputs["dense"].min() < inputs["dense"].max() < 1


def test_a_row_may_be_nan_even_the_first_but_not_every_row(tmp_path):
    text = "(int64[N] k) => (float[N, 1] y) { rows = Gather(t, k) y = Sqrt(rows) }"
    bundle, _ = to_bundle(save_model(tmp_path, text, t=np.float32([[-1], [4]])))
    np.savez(tmp_path / "some.npz", k=[0, 1])
    np.savez(tmp_path / "all.npz", k=[0, 0])
    against = ("verify", bundle, "--against", tmp_path / "source.onnx", "--data")
    assert "within 0.0e+00" in hotrow(*against, tmp_path / "some.npz")
    assert "found nan" in hotrow_error(*against, tmp_path / "all.npz")
