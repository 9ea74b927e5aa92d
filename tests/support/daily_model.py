"""A model of two tables and dense weights, whose every day's version gives different scores."""

import numpy as np

import hotrow
from support.graphs import save_model, to_bundle, weights

ROWS = 50
_TEXT = """(int64[N] user, int64[N] item) => (float[N, 1] y) {
    u = Gather(users, user) i = Gather(items, item) x = Concat<axis = 1>(u, i)
    h = MatMul(x, w) a = %s(h) y = MatMul(a, v) }"""
REQUEST = {"user": np.arange(40), "item": np.arange(40)[::-1] + 5}
STUBS = {"users": np.zeros((1, 4), np.float32), "items": np.zeros((1, 4), np.float32)}


def tables(day):
    return {"users": weights(ROWS, 4, seed=2 * day), "items": weights(ROWS, 4, seed=2 * day + 1)}


def dense(day):
    return {"w": weights(8, 6, seed=day) / 2, "v": weights(6, 1, seed=day)}


def scores(rows, layers, activation=np.tanh):
    x = np.hstack([rows["users"][REQUEST["user"]], rows["items"][REQUEST["item"]]])
    return activation(x @ layers["w"]) @ layers["v"]


def save(folder, rows, layers, activation="Tanh"):
    folder.mkdir(exist_ok=True)
    return save_model(folder, _TEXT % activation, **rows, **layers)


def first_bundle(folder):
    return to_bundle(save(folder, tables(0), dense(0)))[0]


def write_deltas(folder, rows):
    for name, values in rows.items():
        hotrow.write_delta(folder / name, np.arange(len(values)), values)
    return folder


def assert_scores(bundle, expected):
    found = hotrow.load(bundle, "onnxruntime").predict(REQUEST)["y"]
    np.testing.assert_allclose(found, expected, atol=1e-5)
