import json

import numpy as np
import onnx
import pytest

import hotrow
from hotrow.bundle.bundle import Bundle
from hotrow.common.errors import HotrowWarning
from hotrow.graph_surgery import configuration
from hotrow.graph_surgery.passes import tied_tables
from hotrow.plugin import _native
from support.cli import hotrow as cli
from support.cli import hotrow_error
from support.graphs import (
    assert_close,
    assert_scores_as,
    hps_graph,
    operators,
    save_model,
    to_bundle,
    weights,
)
from support.tables import make_case, model_entry, write_config

TABLE = weights(50, 8)
PLAIN = "(int64[N, 3] k) => (float[N, 3, 8] y) { y = Gather(t, k) }"
KEYS = {"k": np.array([[0, 49, 7], [-1, -50, 7]])}


def check(source, inputs, **options):
    bundle, conversion = to_bundle(source, **options)
    assert_scores_as(source, bundle, inputs)
    return bundle, conversion


@pytest.mark.parametrize(
    ("limit", "given", "expected"), [(3000, None, 1.0), (2999, None, 0.2), (3000, 0.5, 0.5)]
)
def test_small_tables_are_cached_whole_by_default(tmp_path, monkeypatch, limit, given, expected):
    monkeypatch.setattr(configuration, "_SMALL_MODEL_BYTES", limit)
    bundle, _ = to_bundle(save_model(tmp_path, PLAIN, t=TABLE), cache_fraction=given)
    assert Bundle.open(bundle).config.gpucacheper == expected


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
    assert conversion.left == {"small": "it has 5 rows, under --min-rows 10"}
    assert "a copy stays in the graph as a weight of Transpose" in conversion.notes["tied"][0]
    assert operators(bundle).count("Gather") == 2


@pytest.mark.parametrize("uniform_default", [True, False])
def test_a_vocabulary_becomes_the_keys(tmp_path, uniform_default):
    text = """(int64[N] k) => (float[N, 8] y) {
        r = ai.onnx.ml.LabelEncoder<keys_int64s = [-9, 4294967296, 0], values_int64s = [2, 0, 1],
                                    default_int64 = 3>(k)
        y = Gather(t, r) }"""
    table = np.concatenate(
        [TABLE[:3], np.full((1, 8), 0.5, np.float32) if uniform_default else TABLE[3:4]]
    )
    bundle, _ = check(save_model(tmp_path, text, t=table), {"k": np.array([0, 1, 2**32, -9])})
    assert np.fromfile(bundle / "tables" / "t" / "key", np.int64).tolist() == [-9, 2**32, 0]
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


@pytest.mark.parametrize("opset", [7, 9, 11, 13, 21])
@pytest.mark.parametrize("keys", ["int32", "int64[N]", "int32[N, 2, 3]"])
def test_any_opset_and_any_keys(tmp_path, opset, keys):
    dtype, _, dims = keys.rstrip("]").partition("[")
    text = f"({keys} k) => (float[{dims}{', ' if dims else ''}8] y) {{ y = Gather(t, k) }}"
    shape = [4, 2, 3][: len(dims.split(",")) if dims else 0]
    drawn = np.random.default_rng(opset).integers(-50, 50, shape)
    check(save_model(tmp_path, text, opset, t=TABLE), {"k": np.asarray(drawn, dtype)})


@pytest.mark.parametrize(
    ("table", "rows"),
    [
        (weights(50), "float[N, 3]"),
        (weights(50, 2, 4), "float[N, 3, 2, 4]"),
        (TABLE.astype(np.float16), "float16[N, 3, 8]"),
    ],
)
def test_tables_of_other_ranks_and_types(tmp_path, table, rows):
    text = f"(int64[N, 3] k) => ({rows} y) {{ y = Gather(t, k) }}"
    bundle, _ = check(save_model(tmp_path, text, t=table), KEYS)
    narrow = ["fp16"] if table.dtype == np.float16 else None
    assert Bundle.open(bundle).config.embedding_storage_per_table == narrow


def test_a_large_tied_table_is_not_copied_into_the_graph(tmp_path, monkeypatch):
    monkeypatch.setattr(tied_tables, "_LARGEST_COPY_BYTES", 100)
    text = """(int64[N, 3] k) => (float[N, 3, 50] y) {
        e = Gather(t, k) turned = Transpose(t) y = MatMul(e, turned) }"""
    bundle, _ = check(save_model(tmp_path, text, t=TABLE), KEYS)
    assert TABLE.tobytes() not in (bundle / "model.onnx").read_bytes()


def test_columns_share_one_launch_and_keep_their_negative_indices(tmp_path, device):
    text = """(int32[N, 3] k) => (float[N, 20] y) {
        a = Gather<axis = 1>(k, zero) b = Gather<axis = 1>(k, one) c = Gather<axis = 1>(k, two)
        p = Gather(t, a) q = Gather(u, b) r = Gather(t, c) y = Concat<axis = 1>(p, q, r) }"""
    source = save_model(tmp_path, text, t=TABLE, u=weights(70, 4), zero=0, one=1, two=2)
    inputs = {"k": np.int32([[-1, -70, 5], [49, 69, -50]])}
    bundle, conversion = to_bundle(source)
    assert (operators(bundle), conversion.merged) == ([*["Gather"] * 3, "HPS_TRT", "Concat"], 3)
    assert_scores_as(source, bundle, inputs, device)
    assert operators(check(source, inputs, fuse=False)[0]).count("HPS_TRT") == 3


SUBGRAPHS = {
    "If": """m = ReduceMax<keepdims = 0>(k) c = Greater(m, limit)
        y = If(c) <then_branch = a () => (float[N, 8] r) { e = Gather(t, k) r = Neg(e) },
                   else_branch = b () => (float[N, 8] r) {
                       two = Constant<value_int = 2>() j = Mul(k, two) r = Gather(t, j) }>""",
    "Loop": """first = Gather(t, k) last, y, all = Loop(three, yes, k, first) <body = b (
            int64 i, bool c, int64[N] at, float[N, 8] sum) => (
            bool go, int64[N] next, float[N, 8] more, float[N, 8] each) {
        go = Identity(c) next = Sub(at, i) each = Gather(t, next) more = Add(sum, each) }>""",
    "Scan": """y = Scan(k) <num_scan_inputs = 1, scan_input_directions = [1],
        scan_output_directions = [1], body = b (int64 i) => (float[8] r) { r = Gather(t, i) }>""",
}


def subgraph_model(folder, op):
    text = f"(int64[N] k) => (float[N, 8] y) {{ {SUBGRAPHS[op]} }}"
    return save_model(folder, text, t=TABLE, limit=20, three=3, yes=True)


@pytest.mark.parametrize("op", SUBGRAPHS)
def test_lookups_in_subgraphs(tmp_path, op, device):
    source = subgraph_model(tmp_path, op)
    bundle, _ = to_bundle(source)
    assert "Gather" not in operators(bundle)
    onnx.checker.check_model(bundle / "model.onnx")
    for keys in ([0, 20, -3], [0, 21, -3, 49]):
        assert_scores_as(source, bundle, {"k": np.array(keys)}, device)


def test_a_choice_that_shapes_decide_and_a_local_function(tmp_path, device):
    text = """(int64[N, 1] k) => (float[N, 8] y) {
        e = local.Embed(t, k) s = Shape(e) n = Gather(s, one) c = Equal(n, one)
        y = If(c) <then_branch = a () => (float[N, 8] r) { r = Squeeze(e, one) },
                   else_branch = b () => (float[N, 8] r) { r = Flatten(e) }> }
        <domain: "local", opset_import: ["" : 17]> Embed (w, i) => (o) { o = Gather(w, i) }"""
    source = save_model(tmp_path, text, t=TABLE, one=[1])
    model = onnx.load(source)
    model.opset_import.append(onnx.helper.make_opsetid("local", 1))
    onnx.save(model, source)
    assert_scores_as(source, to_bundle(source)[0], {"k": np.array([[3], [-1]])}, device)


def test_rows_that_depend_on_each_other_are_never_split_or_padded(tmp_path, device):
    text = "(int64[N] k) => (float[N, 8] y) { e = Gather(t, k) y = Softmax<axis = 0>(e) }"
    source = save_model(tmp_path, text, t=TABLE)
    bundle, conversion = to_bundle(source, max_batch=4)
    assert not conversion.is_batched
    assert_scores_as(source, bundle, {"k": np.arange(9)}, device)


def test_a_vocabulary_before_columns_and_two_equal_ones(tmp_path):
    encoder = (
        "ai.onnx.ml.LabelEncoder<keys_int64s = [9, -4], values_int64s = [2, 1], default_int64 = 0>"
    )
    text = f"""(int64[N, 3] k, int64[N] j) => (float[N, 8] y) {{
        r = {encoder}(k) c = Gather<axis = 1>(r, one) a = Gather(t, c)
        s = {encoder}(j) b = Gather(t, s) y = Sub(a, b) }}"""
    inputs = {"k": np.array([[0, 9, 0], [9, 5, 9], [0, -4, 0]]), "j": np.array([-4, 9, 1])}
    bundle, conversion = check(save_model(tmp_path, text, t=TABLE, one=1), inputs)
    assert [table.rows for table in conversion.moved] == [2]
    assert "LabelEncoder" not in operators(bundle)


def test_a_folder_attaches_to_a_stub_and_a_dry_run_writes_nothing(tmp_path):
    keys = np.array([2**50, -1, 7])
    hotrow.write_table(tmp_path / "real", keys, TABLE[:3])
    source = save_model(
        tmp_path, PLAIN.replace("(t,", "(items_weight,"), items_weight=weights(1, 8)
    )
    before, attach = source.read_bytes(), ("--table", f"items={tmp_path / 'real'}")
    printed = cli("convert", source, "--out", tmp_path / "b", "--dry-run", *attach)
    assert "moved items_weight: 3 rows x 8; from " in printed
    assert sorted(path.name for path in tmp_path.iterdir()) == ["real", "source.onnx"]
    cli("convert", source, "--out", tmp_path / "b", *attach)
    found = hotrow.load(tmp_path / "b", "onnxruntime").predict({"k": [[-1, 2**50, 0]]})
    assert_close(found, {"y": np.stack([TABLE[1], TABLE[0], TABLE[0] * 0])[None]})
    assert source.read_bytes() == before
    assert "expected NAME=PATH" in hotrow_error("convert", source, "--dry-run", "--table", "x")
    with pytest.raises(
        hotrow.HotrowError, match="found 0 tables of that name, expected one of items"
    ):
        to_bundle(source, tables={"users": tmp_path / "real"})
    hotrow.write_table(tmp_path / "real", keys, TABLE[:3, :5])
    with pytest.raises(hotrow.HotrowError, match="found 60 bytes, expected 96"):
        to_bundle(source, tables={"items": tmp_path / "real"})


@pytest.mark.parametrize(
    ("kind", "largest", "warns"),
    [("float", 2**24, True), ("float", 2**24 - 1, False), ("double", 2**24, False)],
)
def test_ids_that_travel_as_floats(tmp_path, recwarn, kind, largest, warns):
    hotrow.write_table(tmp_path / "real", [0, largest], TABLE[:2])
    text = f"({kind}[N] f) => (float[N, 8] y) {{ k = Cast<to = 7>(f) y = Gather(t, k) }}"
    to_bundle(save_model(tmp_path, text, t=TABLE), tables={"t": tmp_path / "real"})
    assert any("ids travel as float32" in str(w.message) for w in recwarn) is warns


def test_a_sparse_file_of_float_ids_past_2_to_the_24_rows_warns(tmp_path):
    text = "(float[N] f) => (float[N, 1] y) { k = Cast<to = 7>(f) y = Gather(t, k) }"
    source = save_model(tmp_path, text)
    model = onnx.load(source)
    tensor = model.graph.initializer.add(
        name="t", data_type=1, dims=[2**24 + 2, 1], data_location=1
    )
    tensor.external_data.add(key="location", value="t.bin")
    source.write_bytes(model.SerializeToString())
    with (tmp_path / "t.bin").open("wb") as file:
        file.truncate(4 * (2**24 + 2))
    assert "its keys reach 16,777,217" in cli("convert", source, "--dry-run")


@pytest.mark.parametrize(("domain", "ending"), [(None, "\0"), ("trt.plugins", "")])
def test_a_graph_edited_for_hps_imports_with_its_configuration(tmp_path, domain, ending):
    case = make_case(tmp_path, keys=np.arange(-500, 500, 5), gpucacheper=0.5, max_batch_size=256)
    source = hps_graph(tmp_path, "/on/another/machine/hps.json", domain, ending)
    bundle, _ = to_bundle(source, cache_fraction=None)
    config = json.loads((bundle / "hps.json").read_text())["models"][0]
    assert (config["gpucacheper"], config["max_batch_size"]) == (0.5, 256)
    keys = np.int32([[-500, 495, 3]])
    found = hotrow.load(bundle, "onnxruntime").predict({"keys": keys})
    assert_close(found, {"y": case.expected(keys) @ weights(16, 2)})


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"ps_config_file": "gone.json"}, "give --hps-config"),
        ({"emb_vec_size": 8}, "found table_id 0 of width 8"),
        ({"model_name": "other"}, "expected 'other'"),
        ({"table_id": "0"}, "table_id: found b'0', expected an integer"),
    ],
)
def test_an_hps_node_that_does_not_fit_its_configuration(tmp_path, changes, cause):
    with pytest.raises(hotrow.HotrowError, match=cause):
        to_bundle(hps_graph(tmp_path, make_case(tmp_path).config, **changes))


@pytest.mark.parametrize(
    ("key", "value"), [("location", "link"), ("location", "OUTSIDE"), ("offset", "-4")]
)
def test_external_data_that_points_elsewhere_is_refused(tmp_path, key, value):
    (tmp_path / "inner").mkdir()
    source = save_model(tmp_path / "inner", PLAIN, t=TABLE)
    onnx.save(onnx.load(source), source, save_as_external_data=True, location="weights")
    (tmp_path / "outside").write_bytes(TABLE.tobytes())
    (tmp_path / "inner" / "link").symlink_to(tmp_path / "outside")
    model = onnx.load(source, load_external_data=False)
    next(e for e in model.graph.initializer[0].external_data if e.key == key).value = value.replace(
        "OUTSIDE", str(tmp_path / "outside")
    )
    source.write_bytes(model.SerializeToString())
    with pytest.raises(hotrow.HotrowError, match=r"inside the model's folder|whole numbers"):
        to_bundle(source)


def two_table_hps_graph(folder, names, **settings):
    """Adds row 0 of the second table, a constant key, to rows of the first."""
    for name, rows in (("a", TABLE), ("b", -TABLE)):
        hotrow.write_table(folder / name, np.arange(50), rows)
    entry = model_entry("a", 8) | {
        "sparse_files": ["a", "b"],
        "embedding_table_names": names,
        "embedding_vecsize_per_table": [8, 8],
        "maxnum_catfeature_query_per_table_per_sample": [1, 1],
        "default_value_for_each_table": [0, 0],
    }
    write_config(folder / "hps.json", entry | settings)
    node = 'HPS_TRT<ps_config_file = "hps.json", model_name = "m", emb_vec_size = 8, table_id ='
    text = f"""(int32[N, 1] k) => (float[N, 1, 8] y) {{
        a = {node} 0>(k) b = {node} 1>(zero) y = Add(a, b) }}"""
    return save_model(folder, text, zero=np.zeros((1, 1), np.int32))


def test_an_hps_node_with_constant_keys_reads_its_table(tmp_path):
    bundle, _ = to_bundle(two_table_hps_graph(tmp_path, ["first", "second"]))
    for runtime in "onnxruntime", "torch":
        found = hotrow.load(bundle, runtime).predict({"k": [[3], [7]]})
        assert_close(found, {"y": TABLE[[3, 7], None] - TABLE[0]})


def test_two_tables_cannot_have_one_name_nor_one_table_two_folders(tmp_path):
    with pytest.raises(hotrow.HotrowError, match="found 'same' twice"):
        to_bundle(two_table_hps_graph(tmp_path, ["same", "same"]))
    source = two_table_hps_graph(tmp_path, ["first", "second"])
    with pytest.raises(hotrow.HotrowError, match="fir and first both name"):
        to_bundle(source, tables={"fir": tmp_path / "a", "first": tmp_path / "b"})


def test_an_import_keeps_hot_keys_and_passes_over_an_unknown_key(tmp_path):
    source = two_table_hps_graph(tmp_path, ["first", "second"], embedding_vec_size_per_table=8)
    _native.write_hot_keys(str(tmp_path / "a"), np.array([9, 4]))
    with pytest.warns(HotrowWarning, match="embedding_vec_size_per_table"):
        bundle, _ = to_bundle(source)
    assert _native.read_hot_keys(str(bundle / "tables" / "first")).tolist() == [9, 4]


def test_a_loop_of_no_trips_keeps_its_type_and_rank(tmp_path):
    text = """(int64[N] k, int64 trips) => (float[T, M, 8] y) {
        all = Loop(trips, yes) <body = b (int64 i, bool c) => (bool go, float[M, 8] each) {
            go = Identity(c) each = Gather(t, k) }>
        y = Relu(all) }"""
    source = save_model(tmp_path, text, t=TABLE, yes=True)
    check(source, {"k": np.arange(3), "trips": np.array(0)})


@pytest.mark.parametrize(
    "lookup",
    [
        "y = Gather(t, k)",
        """y = If(go) <then_branch = a () => (float[N, 1, 8] u) { u = Gather(t, k) },
            else_branch = b () => (float[N, 1, 8] v) { v = Gather(t, k) }>""",
        """y = Scan(k) <num_scan_inputs = 1,
            body = b (int64[1] i) => (float[1, 8] r) { r = Gather(t, i) }>""",
    ],
    ids=["top", "If", "Scan"],
)
def test_a_narrow_precision_never_rounds_a_key(tmp_path, lookup):
    text = f"""(float[N, 1] x, bool go) => (float[N, 1, 8] y) {{
        product = MatMul(x, one) k = Cast<to = 7>(product) {lookup} }}"""
    table = weights(1002, 8)
    bundle, _ = to_bundle(save_model(tmp_path, text, t=table, one=np.ones((1, 1), np.float32)))
    found = hotrow.load(bundle, "torch", precision="bf16").predict({"x": [[1001.0]], "go": True})
    assert_close(found, {"y": table[None, 1001:]})
