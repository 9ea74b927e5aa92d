import json
from decimal import Decimal

import numpy as np
import onnx
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import hotrow
from hotrow import HotrowError
from hotrow.bundle.bundle import Bundle
from hotrow.bundle.items import Items
from hotrow.bundle.signature import TensorSpec
from hotrow.graph_surgery.analysis.sample_inputs import draw_inputs
from hotrow.graph_surgery.ir.protos import import_graph
from hotrow.graph_surgery.passes.precision import lower_precision
from hotrow.serving.engine.build import build_engine
from support import cli
from support.catalogues import (
    TRAINED_ITEMS,
    item_features,
    joined,
    ranker_catalogue,
    save_ranker,
    write_parquet,
)
from support.graphs import run_original, save_model, to_bundle, weights

TYPES = {
    **{name: name for name in ("bool", "uint8", "int8", "int16", "int32", "int64", "float16")},
    **{"float32": "float", "float64": "double"},
}


def with_items(source, catalogue, key="item", **options):
    path = write_parquet(source.with_name("items.parquet"), catalogue)
    return to_bundle(source, items=path, item_key=key, **options)[0]


def request(ids):
    count = len(ids)
    history = np.arange(count * 4).reshape(count, 4) % TRAINED_ITEMS
    return {"user": np.arange(count) % 50, "history": history, "item": np.asarray(ids)}


def runtimes(bundle, device):
    return hotrow.load(bundle, "onnxruntime"), hotrow.load(bundle, "torch", device=device)


@given(st.data(), st.lists(st.sampled_from(list(TYPES)), min_size=1, max_size=5))
def test_any_values_come_back_from_their_rows(data, dtypes):
    columns, values = [], {}
    for number, dtype in enumerate(dtypes):
        shape = data.draw(st.lists(st.integers(1, 3), max_size=2))
        elements = {"allow_nan": False, "allow_infinity": False}
        if dtype == "float64":
            elements = st.floats(1e-20, 1e38) | st.floats(-1e38, -1e-20)
        columns.append(TensorSpec(name=f"c{number}", dtype=dtype, shape=shape))
        values[f"c{number}"] = data.draw(arrays(dtype, (4, *shape), elements=elements))
    items = Items(key="id", columns=columns)
    found = items.decode(items.encode(values))
    for name, wanted in values.items():
        np.testing.assert_array_equal(found[name], wanted, strict=True)


def extremes(dtype):
    if dtype == "bool":
        return np.array([[True, False]] * 3)
    if "int" in dtype:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        return np.array([[low, high], [low + 1, high - 1], [high // 3, low // 7]], dtype)
    largest = np.finfo("float16" if dtype == "float16" else "float32").max
    return np.array([[1 / 3, -largest], [np.pi * 1e-3, largest], [2049.1, 0]], dtype)


@pytest.mark.parametrize("storage", ["fp32", "fp16", "bf16", "int8"])
def test_features_stay_exact_in_every_precision_and_storage(tmp_path, storage, device):
    inputs = ", ".join(f"{onnx_type}[N, 2] in_{name}" for name, onnx_type in TYPES.items())
    outputs = ", ".join(f"{onnx_type}[N, 2] out_{name}" for name, onnx_type in TYPES.items())
    copies = " ".join(f"out_{name} = Identity(in_{name})" for name in TYPES)
    text = f"""(int64[N] item, {inputs}) => (float[N, 4] y, {outputs})
        {{ y = Gather(t, item) {copies} }}"""
    ids = np.array([-(2**63), 2**63 - 1, 2**53 + 1])
    catalogue = {"item": ids} | {f"in_{name}": extremes(name) for name in TYPES}
    bundle = with_items(save_model(tmp_path, text, t=weights(9, 4)), catalogue)
    config = json.loads((bundle / "hps.json").read_text())
    config["models"][0]["embedding_storage_per_table"] = [storage, storage]
    (bundle / "hps.json").write_text(json.dumps(config))

    narrow = [hotrow.load(bundle, "torch", device=device, precision=p) for p in ("fp16", "bf16")]
    asked = np.array([*ids[::-1], 2**53])
    for runtime in (*runtimes(bundle, device), *narrow):
        found = runtime.predict({"item": asked})
        assert found["item_found"].tolist() == [True, True, True, False]
        for name in TYPES:
            wanted = joined(catalogue, asked)[f"in_{name}"]
            np.testing.assert_array_equal(found[f"out_{name}"], wanted, strict=True)


def test_embeddings_share_one_lookup_and_are_narrowed_but_the_catalogue_is_not(tmp_path):
    bundle = with_items(save_ranker(tmp_path), ranker_catalogue())
    graph = import_graph(onnx.load(bundle / "model.onnx"))
    lower_precision(graph, "fp16")
    lookups = [node for node in graph.nodes if node.op == "HPS_TRT"]
    assert [[str(t.dtype) for t in node.outputs] for node in lookups] == [
        ["float32"],
        ["float16"] * 5,
    ]


@pytest.mark.parametrize("min_rows", [1, 1000], ids=["moved", "left in the graph"])
def test_an_unknown_item_is_scored_on_zeros_and_marked(tmp_path, min_rows, device):
    source, catalogue = save_ranker(tmp_path), ranker_catalogue()
    bundle = with_items(source, catalogue, min_rows=min_rows)
    manifest = Bundle.open(bundle).manifest
    assert manifest.is_batched and [s.name for s in manifest.inputs] == ["user", "history", "item"]
    ids = [5, 299, 350, -1, 0, TRAINED_ITEMS, 2**62, -(2**63)]
    # The reference has one more row, of zeros, which stands for each id beyond the table.
    model = onnx.load(source)
    (rows,) = (t for t in model.graph.initializer if t.name == "item_rows")
    longer = np.vstack([onnx.numpy_helper.to_array(rows), np.zeros((1, 4), np.float32)])
    rows.CopyFrom(onnx.numpy_helper.from_array(longer, "item_rows"))
    onnx.save(model, source)
    in_range = {"item": np.array([5, 299, 350, TRAINED_ITEMS - 1, 0, *[TRAINED_ITEMS] * 3])}
    wanted = run_original(source, request(ids) | joined(catalogue, ids) | in_range)["score"]
    for runtime in runtimes(bundle, device):
        found = runtime.predict(request(ids))
        np.testing.assert_allclose(found["score"], wanted, atol=1e-5)
        assert found["item_found"].tolist() == [0 <= item < 300 for item in ids]


def test_a_feature_that_is_newer_than_the_model_reads_as_zeros_wherever_its_table_is(tmp_path):
    catalogue = item_features([1, 2, 3]) | {"brand": np.array([5, 120, 2**31 - 1])}
    scores = []
    for min_rows in (1, 1000):
        bundle = with_items(save_ranker(tmp_path), catalogue, min_rows=min_rows)
        scores.append(hotrow.load(bundle, "onnxruntime").predict(request([1, 2, 3]))["score"])
    np.testing.assert_allclose(*scores, atol=1e-6)


def test_an_unknown_item_does_not_fail_in_a_table_of_integers(tmp_path):
    text = """(int64[N, 1] item, float[N] x) => (float[N, 4] y, float[N] z) {
        shop = GatherND(shop_of, item) y = Gather(t, shop) z = Neg(x) }"""
    table = weights(9, 4)
    source = save_model(tmp_path, text, shop_of=np.array([3, 8, 5]), t=table)
    bundle = with_items(source, {"item": np.arange(3), "x": np.arange(3.0)})
    for runtime in runtimes(bundle, None):
        found = runtime.predict({"item": np.array([[1], [77], [-2]])})
        np.testing.assert_array_equal(found["y"], table[[8, 0, 8]])
        assert found["item_found"].tolist() == [True, False, False]


@pytest.mark.parametrize(
    ("opset", "key", "leading"),
    [
        (7, "int64[N]", "N"),
        (9, "int32[N, 1]", "N"),
        (13, "float[N, 1]", "N"),
        (17, "int64[U, C]", "U, C"),
    ],
)
def test_keys_of_any_type_and_columns_with_free_or_nested_axes(tmp_path, opset, key, leading):
    text = f"""({key} item, int64[{leading}, L] tags, float[{leading}, 2, 3] grid)
        => (float[{leading}, L, 4] y, float[{leading}, 2, 3] z) {{
        y = Gather(t, tags) z = Neg(grid) }}"""
    table, tags, grid = weights(9, 4), np.arange(15).reshape(3, 5) % 9, weights(3, 2, 3)
    catalogue = {"item": np.array([10, 20, 30]), "tags": tags, "grid": grid}
    bundle = with_items(save_model(tmp_path, text, opset, t=table), catalogue)
    rows = np.array([[2, 0], [1, 2]]) if "C" in key else np.array([2, 0])
    ids = catalogue["item"][rows[:, None] if "1" in key else rows]
    for runtime in runtimes(bundle, None):
        found = runtime.predict({"item": ids})
        np.testing.assert_array_equal(found["y"], table[tags[rows]])
        np.testing.assert_array_equal(found["z"], -grid[rows])
        assert found["item_found"].shape == rows.shape


def test_columns_saved_in_other_types_give_the_same_table(tmp_path):
    source, clean = save_ranker(tmp_path), item_features(np.arange(40_000))
    clean["price"] = np.floor(clean["price"] * 4) / 4
    table = "tables/hotrow_items/emb_vector"
    expected = (with_items(source, clean) / table).read_bytes()
    other = {
        "title": ["a film"] * 40_000,
        "is_new": clean["is_new"].astype(np.int8),
        "price": [[Decimal(str(x)) for x in pair] for pair in clean["price"].tolist()],
        "brand": pa.array(clean["brand"][:, 0].astype(np.uint16)).dictionary_encode(),
        "genres": pa.FixedShapeTensorArray.from_numpy_ndarray(clean["genres"]),
        "item": clean["item"].astype(np.float64),
    }
    (tmp_path / "parts").mkdir()
    for number, part in enumerate((slice(0), slice(20_000), slice(20_000, None))):
        columns = {name: pa.array(values)[part] for name, values in other.items()}
        write_parquet(tmp_path / "parts" / f"{number}.parquet", columns, row_group_size=7000)
    bundle, conversion = to_bundle(source, items=tmp_path / "parts", item_key="item")
    assert (bundle / table).read_bytes() == expected
    assert "left out: title" in conversion.catalogue
    rows = np.frombuffer(expected, np.float32).reshape(40_000, -1)
    found = Bundle.open(bundle).manifest.items.decode(rows)
    np.testing.assert_array_equal(found["genres"], clean["genres"])


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"item": [4, 9, 4]}, {}, "column item: the id 4 is repeated, in rows 1 and 3"),
        ({"item": ["a", "b", "c"]}, {}, "column item: found string, expected int64"),
        ({"item": [1, None, 3]}, {}, "column item, row 2: found a null"),
        ({"item": [1.0, 2.0, 2.0**53]}, {}, "column item, row 3: found the float64 9007"),
        ({"item": None}, {}, "found no column item; it has genres"),
        ({"genres": [[1, 2]] * 3}, {}, r"genres, row 1: found shape \[2\], expected \[3\]"),
        ({"genres": [1, 2, 3]}, {}, r"genres, row 1: found shape \[\], expected \[3\]"),
        ({"genres": [[1, 2, 3], [1], []]}, {}, "genres, row 2: found a list of 1 values"),
        ({"genres": [[1, 2, 3], None, [1, 2, 3]]}, {}, "genres, row 2: found a null"),
        ({"genres": [[1, 2, 3]] * 2 + [[1, None, 3]]}, {}, "genres, row 3: found a null"),
        ({"brand": [1, 2.5, 3]}, {}, "brand, row 2: found the float64 2.5"),
        ({"brand": [1, 2, 2**31]}, {}, "brand, row 3: found the int64 2147483648"),
        ({"is_new": [0, 1, 2]}, {}, "is_new, row 3: found the int64 2"),
        ({"price": [[0, 1.0], [0, np.nan], [0, 0]]}, {}, "price, row 2: found the float64 nan"),
        ({"price": [[0, 1e39]] * 3}, {}, "price, row 1: found the float64 1e.39"),
        ({"price": [[0, 2**24 + 1]] * 3}, {}, "price, row 1: found the int64 16777217"),
        ({"user": [1, 2, 3]}, {"shared": ["user"]}, "column user belongs to each item"),
        ({}, {"shared": ["item"]}, "column item belongs to each item"),
        ({}, {"item_key": "film"}, "the model has no input film; its inputs are user, history"),
        ({}, {"item_key": None}, "--items and --item-key go together"),
        (dict.fromkeys(["genres", "brand", "price", "is_new"]), {}, "no column but item"),
    ],
)
def test_a_bad_catalogue_is_refused_with_its_cause(tmp_path, changes, options, message):
    columns = {k: v for k, v in (item_features([1, 2, 3]) | changes).items() if v is not None}
    path = write_parquet(tmp_path / "items.parquet", columns)
    with pytest.raises(HotrowError, match=message):
        to_bundle(save_ranker(tmp_path), **{"items": path, "item_key": "item"} | options)
    assert not (tmp_path / "bundle").exists()


def test_a_file_that_is_missing_empty_or_not_parquet_is_refused(tmp_path):
    source, empty = save_ranker(tmp_path), {"item": np.zeros(0, int), "is_new": np.zeros(0, bool)}
    for path, message in (
        (tmp_path / "absent.parquet", "absent.parquet: cannot read as Parquet"),
        (source, "cannot read as Parquet"),
        (write_parquet(tmp_path / "empty.parquet", empty), "found no rows"),
    ):
        with pytest.raises(HotrowError, match=message):
            to_bundle(source, items=path, item_key="item")


@pytest.mark.parametrize("min_rows", [1, 1000])
def test_made_up_requests_have_items_that_the_catalogue_and_the_model_know(tmp_path, min_rows):
    catalogue = item_features([*range(390, 1000), 7])
    bundle = with_items(save_ranker(tmp_path), catalogue, min_rows=min_rows)
    assert set(draw_inputs(Bundle.open(bundle))["item"]) == {7, *range(390, TRAINED_ITEMS)}


@pytest.mark.parametrize("shared", [[], ["--shared", "user,history"]], ids=["rows", "shared"])
def test_convert_and_verify_compare_with_the_source_on_the_joined_features(tmp_path, shared):
    source, bundle = save_ranker(tmp_path), tmp_path / "ranker"
    items = write_parquet(tmp_path / "items.parquet", ranker_catalogue())
    flags = ["--items", items, "--item-key", "item", "--min-rows", 100, *shared]
    printed = cli.hotrow("convert", source, "--out", bundle, *flags)
    assert "the server looks up genres, brand, price, is_new by item" in printed
    assert f"of {source}" in cli.hotrow("verify", bundle, "--against", source)
    # Only an item's features reach this table, so the difference shows that they were joined.
    model = onnx.load(source)
    (rows,) = (t for t in model.graph.initializer if t.name == "genre_rows")
    changed = onnx.numpy_helper.to_array(rows) * (np.arange(20, dtype=np.float32) != 7)[:, None]
    rows.CopyFrom(onnx.numpy_helper.from_array(changed, "genre_rows"))
    onnx.save(model, source)
    assert "bundle differs" in cli.hotrow_error("verify", bundle, "--against", source)


@pytest.mark.parametrize(("shared", "precision"), [([], "fp32"), (["user", "history"], "fp16")])
def test_an_engine_builds(tmp_path, shared, precision):
    pytest.importorskip("tensorrt_rtx_bindings")
    folder = with_items(save_ranker(tmp_path), ranker_catalogue(), shared=shared, min_rows=401)
    record = build_engine(Bundle.open(folder), 512, precision=precision)
    assert record.shapes["item"].max == [512] and "genres" not in record.shapes
    assert b"HPS_TRT" in (folder / "model.plan").read_bytes()
