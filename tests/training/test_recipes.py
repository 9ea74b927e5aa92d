"""The recipes of docs/training.md, on the real logs, through Triton."""

import csv
import json

import pytest

from hotrow.bundle.bundle import Bundle
from hotrow.common.metrics import auc
from hotrow.serving.triton.server.process import Address
from hotrow.serving.triton.server.serve import ServeOptions, serving
from support.cli import hotrow

pytest.importorskip("tensorflow")


def test_avazu_and_movielens_train_serve_and_score(real_data, tmp_path):
    avazu, ratings = real_data / "avazu" / "train.csv", real_data / "movielens" / "ml-100k.inter"
    joins = ["--join", ratings.with_suffix(".item"), "--join", ratings.with_suffix(".user")]
    recipes = {
        "avazu": ([avazu], ["--label", "click", "--tables", "per-feature", "--epochs", 2]),
        "movies": (
            [ratings, *joins],
            ["--label", "rating>=4", "--epochs", 1, "--batch-size", 1024],
        ),
    }
    for name, (log, options) in recipes.items():
        hotrow("train", *log, *options, "--out", tmp_path / name)
    bundles = [Bundle.open(tmp_path / name) for name in recipes]
    assert [[spec.name for spec in bundle.manifest.inputs] for bundle in bundles] == [
        ["categorical_features"],
        ["categorical_features", "class_keys", "movie_title_keys"],
    ]
    assert [len(bundle.manifest.tables) for bundle in bundles] == [2 * 22, 2]
    with serving(bundles, ServeOptions(Address.unused())) as server:
        for name, (log, _) in recipes.items():
            where = ["--url", server.address.url, "--model", name]
            hotrow("score", *log, *where, "--out", tmp_path / f"{name}.csv")

    def read(path, separator=","):
        return list(csv.DictReader(path.read_text().splitlines(), delimiter=separator))

    labels = {
        "avazu": [int(row["click"]) for row in read(avazu)],
        "movies": [int(row["rating:float"]) >= 4 for row in read(ratings, "\t")],
    }
    for name, clicked in labels.items():
        scores = [float(row["score"]) for row in read(tmp_path / f"{name}.csv")]
        metrics = json.loads((tmp_path / name / "metrics.json").read_text())
        test = slice(metrics["train_rows"], None)
        found = auc(clicked[test], scores[test])
        assert 0.65 < found == pytest.approx(metrics["test_auc"], abs=1e-4)
    assert [row["id"] for row in read(tmp_path / "avazu.csv")] == [row["id"] for row in read(avazu)]
