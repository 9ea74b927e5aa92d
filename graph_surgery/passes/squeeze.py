"""Gives axes to Squeeze nodes that name none, so that a batch of one row keeps its row axis.

PyTorch's `x.squeeze()` removes every axis of size 1. Its author means the fixed ones, but a batch
of one row loses its first axis too, so such a model could not be split.
"""

import numpy as np
import onnx_graphsurgeon as gs

from hotrow.graph_surgery.analysis.axes.facts import Content
from hotrow.graph_surgery.analysis.axes.propagate import AxisAnalysis
from hotrow.graph_surgery.analysis.axes.sizes import ONE, ROWS
from hotrow.graph_surgery.analysis.batching import why_no_batch_axis, why_unbatched


def _name_axes(graph: gs.Graph, node: gs.Node) -> None:
    facts = AxisAnalysis(graph, [tensor.name for tensor in graph.inputs])[node.inputs[0]]
    if facts.content is not Content.PER_ROW:
        return
    if any(size.number is None and size != ROWS for size in facts.dims):
        return
    axes = [axis for axis, size in enumerate(facts.dims) if size == ONE]
    if not axes:
        node.op = "Identity"
    elif graph.opset >= 13:
        node.inputs.append(gs.Constant(f"{node.outputs[0].name}/axes", np.array(axes)))
    else:
        node.attrs["axes"] = axes


def keep_row_axis_in_squeezes(graph: gs.Graph) -> None:
    """The graph changes only if its rows are then proved independent."""
    squeezes = [n for n in graph.nodes if n.op == "Squeeze" and len(n.inputs) == 1 and not n.attrs]
    if not squeezes or why_no_batch_axis(graph):
        return
    for node in squeezes:
        _name_axes(graph, node)
    if why_unbatched(graph):
        for node in squeezes:
            node.op = "Squeeze"
            node.inputs = [node.inputs[0]]
            node.attrs.clear()
