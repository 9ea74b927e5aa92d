"""The references that a bundle is compared with: its source model, or a running server."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx

from hotrow.bundle.bundle import Bundle
from hotrow.bundle.request_forms import resize_rows
from hotrow.bundle.signature import Arrays
from hotrow.client import Client
from hotrow.common.errors import HotrowError
from hotrow.graph_surgery.analysis.batching import with_batching_verdict
from hotrow.graph_surgery.analysis.sample_inputs import Run
from hotrow.graph_surgery.importers.live import inputs_with_rows
from hotrow.graph_surgery.importers.source import (
    as_onnx,
    check_not_only_weights,
    is_torch_program,
    torch_program,
)
from hotrow.graph_surgery.importers.tensorflow_source import TensorFlowModel, is_tensorflow_model
from hotrow.graph_surgery.ir.interpreter import Session
from hotrow.graph_surgery.ir.nodes import LOOKUP
from hotrow.graph_surgery.ir.protos import graphs_in, read_model
from hotrow.serving.verify.comparison import Scorer
from hotrow.serving.verify.source_inputs import on_bundle_requests, source_input_names

_InputTypes = Mapping[str, str | None]
"""The source's inputs in order, each with its NumPy type if that is known."""


def _run_at_least_two_rows(run: Run, inputs: Arrays) -> Arrays:
    """Score a single row as two, since a source that calls `squeeze()` loses its row axis."""
    if inputs_with_rows(inputs)[1] != 1:
        return run(inputs)
    return {name: array[:1] for name, array in run(resize_rows(inputs, 2)).items()}


def _pair_names(theirs: Sequence[str], ours: Sequence[str]) -> dict[str, str]:
    """Map the source's names to the bundle's. Those that surgery by hand renamed go by order."""
    renamed = zip(
        (name for name in theirs if name not in ours),
        (name for name in ours if name not in theirs),
        strict=False,
    )
    return {name: name for name in theirs} | dict(renamed)


def _under_bundle_names(
    bundle: Bundle, path: Path, types: _InputTypes, run: Run, outputs: Sequence[str]
) -> Run:
    ours = source_input_names(bundle)
    if len(types) != len(ours):
        raise HotrowError(f"{path}: found inputs {list(types)}, expected {ours}")
    # Surgery may also reorder the inputs, and narrow the ids' type, but ids remain integers.
    floats = {spec.name for spec in bundle.manifest.inputs if spec.numpy_dtype.kind == "f"}
    if all(types.values()):
        ours = sorted(ours, key=floats.__contains__)
        types = dict(sorted(types.items(), key=lambda item: np.dtype(item[1]).kind == "f"))
    names = _pair_names(list(types), ours)

    def run_renamed(inputs: Arrays) -> Arrays:
        results = run({name: np.asarray(inputs[names[name]], types[name]) for name in types})
        return {new: results[old] for old, new in _pair_names(list(results), outputs).items()}

    return run_renamed


def _batched_like(bundle: Bundle, path: Path, types: _InputTypes, run: Run) -> Run:
    """Wrap a source model so that it checks and splits its inputs as the bundle does."""
    manifest = with_batching_verdict(bundle).manifest
    run = _under_bundle_names(bundle, path, types, run, [spec.name for spec in manifest.outputs])
    if manifest.can_split:
        run = functools.partial(_run_at_least_two_rows, run)
    run = on_bundle_requests(bundle, run)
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
def source_model(path: Path, bundle: Bundle, checkpoint: Path | None = None) -> Iterator[Scorer]:
    """Load the model in its framework or in plain ONNX Runtime, with none of hotrow's rewrites."""
    check_not_only_weights(path)
    if is_tensorflow_model(path):
        loaded = TensorFlowModel.load(path)
        yield Scorer(
            str(path), _batched_like(bundle, path, dict.fromkeys(loaded.inputs), loaded.run)
        )
        return
    if is_torch_program(path):
        with torch_program(path, checkpoint) as program:
            types = dict.fromkeys(program.inputs)
            yield Scorer(str(path), _batched_like(bundle, path, types, program.run))
        return
    with as_onnx(path) as onnx_path:
        model = read_model(onnx_path)
        if any(node.op_type == LOOKUP for graph in graphs_in(model.graph) for node in graph.node):
            raise HotrowError(
                f"{path} has {LOOKUP} nodes, which only a server can run; compare with --url"
            )
        session = Session(model, onnx_path)
        declared = {value.name: value.type.tensor_type.elem_type for value in model.graph.input}
        types = {n: onnx.helper.tensor_dtype_to_np_dtype(declared[n]).name for n in session.inputs}
        trace = _under_bundle_names(
            bundle, path, types, functools.partial(_trace, model, onnx_path), ()
        )
        predict = _batched_like(bundle, path, types, session.run)
        yield Scorer(str(path), predict, on_bundle_requests(bundle, trace))


@contextmanager
def served_model(url: str, name: str) -> Iterator[Scorer]:
    with Client(url, name) as client:
        yield Scorer(f"{name} at {url}", client.predict)
