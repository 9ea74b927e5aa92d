"""Measures the memory that conversion takes, and the gain from merging per-column lookups."""

import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from hotrow.benchmarks.measure.process import peak_anonymous_bytes
from hotrow.benchmarks.measure.report import Result
from hotrow.benchmarks.measure.timing import time_calls
from hotrow.bundle.bundle import Bundle, writing_bundle
from hotrow.bundle.table_files import chunk_slices, map_table
from hotrow.common.errors import HotrowError
from hotrow.graph_surgery.convert import convert
from hotrow.serving.runtimes.torch import open_torch_runtime

_WIDTH, _LARGEST_ROWS = 128, 1 << 23
_COLUMNS, _COLUMN_ROWS, _COLUMN_WIDTH, _BATCH, _CALLS = 26, 10_000, 32, 1024, 300


def _save(
    path: Path, nodes: list[onnx.NodeProto], weights: list[TensorProto], shape: list[int]
) -> None:
    """Save a model from keys `k` [batch, 26] to `y` [batch, *shape]."""
    keys = helper.make_tensor_value_info("k", TensorProto.INT64, ["batch", _COLUMNS])
    out = helper.make_tensor_value_info("y", TensorProto.FLOAT, ["batch", *shape])
    graph = helper.make_graph(nodes, "benchmark", [keys], [out], weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    path.write_bytes(model.SerializeToString())


def conversion_memory(scratch: Path, rows: int) -> Iterator[Result]:
    """Measure `hotrow convert` together with the child process that converts and checks."""
    rows = min(rows, _LARGEST_ROWS)
    source, bundle = scratch / "large.onnx", scratch / "large"
    weights = np.memmap(scratch / "large.data", np.float32, "w+", shape=(rows, _WIDTH))
    parts = chunk_slices(rows, _WIDTH)
    for part in parts:
        weights[part] = np.arange(rows)[part, None] + np.arange(_WIDTH, dtype=np.float32)
    table = TensorProto(
        name="t",
        data_type=TensorProto.FLOAT,
        dims=weights.shape,
        data_location=TensorProto.EXTERNAL,
    )
    table.external_data.add(key="location", value="large.data")
    _save(source, [helper.make_node("Gather", ["t", "k"], ["y"])], [table], [_COLUMNS, _WIDTH])

    started = time.perf_counter()
    peak = peak_anonymous_bytes(
        [sys.executable, "-m", "hotrow", "convert", str(source), "--out", str(bundle)]
    )
    details = {"seconds": time.perf_counter() - started}
    _, vectors = map_table(Bundle.open(bundle).table_folder(0), _WIDTH)
    if not all(np.array_equal(vectors[part], weights[part]) for part in parts):
        raise HotrowError(
            "the converted table differs from its source, so its memory means nothing"
        )
    work = f"anonymous memory to convert {weights.nbytes / 1e9:.1f} GB"
    yield Result(work, peak / 1e9, "GB", details=details)


def merged_columns(scratch: Path) -> Iterator[Result]:
    """Time a model with one table per column, including the copies to and from the GPU."""
    random, columns = np.random.default_rng(0), range(_COLUMNS)
    tables = random.standard_normal((_COLUMNS, _COLUMN_ROWS, _COLUMN_WIDTH), np.float32)
    weights = [numpy_helper.from_array(tables[i], f"t{i}") for i in columns]
    weights += [numpy_helper.from_array(np.array(i), f"at{i}") for i in columns]
    nodes = [helper.make_node("Gather", ["k", f"at{i}"], [f"k{i}"], axis=1) for i in columns]
    nodes += [helper.make_node("Gather", [f"t{i}", f"k{i}"], [f"rows{i}"]) for i in columns]
    nodes.append(helper.make_node("Concat", [f"rows{i}" for i in columns], ["all"], axis=1))
    nodes.append(helper.make_node("ReduceMean", ["all"], ["y"], axes=[1]))
    _save(scratch / "columns.onnx", nodes, weights, [1])
    keys = random.integers(_COLUMN_ROWS, size=(_CALLS, _BATCH, _COLUMNS))
    expected = tables.mean(axis=2)[np.arange(_COLUMNS), keys].mean(axis=2, keepdims=True)

    def time_bundle(fuse: bool) -> float:
        with writing_bundle(scratch / "columns") as draft:
            convert(scratch / "columns.onnx", draft, name="columns", fuse=fuse, cache_fraction=1.0)
        runtime, answers = open_torch_runtime(Bundle.open(scratch / "columns"), 0, "fp32"), []
        timing = time_calls(lambda i: answers.append(runtime.predict({"k": keys[i]})["y"]), _CALLS)
        if not np.allclose(answers, expected, atol=1e-5):
            raise HotrowError("a benchmark's scores were wrong, so its time means nothing")
        return timing.p50

    work = f"{_COLUMNS} per-column tables, batch {_BATCH:,}"
    yield Result(work, time_bundle(True), "us", time_bundle(False), "--no-fuse", as_speedup=True)
