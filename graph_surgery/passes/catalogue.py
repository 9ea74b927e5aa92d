"""Replaces the inputs that are a catalogue's columns with a lookup by the item's id."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self, get_args

import numpy as np
import onnx_graphsurgeon as gs
from numpy.typing import NDArray

from hotrow.bundle.items import ITEM_FOUND, LIMB_BASE, Block, Items, candidate_axes
from hotrow.bundle.signature import DYNAMIC, DataType, TensorSpec
from hotrow.common.errors import HotrowError
from hotrow.features.encoding.catalogue import read_item_ids
from hotrow.features.readers.tensor_columns import TensorColumns
from hotrow.graph_surgery.ir.item_nodes import ITEM_ROWS
from hotrow.graph_surgery.ir.lookup_nodes import Lookup, add_lookups
from hotrow.graph_surgery.ir.nodes import FLOAT32, INT64, add_cast, add_node
from hotrow.hps_config.config import MAX_WIDTH

_BOOL = np.dtype(np.bool_)


def _spec_of(tensor: gs.Tensor) -> TensorSpec:
    if not tensor.shape or str(tensor.dtype) not in get_args(DataType):
        raise HotrowError(
            f"--items: input {tensor.name} has type {tensor.dtype} and shape {tensor.shape}, "
            "expected numbers with an axis for the candidates"
        )
    shape = [size if isinstance(size, int) and size > 0 else DYNAMIC for size in tensor.shape]
    return TensorSpec.model_validate(
        {"name": tensor.name, "dtype": str(tensor.dtype), "shape": shape}
    )


def _column_of(tensor: gs.Tensor, key: TensorSpec, file: TensorColumns) -> TensorSpec:
    spec, axes = _spec_of(tensor), candidate_axes(key.shape)
    if spec.shape[:axes] != key.shape[:axes]:
        raise HotrowError(
            f"{file.path}: column {spec.name}: its input has shape {spec.shape}, which does not "
            f"have one entry for each id in {key.name}, of shape {key.shape}"
        )
    return file.with_sizes(spec.model_copy(update={"shape": spec.shape[axes:]}))


@dataclass(frozen=True)
class Catalogue:
    file: TensorColumns
    items: Items
    ids: NDArray[np.int64]

    @classmethod
    def open(
        cls, graph: gs.Graph, path: Path | None, key: str | None, shared: Collection[str]
    ) -> Self | None:
        """Match the file's columns with the graph's inputs. This reads only the ids in full."""
        if path is None and key is None:
            return None
        if path is None or key is None:
            raise HotrowError("--items and --item-key go together; give both or neither")
        inputs = {tensor.name: tensor for tensor in graph.inputs}
        if key not in inputs:
            raise HotrowError(
                f"--item-key: the model has no input {key}; its inputs are {', '.join(inputs)}"
            )
        if ITEM_FOUND in graph.tensors():
            raise HotrowError(f"--items adds the output {ITEM_FOUND}, but the model has that name")
        file, key_spec = TensorColumns(path), _spec_of(inputs[key])
        ids = read_item_ids(file, key_spec)
        names = [name for name in inputs if name in file.names]
        if both := [name for name in names if name in shared]:
            raise HotrowError(
                f"{path}: column {both[0]} belongs to each item, so it cannot be in --shared too"
            )
        if names == [key]:
            raise HotrowError(
                f"{path}: no column but {key} is named like an input; the columns are "
                f"{', '.join(file.names[:50])}, and the inputs are {', '.join(inputs)}"
            )
        columns = [_column_of(inputs[name], key_spec, file) for name in names if name != key]
        items = Items(key=key, columns=columns)
        if items.width > MAX_WIDTH:
            raise HotrowError(
                f"{path}: an item's features take {items.width:,} numbers, expected at most "
                f"{MAX_WIDTH:,}; an int32 takes 2, and an int64 or a float64 takes 3"
            )
        return cls(file, items, ids)

    def chunks(self) -> Iterator[tuple[NDArray[np.int64], NDArray[np.float32]]]:
        """Yield the keys and rows of the table."""
        first = 0
        for columns in self.file.read(self.items.columns):
            rows = self.items.encode(columns)
            yield self.ids[first : first + len(rows)], rows
            first += len(rows)

    def describe(self) -> str:
        names = [column.name for column in self.items.columns]
        lines = [f"the server looks up {', '.join(names)} by {self.items.key}"]
        if unused := [name for name in self.file.names if name not in (*names, self.items.key)]:
            lines.append(f"  these columns are not inputs, and are left out: {', '.join(unused)}")
        return "\n".join(lines)


class _Decoder:
    """Adds the nodes that do what `Items.decode` does, for tensors with these leading axes."""

    def __init__(self, graph: gs.Graph, leading: list[int | str | None]) -> None:
        self._graph, self._leading = graph, leading

    def cut(self, tensor: gs.Tensor, place: slice, name: str) -> gs.Tensor:
        size, axis = place.stop - place.start, len(self._leading)
        if size == tensor.shape[-1]:
            return tensor
        part = gs.Variable(name, tensor.dtype, [*self._leading, size])
        settings = {"starts": [place.start], "ends": [place.stop], "axes": [axis]}
        if self._graph.opset < 10:
            return add_node(self._graph, "Slice", [tensor], part, **settings)
        return add_node(self._graph, "Slice", [tensor, *map(np.array, settings.values())], part)

    def reshape(self, tensor: gs.Tensor, sizes: list[int], output: gs.Variable) -> gs.Variable:
        output.dtype, output.shape = tensor.dtype, [*self._leading, *sizes]
        target = np.array([0] * len(self._leading) + sizes)  # A 0 keeps the size of its axis.
        return add_node(self._graph, "Reshape", [tensor, target], output)

    def _compute(self, op: str, left: gs.Tensor, right: object, name: str) -> gs.Variable:
        return add_node(self._graph, op, [left, right], gs.Variable(name, left.dtype, left.shape))

    def values(self, rows: gs.Tensor, block: Block) -> gs.Tensor:
        """Join the limbs. The constants stay small, since TensorRT's parser may narrow them."""
        stem, limbs = f"{rows.name}/{block.dtype}", []
        for number, place in enumerate(block.limbs):
            limb = self.cut(rows, place, f"{stem}/limb{number}")
            limbs.append(add_cast(self._graph, limb, block.dtype, f"{stem}/cast{number}"))
        values = limbs[0]
        for number, limb in enumerate(limbs[1:]):
            if block.dtype.kind != "f":
                base = np.array(LIMB_BASE, block.dtype)
                values = self._compute("Mul", values, base, f"{stem}/shifted{number}")
            values = self._compute("Add", values, limb, f"{stem}/joined{number}")
        return values


def look_up_items(graph: gs.Graph, items: Items, model: str, table_id: int) -> Lookup:
    """Compute the catalogue's inputs from its table, and add the output that marks known items."""
    inputs = {tensor.name: tensor for tensor in graph.inputs}
    keys = inputs[items.key]
    leading = list(keys.shape[: candidate_axes(_spec_of(keys).shape)])
    decoder = _Decoder(graph, leading)
    if keys.dtype != np.int32:
        keys = add_cast(graph, keys, INT64, f"{ITEM_ROWS}/int64")
    if len(keys.shape) > len(leading):
        keys = decoder.reshape(keys, [], gs.Variable(f"{ITEM_ROWS}/ids"))
    rows = gs.Variable(ITEM_ROWS, FLOAT32, [*leading, items.width])
    lookup = Lookup(model, table_id, items.width, keys, rows)
    add_lookups(graph, [lookup])

    for block in items.blocks:
        values = decoder.values(rows, block)
        for column, place in block.places():
            flat = decoder.cut(values, place, f"{ITEM_ROWS}/column/{column.name}")
            decoder.reshape(flat, column.shape, inputs.pop(column.name))
    marks = decoder.cut(rows, slice(items.width - 1, items.width), f"{ITEM_ROWS}/marks")
    marks = decoder.reshape(marks, [], gs.Variable(f"{ITEM_ROWS}/found"))
    graph.inputs = list(inputs.values())
    graph.outputs.append(add_cast(graph, marks, _BOOL, ITEM_FOUND))
    graph.cleanup().toposort()
    return lookup
