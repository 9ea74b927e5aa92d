"""Compares the default model with a tuned logistic regression, on three public logs."""

import logging
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from hotrow.benchmarks.measure.report import Result
from hotrow.bundle.bundle import Bundle
from hotrow.bundle.file_names import FEATURES
from hotrow.common.errors import HotrowError, require
from hotrow.common.metrics import auc, log_loss
from hotrow.features.encoding.bags import PADDING_KEY
from hotrow.features.encoding.encoder import Encoding, signed_log
from hotrow.features.readers.log import Log
from hotrow.serving.runtimes.choice import open_runtime
from hotrow.training.dataset import OUTPUT, Dataset, encode_log, model_inputs

logger = logging.getLogger(__name__)

_SEEDS, _RESAMPLES = 3, 200
_STRENGTHS = (0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0)
_MOVIES = [f"movielens/ml-100k.{part}" for part in ("inter", "item", "user")]
# Each has its files (a log, then those to join), its label and its time column.
_LOGS = {
    "Criteo": (["criteo/train_10k.tsv"], "label", None),
    "Avazu": (["avazu/train.csv"], "click", None),
    "MovieLens": (_MOVIES, "rating>=4", None),
    "MovieLens by time": (_MOVIES, "rating>=4", "timestamp"),
}


def run_train(log: Path, out: Path, options: Sequence[object]) -> None:
    command = [sys.executable, "-m", "hotrow", "train", log, "--out", out, *options]
    done = subprocess.run([str(part) for part in command], capture_output=True, text=True)
    if done.returncode:
        raise HotrowError(done.stderr.strip().splitlines()[-1].removeprefix("error: "))


def _logistic_regression(dataset: Dataset) -> NDArray[np.float64]:
    """Return the test rows' scores under a model with a weight for every id and number.

    Its L2 penalty is chosen on the validation rows, after which it is fitted to those too.
    """
    sparse, models = require("scipy.sparse", "bench"), require("sklearn.linear_model", "bench")
    records, train, known = dataset.rows.read_all(), len(dataset.train), len(dataset.known)
    keys, labels = records["keys"].ravel(), records["label"]
    bounds = np.arange(0, len(keys) + 1, records["keys"].shape[1])
    ids = ((keys != PADDING_KEY) * 1.0, np.unique(keys, return_inverse=True)[1], bounds)
    numbers = signed_log(np.nan_to_num(records["numbers"]))
    matrix = sparse.hstack([sparse.csr_matrix(ids), numbers], "csr")

    def scores(strength: float, fitted: int, scored: slice) -> NDArray[np.float64]:
        model = models.LogisticRegression(C=strength, solver="newton-cg", tol=1e-5)
        model.fit(matrix[:fitted], labels[:fitted])
        return np.asarray(model.predict_proba(matrix[scored])[:, 1])

    held_out = slice(train, known)
    best = max(_STRENGTHS, key=lambda c: auc(labels[held_out], scores(c, train, held_out)) or 0)
    return scores(best, known, slice(known, None))


def _compare(
    name: str,
    labels: NDArray[np.float32],
    ours: list[NDArray[np.float32]],
    theirs: NDArray[np.float64],
) -> Result:
    def areas(rows: NDArray[np.int64]) -> list[float]:
        return [auc(labels[rows], scores[rows]) or 0.5 for scores in np.array([theirs, *ours])]

    baseline, *by_seed = areas(np.arange(len(labels)))
    # This is a paired bootstrap, because most of an AUC's error is shared between the models.
    draws = np.random.default_rng(0).integers(len(labels), size=(_RESAMPLES, len(labels)))
    resampled = np.array([areas(rows) for rows in draws])
    mean = resampled[:, 1:].mean(axis=1)
    details = {
        "gain": np.mean(by_seed) - baseline,
        "its standard error": (mean - resampled[:, 0]).std(),
        "of the AUC": mean.std(),
        "of the baseline's": resampled[:, 0].std(),
        "of the mean over seeds": np.std(by_seed, ddof=1) / np.sqrt(len(by_seed)),
        "log-loss": np.mean([log_loss(labels, scores) for scores in ours]),
        "the baseline's": log_loss(labels, theirs),
    }
    return Result(
        f"test AUC, {name}",
        float(np.mean(by_seed)),
        "",
        baseline,
        "logistic regression",
        details={key: float(value) for key, value in details.items()},
    )


def quality(scratch: Path, data: Path) -> Iterator[Result]:
    """Measure the bundles that `hotrow train` writes with its defaults."""
    for name, (files, label, time) in _LOGS.items():
        path, *joins = (data / file for file in files)
        options = ["--label", label, *(["--time", time] if time else [])]
        options += [f"--join={join}" for join in joins]
        bundles = [scratch / f"seed-{seed}" for seed in range(_SEEDS)]
        for seed, bundle in enumerate(bundles):
            logger.info(f"training on {name} with seed {seed}")
            run_train(path, bundle, [*options, "--seed", seed])
        encoding = Encoding.read(bundles[0] / FEATURES)
        dataset = encode_log(Log.open(path, joins=joins), encoding, scratch, time)
        test = dataset.test.read_all()
        inputs = model_inputs(encoding, test)
        models = (open_runtime(Bundle.open(each), "onnxruntime", None, None) for each in bundles)
        ours = [model.predict(inputs)[OUTPUT][:, 0] for model in models]
        yield _compare(name, test["label"], ours, _logistic_regression(dataset))
