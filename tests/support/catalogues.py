"""A small ranker that was exported row by row, and catalogues for it."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as parquet

from support.graphs import run_original, save_model, weights

ITEMS, TRAINED_ITEMS = 300, 400

_RANKER = """(int64[N] user, int64[N, 4] history, int64[N] item, int64[N, 3] genres,
    int32[N, 1] brand, float[N, 2] price, bool[N] is_new) => (float[N, 1] score) {
  u = Gather(users, user)
  seen = Gather(item_rows, history)
  h = ReduceMean<axes = [1], keepdims = 0>(seen)
  i = Gather(item_rows, item)
  each_genre = Gather(genre_rows, genres)
  g = ReduceMean<axes = [1], keepdims = 0>(each_genre)
  each_brand = Gather(brand_rows, brand)
  b = Flatten(each_brand)
  flag = Cast<to = 1>(is_new)
  new = Unsqueeze(flag, one)
  x = Concat<axis = 1>(u, h, i, g, b, price, new)
  hidden = MatMul(x, w1)
  active = Tanh(hidden)
  score = MatMul(active, w2) }"""


def save_ranker(folder):
    sizes = {"users": 50, "item_rows": TRAINED_ITEMS, "genre_rows": 20, "brand_rows": 120}
    tables = {name: weights(rows, 4) for name, rows in sizes.items()}
    layers = {"w1": weights(23, 8) / 4, "w2": weights(8, 1)}
    return save_model(folder, _RANKER, one=np.array([1]), **tables, **layers)


def item_features(ids, seed=0):
    random, count = np.random.default_rng(seed), len(ids)
    return {
        "item": np.asarray(ids),
        "genres": random.integers(20, size=(count, 3)),
        "brand": random.integers(120, size=(count, 1), dtype=np.int32),
        "price": random.normal(size=(count, 2)).astype(np.float32),
        "is_new": random.random(count) < 0.5,
    }


def ranker_catalogue():
    return item_features(np.random.default_rng(1).permutation(ITEMS))


def write_parquet(path, columns, **options):
    def as_column(values):
        return pa.array(values.tolist()) if getattr(values, "ndim", 1) > 1 else values

    parquet.write_table(pa.table({k: as_column(v) for k, v in columns.items()}), path, **options)
    return path


def joined(catalogue, ids, key="item"):
    """The catalogue's columns for `ids`, with zeros for an unknown one."""
    row_of = {item: row for row, item in enumerate(catalogue[key].tolist())}
    rows = [row_of.get(item, -1) for item in np.asarray(ids).tolist()]
    padded = {name: np.concatenate([a, np.zeros_like(a[:1])]) for name, a in catalogue.items()}
    return {name: array[rows] for name, array in padded.items()} | {key: np.asarray(ids)}


def scores_row_by_row(source, catalogue, shared, ids):
    repeated = {name: np.repeat([value], len(ids), axis=0) for name, value in shared.items()}
    return run_original(source, repeated | joined(catalogue, ids))["score"][:, 0]
