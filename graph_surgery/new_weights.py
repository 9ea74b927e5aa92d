"""Puts a retrained model's dense weights into a bundle's graph.

The model goes through the passes of `convert`, and the result must be the bundle's graph with other
weights. The bundle's own graph then gets those values, and keeps its names and the order of its
nodes, so that it needs no other compiled code.
"""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs
from numpy.typing import NDArray
from onnx import numpy_helper

from hotrow.bundle.bundle import Bundle
from hotrow.bundle.encoded_inputs import EncodedInput
from hotrow.bundle.file_names import FEATURES
from hotrow.bundle.items import ITEM_TABLE
from hotrow.bundle.table_files import LOG_FILE, map_table
from hotrow.common.errors import HotrowError
from hotrow.graph_surgery.analysis.batching import USER_VETO
from hotrow.graph_surgery.analysis.same_graph import (
    DifferentGraphError,
    is_weight,
    pair_weights,
    same_bits,
)
from hotrow.graph_surgery.importers.raw_inputs import RawInputs
from hotrow.graph_surgery.importers.source import SourceModel
from hotrow.graph_surgery.ir.interpreter import Interpreter
from hotrow.graph_surgery.ir.nodes import all_nodes, constants_of
from hotrow.graph_surgery.ir.protos import hoist_constants, import_graph, read_bundle_graph
from hotrow.graph_surgery.passes.found_table import FoundTable
from hotrow.graph_surgery.passes.lookups import swap_lookups
from hotrow.graph_surgery.passes.merged_weights import SEPARATED
from hotrow.graph_surgery.passes.optimise import Choices, optimise
from hotrow.graph_surgery.passes.plain_gathers import make_gathers_plain
from hotrow.graph_surgery.passes.served_tables import find_served_tables
from hotrow.graph_surgery.passes.tables import DEFAULT_MIN_ROWS, folder_name
from hotrow.graph_surgery.passes.vocabulary_search import search_vocabularies

RowSample = tuple[NDArray[np.int64], NDArray[np.float32]]
_SAMPLED_ROWS = 256


@dataclass(frozen=True)
class NewWeights:
    graph: bytes
    """The bundle's graph with the new values, serialised."""
    changed: int
    """How many of the dense parameters differ from the bundle's."""
    row_samples: Mapping[str, RowSample] = field(default_factory=dict)
    """Some keys and rows of each table that the model holds itself, by the table's name."""


def sample_positions(rows: int) -> NDArray[np.int64]:
    """A table of one row is a stub, and has no sample."""
    return np.linspace(0, rows - 1, min(rows, _SAMPLED_ROWS) if rows > 1 else 0).astype(np.int64)


def _with_values(
    bundle: Bundle,
    weights: Mapping[str, tuple[str, NDArray[Any]]],
    subject: object,
    row_samples: Mapping[str, RowSample],
) -> NewWeights:
    """`weights` has the user's name and the new values, by the name in the bundle's graph."""
    model, changed = read_bundle_graph(bundle), 0
    hoist_constants(model)
    for tensor in model.graph.initializer:
        if tensor.name not in weights:
            continue
        (name, new), old = weights[tensor.name], numpy_helper.to_array(tensor)
        if same_bits(old, new):
            continue
        # A graph may hold infinities on purpose, as in an attention mask, but cannot gain any.
        differs = (new != old) & ((new == new) | (old == old))
        if (bad := new[differs & ~np.isfinite(new)]).size:
            raise HotrowError(
                f"{subject}: weight {name} holds {bad[0]}, expected finite values. "
                "Nothing was changed"
            )
        changed += int(differs.sum())
        tensor.CopyFrom(numpy_helper.from_array(new, tensor.name))
    return NewWeights(model.SerializeToString(), changed, row_samples)


def _values_of(paired: Mapping[str, gs.Constant]) -> dict[str, tuple[str, NDArray[Any]]]:
    return {name: (new.name, np.asarray(new.values)) for name, new in paired.items()}


def _refusal(subject: object, bundle: Bundle, cause: object) -> HotrowError:
    return HotrowError(
        f"{subject} is not the graph of {bundle.folder}: {cause}. Nothing was changed. "
        "To serve a new graph, convert it with --tables-from and use `hotrow models load`"
    )


def _check_encoding(bundle: Bundle, encoded: list[EncodedInput]) -> None:
    found, expected = (
        {each.name: each.sources for each in inputs if each.sources}
        for inputs in (encoded, bundle.manifest.encoded_inputs)
    )
    for name in found.keys() | expected.keys():
        if found.get(name) != expected.get(name):
            raise DifferentGraphError(f"it hashes the input {name} in another way")


@dataclass(frozen=True)
class _Attempt:
    """A bundle does not record these options of `convert`, so each plausible choice is tried."""

    min_rows: int
    by_vocabulary: bool
    fuse: bool


def _attempts(bundle: Bundle, graph: gs.Graph) -> Iterator[_Attempt]:
    """Here `min_rows` only says which small tables have their transformations folded in."""
    fewest = min((t.rows for t in bundle.manifest.tables if t.name != ITEM_TABLE), default=2**63)
    thresholds = dict.fromkeys([min(fewest, DEFAULT_MIN_ROWS), 1, fewest])
    vocabularies = (True, False) if all_nodes(graph, "LabelEncoder") else (False,)
    return itertools.starmap(_Attempt, itertools.product(thresholds, vocabularies, (True, False)))


def _sample_rows(table: FoundTable) -> RowSample:
    positions = sample_positions(table.rows)
    keys = table.vocabulary.keys[positions] if table.vocabulary else positions
    return keys, table.source_rows(positions)


def _convert_like(
    bundle: Bundle, served: gs.Graph, source: SourceModel, path: Path, attempt: _Attempt
) -> tuple[dict[str, gs.Constant], dict[str, RowSample]]:
    manifest, graph, interpreter = bundle.manifest, source.graph, Interpreter(source.model, path)
    make_gathers_plain(graph, interpreter, attempt.min_rows)
    tables = find_served_tables(
        graph, source.hps, interpreter, served, manifest.tables, by_vocabulary=attempt.by_vocabulary
    )
    samples = {table.name: _sample_rows(table) for table in tables}
    for table_id, table in enumerate(tables):
        swap_lookups(table, manifest.model, table_id)
    graph.cleanup().toposort()
    search_vocabularies(graph, attempt.min_rows)

    needed = [spec.name for spec in manifest.inputs]
    needed += [column.name for column in manifest.items.columns] if manifest.items else []
    if lacking := set(needed) - {tensor.name for tensor in graph.inputs}:
        raise DifferentGraphError(f"it lacks the input {min(lacking)}")

    def keys_of(table_id: int) -> NDArray[np.int64]:
        return map_table(bundle.table_folder(table_id), manifest.tables[table_id].width)[0]

    independent_rows = None
    if manifest.rows_vouched_for or manifest.why_unbatched == USER_VETO:
        independent_rows = manifest.rows_vouched_for
    choices = Choices(attempt.fuse, independent_rows, manifest.shared, manifest.items)
    done = optimise(graph, interpreter, keys_of, choices, manifest.model, len(tables))
    paired = pair_weights(served, graph)
    _check_encoding(bundle, RawInputs.of(source.model, path, None).for_callers(done.signature)[1])
    return paired, samples


def weights_of_model(bundle: Bundle, path: Path, hps_config: Path | None = None) -> NewWeights:
    """`path` is an ONNX file. Its tables may be stubs."""
    served, source = import_graph(read_bundle_graph(bundle)), SourceModel.read(path, hps_config)
    errors: list[DifferentGraphError] = []
    for attempt in _attempts(bundle, source.graph):
        if errors:  # The passes have changed the graph.
            source = SourceModel.read(path, hps_config)
        try:
            paired, samples = _convert_like(bundle, served, source, path, attempt)
        except DifferentGraphError as error:
            errors.append(error)
        else:
            return _with_values(bundle, _values_of(paired), path, samples)
    raise _refusal(path, bundle, max(errors, key=lambda error: error.matched))


def _check_same_surroundings(bundle: Bundle, other: Bundle) -> None:
    """Weights are right only for the keys, numbers and rows that they were trained on."""
    old, new = bundle.manifest, other.manifest
    found, expected = (
        [f"{t.name} of width {t.width} and default {t.default_value:g}" for t in each.tables]
        for each in (new, old)
    )
    if found != expected:
        raise DifferentGraphError(f"its tables are {found}, where the bundle has {expected}")
    if new.checksums.get(FEATURES) != old.checksums.get(FEATURES):
        raise DifferentGraphError(
            f"its {FEATURES} encodes a log's rows differently; `hotrow train --from` keeps that"
        )
    if new.items != old.items:
        raise DifferentGraphError("its items have other columns")
    _check_encoding(bundle, new.encoded_inputs)


def weights_of_bundle(bundle: Bundle, other: Bundle) -> NewWeights:
    """Take the weights of another bundle, whose graph has been through the passes already."""
    try:
        _check_same_surroundings(bundle, other)
        paired = pair_weights(*(import_graph(read_bundle_graph(each)) for each in (bundle, other)))
    except DifferentGraphError as error:
        raise _refusal(other.folder, bundle, error) from None
    samples = {}
    for table_id, table in enumerate(other.manifest.tables):
        folder, positions = other.table_folder(table_id), sample_positions(table.rows)
        # Items are not trained, and the files of an updated table are not what it serves.
        if table.name != ITEM_TABLE and not (folder / LOG_FILE).exists():
            keys, rows = map_table(folder, table.width)
            samples[table.name] = np.array(keys[positions]), np.array(rows[positions])
    return _with_values(bundle, _values_of(paired), other.folder, samples)


def weights_by_name(bundle: Bundle, state: Mapping[str, NDArray[Any]]) -> NewWeights:
    """Take the weights from a state dict without its tables.

    This is safe only if the exporter has folded none of them into another constant. So each entry
    must be in the graph, and each of the graph's arrays of weights must be an entry.
    """
    remedy = "pass the model itself, which is then exported. Nothing was changed"
    graph = import_graph(read_bundle_graph(bundle))
    constants = {each.name: each for each in constants_of(graph)}
    held = {name: each for name, each in constants.items() if is_weight(each)}
    weights = {}
    for name, values in state.items():
        if name not in held and values.dtype.kind != "f":  # It is an index or a counter.
            if name in constants and not np.array_equal(values, constants[name].values):
                raise _refusal("weights", bundle, f"its {name} has other values")
            continue
        if name not in held:
            raise HotrowError(f"weights: the bundle's graph has no weight {name}; {remedy}")
        if values.shape != tuple(held[name].shape):
            raise HotrowError(
                f"weights: {name}: found shape {list(values.shape)}, expected "
                f"{list(held[name].shape)}. Nothing was changed"
            )
        with np.errstate(over="ignore"):
            weights[name] = name, values.astype(held[name].dtype)
    for name, constant in held.items():
        if name not in state and (np.size(constant.values) > 1 or SEPARATED in name):
            raise HotrowError(f"weights: found no {name}, which the bundle's graph has; {remedy}")
    return _with_values(bundle, weights, "weights", {})


def dense_weights(bundle: Bundle) -> dict[str, NDArray[Any]]:
    """The values of all the weights, by their names in the bundle's graph."""
    graph = import_graph(read_bundle_graph(bundle))
    return {each.name: np.asarray(each.values) for each in constants_of(graph) if is_weight(each)}


def weights_of_bytes(bundle: Bundle, given: Mapping[str, NDArray[np.uint8]]) -> NewWeights:
    """Take the bytes of what `dense_weights` gave for another copy of the bundle."""
    subject, held = "the release", dense_weights(bundle)
    if odd := given.keys() ^ held.keys():
        raise _refusal(subject, bundle, f"only one of them has the weight {min(odd)}")
    for name, old in held.items():
        if given[name].nbytes != old.nbytes:
            cause = f"its {name} has {given[name].nbytes} bytes, expected {old.nbytes}"
            raise _refusal(subject, bundle, cause)
    weights = {n: (n, given[n].view(old.dtype).reshape(old.shape)) for n, old in held.items()}
    return _with_values(bundle, weights, subject, {})


def table_of_parameter(bundle: Bundle, name: str) -> str | None:
    """The bundle's table that holds the rows of a framework's parameter, if one does."""
    table = folder_name(name, [])
    return table if any(each.name == table for each in bundle.manifest.tables) else None
