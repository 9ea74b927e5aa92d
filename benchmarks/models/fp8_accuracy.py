"""Measures the AUC that FP8 products and int8 rows cost a DCN-v2 trained on real Criteo rows.

The log is small, so every row is scored by a model that was trained on the other folds.
"""

import itertools
import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from pyarrow import csv
from torch import Tensor, nn

from hotrow.benchmarks.measure.report import Result
from hotrow.benchmarks.models.export import export_by_row
from hotrow.bundle.bundle import Bundle, writing_bundle
from hotrow.bundle.file_names import CALIBRATION, CONFIG
from hotrow.bundle.signature import Arrays
from hotrow.common.metrics import auc
from hotrow.features.encoding.encoder import signed_log
from hotrow.graph_surgery.convert import convert
from hotrow.serving.runtimes.base import Precision
from hotrow.serving.runtimes.calibrating import calibrate
from hotrow.serving.runtimes.choice import open_runtime

logger = logging.getLogger(__name__)

_LOG = "criteo/train_10k.tsv"
_NUMBERS, _IDS = 13, 26
# These are a quarter of the widths of MLPerf's DLRM-v2, which has the same layers.
_WIDTH, _RANK, _BOTTOM, _TOP = 32, 128, (128, 64), (256, 256, 128, 64)
_FOLDS, _SEEDS, _EPOCHS, _BATCH, _RESAMPLES = 5, 2, 4, 128, 200
# A rarer id shares its column's first row, since 8,000 rows cannot teach a model about it.
_LEAST_COUNT = 10


def _mlp(*widths: int) -> nn.Sequential:
    pairs = itertools.pairwise(widths)
    return nn.Sequential(*(layer for pair in pairs for layer in (nn.Linear(*pair), nn.ReLU())))


class _CrossNetwork(nn.Module):
    def __init__(self, rows: int) -> None:
        super().__init__()
        joined = (_IDS + 1) * _WIDTH
        self.table = nn.Embedding(rows, _WIDTH)
        nn.init.normal_(self.table.weight, std=0.02)
        self.bottom = _mlp(_NUMBERS, *_BOTTOM, _WIDTH)
        self.cross = nn.ModuleList(
            nn.Sequential(nn.Linear(joined, _RANK, bias=False), nn.Linear(_RANK, joined))
            for _ in range(3)
        )
        self.top = _mlp(joined, *_TOP).append(nn.Linear(_TOP[-1], 1))

    def forward(self, numbers: Tensor, ids: Tensor) -> Tensor:
        x = first = torch.cat([self.bottom(numbers), self.table(ids).flatten(1)], 1)
        for layer in self.cross:
            x = first * layer(x) + x
        return torch.sigmoid(self.top(x))


def _read(path: Path) -> tuple[Arrays, NDArray[Any]]:
    names = [str(column) for column in range(1 + _NUMBERS + _IDS)]
    types = {name: "double" if int(name) <= _NUMBERS else "string" for name in names}
    table = csv.read_csv(
        path,
        csv.ReadOptions(column_names=names),
        csv.ParseOptions(delimiter="\t"),
        csv.ConvertOptions(column_types=types),
    )
    labels, *columns = (column.to_numpy() for column in table.columns)
    numbers = signed_log(np.nan_to_num(np.stack(columns[:_NUMBERS], 1)))
    ids, rows = [], 0
    for column in columns[_NUMBERS:]:
        _, codes, counts = np.unique(column, return_inverse=True, return_counts=True)
        is_common = counts >= _LEAST_COUNT
        ids.append(rows + (np.cumsum(is_common) * is_common)[codes])
        rows += 1 + is_common.sum()
    standardised = ((numbers - numbers.mean(0)) / numbers.std(0)).astype(np.float32)
    return {"numbers": standardised, "ids": np.stack(ids, 1)}, labels


def _train(inputs: Arrays, labels: NDArray[Any], rows: int) -> nn.Module:
    model, targets = _CrossNetwork(rows), torch.tensor(labels, dtype=torch.float32)
    numbers, ids = map(torch.tensor, inputs.values())
    optimiser = torch.optim.Adam(model.parameters(), 3e-4)
    for _ in range(_EPOCHS):
        for batch in torch.randperm(len(labels)).split(_BATCH):
            optimiser.zero_grad()
            scores = model(numbers[batch], ids[batch])[:, 0]
            torch.autograd.backward(nn.functional.binary_cross_entropy(scores, targets[batch]))
            optimiser.step()
    return model.eval()


def _write_bundle(model: nn.Module, inputs: Arrays, folder: Path) -> None:
    source = folder.with_suffix(".onnx")
    export_by_row(model, {name: array[:8] for name, array in inputs.items()}, source)
    with writing_bundle(folder) as draft:
        convert(source, draft, name="dcn")


def _scores(bundle: Bundle, runtime: str, precision: Precision, inputs: Arrays) -> NDArray[Any]:
    (scores,) = (
        open_runtime(bundle, runtime, None, precision, compiles=False).predict(inputs).values()
    )
    return scores[:, 0]


def _with_int8_rows(folder: Path) -> Bundle:
    config = json.loads((folder / CONFIG).read_text(encoding="utf-8"))
    config["models"][0]["embedding_storage_per_table"] = ["int8"]
    (folder / CONFIG).write_text(json.dumps(config), encoding="utf-8")
    return Bundle.open(folder)


def fp8_accuracy(scratch: Path, data: Path) -> Iterator[Result]:
    """Without a GPU, the torch runtime emulates FP8."""
    inputs, labels = _read(data / _LOG)
    fold_of, calibrations = np.arange(len(labels)) % _FOLDS, []
    wide, narrow = np.zeros((2, _SEEDS, len(labels)))
    for seed, fold in itertools.product(range(_SEEDS), range(_FOLDS)):
        logger.info(f"training a DCN-v2 for fold {fold} with seed {seed}")
        torch.manual_seed(seed * _FOLDS + fold)
        is_test, folder = fold_of == fold, scratch / f"dcn-{seed}-{fold}"
        train, test = ({k: v[rows] for k, v in inputs.items()} for rows in (~is_test, is_test))
        model = _train(train, labels[~is_test], int(inputs["ids"].max()) + 1)
        _write_bundle(model, train, folder)
        wide[seed, is_test] = _scores(Bundle.open(folder), "onnxruntime", "fp32", test)
        bundle = _with_int8_rows(folder)
        calibrations.append(calibrate(bundle, train))
        calibrations[-1].write(folder / CALIBRATION)
        narrow[seed, is_test] = _scores(bundle, "torch", "fp8", test)

    def area(scores: NDArray[Any], rows: NDArray[np.int64]) -> float:
        return float(np.mean([auc(labels[rows], each[rows]) or 0.5 for each in scores]))

    everything = np.arange(len(labels))
    draws = np.random.default_rng(0).integers(len(labels), size=(_RESAMPLES, len(labels)))
    lost = [100 - 100 * area(narrow, rows) / area(wide, rows) for rows in (everything, *draws)]
    yield Result(
        "AUC of a DCN-v2 on Criteo, in fp8 with int8 rows",
        area(narrow, everything),
        "",
        area(wide, everything),
        "fp32",
        details={
            "percent of the AUC lost": lost[0],
            "its standard error": float(np.std(lost[1:])),
            "layers in fp8": float(np.mean([len(each.ranges) for each in calibrations])),
            "calibrated error": float(np.mean([each.error for each in calibrations])),
        },
    )
