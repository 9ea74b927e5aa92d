"""Finds embedding lookups by their structure, and swaps them for HPS_TRT nodes."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs
from numpy.typing import NDArray

from hotrow.graph_surgery.nodes import LOOKUP, add_node, producer
from hotrow.hps_config.bundle import CONFIG
from hotrow.hps_config.table import MAX_WIDTH, chunk_slices


@dataclass(frozen=True)
class Vocabulary:
    """A map from keys to row numbers that stands in front of a table."""

    keys: NDArray[np.int64]
    rows: NDArray[np.int64]
    default_value: float


@dataclass(frozen=True)
class FoundTable:
    name: str
    weights: gs.Constant
    gathers: list[gs.Node]
    vocabulary: Vocabulary | None

    @property
    def rows(self) -> int:
        return len(self.vocabulary.keys) if self.vocabulary else int(self.weights.shape[0])

    @property
    def width(self) -> int:
        return int(self.weights.shape[1])

    @property
    def default_value(self) -> float:
        return self.vocabulary.default_value if self.vocabulary else 0.0

    def chunks(self) -> Iterator[tuple[NDArray[np.int64], NDArray[Any]]]:
        """Keys and their rows. Without a vocabulary, a row's key is its number."""
        for part in chunk_slices(self.rows, self.width):
            if self.vocabulary:
                yield self.vocabulary.keys[part], self.weights.values[self.vocabulary.rows[part]]
            else:
                yield np.arange(*part.indices(self.rows)), self.weights.values[part]


def _is_lookup(node: gs.Node, weights: gs.Tensor) -> bool:
    """Rows of a constant matrix, chosen at run time. Fixed indices only select from a weight."""
    return (
        node.op == "Gather"
        and node.inputs[0] is weights
        and node.attrs.get("axis", 0) in (0, -2)
        and not isinstance(node.inputs[1], gs.Constant)
    )


def _read_vocabulary(gathers: list[gs.Node], weights: gs.Constant) -> Vocabulary | None:
    encoder = producer(gathers[0].inputs[1], "LabelEncoder")
    if encoder is None or any(gather.inputs[1] is not encoder.outputs[0] for gather in gathers):
        return None
    if not {"keys_int64s", "values_int64s"} <= encoder.attrs.keys():
        return None
    keys = np.array(encoder.attrs["keys_int64s"], np.int64)
    rows = np.array([*encoder.attrs["values_int64s"], encoder.attrs.get("default_int64", -1)])
    if (
        len(np.unique(keys)) != len(rows) - 1
        or not -weights.shape[0] <= rows.min() <= rows.max() < weights.shape[0]
    ):
        return None
    # An absent key's row can only be one value, repeated.
    default_row = weights.values[rows[-1]]
    if not np.isfinite(default_row[0]) or (default_row != default_row[0]).any():
        return None
    return Vocabulary(keys, rows[:-1], float(default_row[0]))


def _why_it_stays(weights: gs.Constant, min_rows: int) -> str | None:
    if weights.shape[0] < min_rows:
        return f"it has {weights.shape[0]} rows, under --min-rows {min_rows}"
    if np.dtype(weights.dtype) != np.float32:
        return f"it holds {np.dtype(weights.dtype)}, not float32"
    if not 1 <= weights.shape[1] <= MAX_WIDTH:
        return f"its width of {weights.shape[1]} is not from 1 to {MAX_WIDTH}"
    if other := next((node for node in weights.outputs if not _is_lookup(node, weights)), None):
        return f"a {other.op} node uses it as a weight too"
    return None


def _folder_name(tensor_name: str, taken: set[str]) -> str:
    stem = re.sub(r"[^a-zA-Z0-9_-]+", "_", tensor_name.removesuffix("/value")).strip("_")[-100:]
    name = stem or "table"
    return f"{name}_{len(taken)}" if name in taken else name


def find_tables(graph: gs.Graph, min_rows: int) -> tuple[list[FoundTable], dict[str, str]]:
    """The tables to move out, and for each that stays, why."""
    found: list[FoundTable] = []
    left = {}
    for name, weights in graph.tensors().items():
        if not isinstance(weights, gs.Constant) or len(weights.shape) != 2:
            continue
        if not (gathers := [node for node in weights.outputs if _is_lookup(node, weights)]):
            continue
        if reason := _why_it_stays(weights, min_rows):
            left[name] = reason
            continue
        folder = _folder_name(name, {table.name for table in found})
        found.append(FoundTable(folder, weights, gathers, _read_vocabulary(gathers, weights)))
    return found, left


def _keys_before_vocabulary(indices: gs.Tensor) -> gs.Tensor:
    keys = indices.inputs[0].inputs[0]
    # The encoder needs int64, but the lookup takes int32 as it is.
    widening = producer(keys, "Cast")
    return widening.inputs[0] if widening and widening.inputs[0].dtype == np.int32 else keys


def _count_from_the_end(graph: gs.Graph, gather: gs.Node, rows: int) -> gs.Tensor:
    """To Gather, index -1 is the last row; to a table it is just another key."""
    name = gather.outputs[0].name
    wide = add_node(graph, "Cast", [gather.inputs[1]], f"{name}/index", to=np.int64)
    if graph.opset >= 9:
        negative = add_node(graph, "Less", [wide, np.array(0)], f"{name}/negative")
        wrapped = add_node(graph, "Add", [wide, np.array(rows)], f"{name}/wrapped")
        wide = add_node(graph, "Where", [negative, wrapped, wide], f"{name}/key")
    # Earlier opsets have no Where, and do not define negative indices either.
    wide.dtype, wide.shape = np.dtype(np.int64), gather.inputs[1].shape
    return wide


def swap_lookups(graph: gs.Graph, table: FoundTable, model: str, table_id: int) -> list[gs.Node]:
    """Replace the table's Gather nodes, and return the new ones."""
    nodes = []
    for gather in table.gathers:
        if table.vocabulary:
            keys = _keys_before_vocabulary(gather.inputs[1])
        else:
            keys = _count_from_the_end(graph, gather, table.rows)
        rows = add_node(
            graph,
            LOOKUP,
            [keys],
            gather.outputs[0],
            ps_config_file=CONFIG,
            model_name=model,
            table_id=table_id,
            emb_vec_size=table.width,
        )
        nodes.append(rows.inputs[0])
    return nodes
