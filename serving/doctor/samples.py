"""The small models of the self-test, which between them use every plugin and kind of shape."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray

from hotrow.bundle.bundle import Bundle, writing_bundle
from hotrow.bundle.delta import Delta
from hotrow.bundle.file_names import CONFIG
from hotrow.bundle.signature import Arrays
from hotrow.graph_surgery.convert import convert
from hotrow.graph_surgery.passes.precision import Precision
from hotrow.plugin import _native
from hotrow.plugin.updates.live import LiveTable

DATA_DEPENDENT = "filter"
"""The name of the sample that has an output whose shape depends on the data."""

_ROWS, _WIDTH, _SLOTS, _CANDIDATES = 5000, 16, 4, 50
_BATCHES = (1, 7, 256)
# Most rows do not fit in the cache, so a GPU has both hits and misses.
_CACHE_FRACTION = 0.2

# The tables are the constants whose names start with "table".
_RANKER = """(int64[N, 4] fields, float[N, 16] dense, int32[N, 4] history) => (float[N, 1] score) {
    rows = Gather(table0, fields) lifted = Unsqueeze(dense, one)
    stack = Concat<axis = 1>(lifted, rows) turned = Transpose<perm = [0, 2, 1]>(stack)
    dots = MatMul(stack, turned) flat = Flatten(dots) pairs = Gather<axis = 1>(flat, triangle)
    seen = Gather(table1, history) pooled = ReduceMean<axes = [1], keepdims = 0>(seen)
    joined = Concat<axis = 1>(pairs, pooled) score = MatMul(joined, top) }"""
_TOP_K = """(int64[N] user, int64[1] k) => (float[N, K] score, int64[N, K] best) {
    rows = Gather(table0, user) all = MatMul(rows, items) score, best = TopK(all, k) }"""
_FILTER = """(int64[N] user) => (float[N, 50] score, int64[2, M] liked) {
    rows = Gather(table0, user) score = MatMul(rows, items) is_liked = Greater(score, zero)
    liked = NonZero(is_liked) }"""


@dataclass(frozen=True, eq=False)
class Sample:
    """A bundle, and the model that it came from, whose tables follow the bundle's updates."""

    name: str
    precision: Precision
    """That of its engine."""
    bundle: Bundle
    graph: str
    constants: Arrays
    requests: list[Arrays]
    random: np.random.Generator

    def expected(self) -> list[Arrays]:
        """Score the requests with ONNX Runtime alone, which uses none of hotrow's code."""
        model = _model(self.graph, self.constants).SerializeToString()
        session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
        names = [output.name for output in session.get_outputs()]
        return [dict(zip(names, session.run(None, each), strict=True)) for each in self.requests]

    def update_rows(self) -> None:
        """Give every other key of each table a new row, and wait until those are served."""
        for config in _native.read_config(str(self.bundle.folder / CONFIG)):
            keys = np.arange(0, _ROWS, 2)
            rows = self.constants[config.name][keys] = _normal(self.random, len(keys), _WIDTH)
            table = LiveTable(config)
            table.wait_until_served(table.update(Delta.of(keys, rows), "the self-test"))


def _normal(random: np.random.Generator, *shape: int) -> NDArray[np.float32]:
    return random.normal(0, 0.5, shape).astype(np.float32)


def _model(graph: str, constants: Arrays) -> onnx.ModelProto:
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> sample {graph}')
    used = {name for node in model.graph.node for name in node.input}
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(array, name)
        for name, array in constants.items()
        if name in used
    )
    return model


def _sample(folder: Path, name: str, graph: str, precision: Precision, seed: int) -> Sample:
    random = np.random.default_rng(seed)
    triangle = np.flatnonzero(np.tri(_SLOTS + 1, k=-1))
    constants: dict[str, NDArray[Any]] = {
        "table0": _normal(random, _ROWS, _WIDTH),
        "table1": _normal(random, _ROWS, _WIDTH),
        "one": np.array([1]),
        "zero": np.array(0, np.float32),
        "triangle": triangle,
        "top": _normal(random, len(triangle) + _WIDTH, 1),
        "items": _normal(random, _WIDTH, _CANDIDATES),
    }
    model = _model(graph, constants)
    requests = []
    for rows in _BATCHES:
        drawn: Arrays = {
            "fields": random.integers(_ROWS, size=(rows, _SLOTS)),
            "dense": _normal(random, rows, _WIDTH),
            "history": random.integers(_ROWS, size=(rows, _SLOTS), dtype=np.int32),
            "user": random.integers(_ROWS, size=rows),
            "k": np.array([min(rows, 10)]),
        }
        requests.append({each.name: drawn[each.name] for each in model.graph.input})
    source = folder / f"{name}.onnx"
    onnx.save(model, source)
    with writing_bundle(folder / name) as draft:
        convert(source, draft, name=name, cache_fraction=_CACHE_FRACTION, max_batch=max(_BATCHES))
    return Sample(name, precision, Bundle.open(folder / name), graph, constants, requests, random)


def write_samples(folder: Path) -> list[Sample]:
    """Each has rows of its own, so an engine that read another's tables would be caught."""
    kinds: list[tuple[str, str, Precision]] = [
        ("ranker", _RANKER, "fp32"),
        ("ranker_fp16", _RANKER, "fp16"),
        ("ranker_bf16", _RANKER, "bf16"),
        ("top_k", _TOP_K, "fp32"),
        (DATA_DEPENDENT, _FILTER, "fp32"),
    ]
    return [_sample(folder, *kind, seed) for seed, kind in enumerate(kinds)]
