"""TorchRec's collections and models, kept small. Features "a" and "b" share a table."""

import numpy as np
import torch
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor, PoolingType
from torchrec.models.dlrm import DLRM, DLRM_DCN

FEATURES, ROWS, WIDTH, DENSE = ["a", "b", "c", "d"], 60, 8, 4


def bag_collection(weighted=False, device=None, rows=ROWS, width=WIDTH, **options):
    """The mean-pooled table lies between the others, which a quantised collection reorders."""
    mean = PoolingType.SUM if weighted else PoolingType.MEAN
    tables = [
        ("ab", ["a", "b"], PoolingType.SUM),
        ("c", ["c"], mean),
        ("d", ["d"], PoolingType.SUM),
    ]
    options |= {"weight_init_min": -1.0, "weight_init_max": 1.0}
    configs = [
        EmbeddingBagConfig(rows, width, name, feature_names=features, pooling=pooling, **options)
        for name, features, pooling in tables
    ]
    return EmbeddingBagCollection(configs, weighted, device)


def dlrm(collection=None, width=WIDTH):
    return DLRM(collection or bag_collection(), DENSE, [16, width], [16, 1])


BUILDERS = {
    "DLRM": dlrm,
    "DLRM_DCN": lambda: DLRM_DCN(bag_collection(), DENSE, [16, WIDTH], [16, 1], 2, 4),
}


def sparse_features(rows, seed=0, weighted=False, keys=FEATURES, ids=ROWS):
    """Some bags are empty."""
    random = np.random.default_rng(seed)
    lengths = torch.from_numpy(random.integers(4, size=len(keys) * rows, dtype=np.int32))
    values = torch.from_numpy(random.integers(ids, size=int(lengths.sum())))
    weights = torch.from_numpy(random.random(len(values), np.float32) + 0.5) if weighted else None
    return KeyedJaggedTensor(list(keys), values, weights, lengths)


def arguments_for(rows, seed=0, **options):
    dense = np.random.default_rng(seed).standard_normal((rows, DENSE), np.float32)
    sparse = sparse_features(rows, seed, **options)
    return {"dense_features": torch.from_numpy(dense), "sparse_features": sparse}
