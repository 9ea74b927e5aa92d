"""`hotrow train`, from a log to a bundle."""

import contextlib
import json
import os
import re
import shutil
import socket
import subprocess
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as parquet
import pytest

import hotrow
from hotrow.bundle.bundle import Bundle
from hotrow.bundle.delta import read_delta
from hotrow.bundle.table_files import map_table
from hotrow.common.metrics import auc
from hotrow.features.encoding.encoder import Encoding
from hotrow.features.encoding.keys import keys_of
from hotrow.features.encoding.roles import SchemaOverrides
from hotrow.features.readers.log import Log
from hotrow.features.synthetic import write_synthetic_log
from hotrow.graph_surgery.analysis.batching import with_batching_verdict
from hotrow.training.plan import Plan
from hotrow.training.settings import PRESETS
from hotrow.training.trained_bundle import TrainedBundle
from support.cli import COMMAND, hotrow_error
from support.cli import hotrow as cli
from support.graphs import operators
from support.logs import read_whole, shop_log, write_csv
from support.manual import commands
from support.waiting import eventually

pytest.importorskip("tensorflow")

LOG = shop_log(3000)
BY_TIME = np.argsort(LOG["ts"])
OPTIONS = ["--label", "bought", "--time", "ts", "--epochs", "3", "--batch-size", "48"]


def read_json(path):
    return json.loads(path.read_text())


def is_batched(bundle):
    return with_batching_verdict(Bundle.open(bundle)).manifest.is_batched


def scores_of(bundle, columns):
    inputs = Encoding.read(bundle / "features.json").encode(columns)
    return hotrow.load(bundle, "onnxruntime").predict(inputs)["output_1"][:, 0]


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """A folder with a log that has one bad row, the bundle of it, and what was printed."""
    folder = tmp_path_factory.mktemp("shop")
    with write_csv(folder / "log.csv", LOG).open("a") as log:
        log.write("=1+1,1700000000,7,7,,much,1\n")
    extras = ["--skip-bad-rows", "--onnx", folder / "source.onnx"]
    printed = cli("train", folder / "log.csv", "--out", folder / "shop", *OPTIONS, *extras)
    (folder / "printed.txt").write_text(printed)
    return folder


def test_roles_are_printed_and_the_latest_rows_are_the_test(shop):
    printed = (shop / "printed.txt").read_text()
    for part in (
        "id: user_id, item",
        "number: price",
        "'|': tags",
        "each row: request",
        "time: ts",
    ):
        assert part in printed
    assert "bundle: within" in printed.partition("of TensorFlow")[2]
    test, metrics = BY_TIME[-600:], read_json(shop / "shop" / "metrics.json")
    found = auc(np.array(LOG["bought"])[test], scores_of(shop / "shop", LOG)[test])
    assert 0.75 < found == pytest.approx(metrics["test_auc"], abs=1e-4)
    assert not list(shop.glob(".*"))
    assert is_batched(shop / "shop")


def test_a_bad_row_stops_training_or_is_saved(shop, tmp_path):
    message = hotrow_error("train", shop / "log.csv", "--out", tmp_path / "out", *OPTIONS)
    assert "line 3002, column price: found 'much'" in message
    assert not list(tmp_path.iterdir())
    assert "skipped 1 bad row" in (shop / "printed.txt").read_text()
    assert ",\"'=1+1,1700000000" in (shop / "shop.bad-rows.csv").read_text()


def test_an_unseen_id_scores_like_the_rare_ones(shop):
    rare = np.array(LOG["user_id"]) >= 2**70 + 1000
    unseen = scores_of(shop / "shop", LOG | {"user_id": ["new"] * 3000})
    np.testing.assert_array_equal(unseen[rare], scores_of(shop / "shop", LOG)[rare])
    labels = np.array(LOG["bought"])
    assert abs(unseen.mean() - labels[rare].mean()) < abs(unseen.mean() - labels.mean()) / 2


def test_the_report(shop):
    page = (shop / "shop" / "report.html").read_text()
    for heading in ("Loss", "ROC", "Calibration", "Key frequency", "Cache hit rate"):
        assert f"<h2>{heading}</h2><svg" in page
    assert f"AUC {read_json(shop / 'shop' / 'metrics.json')['test_auc']:.4f}" in page


def test_one_seed_gives_one_model_despite_a_kill_another_spelling_and_other_test_rows(
    shop, tmp_path
):
    columns = {name.upper(): list(values) for name, values in reversed(LOG.items())}
    columns["USER_ID"] = [Decimal(n) for n in LOG["user_id"]]
    columns["TAGS"] = ["|".join(tags) for tags in LOG["tags"]]
    for row in BY_TIME[-600:]:
        columns["BOUGHT"][row], columns["ITEM"][row], columns["PRICE"][row] = row % 2, 99, 1e6
    parquet.write_table(pa.table(columns), tmp_path / "log.parquet")
    out, checkpoint = tmp_path / "shop", tmp_path / ".shop.training" / "checkpoint.npz"
    arguments = ["train", tmp_path / "log.parquet", "--out", out, *OPTIONS]
    with subprocess.Popen([*COMMAND, *arguments, "--checkpoint-seconds", "0"]) as killed:
        eventually(lambda: checkpoint.exists() or killed.poll() is not None, seconds=300)
        killed.kill()
    assert not out.exists()
    assert checkpoint.parent.stat().st_mode & 0o077 == 0
    # Forked commands share a hash seed, which would hide a dependence on the order of a set.
    assert "resuming from the checkpoint at step" in cli(*arguments, fresh=True)
    assert read_json(out / "manifest.json") == read_json(shop / "shop" / "manifest.json")


@pytest.mark.slow
def test_two_workers_train_the_model_of_one(shop, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        cluster = {"worker": [f"127.0.0.1:{s.getsockname()[1]}" for s in (a, b)]}
    arguments = ["train", shop / "log.csv", "--out", tmp_path / "shop", "--skip-bad-rows", *OPTIONS]
    with contextlib.ExitStack() as stack:
        workers = []
        for index in range(2):
            config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
            output = stack.enter_context((tmp_path / f"{index}.txt").open("w"))
            environment = os.environ | {"TF_CONFIG": config}
            workers.append(subprocess.Popen([*COMMAND, *arguments], env=environment, stderr=output))
            stack.callback(workers[-1].kill)
        assert [worker.wait(300) for worker in workers] == [0, 0]
    assert "training on 2 " in (tmp_path / "1.txt").read_text()
    together, alone = (scores_of(folder / "shop", LOG) for folder in (tmp_path, shop))
    np.testing.assert_allclose(together, alone, atol=5e-3)


def rows_of(folder, width):
    keys, vectors = map_table(folder, width)
    return dict(zip(keys.tolist(), vectors.tolist(), strict=True))


def test_a_new_day_changes_only_rows_and_the_delta_holds_them(shop, fixtures, tmp_path):
    old = shutil.copytree(shop / "shop", tmp_path / "old")
    new, day = tmp_path / "shop", shop_log(2000, seed=1, first_user=30)
    cli("train", write_csv(tmp_path / "day.csv", day), "--from", old, "--out", new, "--epochs", 2)
    for name in ("model.onnx", "features.json"):
        assert (new / name).read_bytes() == (old / name).read_bytes()
    gone, come = keys_of("user_id", pa.array([str(2**70 + 1), str(2**70 + 80)])).tolist()
    for table, width in (("embedding", 16), ("linear", 1)):
        before, after = (rows_of(bundle / "tables" / table, width) for bundle in (old, new))
        delta = read_delta(tmp_path / "shop.delta" / table, width)
        changed = dict(zip(delta.keys.tolist(), delta.vectors.tolist(), strict=True))
        assert before | changed == after
        assert (gone in after, gone in changed, come in before, come in changed) == (1, 0, 0, 1)
    labels = day["bought"][-400:]
    assert auc(labels, scores_of(new, day)[-400:]) > auc(labels, scores_of(old, day)[-400:])
    other = shutil.copytree(fixtures / "trained_v2", tmp_path / "other")
    linear = ("--table", "linear", "--delta", tmp_path / "shop.delta" / "linear")
    assert "was trained from snapshot" in hotrow_error("update", other, *linear)
    for table in ("embedding", "linear"):
        cli("update", old, "--table", table, "--delta", tmp_path / "shop.delta" / table)
    np.testing.assert_array_equal(scores_of(old, day), scores_of(new, day))
    # A third day would start from the updates, not from the files under them.
    assert come in TrainedBundle.open(old).vocabulary().groups[0].keys
    assert TrainedBundle.open(old).snapshots == TrainedBundle.open(new).snapshots
    refusal = hotrow_error("train", tmp_path / "day.csv", "--out", old)
    assert "--discard-updates" in refusal and (old / "tables" / "linear" / "updates.log").exists()


@pytest.mark.slow
def test_a_day_with_dense_weights_is_released_by_the_command_that_it_prints(shop, tmp_path):
    live = shutil.copytree(shop / "shop", tmp_path / "live shop")
    new, day = tmp_path / "tuesday", shop_log(2000, seed=1, first_user=30)
    log, first = write_csv(tmp_path / "day.csv", day), TrainedBundle.open(live).weights
    printed = cli("train", log, "--from", live, "--out", new, "--epochs", 2, "--train-dense")
    (command,) = commands(printed)
    released = cli(*command, "--data", log)
    assert "released version 1" in released and "warning" not in released
    before, after = map(float, re.search(r"goes from (\S+) to (\S+)", released).groups())
    assert after > before
    np.testing.assert_array_equal(scores_of(live, day), scores_of(new, day))
    # The next day starts from the weights that are served.
    trained = TrainedBundle.open(live).weights
    assert (trained != first).any() and (trained == TrainedBundle.open(new).weights).all()
    hotrow.update(live, rollback=0)
    assert (TrainedBundle.open(live).weights == first).all()
    (new / "training.npz").unlink()
    shutil.rmtree(next((live / "releases").glob("*/")))
    with pytest.warns(UserWarning, match="differ from those that will be served"):
        hotrow.update(live, weights=new)
    with pytest.raises(hotrow.HotrowError, match="so they cannot be trained further"):
        TrainedBundle.open(live)


def test_a_stored_bundle_scores_as_it_did_and_can_be_trained_further(fixtures):
    from hotrow.training.dlrm import Dlrm

    earlier, path = TrainedBundle.open(fixtures / "trained_v2"), fixtures / "scored_rows_v2.csv"
    scores = hotrow.load(earlier.bundle.folder, "onnxruntime").predict(
        read_whole(path, earlier.encoding)[0]
    )
    expected = np.loadtxt(path, delimiter=",", skiprows=1, usecols=-1)
    np.testing.assert_allclose(scores["output_1"][:, 0], expected, atol=1e-6)
    assert len(earlier.vocabulary()) == 95
    assert Dlrm(earlier.settings, earlier.encoding).parameters == len(earlier.weights)


def test_the_reference_preset_with_int32_keys_is_fused(tmp_path):
    write_synthetic_log(tmp_path / "log.tsv", 600)
    out, options = tmp_path / "reference", "--preset reference --epochs 1 --key-type int32"
    cli("train", tmp_path / "log.tsv", "--out", out, *options.split())
    assert read_json(out / "metrics.json")["dense_parameters"] == 2_368_897
    manifest = read_json(out / "manifest.json")
    assert manifest["inputs"] + manifest["outputs"] == [
        {"name": "categorical_features", "dtype": "int32", "shape": [-1, 26]},
        {"name": "numerical_features", "dtype": "float32", "shape": [-1, 13]},
        {"name": "output_1", "dtype": "float32", "shape": [-1, 1]},
    ]
    assert [table["width"] for table in manifest["tables"]] == [128]
    assert operators(out).count("HPS_DOT_TRT") == 1
    assert is_batched(out)
    assert 0 < (out / "model.onnx").stat().st_size - 2_368_897 * 4 < 20_000


@pytest.mark.slow
def test_frozen_vectors_rank_items_that_the_log_has_never_seen(tmp_path):
    random = np.random.default_rng(0)
    vectors, items = random.normal(size=(4000, 24)).astype(np.float32) * 50, np.arange(4000)
    clicked = (vectors[:, 3] + random.normal(0, 20, 4000) > 0).astype(int)
    hotrow.write_table(tmp_path / "text", keys_of("item", pa.array(items)), vectors)
    columns = {"item": items, "user_id": items % 7, "label": clicked}
    log = write_csv(tmp_path / "log.csv", {n: c[:3000] for n, c in columns.items()})
    (schema := tmp_path / "roles.toml").write_text('columns.item = "id"')
    options = ["--schema", schema, "--frozen", f"item={tmp_path / 'text'}", "--epochs", 4]
    cli("train", log, "--out", tmp_path / "out", "--key-type", "int32", *options)
    served = map_table(tmp_path / "out" / "tables" / "frozen-item", 24)[1]
    np.testing.assert_array_equal(served, vectors)
    assert is_batched(tmp_path / "out")
    assert auc(clicked[3000:], scores_of(tmp_path / "out", columns)[3000:]) > 0.85


def test_what_is_refused_before_training(shop, fixtures, tmp_path):
    (tmp_path / "model.onnx").write_text("mine")
    log, out = shop / "log.csv", tmp_path / "out"
    assert "will not replace this folder" in hotrow_error("train", log, "--out", tmp_path)
    assert (tmp_path / "model.onnx").read_text() == "mine"
    for cause, *options in (
        ("found no training.npz", "--from", fixtures / "bundle_v1"),
        ("found width 16 in that model", "--from", shop / "shop", "--width", 8),
        ("--train-dense goes with --from", "--train-dense"),
        ("--onnx: would write", "--label", "bought", "--onnx", log),
        ("found 0 columns named price", "--label", "bought", "--frozen", "price=vectors"),
    ):
        assert cause in hotrow_error("train", log, "--out", out, *options)


def test_a_damaged_bundle_is_not_trained_further(fixtures, tmp_path):
    damaged = shutil.copytree(fixtures / "trained_v2", tmp_path / "damaged")
    vectors = damaged / "tables" / "embedding" / "emb_vector"
    vectors.write_bytes(bytes(vectors.stat().st_size))
    with pytest.raises(hotrow.HotrowError, match="emb_vector: changed since the bundle was"):
        TrainedBundle.open(damaged)


def test_an_option_that_is_named_wins_over_the_bundles_even_at_its_default(shop):
    def epochs(**asked):
        log = Log.open(shop / "log.csv")
        return Plan.continued(
            log, SchemaOverrides(), asked, "int64", shop / "shop"
        ).settings.max_epochs

    assert (epochs(), epochs(max_epochs=30)) == (3, PRESETS["small"].max_epochs)


def test_other_frozen_vectors_start_afresh(shop, tmp_path):
    log, digests = Log.open(shop / "log.csv"), []
    for keys in ([1, 2], [3, 4]):
        hotrow.write_table(tmp_path / "vectors", keys, np.ones((2, 4)))
        frozen = {"item": tmp_path / "vectors"}
        plan = Plan.fresh(log, SchemaOverrides(label="bought"), PRESETS["small"], "int64", frozen)
        digests.append(plan.digest(log))
    assert digests[0] != digests[1]
