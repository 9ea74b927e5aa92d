"""Expands the fused HPS_DOT_TRT node. docs/formats.md defines it."""

import numpy as np
import onnx_graphsurgeon as gs

from hotrow.graph_surgery.ir.nodes import INTERACTION, LOOKUP, PADDING_COLUMN, add_node


def expand_interactions(graph: gs.Graph) -> None:
    """Replace each fused node with HPS_TRT and standard operators, for runtimes on the CPU."""
    for node in [node for node in graph.nodes if node.op == INTERACTION]:
        (keys, dense), output, attributes = node.inputs, node.outputs[0], dict(node.attrs)
        columns, width = np.array(attributes.pop("columns")), attributes["emb_vec_size"]
        name = output.name
        rows = add_node(graph, LOOKUP, [keys], f"{name}/rows", **attributes)
        rows.dtype, rows.shape = np.dtype(np.float32), [*keys.shape, width]
        dense_vector = add_node(
            graph, "Reshape", [dense, np.array([-1, 1, width])], f"{name}/dense"
        )
        stack = add_node(graph, "Concat", [dense_vector, rows], f"{name}/stack", axis=1)
        transposed = add_node(graph, "Transpose", [stack], f"{name}/transposed", perm=[0, 2, 1])
        products = add_node(graph, "MatMul", [stack, transposed], f"{name}/products")
        parts = [add_node(graph, "Flatten", [products], f"{name}/flat", axis=1), dense]
        if PADDING_COLUMN in columns:
            # Index -1 then finds a zero in the last column.
            zeros = np.zeros((width, 1), np.float32)
            parts.append(add_node(graph, "MatMul", [dense, zeros], f"{name}/zero"))
        sources = add_node(graph, "Concat", parts, f"{name}/sources", axis=1)
        add_node(graph, "Gather", [sources, columns], output, axis=1)
    graph.cleanup().toposort()
