import numpy as np
import onnx
import pytest

import hotrow
from support.cli import hotrow as cli
from support.graphs import assert_close, operators, run_original, save_model, to_bundle, weights

TABLE = weights(50, 8)
PLAIN = "(int64[N, 3] k) => (float[N, 3, 8] y) { y = Gather(t, k) }"
KEYS = {"k": np.array([[0, 49, 7], [-1, -50, 7]])}


def check(source, inputs, **options):
    bundle, conversion = to_bundle(source, **options)
    assert_close(hotrow.load(bundle, "onnxruntime").predict(inputs), run_original(source, inputs))
    return bundle, conversion


def test_the_table_leaves_and_the_node_has_hps_attributes(tmp_path):
    bundle, _ = check(save_model(tmp_path, PLAIN, t=TABLE), KEYS)
    model = onnx.load(bundle / "model.onnx")
    onnx.checker.check_model(model)
    (node,) = (node for node in model.graph.node if node.op_type == "HPS_TRT")
    assert {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute} == {
        "ps_config_file": b"hps.json",
        "model_name": b"m",
        "table_id": 0,
        "emb_vec_size": 8,
    }
    assert all(not tensor.dims for tensor in model.graph.initializer)
    assert (bundle / "tables" / "t" / "emb_vector").read_bytes() == TABLE.tobytes()


def test_a_table_in_a_constant_node_behind_an_identity(tmp_path):
    text = """(int32[N] k) => (float[N, 2] y) {
        c = Constant<value = float[3, 2] {1, 2, 3, 4, 5, 6}>() t = Identity(c) y = Gather(t, k) }"""
    bundle, _ = check(save_model(tmp_path, text), {"k": np.int32([2, 0, -2])})
    assert not {"Gather", "Constant"} & set(operators(bundle))


def test_shared_and_chained_lookups(tmp_path):
    text = """(int64[N] a, int64[N] b) => (float[N, 8] y, float[N, 2] z) {
        x = Gather(t, a) w = Gather(t, b) y = Add(x, w)
        best = ArgMax<axis = 1, keepdims = 0>(y) z = Gather(u, best) }"""
    source = save_model(tmp_path, text, t=TABLE, u=weights(8, 2))
    _, conversion = check(source, {"a": np.arange(9), "b": np.arange(9) * 5})
    assert [table.name for table in conversion.moved] == ["t", "u"]


def test_what_is_no_table_stays_and_the_reason_is_given(tmp_path):
    text = """(int64[N] k) => (float[N, 8] a, float[N, 8] b, float[N, 40] c, float[N, 2] d) {
        a = Gather(t, k) b = Gather(small, k)
        e = Gather(tied, k) turned = Transpose(tied) c = MatMul(e, turned)
        d = Gather<axis = 1>(a, picks) }"""
    source = save_model(
        tmp_path, text, t=TABLE, small=weights(5, 8), tied=weights(40, 8), picks=[1, 6]
    )
    bundle, conversion = check(source, {"k": np.arange(5)}, min_rows=10)
    assert conversion.left == {
        "small": "it has 5 rows, under --min-rows 10",
        "tied": "a Transpose node uses it as a weight too",
    }
    assert operators(bundle).count("Gather") == 3


@pytest.mark.parametrize("uniform_default", [True, False])
def test_a_vocabulary_becomes_the_keys_if_its_default_row_is_one_value(tmp_path, uniform_default):
    text = """(int64[N] k) => (float[N, 8] y) {
        r = ai.onnx.ml.LabelEncoder<keys_int64s = [-9, 4294967296, 0], values_int64s = [2, 0, 1],
                                    default_int64 = 3>(k)
        y = Gather(t, r) }"""
    table = np.concatenate(
        [TABLE[:3], np.full((1, 8), 0.5, np.float32) if uniform_default else TABLE[3:4]]
    )
    bundle, _ = check(save_model(tmp_path, text, t=table), {"k": np.array([0, 1, 2**32, -9])})
    assert (operators(bundle) == ["HPS_TRT"]) is uniform_default


def test_external_data_is_read_but_only_from_the_models_folder(tmp_path):
    text = "(int64[N, 3] k) => (float[N, 3, 9000] y) { e = Gather(t, k) y = MatMul(e, w) }"
    source = save_model(tmp_path, text, t=weights(9000, 8), w=weights(8, 9000))
    onnx.save(onnx.load(source), source, save_as_external_data=True, location="weights")
    check(source, KEYS)

    model = onnx.load(source, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = "../weights"
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner" / "m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(hotrow.HotrowError, match="inside the model's folder"):
        to_bundle(tmp_path / "inner" / "m.onnx")
    (tmp_path / "weights").write_bytes(b"short")
    with pytest.raises(hotrow.HotrowError, match="found 5 bytes, expected at least 288000"):
        to_bundle(source)


@pytest.mark.parametrize("name", ["dlrm.onnx", "keras_float_ids.onnx", "ncf_opset7.onnx"])
def test_real_models(real_data, tmp_path, name):
    source = real_data / "onnx" / name
    assert "moved" in cli("convert", source, "--out", tmp_path / "b", "--min-rows", 1)
    assert f"of {source}" in cli("verify", tmp_path / "b", "--against", source)
