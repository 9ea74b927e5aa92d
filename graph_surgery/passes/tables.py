"""Finds a graph's embedding tables by their structure, and decides which of them move out."""

import functools
import math
import re
import shutil
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs
from numpy.typing import NDArray

from hotrow.bundle.table_files import (
    HOT_KEYS_FILE,
    LOG_FILE,
    chunk_slices,
    count_rows,
    map_table,
    write_table_chunks,
)
from hotrow.common.errors import HotrowError
from hotrow.graph_surgery.analysis.keys import before_wrapping
from hotrow.graph_surgery.analysis.vocabulary import Encoded, Vocabulary, read_vocabulary
from hotrow.graph_surgery.importers.source import SourceModel
from hotrow.graph_surgery.ir.control_flow import CONTROL_FLOW
from hotrow.graph_surgery.ir.interpreter import Interpreter
from hotrow.graph_surgery.ir.nodes import add_node, all_nodes, replace_input
from hotrow.graph_surgery.passes.embedding_bag import feeds_a_bag_loop
from hotrow.hps_config.config import MAX_WIDTH, Storage
from hotrow.plugin.updates.stored_table import StoredTable

_STORAGES: dict[str, Storage] = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}
_LARGEST_COPY_BYTES = 256 << 20
# A default is one number. Where unknown ids have a learned row, this one marks them for the graph
# to fill in. Every precision holds it exactly.
UNKNOWN_MARK = -32768.0


@dataclass(frozen=True)
class Use:
    """One Gather from a table."""

    scope: gs.Graph
    gather: gs.Node
    indices: gs.Tensor
    encoded: Encoded | None = None


@dataclass
class FoundTable:
    name: str
    weights: gs.Constant
    uses: list[Use]
    default_value: float = 0.0
    vocabulary: Vocabulary | None = None
    folder: Path | None = None
    """Where the rows are, if `weights` is only a stub."""
    remarks: list[str] = field(default_factory=list)

    @property
    def width(self) -> int:
        return math.prod(self.weights.shape[1:])

    @functools.cached_property
    def _updated(self) -> StoredTable | None:
        """A folder with an update log holds other rows than its files."""
        if self.folder and (self.folder / LOG_FILE).exists():
            return StoredTable.open(self.folder, self.width)
        return None

    @property
    def rows(self) -> int:
        if self._updated:
            return len(self._updated.keys)
        if self.folder:
            return count_rows(self.folder, self.width)
        return len(self.vocabulary.keys) if self.vocabulary else int(self.weights.shape[0])

    @property
    def storage(self) -> Storage:
        """The narrowest that loses nothing."""
        return "fp32" if self.folder else _STORAGES[str(self.weights.dtype)]

    def write(self, folder: Path) -> None:
        write_table_chunks(folder, self.chunks())
        if self.folder and (self.folder / HOT_KEYS_FILE).is_file():
            shutil.copyfile(self.folder / HOT_KEYS_FILE, folder / HOT_KEYS_FILE)

    def chunks(self) -> Iterator[tuple[NDArray[np.int64], NDArray[Any]]]:
        """Keys and their rows. Unless something gives it another, a row's key is its number."""
        if self._updated:
            yield from self._updated.chunks()
            return
        stored = map_table(self.folder, self.width) if self.folder else None
        for part in chunk_slices(self.rows, self.width):
            if stored:
                yield stored[0][part], stored[1][part]
            elif self.vocabulary:
                yield self.vocabulary.keys[part], self.weights.values[self.vocabulary.rows[part]]
            else:
                yield np.arange(part.start, part.stop), self.weights.values[part]


def _candidates(graph: gs.Graph, stubs: Collection[str]) -> dict[str, list[Use]]:
    """The Gathers of rows from each float constant, where some rows are chosen at run time.

    `stubs` count even if their keys are constant, since their rows are not in the graph.
    """
    hosts = [node for _, node in all_nodes(graph) if node.op not in CONTROL_FLOW]
    out_of_reach = {id(body) for node in hosts for body in node.subgraphs(recursive=True)}
    uses: dict[str, list[Use]] = {}
    for scope, node in all_nodes(graph, "Gather"):
        weights = node.inputs[0]
        if (
            isinstance(weights, gs.Constant)
            and "float" in str(weights.dtype)
            and node.attrs.get("axis", 0) in (0, -len(weights.shape))
            and id(scope) not in out_of_reach
        ):
            indices = before_wrapping(node.inputs[1], weights.shape[0])
            uses.setdefault(weights.name, []).append(Use(scope, node, indices))
    return {
        name: found
        for name, found in uses.items()
        if name in stubs or any(isinstance(use.indices, gs.Variable) for use in found)
    }


def _folder_name(tensor_name: str, taken: list[FoundTable]) -> str:
    stem = re.sub(r"[^a-zA-Z0-9_-]+", "_", tensor_name.removesuffix("/value")).strip("_")[-100:]
    name = stem or "table"
    while any(table.name == name for table in taken):
        name = f"{name}_{len(taken)}"
    return name


def _resolve(wanted: str, candidates: Mapping[str, list[Use]], source: Path) -> str:
    """Exporters mangle names, so any part of the tensor's or its Gather's will do if unique."""
    exact = [name for name in candidates if wanted in (name, _folder_name(name, []))]
    matches = exact or [
        name
        for name, uses in candidates.items()
        if any(wanted in text for text in (name, *(use.gather.name for use in uses)))
    ]
    if len(matches) != 1:
        raise HotrowError(
            f"{source}: --table {wanted}: found {len(matches)} tables of that name, "
            f"expected one of {', '.join(matches or candidates) or 'none'}"
        )
    return matches[0]


def _why_it_cannot_move(weights: gs.Constant) -> str | None:
    if str(weights.dtype) not in _STORAGES:
        return f"it holds {weights.dtype}, which a table of float32 would round"
    if not 1 <= (width := math.prod(weights.shape[1:])) <= MAX_WIDTH:
        return f"its width of {width} is not from 1 to {MAX_WIDTH}"
    return None


def _default_for(weights: gs.Constant, vocabulary: Vocabulary, opset: int) -> float | None:
    """None if the table cannot give unknown ids their row."""
    row = np.ravel(weights.values[vocabulary.fallback_row])
    if np.isfinite(row[0]) and (row == row[0]).all():
        return float(row[0])
    parts = chunk_slices(weights.shape[0], row.size)
    is_free = not any((weights.values[part] == UNKNOWN_MARK).any() for part in parts)
    return UNKNOWN_MARK if is_free and opset >= 11 else None  # Equal takes floats from opset 11.


def _split_by_vocabulary(
    weights: gs.Constant, uses: list[Use], interpreter: Interpreter
) -> list[FoundTable]:
    """Each way of keying the same weights makes a table of its own."""
    numbered, keyed = FoundTable("", weights, []), list[FoundTable]()

    def table_for(vocabulary: Vocabulary, opset: int) -> FoundTable | None:
        for table in keyed:
            if table.vocabulary and table.vocabulary.same_as(vocabulary):
                return table
        if (default := _default_for(weights, vocabulary, opset)) is None:
            return None
        remarks = ["its vocabulary's ids are its keys"]
        keyed.append(FoundTable("", weights, [], default, vocabulary, remarks=remarks))
        return keyed[-1]

    for use in uses:
        encoded = read_vocabulary(use.indices, weights.shape[0], interpreter)
        if encoded and (table := table_for(encoded.vocabulary, use.scope.opset)):
            table.uses.append(replace(use, encoded=encoded))
        else:
            numbered.uses.append(use)
    return [table for table in (*keyed, numbered) if table.uses]


def _settle_other_uses(
    graph: gs.Graph, weights: gs.Constant, uses: list[Use], is_stub: bool
) -> list[str]:
    """Where the table is a weight too, keep a copy, or look all of it up if that is too large."""
    others = [node for node in weights.outputs if all(node is not use.gather for use in uses)]
    if not others:
        return []
    users = " and ".join(sorted({node.op for node in others}))
    if is_stub:
        raise HotrowError(f"table {weights.name}: found {users} using it, expected only lookups")
    if weights.values.nbytes <= _LARGEST_COPY_BYTES:
        return [f"a copy stays in the graph as a weight of {users}; updates do not reach the copy"]
    whole = gs.Variable(f"{weights.name}/whole", weights.dtype, list(weights.shape))
    add_node(graph, "Gather", [weights, np.arange(weights.shape[0])], whole)
    for node in others:
        replace_input(node, weights, whole)
    uses.append(Use(graph, whole.inputs[0], whole.inputs[0].inputs[1]))
    return [f"it is a weight of {users} too, so every request reads all of it"]


def find_tables(
    source: SourceModel, interpreter: Interpreter, min_rows: int, attached: Mapping[str, Path]
) -> tuple[list[FoundTable], dict[str, str]]:
    """The tables to move out, and for each that stays, why."""
    hps = source.hps
    folders = (
        {n: hps.entry.table_folder(i, hps.path) for n, i in hps.table_ids.items()} if hps else {}
    )
    candidates, asked_as = _candidates(source.graph, folders), dict[str, str]()
    for wanted, folder in attached.items():
        name = _resolve(wanted, candidates, interpreter.source)
        if (first := asked_as.setdefault(name, wanted)) != wanted:
            raise HotrowError(
                f"--table: found {first} and {wanted}, which both name {name}, expected one folder"
            )
        folders[name] = Path(folder)
    weights_of = {name: uses[0].gather.inputs[0] for name, uses in candidates.items()}
    large = {name for name, weights in weights_of.items() if weights.shape[0] >= min_rows}
    found: list[FoundTable] = []
    left = {}
    for name, uses in candidates.items():
        weights, remarks = weights_of[name], []
        reason = _why_it_cannot_move(weights)
        if not reason and name not in large and name not in folders:
            if (large or folders) and any(feeds_a_bag_loop(source.graph, u.gather) for u in uses):
                remarks.append("under --min-rows, but only a lookup can replace its loop")
            else:
                reason = f"it has {weights.shape[0]} rows, under --min-rows {min_rows}"
        if reason:
            if name in folders:
                raise HotrowError(f"table {name} cannot be attached: {reason}")
            left[name] = reason
            continue
        remarks += _settle_other_uses(source.graph, weights, uses, name in folders)
        if name in folders:
            tables = [FoundTable("", weights, uses, folder=folders[name])]
            remarks.append(f"from {folders[name]}")
        else:
            tables = _split_by_vocabulary(weights, uses, interpreter)
        for table in tables:
            table.name = _folder_name(name, found)
            if hps and name in hps.table_ids:
                table.name = hps.entry.table_name(hps.table_ids[name])
                table.default_value = hps.entry.default_value(hps.table_ids[name])
            table.remarks += remarks
            found.append(table)
    return found, left
