"""`hotrow.update`: turns a training loop's tensors and models into a release."""

import inspect
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotrow.bundle.bundle import Bundle
from hotrow.bundle.delta import Delta
from hotrow.bundle.items import ITEM_TABLE, candidate_axes
from hotrow.bundle.signature import DYNAMIC, Arrays, TensorSpec
from hotrow.bundle.table_files import as_array
from hotrow.common.errors import HotrowError
from hotrow.features.readers.log import Log
from hotrow.graph_surgery.new_weights import (
    NewWeights,
    RowSample,
    sample_positions,
    table_of_parameter,
    weights_by_name,
)
from hotrow.pipelines import release, release_kafka
from hotrow.pipelines.convert import ConvertOptions
from hotrow.pipelines.convert_call import FilePath, exporter, is_instance, optional_path
from hotrow.pipelines.release import Changes, ReleaseOptions, table_named
from hotrow.pipelines.release_items import delta_of_arrays
from hotrow.pipelines.release_weights import check_takes_weights, weights_from_live_model
from hotrow.pipelines.samples import read_sample, sample_of_arrays
from hotrow.serving.runtimes.calibrating import MOST_ROWS
from hotrow.serving.verify.quality import Sample

_SOURCE = "hotrow.update"


@dataclass(frozen=True)
class UpdateReport:
    version: int | None
    """The model's version, which `rollback` takes and replies carry. A dry run has none."""
    lines: list[str]

    def __str__(self) -> str:
        return "\n".join(self.lines)


def _array(value: Any, name: str) -> NDArray[Any]:
    """A PyTorch tensor may be on a GPU, need a gradient, or have a type that NumPy lacks."""
    if not is_instance(value, "torch", "Tensor"):
        array = as_array(value, name)
        return array.astype(np.float32) if array.dtype.name == "bfloat16" else array
    if value.is_meta or value.is_sparse:
        raise HotrowError(
            f"{name}: found a meta or sparse tensor, expected one with all its values"
        )
    is_narrow = value.is_floating_point() and value.element_size() < 4
    try:
        return np.asarray((value.float() if is_narrow else value).numpy(force=True))
    except (RuntimeError, TypeError) as error:  # A sharded tensor has no values of its own.
        raise HotrowError(f"{name}: {error}") from None


def _arrays(values: Any, name: str) -> Arrays:
    if not isinstance(values, Mapping):
        raise HotrowError(f"{name}: found {type(values).__name__}, expected a path or a dict")
    return {key: _array(value, f"{name}: {key}") for key, value in values.items()}


def _delta(table: str, given: Any) -> Delta:
    name = f"delta: {table}"
    if not isinstance(given, tuple | list):
        rows = _array(given, name)
        given = np.arange(len(rows) if rows.ndim else 0), rows
    if len(given) not in (2, 3):
        raise HotrowError(f"{name}: expected (keys, rows), (keys, rows, deleted) or a whole table")
    try:
        return Delta.of(*(_array(part, name) for part in given))
    except HotrowError as error:
        raise HotrowError(f"{name}: {str(error).removeprefix(f'{name}: ')}") from None


def _add_deltas(changes: Changes, bundle: Bundle, delta: Any, table: str | None) -> None:
    if isinstance(delta, Mapping) and table is not None:
        raise HotrowError("delta names its tables, so leave out table=")
    for name, given in delta.items() if isinstance(delta, Mapping) else [(table, delta)]:
        known = name and (table_of_parameter(bundle, name) or table_named(bundle, name))
        if isinstance(given, str | os.PathLike):
            changes.add_folder(bundle, Path(given), known)
        else:
            known = table_named(bundle, known)
            changes.add_delta(known, _delta(known, given))


def _row_samples(bundle: Bundle, state: Mapping[str, Any]) -> dict[str, RowSample]:
    samples = {}
    for name, tensor in state.items():
        table = table_of_parameter(bundle, name)
        if table and not getattr(tensor, "is_meta", False):
            keys = sample_positions(len(tensor))
            rows = _array(tensor[keys], name).astype(np.float32)
            samples[table] = keys, rows.reshape(len(keys), int(np.prod(tensor.shape[1:])))
    return samples


def _weights_of_state(bundle: Bundle, state: Mapping[str, Any]) -> NewWeights:
    for prefix in ("module.", "_orig_mod.", "module."):  # Wrappers put these before every name.
        if all(name.startswith(prefix) for name in state):
            state = {name.removeprefix(prefix): value for name, value in state.items()}
    dense = {name: value for name, value in state.items() if not table_of_parameter(bundle, name)}
    new = weights_by_name(bundle, _arrays(dense, "weights"))
    return NewWeights(new.graph, new.changed, _row_samples(bundle, state))


def _source_inputs(bundle: Bundle) -> list[TensorSpec]:
    """The inputs as the source model takes them, before any were shared or looked up."""
    manifest = bundle.manifest
    specs = [
        spec.model_copy(update={"shape": [DYNAMIC, *spec.shape[1:]]})
        if spec.name in manifest.shared
        else spec
        for spec in manifest.inputs
    ]
    if items := manifest.items:
        key = next(spec for spec in specs if spec.name == items.key)
        leading = key.shape[: candidate_axes(key.shape)]
        specs += [c.model_copy(update={"shape": [*leading, *c.shape]}) for c in items.columns]
    return specs


def _made_up_call(bundle: Bundle, module: Any) -> Arrays:
    """Tracing needs only shapes, so zeros serve if each input is an argument of `forward`."""
    specs, parameters = _source_inputs(bundle), inspect.signature(module.forward).parameters
    if bundle.manifest.jagged or any(spec.name not in parameters for spec in specs):
        raise HotrowError(
            f"{type(module).__name__} needs example_inputs, the arguments of one call, as it did "
            "to be converted"
        )
    return {
        spec.name: np.zeros([4 if size == DYNAMIC else size for size in spec.shape], spec.dtype)
        for spec in specs
    }


def _weights_of_model(
    bundle: Bundle, model: Any, example_inputs: Any, checkpoint: Path | None
) -> NewWeights:
    samples = {}
    if is_instance(model, "torch.nn", "Module") and not is_instance(model, "keras", "Layer"):
        from hotrow.graph_surgery.importers.pytorch.module_copy import unwrapped

        model = unwrapped(model)
        samples = {} if checkpoint else _row_samples(bundle, dict(model.named_parameters()))
        if example_inputs is None:
            example_inputs = _made_up_call(bundle, model)
    free_axes = {
        spec.name: axes
        for spec in _source_inputs(bundle)
        if (axes := [at for at, size in enumerate(spec.shape) if at and size == DYNAMIC])
    }
    tables = [table.name for table in bundle.manifest.tables]
    export = exporter(
        model, example_inputs, ConvertOptions(checkpoint=checkpoint), free_axes, tables
    )
    new = weights_from_live_model(bundle, export)
    return NewWeights(new.graph, new.changed, {**new.row_samples, **samples})


def update(
    bundle: FilePath,
    *,
    delta: Any = None,
    weights: Any = None,
    items: FilePath | Mapping[str, Any] | None = None,
    table: str | None = None,
    example_inputs: Any = None,
    checkpoint: FilePath | None = None,
    hps_config: FilePath | None = None,
    data: FilePath | Mapping[str, Any] | None = None,
    max_change: float | None = None,
    max_mean_change: float | None = None,
    rollback: int | None = None,
    kafka: bool = False,
    engine: bool = True,
    dry_run: bool = False,
    force: bool = False,
    timeout: float = 30,
) -> UpdateReport:
    """Release rows, dense weights and items as one version, and wait until it is served.

    `delta` is a folder, or a dict by the name of a table or of its parameter, as "items.weight".
    A value is `(keys, rows)`, `(keys, rows, deleted)`, a folder, or the whole table as one matrix.
    `weights` is a PyTorch or Keras model, a state dict, or any path that `--weights` takes. Only
    its dense weights are read. `items` and `data` are files, or dicts with an array for each input.
    Any array may be a PyTorch tensor on any device.

    `example_inputs` are needed only if the bundle's inputs are not the arguments of `forward`. The
    other keywords are the options of `hotrow update`, and printing the result gives its report.
    """

    def sample(opened: Bundle) -> Sample:
        if isinstance(data, str | os.PathLike):
            return read_sample(Path(data), opened, MOST_ROWS)
        return sample_of_arrays(_arrays(data, "data"), opened, "data")

    def gather(opened: Bundle) -> Changes:
        changes = Changes()
        if delta is not None:
            _add_deltas(changes, opened, delta, table)
        if isinstance(items, str | os.PathLike):
            changes.add_items(opened, Log.open(items))
        elif items is not None:
            changes.add_delta(ITEM_TABLE, delta_of_arrays(opened, _arrays(items, "items")))
        if isinstance(weights, str | os.PathLike):
            changes.add_model(opened, Path(weights), *map(optional_path, (checkpoint, hps_config)))
        elif weights is not None:
            check_takes_weights(opened)
            if isinstance(weights, Mapping):
                changes.weights = _weights_of_state(opened, weights)
            else:
                saved = optional_path(checkpoint)
                changes.weights = _weights_of_model(opened, weights, example_inputs, saved)
        changes.sources = changes.sources or [_SOURCE]
        return changes

    has_changes = any(part is not None for part in (delta, weights, items))
    if has_changes == (rollback is not None):
        raise HotrowError("give any of delta, weights and items, or else rollback")
    if rollback is not None and (data is not None or table or dry_run):
        raise HotrowError("rollback takes no data, table or dry_run")
    lines: list[str] = []
    options = ReleaseOptions(
        None if data is None else sample,
        max_change,
        max_mean_change,
        engine,
        dry_run,
        force,
        timeout,
    )
    route = release_kafka if kafka else release
    if rollback is not None:
        return UpdateReport(route.roll_back(Path(bundle), rollback, options, lines.append), lines)
    return UpdateReport(route.release(Path(bundle), gather, options, lines.append), lines)
