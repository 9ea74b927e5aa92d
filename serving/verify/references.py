"""The references that a bundle is compared with: its source model, or a running server."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx

from hotrow.bundle.bundle import Bundle
from hotrow.bundle.signature import Arrays
from hotrow.client import Client
from hotrow.common.errors import HotrowError
from hotrow.graph_surgery.analysis.batching import with_batching_verdict
from hotrow.graph_surgery.analysis.sample_inputs import Run
from hotrow.graph_surgery.importers.source import as_onnx
from hotrow.graph_surgery.importers.tensorflow_source import TensorFlowModel, is_tensorflow_model
from hotrow.graph_surgery.ir.interpreter import Session
from hotrow.graph_surgery.ir.nodes import LOOKUP
from hotrow.graph_surgery.ir.protos import graphs_in, read_model
from hotrow.serving.verify.comparison import Scorer


def _run_at_least_two_rows(run: Run, inputs: Arrays) -> Arrays:
    """Score a single row as two, since a source that calls `squeeze()` loses its row axis."""
    if len(next(iter(inputs.values()))) != 1:
        return run(inputs)
    outputs = run({name: np.repeat(array, 2, axis=0) for name, array in inputs.items()})
    return {name: array[:1] for name, array in outputs.items()}


def _batched_like(bundle: Bundle, path: Path, input_names: list[str], run: Run) -> Run:
    """Wrap a source model so that it checks and splits its inputs as the bundle does."""
    manifest = with_batching_verdict(bundle).manifest
    expected = [spec.name for spec in manifest.inputs]
    if set(input_names) != set(expected):
        raise HotrowError(f"{path}: found inputs {input_names}, expected {expected}")
    if manifest.is_batched:
        run = functools.partial(_run_at_least_two_rows, run)
    max_batch = bundle.config.max_batch_size
    return functools.partial(manifest.run_in_batches, max_batch=max_batch, run=run)


def _trace(model: onnx.ModelProto, path: Path, inputs: Arrays) -> Arrays:
    """Run a copy of the model in which every tensor is an output."""
    declared = {value.name: value for value in model.graph.output}
    names = [name for node in model.graph.node for name in node.output if name]
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    del copy.graph.output[:]
    copy.graph.output.extend(declared.get(name, onnx.ValueInfoProto(name=name)) for name in names)
    return Session(copy, path).run(inputs)


@contextmanager
def source_model(path: Path, bundle: Bundle) -> Iterator[Scorer]:
    """Load the model in TensorFlow or in plain ONNX Runtime, with none of hotrow's rewrites."""
    if is_tensorflow_model(path):
        loaded = TensorFlowModel.load(path)
        yield Scorer(str(path), _batched_like(bundle, path, loaded.inputs, loaded.run))
        return
    with as_onnx(path) as onnx_path:
        model = read_model(onnx_path)
        if any(node.op_type == LOOKUP for graph in graphs_in(model.graph) for node in graph.node):
            raise HotrowError(
                f"{path} has {LOOKUP} nodes, which only a server can run; compare with --url"
            )
        session = Session(model, onnx_path)
        predict = _batched_like(bundle, path, session.inputs, session.run)
        yield Scorer(str(path), predict, functools.partial(_trace, model, onnx_path))


@contextmanager
def served_model(url: str, name: str) -> Iterator[Scorer]:
    with Client(url, name) as client:
        yield Scorer(f"{name} at {url}", client.predict)
