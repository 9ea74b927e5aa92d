"""Small recommenders as PyTorch users write them. Key 0 pads a history."""

import itertools

import numpy as np
import torch
from torch import nn

from support.recommenders import FIELDS, HISTORY, ITEMS, WIDTH, rows_for


def mlp(*sizes):
    layers = []
    for inputs, outputs in itertools.pairwise(sizes[:-1]):
        layers += [nn.Linear(inputs, outputs), nn.BatchNorm1d(outputs), nn.ReLU(), nn.Dropout(0.1)]
    return nn.Sequential(*layers, nn.Linear(*sizes[-2:]))


class DeepFm(nn.Module):
    """One table for all fields, each at its own offset."""

    inputs = ("fields",)

    def __init__(self):
        super().__init__()
        self.register_buffer("offsets", torch.tensor(np.cumsum([0, *FIELDS[:-1]])))
        self.embedding, self.linear = nn.Embedding(sum(FIELDS), WIDTH), nn.Embedding(sum(FIELDS), 1)
        self.deep = mlp(len(FIELDS) * WIDTH, 16, 1)

    def forward(self, fields):
        keys = fields + self.offsets
        rows = self.embedding(keys)
        pairs = 0.5 * (rows.sum(1) ** 2 - (rows**2).sum(1)).sum(1, keepdim=True)
        return torch.sigmoid(self.linear(keys).sum(1) + pairs / 10 + self.deep(rows.flatten(1)))


class Dcn(nn.Module):
    """A table for each column."""

    inputs = ("fields", "dense")

    def __init__(self):
        super().__init__()
        size = len(FIELDS) * WIDTH + 3
        self.tables = nn.ModuleList(nn.Embedding(rows, WIDTH) for rows in FIELDS)
        self.cross = nn.ModuleList(nn.Linear(size, size) for _ in range(2))
        self.deep = mlp(size, 16, 1)

    def forward(self, fields, dense):
        x = first = torch.cat([*(t(fields[:, i]) for i, t in enumerate(self.tables)), dense], 1)
        for layer in self.cross:
            x = first * layer(x) + x
        return torch.sigmoid(self.deep(x))


class WideAndDeep(nn.Module):
    inputs = ("fields", "history", "weights")

    def __init__(self):
        super().__init__()
        self.wide = nn.EmbeddingBag(ITEMS, 1, mode="sum")
        self.tables = nn.ModuleList(nn.Embedding(rows, WIDTH) for rows in FIELDS)
        self.seen = nn.EmbeddingBag(ITEMS, WIDTH, mode="mean")
        self.deep = mlp((len(FIELDS) + 1) * WIDTH, 16, 1)

    def forward(self, fields, history, weights):
        rows = torch.stack([t(fields[:, i]) for i, t in enumerate(self.tables)], 1).flatten(1)
        deep = self.deep(torch.cat([rows, self.seen(history)], 1))
        return torch.sigmoid(self.wide(history, per_sample_weights=weights) + deep)


class TwoTower(nn.Module):
    """The item table serves the candidate and the history's masked mean."""

    inputs = ("item", "history")

    def __init__(self):
        super().__init__()
        self.items = nn.Embedding(ITEMS, WIDTH)
        self.user = nn.Sequential(nn.Linear(WIDTH, 16), nn.LayerNorm(16), nn.GELU())
        self.item = nn.Sequential(nn.Linear(WIDTH, 16), nn.SiLU())

    def forward(self, item, history):
        mask = (history != 0).unsqueeze(-1).float()
        taste = (self.items(history) * mask).sum(1) / mask.sum(1).clamp(min=1)
        user = nn.functional.normalize(self.user(taste), dim=-1)
        return (user * nn.functional.normalize(self.item(self.items(item)), dim=-1)).sum(-1)


class Din(nn.Module):
    inputs = ("item", "history")

    def __init__(self):
        super().__init__()
        self.items = nn.Embedding(ITEMS, WIDTH)
        self.attention = nn.Sequential(nn.Linear(4 * WIDTH, 8), nn.PReLU(), nn.Linear(8, 1))
        self.deep = mlp(2 * WIDTH, 16, 1)

    def forward(self, item, history):
        target, past = self.items(item), self.items(history)
        query = target.unsqueeze(1).repeat(1, HISTORY, 1)
        scores = self.attention(torch.cat([query, past, query - past, query * past], -1))
        shares = scores.squeeze(-1).masked_fill(history == 0, -1e9).softmax(-1)
        interest = torch.einsum("bl,bld->bd", shares, past)
        return torch.sigmoid(self.deep(torch.cat([target, interest], 1)))


class Bag(nn.Module):
    """Keys of all the bags in one list, beside where each bag starts."""

    def __init__(self, weighted=False, **options):
        super().__init__()
        self.bag, self.weighted = nn.EmbeddingBag(ITEMS, WIDTH, **options), weighted

    def forward(self, keys, offsets, weights=None):
        return self.bag(keys, offsets, weights)

    def inputs(self, sizes):
        random, bounds = np.random.default_rng(0), np.cumsum([0, *sizes])
        offsets = bounds if self.bag.include_last_offset else bounds[:-1]
        weights = {"weights": random.random(bounds[-1], np.float32)} if self.weighted else {}
        return {"keys": random.integers(6, size=bounds[-1]), "offsets": offsets, **weights}

    def score(self, inputs):
        return self(*map(torch.from_numpy, inputs.values())).detach().numpy()


MODELS = {"deepfm": DeepFm, "dcn": Dcn, "wide": WideAndDeep, "towers": TwoTower, "din": Din}


def export(module, path, inputs, dynamo, axes=None):
    """`axes` gives each input's free axes by name; by default they are the first ones."""
    axes = axes or {name: {0: "batch"} for name in inputs}
    free = {"dynamic_shapes": axes} if dynamo else {"dynamic_axes": axes | {"score": {0: "batch"}}}
    arguments = tuple(map(torch.from_numpy, inputs.values()))
    names = {"input_names": list(inputs), "output_names": ["score"]}
    torch.onnx.export(module.eval(), arguments, path, dynamo=dynamo, verbose=False, **names, **free)
    return path


def export_recommender(name, path, dynamo):
    torch.manual_seed(0)
    return export(MODELS[name](), path, rows_for(MODELS[name].inputs, 4), dynamo)
