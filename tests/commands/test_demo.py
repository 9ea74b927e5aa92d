import json
import re

import numpy as np
import pytest

from hotrow.common.metrics import auc, log_loss
from support.cli import hotrow, read_scores

pytest.importorskip("tensorflow")


def test_real_criteo_rows_from_training_to_triton(criteo_demo, real_data):
    labels = np.loadtxt(real_data / "criteo" / "train_10k.tsv", usecols=0)[-2000:]
    scores = read_scores(criteo_demo / "scores.csv")
    metrics = json.loads((criteo_demo / "dlrm" / "metrics.json").read_text())
    assert len(scores) == 10_000
    assert 0.725 <= auc(labels, scores[-2000:]) == pytest.approx(metrics["test_auc"], abs=1e-4)
    assert (
        0.48
        >= log_loss(labels, scores[-2000:])
        == pytest.approx(metrics["test_log_loss"], abs=1e-5)
    )
    printed = (criteo_demo / "printed.txt").read_text()
    for pair in (
        "bundle: within (.*) of TensorFlow",
        "bundle: within (.*) of the original",
        "Triton: within (.*) of TensorFlow",
    ):
        assert float(re.search(pair, printed)[1]) <= 1e-5


def test_unlabelled_real_rows(criteo_demo, real_data, tmp_path):
    hotrow(
        "score",
        real_data / "criteo" / "unlabelled_2k.tsv",
        "--bundle",
        criteo_demo / "dlrm",
        "--out",
        tmp_path / "o.csv",
    )
    scores = read_scores(tmp_path / "o.csv")
    assert len(scores) == 2000
    assert 0.15 < scores.mean() < 0.35


def test_without_data_it_makes_some_and_says_so(tmp_path):
    printed = hotrow("demo", "--out", tmp_path)
    assert all(
        part in printed for part in ("synthetic rows", "latency through Triton", "stopped Triton")
    )
    assert json.loads((tmp_path / "dlrm" / "metrics.json").read_text())["test_auc"] > 0.7
    assert (tmp_path / "dlrm" / "model.plan").stat().st_size > 0
