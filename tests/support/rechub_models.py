"""The ranking and multi-task models of torch-rechub that have no recurrent layer, kept small."""

import warnings

import numpy as np
import torch
from torch import nn
from torch_rechub.basic.features import DenseFeature, SequenceFeature, SparseFeature
from torch_rechub.basic.initializers import RandomNormal
from torch_rechub.models import multi_task, ranking

from support.recommenders import HISTORY, ITEMS, WIDTH

_TASKS = ["classification", "classification"]


def _mlp():
    return {"dims": [16, 8]}


def _towers():
    return [{"dims": [8]}, {"dims": [8]}]


def _sparse(*names, rows=ITEMS, width=WIDTH):
    return [SparseFeature(name, rows, width, initializer=RandomNormal(0, 0.5)) for name in names]


def _fields(**options):
    return _sparse("user", "item", "genre", **options)


def _features():
    return [DenseFeature("price"), *_fields()]


def _sequence_features():
    history = SequenceFeature("history", ITEMS, WIDTH, "concat", "item", padding_idx=0)
    return _sparse("user", "genre"), [history], _sparse("item")


def _field_aware_features():
    return _fields(width=1), _fields(rows=3 * ITEMS), WIDTH


_BUILDERS = {
    "AFM": lambda: ranking.AFM(_fields(), WIDTH, 4),
    "AutoInt": lambda: ranking.AutoInt(_fields(), [DenseFeature("price")], 2, mlp_params=_mlp()),
    "BST": lambda: ranking.BST(*_sequence_features(), _mlp(), nhead=2),
    "DCN": lambda: ranking.DCN(_features(), 2, _mlp()),
    "DCNv2": lambda: ranking.DCNv2(_features(), 2, _mlp(), use_low_rank_mixture=False),
    "DCNMix": lambda: ranking.DCNv2(_features(), 2, _mlp(), low_rank=4, num_experts=2),
    "DeepFFM": lambda: ranking.DeepFFM(*_field_aware_features(), _mlp()),
    "FatDeepFFM": lambda: ranking.FatDeepFFM(*_field_aware_features(), 1, _mlp()),
    "DeepFM": lambda: ranking.DeepFM(_features(), _fields(), _mlp()),
    "DIN": lambda: ranking.DIN(*_sequence_features(), _mlp(), {"dims": [8]}),
    "EDCN": lambda: ranking.EDCN(_fields(), 2, _mlp()),
    "FiBiNet": lambda: ranking.FiBiNet(_fields(), _mlp()),
    "WideDeep": lambda: ranking.WideDeep([DenseFeature("price")], _fields(), _mlp()),
    "AITM": lambda: multi_task.AITM(_features(), 2, _mlp(), _towers()),
    "ESMM": lambda: multi_task.ESMM(_sparse("user"), _sparse("item", "genre"), _mlp(), _mlp()),
    "MMOE": lambda: multi_task.MMOE(_features(), _TASKS, 2, _mlp(), _towers()),
    "PLE": lambda: multi_task.PLE(_features(), _TASKS, 2, 1, 1, _mlp(), _towers()),
    "SharedBottom": lambda: multi_task.SharedBottom(_features(), _TASKS, _mlp(), _towers()),
}
NAMES = list(_BUILDERS)


def rows_for(rows, seed=0):
    random = np.random.default_rng(seed)
    inputs = {name: random.integers(ITEMS, size=rows) for name in ("user", "item", "genre")}
    inputs["price"] = random.random(rows, np.float32)
    inputs["history"] = random.integers(ITEMS, size=(rows, HISTORY))
    return inputs


class _Positional(nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *tensors):
        return self.model(dict(zip(self.names, tensors, strict=True)))


def export(name, path, dynamo):
    torch.manual_seed(0)
    inputs = rows_for(4)
    if dynamo:
        free = {"dynamic_shapes": (tuple({0: "batch"} for _ in inputs),)}
    else:
        free = {"dynamic_axes": {each: {0: "batch"} for each in (*inputs, "score")}}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            _Positional(_BUILDERS[name](), list(inputs)).eval(),
            tuple(map(torch.from_numpy, inputs.values())),
            path,
            input_names=list(inputs),
            output_names=["score"],
            dynamo=dynamo,
            verbose=False,
            **free,
        )
    return path
