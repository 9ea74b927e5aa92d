"""A model whose every reply can be checked: it returns its rows, and they name their version."""

from pathlib import Path

import numpy as np
import onnx
from numpy.typing import NDArray

from hotrow.bundle.bundle import Bundle, writing_bundle
from hotrow.graph_surgery.convert import convert

ROWS, UPDATED_ROWS, WIDTH, SLOTS, BATCH = 200_000, 5000, 32, 8, 256
_GRAPH = f"""<ir_version: 8, opset_import: ["": 17]>
    soak (int64[N, {SLOTS}] keys) => (float[N, {SLOTS}, {WIDTH}] rows) {{
        rows = Gather(table, keys) }}"""
# A branch on values cannot be compiled, so the Python backend serves this one.
_BRANCHING_GRAPH = _GRAPH.replace(
    "rows = Gather(table, keys)",
    """found = Gather(table, keys) largest = ReduceMax<keepdims = 0>(keys)
    is_same = Equal(largest, largest)
    rows = If(is_same) <then_branch = yes () => (float[N, A, B] a) { a = Identity(found) },
                        else_branch = no () => (float[N, A, B] b) { b = Neg(found) }>""",
)


def rows_of(keys: NDArray[np.int64], version: int | NDArray[np.int64]) -> NDArray[np.float32]:
    """The first column is the version. Every other depends on it and on the key."""
    versions = np.where(keys < UPDATED_ROWS, version, 0)[..., None]
    rows = versions + keys[..., None] * np.arange(WIDTH)
    return np.asarray(np.where(keys[..., None] < ROWS, rows, 0), np.float32)


def draw_keys(random: np.random.Generator) -> NDArray[np.int64]:
    """A request. Its first key and a quarter of the rest are being updated, and some are absent."""
    ends = random.choice([UPDATED_ROWS, *[ROWS + 9999] * 3], SLOTS)
    keys: NDArray[np.int64] = random.integers(ends, size=(random.integers(1, BATCH // 4), SLOTS))
    keys[0, 0] = 0
    return keys


def write_bundle(scratch: Path, name: str, *, branches: bool = False) -> Bundle:
    model = onnx.parser.parse_model(_BRANCHING_GRAPH if branches else _GRAPH)
    table = onnx.numpy_helper.from_array(rows_of(np.arange(ROWS), 0), "table")
    model.graph.initializer.append(table)
    onnx.save(model, scratch / f"{name}.onnx")
    with writing_bundle(scratch / name) as draft:
        convert(scratch / f"{name}.onnx", draft, name=name, max_batch=BATCH, cache_fraction=0.2)
    return Bundle.open(scratch / name)
