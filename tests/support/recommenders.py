"""The sizes and inputs that the test recommenders of both frameworks share."""

import numpy as np

FIELDS, ITEMS, HISTORY, WIDTH = (30, 50, 40), 60, 5, 8
NAMES = ["deepfm", "dcn", "wide", "towers", "din"]


def rows_for(names, rows, seed=0):
    """Histories are padded with key 0, and the first is empty."""
    random = np.random.default_rng(seed)
    lengths = np.arange(rows)[:, None] % (HISTORY + 1)
    inputs = {
        "fields": random.integers(FIELDS, size=(rows, len(FIELDS))),
        "dense": random.random((rows, 3), np.float32),
        "item": random.integers(ITEMS, size=rows),
        "history": random.integers(1, ITEMS, (rows, HISTORY)) * (np.arange(HISTORY) < lengths),
        "weights": random.random((rows, HISTORY), np.float32),
    }
    return {name: inputs[name] for name in names}
