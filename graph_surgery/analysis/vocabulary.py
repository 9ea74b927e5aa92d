"""Recognises an integer vocabulary in front of a table, so that its ids can be the keys."""

import itertools
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs
from numpy.typing import NDArray

from hotrow.graph_surgery.ir.interpreter import Interpreter
from hotrow.graph_surgery.ir.nodes import add_node, producer, scalar_value, upstream

_ELEMENTWISE = ("Add", "Cast", "Identity", "Mul", "Not", "Sub", "Where")
_SELECTING = ("Flatten", "Gather", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")


@dataclass(frozen=True, eq=False)
class Vocabulary:
    keys: NDArray[np.int64]
    rows: NDArray[np.int64]
    fallback_row: int
    """The row of every id that is not among `keys`."""

    def same_as(self, other: "Vocabulary") -> bool:
        return (
            self.fallback_row == other.fallback_row
            and np.array_equal(self.keys, other.keys)
            and np.array_equal(self.rows, other.rows)
        )


@dataclass(frozen=True)
class EncodedIndices:
    """Indices that are computed by mapping `ids` through a vocabulary and rearranging them."""

    ids: gs.Tensor
    vocabulary: Vocabulary
    rearrangements: list[gs.Node]

    def add_keys(self, graph: gs.Graph, name: str) -> gs.Tensor:
        """Add nodes that rearrange the ids themselves, as the graph rearranged their indices."""
        keys = self.ids
        for step, node in enumerate(self.rearrangements):
            moved = gs.Variable(f"{name}/ids{step}", keys.dtype, node.outputs[0].shape)
            keys = add_node(graph, node.op, [keys, *node.inputs[1:]], moved, **node.attrs)
        return keys


def _special_ids(indices: gs.Tensor, encoder: gs.Node) -> list[int] | None:
    """Find the ids that the graph treats specially outside the vocabulary, such as a mask token.

    Returns None unless each index depends only on its own id, and all unknown ids get one index.
    """
    ids, special = encoder.inputs[0], []
    for node in upstream([indices], {ids.name, encoder.outputs[0].name}):
        variables = [t for t in node.inputs if isinstance(t, gs.Variable)]
        constants = [t for t in node.inputs if isinstance(t, gs.Constant)]
        reads_another_input = any(not t.inputs for t in variables if t is not ids)
        if reads_another_input or any(len(t.shape) for t in constants):
            return None
        if node.op == "Equal" and constants and variables[0] is ids:
            special.append(scalar_value(constants[0]))
        elif node.op not in _ELEMENTWISE or any(tensor is ids for tensor in variables):
            return None
    return special


def read_vocabulary(
    indices: gs.Tensor, rows: int, interpreter: Interpreter
) -> EncodedIndices | None:
    rearrangements: list[gs.Node] = []
    while (node := producer(indices, *_SELECTING)) and isinstance(node.inputs[0], gs.Variable):
        rearrangements.insert(0, node)
        indices = node.inputs[0]
    encoders = [node for node in upstream([indices]) if node.op == "LabelEncoder"]
    if len(encoders) != 1 or not {"keys_int64s", "values_int64s"} <= encoders[0].attrs.keys():
        return None
    (encoder,) = encoders
    if (special := _special_ids(indices, encoder)) is None:
        return None
    keys = np.array(encoder.attrs["keys_int64s"], np.int64)
    if len(np.unique(keys)) != len(keys) or len(keys) != len(encoder.attrs["values_int64s"]):
        return None
    others = np.setdiff1d(np.array(special, np.int64), keys)
    known = np.concatenate([keys, others])
    unknown = next(key for key in itertools.count(-(2**62)) if key not in known)
    defaults = [encoder.attrs.get("default_int64", -1)] * (len(others) + 1)

    ids, numbers = encoder.inputs[0], encoder.outputs[0]
    if ids.dtype is None or numbers.dtype is None:
        return None
    # Run the nodes after the encoder on every known id and one unknown id, to learn their rows.
    indices_of = interpreter.function([ids, numbers], [indices], check_ranks=False)
    found = indices_of(
        {
            ids.name: np.append(known, unknown),
            numbers.name: np.array([*encoder.attrs["values_int64s"], *defaults]),
        }
    )[indices.name]
    if not len(known) or not -rows <= found.min() <= found.max() < rows:
        return None
    found = found.astype(np.int64) % rows
    return EncodedIndices(ids, Vocabulary(known, found[:-1], int(found[-1])), rearrangements)
