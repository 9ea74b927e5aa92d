"""Loads a newly converted bundle, and checks that it gives the scores of its source model."""

import contextlib
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hotrow.bundle.bundle import Bundle
from hotrow.bundle.items import ITEM_FOUND
from hotrow.bundle.signature import Arrays
from hotrow.bundle.table_files import file_format
from hotrow.common.errors import HotrowError
from hotrow.graph_surgery.analysis.sample_inputs import InputSampler, Run
from hotrow.graph_surgery.importers.live import Case, Exported, inputs_with_rows
from hotrow.graph_surgery.ir.interaction_nodes import expand_interactions
from hotrow.graph_surgery.ir.interpreter import Interpreter, Session
from hotrow.graph_surgery.ir.protos import import_graph, read_bundle_graph, read_model
from hotrow.serving.runtimes.encoding import after_encoding
from hotrow.serving.verify.comparison import Agreement, Excuse, scaled_differences, worst_element
from hotrow.serving.verify.mapped_tables import MappedTables, RowReader
from hotrow.serving.verify.narrowing import RoundingCost
from hotrow.serving.verify.near_ties import NearTies
from hotrow.serving.verify.references import source_model
from hotrow.serving.verify.rounding import own_precision
from hotrow.serving.verify.source_inputs import on_bundle_requests

_ROWS = 33
# Summing in another order changes the last bits, so the bounds are looser than those of `verify`.
_TOLERANCES = {"fp32": 1e-4, "fp16": 2e-2, "bf16": 8e-2}
_QUOTED_IDS = 3


@dataclass(frozen=True)
class SourceAgreement(Agreement):
    """`difference` is with the source's own rows, and `rounding` is what narrower ones add."""

    rounding: RoundingCost | None = None

    def __str__(self) -> str:
        if self.rounding is None:
            return super().__str__()
        return f"{super().__str__()}, before its rows are rounded\n{self.rounding}"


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
        if all(np.isnan(array).all() for name, array in outputs.items() if name != ITEM_FOUND):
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


def _check_export(live: Exported, run_exported: Run, tolerance: float, excuse: Excuse) -> float:
    """Compare a live model's own scores with those of the ONNX graph that it was exported to."""
    largest = 0.0
    for inputs, expected in live.cases:
        try:
            found = run_exported(inputs)
            # A model that calls squeeze() loses the axis of a single row, which its trace keeps.
            found |= {
                name: found[name].reshape(array.shape)
                for name, array in expected.items()
                if found[name].squeeze().shape == array.squeeze().shape
            }
            found = excuse(inputs, found, expected, tolerance)
            largest = max(largest, _largest_difference(found, expected, tolerance))
        except HotrowError as error:
            raise HotrowError(
                f"{live.subject}: its trace differs from it for a batch of "
                f"{inputs_with_rows(inputs)[1]}, so no bundle was written: {error}"
            ) from None
    return largest


def compare_with_source(
    bundle: Bundle,
    source: Path,
    sample: Arrays | None,
    unfused_graph: Path | None,
    *,
    checkpoint: Path | None = None,
    live: Exported | None = None,
    source_rows: Mapping[int, RowReader] | None = None,
) -> SourceAgreement:
    """Score `sample` or made-up inputs, and then the same with zero, negative and extreme ids.

    The reference is the source in its own framework. A source whose tables are stubs cannot run
    there, so `unfused_graph` takes its place. If `source` was exported from a `live` model, that
    model's example and its recorded scores are checked too. `source_rows` is as for `MappedTables`.
    """
    tables = MappedTables(bundle, source_rows)
    model = read_bundle_graph(bundle)
    graph = import_graph(model)
    expand_interactions(graph)
    tolerance = _TOLERANCES[own_precision(graph)]
    run_bundle = Interpreter(model, source, tables).function(graph.inputs, graph.outputs)
    run_bundle = after_encoding(bundle, run_bundle)
    sampler = InputSampler.for_bundle(bundle)
    excuse = NearTies(bundle, tables).excuse
    run_unfused, largest = None, 0.0
    if unfused_graph:
        unfused_model = read_model(unfused_graph)
        unfused = import_graph(unfused_model)
        interpreter = Interpreter(unfused_model, source, tables)
        run_unfused = interpreter.function(unfused.inputs, unfused.outputs)
    if live and live.cases:
        run_exported = run_unfused or Session(read_model(live.path), live.path).run
        largest = _check_export(live, run_exported, tolerance, excuse)
        del run_exported  # Its session holds memory.

    with contextlib.ExitStack() as stack:
        if run_unfused is None:
            reference = stack.enter_context(source_model(source, bundle, checkpoint)).predict
        else:
            reference = on_bundle_requests(bundle, after_encoding(bundle, run_unfused))
        sample = None if sample is None else bundle.manifest.conform(sample)
        cases: list[Case] = []
        # With --shared or --items, the example is no longer a request that the bundle takes.
        with contextlib.suppress(HotrowError):
            if live and live.example:
                example = bundle.manifest.conform(live.example)
                cases.append((example, reference(example)))
        with contextlib.suppress(*[HotrowError] if cases and sample is None else []):
            cases.insert(0, _first_request(sampler, reference, sample, source))
        first = cases[0][0]
        for number, (inputs, expected) in enumerate(
            (*cases, *sampler.with_edge_ids(reference, first))
        ):
            try:
                found = excuse(inputs, run_bundle(inputs), expected, tolerance)
                largest = max(largest, _largest_difference(found, expected, tolerance))
            except HotrowError as error:
                changes = _describe_changes(inputs, first) if number >= len(cases) else ""
                raise HotrowError(
                    f"{source}: the converted model differs from this one{changes}, "
                    f"so no bundle was written: {error}"
                ) from None
    if not source_rows:
        return SourceAgreement("bundle", str(source), largest)
    as_stored = Interpreter(model, source, MappedTables(bundle)).function(
        graph.inputs, graph.outputs
    )
    results = [(after_encoding(bundle, as_stored)(first), run_bundle(first))]
    records = bundle.manifest.tables
    storages = [file_format(bundle.table_folder(i), records[i].width).storage for i in source_rows]
    return SourceAgreement("bundle", str(source), largest, RoundingCost.between(storages, results))
