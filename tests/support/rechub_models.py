"""The models of torch-rechub, kept small. NAMES are the ranking and multi-task ones that export."""

import warnings

import numpy as np
import torch
from torch import nn
from torch_rechub.basic.features import DenseFeature, SequenceFeature, SparseFeature
from torch_rechub.basic.initializers import RandomNormal
from torch_rechub.models import generative, matching, multi_task, ranking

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


def _history(name="history", pooling="concat", shared_with="item"):
    wide = RandomNormal(0, 0.5)
    return [SequenceFeature(name, ITEMS, WIDTH, pooling, shared_with, 0, wide)]


def _retrieval_features():
    return _sparse("user"), _history(), _sparse("item"), _history("negatives")


def _two_towers():
    return _sparse("user") + _history(pooling="mean"), _sparse("item", "genre")


def _comirec_dr():
    model = matching.ComirecDR(*_retrieval_features(), HISTORY)
    nn.init.normal_(model.capsule.w, 0, 0.5)  # The model leaves this memory uninitialised.
    return model


def _sasrec():
    own, others = _history("seq", shared_with=None), ("history", "negatives")
    features = own + [_history(name, shared_with="seq")[0] for name in others]
    return matching.SASRec(features, HISTORY, num_blocks=1)


def _sine():
    model = matching.SINE(["history"], ["item"], ["negatives"], ITEMS, WIDTH, 8, 12, 3, HISTORY)
    for layer in (model.item_embedding, model.concept_embedding, model.position_embedding):
        nn.init.normal_(layer.weight, 0, 0.5)
    return model


def _sampled_softmax():
    weight = [DenseFeature("price")]
    return matching.YoutubeSBC(*_two_towers(), weight, _mlp(), _mlp(), batch_size=4, n_neg=1)


def _tiger():
    from transformers import T5Config

    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    return generative.TIGERModel(T5Config(vocab_size=ITEMS, use_cache=False, **sizes))


_SMALL = {"d_model": 16, "n_heads": 2, "n_layers": 1, "max_seq_len": HISTORY}
BUILDERS = {
    **_BUILDERS,
    "DIEN": lambda: ranking.DIEN(
        _sparse("user"), _history(), _history("negatives"), _sparse("item"), _mlp()
    ),
    "ComirecDR": _comirec_dr,
    "ComirecSA": lambda: matching.ComirecSA(*_retrieval_features()),
    "DSSM": lambda: matching.DSSM(*_two_towers(), _mlp(), _mlp()),
    "FaceBookDSSM": lambda: matching.FaceBookDSSM(
        _sparse("user"), _sparse("item"), _sparse("genre"), _mlp(), _mlp()
    ),
    "GRU4Rec": lambda: matching.GRU4Rec(*_retrieval_features(), _mlp()),
    "MIND": lambda: matching.MIND(*_retrieval_features(), HISTORY),
    "NARM": lambda: matching.NARM(*_history(), 8, 0.1, 0.1),
    "SASRec": _sasrec,
    "SINE": _sine,
    "STAMP": lambda: matching.STAMP(*_history(), 0.5, 0.5),
    "YoutubeDNN": lambda: matching.YoutubeDNN(
        _two_towers()[0], _sparse("item"), _history("negatives"), _mlp()
    ),
    "YoutubeSBC": _sampled_softmax,
    "HLLM": lambda: generative.HLLMModel(torch.randn(ITEMS, 16), ITEMS, **_SMALL),
    "HSTU": lambda: generative.HSTUModel(ITEMS, dqk=8, dv=8, **_SMALL),
    "RQVAE": lambda: generative.RQVAEModel(HISTORY, [20, 20], WIDTH, [16], sk_epsilons=[0, 0]),
    "TIGER": _tiger,
}


def arguments_for(name, rows, seed=0):
    """The keywords of one call. Histories are padded at the end, and none is empty."""
    random = np.random.default_rng(seed)
    inputs = rows_for(rows, seed)
    is_filled = np.arange(HISTORY) <= (np.arange(rows)[:, None] + HISTORY - 1) % HISTORY
    for each in ("history", "negatives", "seq"):
        inputs[each] = random.integers(1, ITEMS, (rows, HISTORY))
        inputs[each] *= is_filled | (each == "negatives")
    inputs["seconds"] = random.integers(10**5, size=(rows, HISTORY))
    inputs["vectors"] = random.standard_normal((rows, HISTORY), np.float32)
    x = {each: torch.from_numpy(array) for each, array in inputs.items()}
    return {
        "HLLM": {"seq_tokens": x["history"], "time_diffs": x["seconds"]},
        "HSTU": {"x": x["history"], "time_diffs": x["seconds"]},
        "RQVAE": {"x": x["vectors"]},
        "TIGER": {"input_ids": x["history"], "decoder_input_ids": x["negatives"]},
    }.get(name, {each: x[each] for each in x if each not in ("seconds", "vectors")})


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
