"""`convert --storage`, and what `convert` and `verify` say of rounded rows."""

import re

import numpy as np
import pytest

import hotrow
from hotrow import HotrowError
from hotrow.bundle.bundle import Bundle
from hotrow.bundle.table_files import map_table
from hotrow.graph_surgery.analysis.table_copies import tables_copied_into_graph
from hotrow.pipelines.convert import ConvertOptions, convert_model
from hotrow.pipelines.verify import VerifyOptions, verify_bundle
from hotrow.serving.verify.conversion import compare_with_source
from support.catalogues import ranker_catalogue, save_ranker, write_parquet
from support.cli import hotrow as cli
from support.cli import hotrow_error
from support.graphs import assert_close, run_original, save_model, to_bundle, weights
from support.tables import as_stored, assert_same_bits

USERS, ITEMS, HEAD = weights(50, 8), weights(70, 8, seed=1), weights(8, 1, seed=2)
TWO_TABLES = """(int64[N] u, int64[N, 3] k) => (float[N, 1] y) {
    a = Gather(users, u) e = Gather(items, k) b = ReduceSum<keepdims = 0>(e, one)
    s = Add(a, b) y = MatMul(s, head) }"""
PLAIN = "(int64[N] k) => (float[N, 8] y) { y = Gather(t, k) }"


def two_tables(folder, users=USERS, items=ITEMS, head=HEAD):
    folder.mkdir(exist_ok=True)
    return save_model(folder, TWO_TABLES, users=users, items=items, head=head, one=[1])


def verify(bundle, against, **options):
    """Stop after the comparison with the source, since the other runtimes take long."""
    findings = verify_bundle(bundle, VerifyOptions(against=str(against), **options))
    return "\n".join(str(next(findings)) for _ in range(3))


def largest_change(text):
    return float(re.search(r"moves the scores by up to (\S+),", text)[1])


def test_each_table_gets_its_storage_and_the_cost_is_reported(tmp_path, device):
    out, options = tmp_path / "b", ["--storage", "int8", "--storage", "user=bf16", "--min-rows", 1]
    printed = cli("convert", two_tables(tmp_path), "--out", out, *options)
    assert "moved users: 50 rows x 8; rounded to bf16" in printed
    assert "rounding 2 table(s) to bf16 and int8" in printed
    assert 1e-3 < largest_change(printed) < 0.1
    assert Bundle.open(out).verify_checksums() == 5 and not list(out.rglob("emb_vector"))
    rounded = two_tables(tmp_path / "r", as_stored(USERS, "bf16"), as_stored(ITEMS, "int8"))
    inputs = {"u": np.arange(20), "k": np.arange(60).reshape(20, 3)}
    assert_close(hotrow.load(out, device=device).predict(inputs), run_original(rounded, inputs))

    path = out / "tables" / "users" / "narrow_rows"
    path.write_bytes(path.read_bytes().replace(b"bf16", b"fp16", 1))
    with pytest.raises(HotrowError, match="have changed since the bundle was written"):
        hotrow.load(out)


def test_the_check_is_as_strict_with_rounded_rows(tmp_path):
    """int4 moves these scores a hundred times as far as the fault does."""
    source = two_tables(tmp_path)
    folder, conversion = to_bundle(source, storage={"": "int4"})
    bundle, rows = Bundle.open(folder), conversion.source_rows
    agreement = compare_with_source(bundle, source, None, None, source_rows=rows)
    assert agreement.difference < 1e-6 and agreement.rounding.largest > 0.1
    other = two_tables(tmp_path / "other", head=HEAD * np.float32(1.001))
    with pytest.raises(HotrowError, match="the converted model differs"):
        compare_with_source(bundle, other, None, None, source_rows=rows)
    hotrow.write_table(folder / "tables" / "users", np.arange(50), USERS[::-1], storage="int4")
    with pytest.raises(HotrowError, match="table users: its rows are not the source's, rounded"):
        compare_with_source(bundle, source, None, None, source_rows=rows)


def test_verify_reports_the_cost_and_still_finds_another_model(tmp_path):
    source = two_tables(tmp_path)
    bundle = Bundle.open(to_bundle(source, storage={"": "int8"})[0])
    assert 1e-3 < largest_change(verify(bundle, source)) < 0.1
    for against, options in (
        (source, {"tolerance": 1e-4}),
        (two_tables(tmp_path / "other", users=USERS[::-1]), {}),
    ):
        with pytest.raises(HotrowError, match="bundle differs from"):
            verify(bundle, against, **options)


def test_rounding_may_reorder_only_candidates_whose_scores_are_near(tmp_path):
    text = """(int64[N] k) => (int64[N, 3] best) {
        rows = Gather(t, k) scores = MatMul(rows, items) top, best = TopK(scores, three) }"""
    source = save_model(tmp_path, text, t=USERS, items=weights(8, 300), three=[3])
    bundle = Bundle.open(to_bundle(source, storage={"": "int4"})[0])
    assert "of the output ids change" in verify(bundle, source)
    other = save_model(tmp_path, text, t=USERS[::-1], items=weights(8, 300), three=[3])
    with pytest.raises(HotrowError, match="bundle differs from"):
        verify(bundle, other)


def test_the_items_table_stays_exact(tmp_path):
    source, items = save_ranker(tmp_path), tmp_path / "items.parquet"
    write_parquet(items, ranker_catalogue())
    options = ConvertOptions(1, items=items, item_key="item", storage={"": "int4"})
    assert "table(s) to int4" in str(convert_model(source, tmp_path / "b", options))
    assert (tmp_path / "b" / "tables" / "hotrow_items" / "emb_vector").exists()
    assert "table(s) to int4" in verify(Bundle.open(tmp_path / "b"), source)


@pytest.mark.parametrize("storage", [{}, {"": "int8"}, {"t": "fp32"}])
def test_an_attached_narrow_folder_keeps_its_values(tmp_path, storage):
    hotrow.write_table(tmp_path / "t", np.arange(50) * 7, USERS, storage="int8")
    source = save_model(tmp_path, PLAIN, t=USERS[:1])
    folder, conversion = to_bundle(source, tables={"t": tmp_path / "t"}, storage=storage)
    assert not conversion.source_rows
    assert (folder / "tables" / "t" / "emb_vector").exists() == ("t" in storage)
    found = hotrow.load(folder).predict({"k": np.arange(50) * 7})["y"]
    assert_same_bits(found, as_stored(USERS, "int8"))


def test_an_fp16_source_stays_fp16_in_its_files(tmp_path):
    halves = USERS.astype(np.float16)
    folder, conversion = to_bundle(
        save_model(tmp_path, PLAIN.replace("float", "float16"), t=halves)
    )
    assert conversion.notes["t"] == ["kept in fp16"]
    assert map_table(folder / "tables" / "t", 8)[1].encoded.tobytes() == halves.tobytes()


def test_a_copy_in_the_graph_is_known_after_rounding(tmp_path):
    text = "(int64[N] k) => (float[N, 50] y) { e = Gather(t, k) y = MatMul(e, unit) }"
    unit = (USERS / np.linalg.norm(USERS, axis=1, keepdims=True)).T
    folder, _ = to_bundle(save_model(tmp_path, text, t=USERS, unit=unit), storage={"": "int4"})
    assert "'unit', a weight of MatMul" in tables_copied_into_graph(Bundle.open(folder))["t"]


def test_a_row_that_would_round_to_the_mark_of_unknown_ids_is_refused(tmp_path):
    text = """(int64[N] k) => (float[N, 8] y) {
        r = ai.onnx.ml.LabelEncoder<keys_int64s = [5, 9], values_int64s = [0, 1],
                                    default_int64 = 2>(k)
        y = Gather(t, r) }"""
    table = USERS[:3].copy()
    table[1, 4] = -32800
    with pytest.raises(HotrowError, match="table t: key 9: bf16 rounds a value to -32768"):
        to_bundle(save_model(tmp_path, text, t=table), storage={"": "bf16"})


@pytest.mark.parametrize(
    ("storage", "message"),
    [
        ({"s": "int8"}, "found 2 moved tables of that name, expected one of users, items"),
        ({"ads": "int8"}, "found 0 moved tables of that name"),
        ({"use": "int8", "users": "fp16"}, "use and users both name users"),
        ({"hotrow_items": "fp16"}, "must stay fp32"),
    ],
)
def test_a_name_must_choose_one_table(tmp_path, storage, message):
    with pytest.raises(HotrowError, match=message):
        to_bundle(two_tables(tmp_path), storage=storage)


def test_a_type_must_be_known_and_given_once(tmp_path):
    command = ("convert", two_tables(tmp_path), "--dry-run", "--storage", "int8", "--storage")
    assert "found 'fp8', expected one of fp32" in hotrow_error(*command, "users=fp8")
    assert "found two types for all tables" in hotrow_error(*command, "int4")
