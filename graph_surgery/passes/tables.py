"""Finds a graph's embedding tables by their structure, and decides which of them move out."""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_graphsurgeon as gs

from hotrow.bundle.items import ITEM_TABLE
from hotrow.bundle.table_files import chunk_slices
from hotrow.common.errors import HotrowError
from hotrow.graph_surgery.analysis.key_paths import before_wrapping
from hotrow.graph_surgery.analysis.large_constants import large_constants
from hotrow.graph_surgery.analysis.vocabulary import Vocabulary, read_vocabulary
from hotrow.graph_surgery.importers.hps_graph import HpsImport
from hotrow.graph_surgery.importers.source import SourceModel
from hotrow.graph_surgery.ir.control_flow import CONTROL_FLOW
from hotrow.graph_surgery.ir.interpreter import Interpreter
from hotrow.graph_surgery.ir.nodes import all_nodes
from hotrow.graph_surgery.passes.embedding_bag import feeds_a_bag_loop
from hotrow.graph_surgery.passes.found_table import STORAGE_OF_TYPE, UNKNOWN_MARK, FoundTable, Use
from hotrow.graph_surgery.passes.plain_gathers import make_gathers_plain
from hotrow.graph_surgery.passes.reused_tables import ReusedTables
from hotrow.graph_surgery.passes.tied_tables import handle_other_uses
from hotrow.hps_config.config import MAX_WIDTH, Storage

DEFAULT_MIN_ROWS = 1000
_Candidates = Mapping[str, list[Use]]
"""The Gathers from each constant that may be a table, by the constant's name."""


def find_candidates(graph: gs.Graph, stubs: Collection[str]) -> _Candidates:
    """Find the float constants from which a Gather picks rows at run time.

    `stubs` count even if their keys are constant, because their rows are not in the graph.
    """
    # Runtimes can do a lookup inside If, Loop and Scan, but not in other operators' subgraphs.
    other_nodes = [node for _, node in all_nodes(graph) if node.op not in CONTROL_FLOW]
    unsupported = {id(body) for node in other_nodes for body in node.subgraphs(recursive=True)}
    uses: dict[str, list[Use]] = {}
    for scope, node in all_nodes(graph, "Gather"):
        weights = node.inputs[0]
        if (
            isinstance(weights, gs.Constant)
            and "float" in str(weights.dtype)
            and node.attrs.get("axis", 0) in (0, -len(weights.shape))
            and id(scope) not in unsupported
        ):
            indices = before_wrapping(node.inputs[1], weights.shape[0])
            uses.setdefault(weights.name, []).append(Use(scope, node, indices))
    return {
        name: found
        for name, found in uses.items()
        if name in stubs or any(isinstance(use.indices, gs.Variable) for use in found)
    }


def folder_name(tensor_name: str, taken: list[FoundTable]) -> str:
    stem = re.sub(r"[^a-zA-Z0-9_-]+", "_", tensor_name.removesuffix("/value")).strip("_")[-100:]
    name = stem or "table"
    while any(table.name == name for table in taken):
        name = f"{name}_{len(taken)}"
    return name


def table_name(tensor_name: str, hps: HpsImport | None, taken: list[FoundTable]) -> str:
    """The name that a constant's table gets in a bundle."""
    if hps and tensor_name in hps.table_ids:
        return hps.entry.table_name(hps.table_ids[tensor_name])
    return folder_name(tensor_name, taken)


def _resolve_name(wanted: str, candidates: _Candidates, source: Path) -> str:
    """Exporters mangle names, so any unique part of the tensor's or its Gather's name will do."""
    exact = [name for name in candidates if wanted in (name, folder_name(name, []))]
    matches = exact or [
        name
        for name, uses in candidates.items()
        if wanted in name or any(wanted in use.gather.name for use in uses)
    ]
    if len(matches) != 1:
        raise HotrowError(
            f"{source}: --table {wanted}: found {len(matches)} tables of that name, "
            f"expected one of {', '.join(matches or candidates) or 'none'}"
        )
    return matches[0]


def _resolve_attached(
    attached: Mapping[str, Path], candidates: _Candidates, source: Path
) -> dict[str, Path]:
    """Key the folders given with --table by the names of their stubs."""
    wanted_as: dict[str, str] = {}
    for wanted in attached:
        name = _resolve_name(wanted, candidates, source)
        if name in wanted_as:
            raise HotrowError(
                f"--table: {wanted_as[name]} and {wanted} both name {name}; "
                "a table can have only one folder"
            )
        wanted_as[name] = wanted
    return {name: Path(attached[wanted]) for name, wanted in wanted_as.items()}


def _resolve_reused(
    reused: ReusedTables, source: SourceModel, candidates: _Candidates, chosen: Mapping[str, Path]
) -> dict[str, str]:
    """Name the reused table of each stub. --table may give the folder of one that was renamed."""
    by_folder = {reused.bundle.table_folder(at).resolve(): name for name, at in reused.ids.items()}
    linked: dict[str, str] = {}
    for name in candidates:
        table: str | None = table_name(name, source.hps, [])
        if name in chosen:
            table = by_folder.get(chosen[name].resolve())
        if table and table in reused.ids and table != ITEM_TABLE:
            if table in linked.values():
                raise HotrowError(f"--tables-from: two of the model's tables would both be {table}")
            linked[name] = table
    return linked


def why_it_cannot_move(weights: gs.Constant) -> str | None:
    if str(weights.dtype) not in STORAGE_OF_TYPE:
        return f"it holds {weights.dtype}, and tables hold float32, float16 or bfloat16"
    width = math.prod(weights.shape[1:])
    if not 1 <= width <= MAX_WIDTH:
        return f"its width of {width} is not between 1 and {MAX_WIDTH}"
    return None


def _default_value(weights: gs.Constant, vocabulary: Vocabulary, opset: int) -> float | None:
    """Return the default that gives unknown ids their row, or None if no default can."""
    row = np.ravel(weights.values[vocabulary.fallback_row])
    if np.isfinite(row[0]) and (row == row[0]).all():
        return float(row[0])
    if opset < 11:  # The graph finds the marker with Equal, which takes floats from opset 11.
        return None
    for part in chunk_slices(weights.shape[0], row.size):
        if (weights.values[part] == UNKNOWN_MARK).any():
            return None
    return UNKNOWN_MARK


def split_by_vocabulary(
    weights: gs.Constant, uses: list[Use], interpreter: Interpreter
) -> list[FoundTable]:
    """Make one table for each vocabulary in front of the weights, and one for plain indices."""
    by_row_number = FoundTable("", weights, [])
    by_vocabulary: list[FoundTable] = []

    def table_for(vocabulary: Vocabulary, opset: int) -> FoundTable | None:
        for table in by_vocabulary:
            if table.vocabulary and table.vocabulary.same_as(vocabulary):
                return table
        default = _default_value(weights, vocabulary, opset)
        if default is None:
            return None
        notes = ["its vocabulary's ids are its keys"]
        by_vocabulary.append(FoundTable("", weights, [], default, vocabulary, notes=notes))
        return by_vocabulary[-1]

    for use in uses:
        encoded = read_vocabulary(use.indices, weights.shape[0], interpreter)
        table = table_for(encoded.vocabulary, use.scope.opset) if encoded else None
        if table:
            table.uses.append(replace(use, encoded=encoded))
        else:
            by_row_number.uses.append(use)
    return [table for table in (*by_vocabulary, by_row_number) if table.uses]


def choose_storages(tables: list[FoundTable], storages: Mapping[str, Storage]) -> None:
    """`storages` goes by any unique part of a table's name. The name "" stands for all others."""
    for table in tables:
        table.chosen_storage = None if table.is_linked else storages.get("")
    named_as: dict[str, str] = {}
    for wanted, storage in storages.items():
        if wanted == ITEM_TABLE and storage != "fp32":
            raise HotrowError(f"--storage {wanted}: the items' table must stay fp32, to be exact")
        if wanted in ("", ITEM_TABLE):
            continue
        matches = [table for table in tables if wanted == table.name] or [
            table for table in tables if wanted in table.name or wanted in table.weights.name
        ]
        if len(matches) != 1:
            raise HotrowError(
                f"--storage {wanted}: found {len(matches)} moved tables of that name, expected "
                f"one of {', '.join(table.name for table in matches or tables) or 'none'}"
            )
        if (other := named_as.setdefault(matches[0].name, wanted)) != wanted:
            raise HotrowError(f"--storage: {other} and {wanted} both name {matches[0].name}")
        if matches[0].is_linked:
            raise HotrowError(f"--storage {wanted}: a table from --tables-from keeps its storage")
        matches[0].chosen_storage = storage
    for table in tables:
        if table.storage != "fp32":
            table.notes.append(f"{'rounded to' if table.is_rounded else 'kept in'} {table.storage}")


def find_tables(
    source: SourceModel,
    interpreter: Interpreter,
    min_rows: int,
    attached: Mapping[str, Path],
    allow_copies: bool,
    exported: Mapping[str, Path],
    reused: ReusedTables | None = None,
) -> tuple[list[FoundTable], dict[str, str]]:
    """Return the tables to move out, and the reason why each of the others stays.

    `exported` has the folders that an exporter wrote for some stubs, by their exact names.
    A table that `attached` does not name comes from `reused`, if that has one of its name.
    """
    graph, hps = source.graph, source.hps
    folders = dict(exported)
    if hps:
        folders = {name: hps.entry.table_folder(i, hps.path) for name, i in hps.table_ids.items()}
    # A stub has few rows, and must be found even if it is computed, to be refused below.
    computed = make_gathers_plain(graph, interpreter, 1 if attached else min_rows)
    candidates = find_candidates(graph, folders)
    chosen = _resolve_attached(attached, candidates, interpreter.source)
    linked = _resolve_reused(reused, source, candidates, chosen) if reused else {}
    folders |= chosen
    weights_of = {name: uses[0].gather.inputs[0] for name, uses in candidates.items()}
    large = {name for name, weights in weights_of.items() if weights.shape[0] >= min_rows}
    found: list[FoundTable] = []
    left = {}
    for name, uses in candidates.items():
        weights, is_stub, notes = weights_of[name], name in folders or name in linked, []
        reason = why_it_cannot_move(weights)
        if name in computed and name not in linked:
            notes.append(computed[name])
            reason = reason or ("the graph computes its rows from others" if is_stub else None)
        if not reason and name not in large and not is_stub:
            if (large or folders) and any(feeds_a_bag_loop(graph, use.gather) for use in uses):
                notes.append("it is under --min-rows, but only a lookup can replace its loop")
            else:
                reason = f"it has {weights.shape[0]} rows, under --min-rows {min_rows}"
        if reason:
            if is_stub:
                raise HotrowError(f"table {name} cannot be attached: {reason}")
            left[name] = reason
            continue
        notes += handle_other_uses(graph, weights, uses, is_stub=is_stub, allow_copy=allow_copies)
        if reused and name in linked:
            parts = [FoundTable("", weights, uses)]
            if reused.reading(linked[name]).may_be_ids:
                parts = split_by_vocabulary(weights, uses, interpreter)
            found.append(reused.attach(parts, linked[name]))
            continue
        if is_stub:
            tables = [FoundTable("", weights, uses, folder=folders[name])]
            if folders[name] != exported.get(name):
                notes.append(f"from {folders[name]}")
        else:
            tables = split_by_vocabulary(weights, uses, interpreter)
        for table in tables:
            table.name = table_name(name, hps, found)
            if hps and name in hps.table_ids:
                table.default_value = hps.entry.default_value(hps.table_ids[name])
            table.notes += notes
            found.append(table)
    return found, left | large_constants(graph, candidates, min_rows)
