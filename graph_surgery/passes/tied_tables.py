"""Handles a table that is also a weight, as in a retrieval model that scores every item."""

import numpy as np
import onnx_graphsurgeon as gs

from hotrow.bundle.table_files import chunk_slices
from hotrow.common.errors import HotrowError
from hotrow.graph_surgery.ir.nodes import add_node, constants_of, replace_input
from hotrow.graph_surgery.passes.found_table import Use

_LARGEST_COPY_BYTES = 256 << 20


def _is_transpose_of(weights: gs.Constant, other: gs.Constant) -> bool:
    if len(weights.shape) != 2 or tuple(other.shape) != tuple(weights.shape)[::-1]:
        return False
    return other is not weights and all(
        np.array_equal(weights.values[part], other.values[:, part].T)
        for part in chunk_slices(*weights.shape)
    )


def _unfold_transposes(graph: gs.Graph, weights: gs.Constant) -> None:
    """Undo the exporter's constant folding, so that the copy is seen as a use of the table."""
    for constant in constants_of(graph):
        if constant.dtype == weights.dtype and _is_transpose_of(weights, constant):
            transposed = gs.Variable(f"{constant.name}/unfolded", weights.dtype, constant.shape)
            add_node(graph, "Transpose", [weights], transposed, perm=[1, 0])
            for node in list(constant.outputs):
                replace_input(node, constant, transposed)


def handle_other_uses(
    graph: gs.Graph, weights: gs.Constant, uses: list[Use], *, is_stub: bool, allow_copy: bool
) -> list[str]:
    """Leave a copy for the table's other users, or else look up all of its rows for them.

    Such a lookup is added to `uses`. Returns notes for the user.
    """
    keeps_copy = allow_copy and weights.values.nbytes <= _LARGEST_COPY_BYTES
    if not keeps_copy and not is_stub:
        _unfold_transposes(graph, weights)
    others = [node for node in weights.outputs if all(node is not use.gather for use in uses)]
    if not others:
        return []
    users = " and ".join(sorted({node.op for node in others}))
    if is_stub:
        raise HotrowError(f"table {weights.name} cannot be attached, because {users} also uses it")
    if keeps_copy:
        return [f"a copy stays in the graph as a weight of {users}"]
    whole = gs.Variable(f"{weights.name}/whole", weights.dtype, list(weights.shape))
    add_node(graph, "Gather", [weights, np.arange(weights.shape[0])], whole)
    for node in others:
        replace_input(node, weights, whole)
    gather = whole.inputs[0]
    uses.append(Use(graph, gather, gather.inputs[1]))
    return [f"it is a weight of {users} too, so every request reads all of it"]
