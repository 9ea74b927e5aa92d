"""`hotrow train --candidate`. tests/docs/test_ranking_guide.py serves such a bundle."""

import shutil

import numpy as np
import onnx
import pandas as pd
import pyarrow as pa
import pytest

import hotrow
from hotrow import HotrowError
from hotrow.bundle.bundle import Bundle
from hotrow.features.encoding.encoder import Encoding, encoding_of
from hotrow.features.encoding.keys import keys_of
from hotrow.features.encoding.roles import SchemaOverrides, assign_roles
from hotrow.features.readers.log import Log
from hotrow.serving.engine.build import build_engine
from hotrow.training.catalogue import with_id_role, with_sides
from support.cli import hotrow as cli
from support.cli import hotrow_error
from support.graphs import run_original, weights
from support.logs import shop_log, write_csv
from support.serving import serve_command

# By name, the item's columns lie between the shared ones, among both the ids and the numbers.
ITEMS = pd.DataFrame(
    {
        "item": range(1, 60),
        "maker": [f"m{n % 5}" for n in range(1, 60)],
        "colours": [f"c{n % 3}|c{3 + n % 4}" for n in range(1, 60)],
        "weight": np.arange(1, 60) * 1.25,
        "picture": [f"{n / 7:.3f}|{n % 5 - 2.5}|{1 / n:.3f}" for n in range(1, 60)],
        "height": np.arange(1, 60) % 7 * 0.5,
    }
)
MAKERS = pd.DataFrame({"maker": [f"m{n}" for n in range(5)], "country": list("aabbc")})
OPTIONS = ["--label", "bought", "--time", "ts", "--epochs", "1", "--batch-size", "48"]


def write_inputs(folder):
    """The log has item 0, which the catalogue lacks."""
    log = shop_log(1000) | {"device": [f"d{n % 3}" for n in range(1000)]}
    ITEMS.to_csv(folder / "items.csv", index=False)
    MAKERS.to_csv(folder / "makers.csv", index=False)
    return write_csv(folder / "log.csv", log), [folder / "items.csv", folder / "makers.csv"]


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    pytest.importorskip("tensorflow")
    folder = tmp_path_factory.mktemp("shop")
    log, joins = write_inputs(folder)
    hotrow.write_table(folder / "texts", keys_of("item", pa.array(range(60))), weights(60, 6))
    extras = ["--onnx", folder / "source.onnx", "--frozen", f"item={folder / 'texts'}"]
    extras += [f"--join={path}" for path in joins]
    flags = [*OPTIONS, *extras, "--candidate", "Item", "--key-type", "int32"]
    (folder / "printed.txt").write_text(cli("train", log, "--out", folder / "shop", *flags))
    return folder


def row_by_row(shop, rows, items=ITEMS):
    full = rows.merge(items, "left").merge(MAKERS, "left")
    inputs = Encoding.read(shop / "shop" / "features.json").encode(full)
    return run_original(shop / "source.onnx", inputs)["output_1"][:, 0]


def score(bundle, rows, folder):
    rows.to_csv(folder / "rows.csv", index=False)
    cli("score", folder / "rows.csv", "--bundle", bundle, "--out", folder / "scores.csv")
    return pd.read_csv(folder / "scores.csv")


@pytest.mark.slow
def test_the_item_side_is_the_candidate_and_all_that_is_joined_on_it(shop):
    printed, bundle = (shop / "printed.txt").read_text(), Bundle.open(shop / "shop")
    assert "a request has DEVICE, USER_ID, TAGS, PRICE once, and ITEM for each" in printed
    assert "the server looks up COUNTRY, MAKER, COLOURS, HEIGHT, PICTURE, WEIGHT" in printed
    assert "of TensorFlow" in printed and "of the original ONNX graph" in printed
    assert {spec.name: spec.shape[:1] for spec in bundle.manifest.inputs} == {
        "categorical_features": [1],
        "tags_keys": [1],
        "numerical_features": [1],
        "candidate": [-1],
    }
    assert encoding_of(bundle).feature_names == ["DEVICE", "ITEM", "USER_ID", "TAGS", "PRICE"]


@pytest.mark.slow
def test_no_lookup_has_both_the_users_and_the_items_keys(shop):
    graph = onnx.load(shop / "shop" / "model.onnx").graph
    shared, sides = set(Bundle.open(shop / "shop").manifest.shared), set()
    behind = {value.name: {value.name} for value in graph.input}
    for node in graph.node:
        sources = [behind.get(name, set()) for name in node.input]
        if node.op_type == "HPS_TRT":
            sides |= {(bool(keys & shared), "candidate" in keys) for keys in sources}
        behind |= dict.fromkeys(node.output, set().union(*sources))
    assert sides == {(True, False), (False, True)}


@pytest.mark.slow
def test_a_log_is_scored_and_verified_without_the_items_columns(shop, tmp_path):
    rows = pd.read_csv(shop / "log.csv", dtype={"user_id": str})[:300]
    rows = pd.concat([rows, rows[:1].drop(columns="item").merge(ITEMS[["item"]], "cross")])
    scores, known = score(shop / "shop", rows, tmp_path), (rows["item"] != 0).to_numpy()
    assert scores["item_found"].tolist() == known.tolist() and not known.all()
    np.testing.assert_allclose(scores["score"][known], row_by_row(shop, rows)[known], atol=1e-5)
    flags = ["--against", shop / "source.onnx", "--data", tmp_path / "rows.csv"]
    assert "source.onnx" in cli("verify", shop / "shop", *flags)


@pytest.mark.slow
def test_raw_items_are_updated_with_the_files_joined_on_them(shop, tmp_path):
    bundle = shutil.copytree(shop / "shop", tmp_path / "shop")
    changes = ITEMS[:2].assign(item=[0, 5], weight=[900.5, None], colours=["c2", ""])
    changes.to_csv(tmp_path / "changes.csv", index=False, sep=";", decimal=",")
    update = ["update", bundle, "--items", tmp_path / "changes.csv"]
    assert "found 0 columns named COUNTRY" in hotrow_error(*update)
    cli(*update, "--join", shop / "makers.csv")
    rows = pd.read_csv(shop / "log.csv", dtype={"user_id": str})[:3].assign(item=[0, 5, 6])
    expected = row_by_row(shop, rows, pd.concat([changes, ITEMS[5:]]))
    assert abs(expected[1] - row_by_row(shop, rows)[1]) > 1e-4
    np.testing.assert_allclose(score(bundle, rows, tmp_path)["score"], expected, atol=1e-5)
    changes.assign(weight="heavy").to_csv(tmp_path / "changes.csv", index=False)
    message = hotrow_error(*update, "--join", shop / "makers.csv")
    assert message.rstrip().endswith("line 2, column weight: found 'heavy', expected a number")
    changes.assign(item=7).to_csv(tmp_path / "changes.csv", index=False)
    assert "the id '7' is repeated" in hotrow_error(*update, "--join", shop / "makers.csv")


@pytest.mark.slow
def test_training_further_keeps_the_sides_and_its_deltas_give_the_new_scores(shop, tmp_path):
    old, new = shutil.copytree(shop / "shop", tmp_path / "old"), tmp_path / "new"
    log = write_csv(tmp_path / "log.csv", shop_log(300, 1) | {"device": ["d1"] * 300})
    joins = ["--join", shop / "items.csv", "--join", shop / "makers.csv"]
    cli("train", log, "--from", old, "--out", new, *joins)
    assert Bundle.open(new).manifest.items == Bundle.open(old).manifest.items
    rows = pd.read_csv(log, dtype={"user_id": str})
    expected = score(new, rows, tmp_path)["score"]
    assert np.abs(score(old, rows, tmp_path)["score"] - expected).max() > 1e-3
    deltas = sorted((tmp_path / "new.delta").iterdir())
    assert [delta.name for delta in deltas] == ["embedding", "linear"]
    for delta in deltas:
        cli("update", old, "--table", delta.name, "--delta", delta)
    np.testing.assert_allclose(score(old, rows, tmp_path)["score"], expected, atol=1e-6)


@pytest.mark.slow
def test_an_engine_builds(shop, tmp_path):
    pytest.importorskip("tensorrt_rtx_bindings")
    bundle = Bundle.open(shutil.copytree(shop / "shop", tmp_path / "shop"))
    assert build_engine(bundle, 256).shapes["candidate"].max == [256]


def test_the_candidate_must_be_an_id_and_stay_as_it_was(tmp_path):
    path, joins = write_inputs(tmp_path)
    log, choices = Log.open(path, joins=joins), SchemaOverrides(label="bought", time="ts")
    encoding = assign_roles(log, choices).encoding
    assert with_sides(encoding, log, "maker").item_columns == ["COUNTRY"]
    assert "REQUEST" in assign_roles(log, with_id_role(choices, log, "request")).encoding.id_columns
    ranker = with_sides(encoding, log, "item")
    flat = pd.read_csv(path).merge(ITEMS).merge(MAKERS)
    flat.to_csv(tmp_path / "flat.csv", index=False)
    for arguments, message in (
        ((encoding, log, "tags"), "found tags, expected one of the model's columns of single ids"),
        ((ranker, log, "device"), "cannot be DEVICE, as the model ranks ITEM"),
        ((ranker, Log.open(tmp_path / "flat.csv"), "item"), "--join adds nothing to ITEM"),
    ):
        with pytest.raises(HotrowError, match=message):
            with_sides(*arguments)
    with pytest.raises(HotrowError, match=r"--candidate: .* 0 columns named film"):
        with_id_role(choices, log, "film")


@pytest.mark.slow
def test_rank_takes_the_same_values_whether_the_client_or_the_server_encodes(shop, tmp_path):
    user = {"device": "d1", "user_id": 2**70 + 3, "price": 9.5, "tags": ["tag1", "tag4"]}
    rows = pd.DataFrame({"item": [3, 41, 12]}).assign(**user | {"tags": "tag1|tag4"})
    expected = pd.Series(row_by_row(shop, rows), rows["item"]).sort_values(ascending=False)
    for flags in ([], ["--raw-columns"]):
        with (
            serve_command(tmp_path, shop / "shop", *flags) as (_, address),
            hotrow.Client(address.url) as client,
        ):
            best = client.rank(user, [3, 0, 41, 12])
        assert best.ids.tolist() == [*expected.index, 0]
        np.testing.assert_allclose(best.scores[:3], expected, atol=1e-5)
