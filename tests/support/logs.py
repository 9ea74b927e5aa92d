import csv

import numpy as np

from hotrow.bundle.signature import join_batches
from hotrow.features.encoding.batches import read_batches
from hotrow.features.encoding.encoder import Encoding
from hotrow.features.readers.log import Log


def read_whole(log, encoding):
    """The inputs and the labels, if any, of a log or a path."""
    batches = list(read_batches(log if isinstance(log, Log) else Log.open(log), encoding))
    labels = None if batches[0].labels is None else np.concatenate([b.labels for b in batches])
    return join_batches([batch.inputs for batch in batches]), labels


def criteo_test_rows(bundle, real_data):
    """The inputs and labels of the real rows that `bundle` was tested on."""
    encoding = Encoding.read(bundle / "features.json")
    inputs, labels = read_whole(real_data / "criteo" / "train_10k.tsv", encoding)
    return {name: array[-2000:] for name, array in inputs.items()}, labels[-2000:]


def shop_log(rows, seed=0, first_user=0):
    """Columns of every role. Tastes are the same whatever the seed, and a rare user seldom buys."""
    tastes, random = np.random.default_rng(0).normal(size=(3, 1000)), np.random.default_rng(seed)
    rare = random.random(rows) < 0.2
    user = np.where(rare, random.integers(1000, 2**40, rows), random.integers(60, size=rows))
    item, price = random.zipf(1.5, rows) % 40, np.round(random.lognormal(2, 1, rows), 2)
    tags = [random.choice(12, random.integers(4), replace=False) for _ in range(rows)]
    logit = np.where(rare, -2, 0.5 + tastes[0][(user + first_user) % 1000]) + tastes[1][item]
    logit += [tastes[2][own].sum() / 2 for own in tags] - (np.log(price) - 2) / 2
    return {
        "request": [f"r{seed}-{n}" for n in range(rows)],
        "ts": (1_700_000_000 + random.permutation(rows) * 60).tolist(),
        "user_id": [2**70 + int(n) + first_user for n in user],
        "item": item.tolist(),
        "tags": [[f"tag{n}" for n in own] for own in tags],
        "price": price.tolist(),
        "bought": (random.random(rows) < 1 / (1 + np.exp(-logit))).astype(int).tolist(),
    }


def write_csv(path, columns):
    cells = [["|".join(v) if isinstance(v, list) else v for v in c] for c in columns.values()]
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([list(columns), *zip(*cells, strict=True)])
    return path
