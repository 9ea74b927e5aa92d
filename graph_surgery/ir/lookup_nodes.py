"""Reads and writes HPS_TRT nodes. docs/formats.md defines the operator's two versions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, get_args

import numpy as np
import onnx_graphsurgeon as gs

from hotrow.bundle.file_names import CONFIG
from hotrow.graph_surgery.ir.nodes import (
    DOMAIN,
    FLOAT32,
    INT64,
    LOOKUP,
    add_cast,
    add_node,
    scalar_value,
    upstream,
)

Combiner = Literal["none", "sum", "mean"]
_COMBINERS = get_args(Combiner)
# TensorRT's ONNX parser narrows an attribute to int32.
_LARGEST_ATTRIBUTE = 2**31 - 1


@dataclass(frozen=True, eq=False)
class Lookup:
    model: str
    table_id: int
    width: int
    keys: gs.Tensor
    rows: gs.Variable
    negative_offset: int = 0
    """This is added to a negative key, because Gather counts negative indices from the end."""
    combiner: Combiner = "none"
    offsets: gs.Tensor | None = None
    """Where each bag starts in the keys, and then their end. Without it, the last axis is a bag."""
    weights: gs.Tensor | None = None

    @property
    def inputs(self) -> list[gs.Tensor]:
        return [tensor for tensor in (self.keys, self.offsets, self.weights) if tensor is not None]


def lookups_of(node: gs.Node) -> list[Lookup]:
    attributes, model = node.attrs, node.attrs["model_name"]
    if "combiner" not in attributes:
        table = attributes["table_id"], attributes["emb_vec_size"]
        return [Lookup(model, *table, node.inputs[0], node.outputs[0])]
    inputs = iter(node.inputs)
    return [
        Lookup(
            model,
            attributes["table_id"][i],
            attributes["emb_vec_size"][i],
            next(inputs),
            rows,
            attributes["negative_offset"][i],
            _COMBINERS[attributes["combiner"][i]],
            next(inputs) if attributes["has_offsets"][i] else None,
            next(inputs) if attributes["has_weights"][i] else None,
        )
        for i, rows in enumerate(node.outputs)
    ]


def hps_attributes(lookup: Lookup) -> dict[str, str | int]:
    return {
        "ps_config_file": CONFIG,
        "model_name": lookup.model,
        "table_id": lookup.table_id,
        "emb_vec_size": lookup.width,
    }


def without_offset(graph: gs.Graph, lookup: Lookup) -> Lookup:
    """Move the lookup's handling of negative keys into standard operators in front of it."""
    if lookup.negative_offset == 0:
        return lookup
    name, offset = lookup.rows.name, np.array(lookup.negative_offset)
    index = add_cast(graph, lookup.keys, INT64, f"{name}/index")
    keys = gs.Variable(f"{name}/key", INT64, lookup.keys.shape)
    if graph.opset >= 9:
        negative = add_node(graph, "Less", [index, np.array(0)], f"{name}/negative")
        wrapped = add_node(graph, "Add", [index, offset], f"{name}/wrapped")
        add_node(graph, "Where", [negative, wrapped, index], keys)
    else:  # These opsets have no Where, and their Less takes only floats.
        real = add_cast(graph, index, FLOAT32, f"{name}/real")
        negative = add_node(graph, "Less", [real, np.zeros((), FLOAT32)], f"{name}/negative")
        flag = add_cast(graph, negative, INT64, f"{name}/flag")
        shift = add_node(graph, "Mul", [flag, offset], f"{name}/shift")
        add_node(graph, "Add", [index, shift], keys)
    return replace(lookup, keys=keys, negative_offset=0)


def wrapping_offset(keys: gs.Tensor) -> int:
    """The offset that `without_offset` has put in front of these keys, or 0."""
    # Sharing may have put other nodes in between, but it keeps the constant and its name.
    read = [tensor for node in upstream([keys])[::-1] for tensor in node.inputs]
    offsets = (scalar_value(t) for t in read if t.name.endswith(("/wrapped/1", "/shift/1")))
    return int(next(offsets, None) or 0)


def add_lookups(graph: gs.Graph, lookups: Sequence[Lookup]) -> None:
    """Add one node that produces all the lookups' rows. It is HPS's version 1 if that suffices."""
    lookups = [
        without_offset(graph, each) if each.negative_offset > _LARGEST_ATTRIBUTE else each
        for each in lookups
    ]
    first = lookups[0]
    for each in lookups:
        each.rows.inputs.clear()
        if each.rows.dtype is None:
            each.rows.dtype = FLOAT32
    attributes: dict[str, object] = {**hps_attributes(first)}
    if len(lookups) > 1 or first.combiner != "none" or first.negative_offset:
        attributes |= {
            "plugin_version": "2",
            "table_id": [each.table_id for each in lookups],
            "emb_vec_size": [each.width for each in lookups],
            "negative_offset": [each.negative_offset for each in lookups],
            "combiner": [_COMBINERS.index(each.combiner) for each in lookups],
            "has_offsets": [int(each.offsets is not None) for each in lookups],
            "has_weights": [int(each.weights is not None) for each in lookups],
        }
    inputs = [tensor for each in lookups for tensor in each.inputs]
    outputs = [each.rows for each in lookups]
    name = f"{first.rows.name}/{LOOKUP}"
    graph.nodes.append(gs.Node(LOOKUP, name, attributes, inputs, outputs, DOMAIN))
