"""Loads a newly converted bundle, and checks that it gives the scores of its source model."""

import contextlib
import zipfile
from pathlib import Path

import numpy as np

from hotrow.bundle.bundle import Bundle
from hotrow.bundle.signature import Arrays
from hotrow.common.errors import HotrowError
from hotrow.graph_surgery.analysis.sample_inputs import InputSampler, Run
from hotrow.graph_surgery.ir.interaction_nodes import expand_interactions
from hotrow.graph_surgery.ir.interpreter import Interpreter
from hotrow.graph_surgery.ir.nodes import has_narrow_arithmetic
from hotrow.graph_surgery.ir.protos import import_graph, read_bundle_graph, read_model
from hotrow.serving.verify.comparison import Agreement, scaled_differences, worst_element
from hotrow.serving.verify.mapped_tables import MappedTables
from hotrow.serving.verify.references import source_model

_ROWS = 33
# Summing in another order changes the last bits, so the bounds are looser than those of `verify`.
_TOLERANCE, _NARROW_TOLERANCE = 1e-4, 2e-2
_QUOTED_IDS = 3


def read_sample(path: Path) -> Arrays:
    try:
        with np.lib.npyio.NpzFile(path.open("rb"), own_fid=True) as archive:
            return dict(archive)
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise HotrowError(f"--data: {path} is not an .npz file of arrays: {error}") from None


def _largest_difference(found: Arrays, expected: Arrays, tolerance: float) -> float:
    largest = 0.0
    for name, wanted in expected.items():
        if name not in found:
            raise HotrowError(f"the bundle has no output {name}")
        if found[name].shape != wanted.shape:
            raise HotrowError(
                f"{name}: found shape {list(found[name].shape)}, expected {list(wanted.shape)}"
            )
        # PyTorch's exporters give NaN for the mean of an empty bag, where PyTorch itself gives 0.
        differences = np.where(np.isnan(wanted), 0, scaled_differences(found[name], wanted))
        if (differences > tolerance).any():
            raise HotrowError(worst_element(name, found[name], wanted, differences))
        largest = max(largest, float(differences.max(initial=0)))
    return largest


def _first_request(
    sampler: InputSampler, reference: Run, sample: Arrays | None, source: Path
) -> tuple[Arrays, Arrays]:
    def run_to_numbers(inputs: Arrays) -> Arrays:
        outputs = reference(inputs)
        if all(np.isnan(array).all() for array in outputs.values()):
            raise HotrowError("it gave only NaN or empty outputs")
        return outputs

    try:
        if sample is not None:
            return sample, run_to_numbers(sample)
        return sampler.find_accepted(run_to_numbers, _ROWS)
    except HotrowError as error:
        inputs = "the inputs in --data" if sample else "any made-up input"
        remedy = "" if sample else "; give a real request with --data FILE.npz"
        raise HotrowError(
            f"{source}: the model does not run on {inputs}, so its bundle cannot be "
            f"checked{remedy}\n  {error}"
        ) from None


def _describe_changes(inputs: Arrays, original: Arrays) -> str:
    changed = [name for name in inputs if inputs[name] is not original[name] and inputs[name].size]
    ids = [f"{name} = {inputs[name].flat[0]}" for name in changed[:_QUOTED_IDS]]
    return f" for ids {', '.join(ids)}" if ids else ""


def compare_with_source(
    bundle: Bundle, source: Path, sample: Arrays | None, unfused_graph: Path | None
) -> Agreement:
    """Score `sample` or made-up inputs, and then the same with zero, negative and extreme ids.

    The reference is the source in its own framework. A source whose tables are stubs cannot run
    there, so `unfused_graph` takes its place.
    """
    tables = MappedTables(bundle)
    model = read_bundle_graph(bundle)
    graph = import_graph(model)
    expand_interactions(graph)
    tolerance = _NARROW_TOLERANCE if has_narrow_arithmetic(graph) else _TOLERANCE
    run_bundle = Interpreter(model, source, tables).function(graph.inputs, graph.outputs)
    sampler = InputSampler.for_bundle(bundle)

    with contextlib.ExitStack() as stack:
        if unfused_graph is None:
            reference = stack.enter_context(source_model(source, bundle)).predict
        else:
            unfused_model = read_model(unfused_graph)
            unfused = import_graph(unfused_model)
            interpreter = Interpreter(unfused_model, source, tables)
            reference = interpreter.function(unfused.inputs, unfused.outputs)
        sample = None if sample is None else bundle.manifest.conform(sample)
        first = _first_request(sampler, reference, sample, source)
        largest = 0.0
        for inputs, expected in (first, *sampler.with_edge_ids(reference, first[0])):
            try:
                found = run_bundle(inputs)
                largest = max(largest, _largest_difference(found, expected, tolerance))
            except HotrowError as error:
                raise HotrowError(
                    f"{source}: the converted model differs from this one"
                    f"{_describe_changes(inputs, first[0])}, so no bundle was written: {error}"
                ) from None
    return Agreement("bundle", str(source), largest)
