"""Recognises the nodes that `convert --items` adds to a graph, by the names of their outputs."""

import onnx_graphsurgeon as gs

from hotrow.bundle.items import ITEM_TABLE
from hotrow.graph_surgery.ir.nodes import LOOKUP

ITEM_ROWS = f"{ITEM_TABLE}/rows"
"""The rows of the items' table. They hold parts of integers, so they must stay in FP32."""
BELOW_END = f"/{ITEM_TABLE}/below_end"
"""This ends the name of each comparison of an index with the number of rows in a constant."""


def is_item_lookup(node: gs.Node) -> bool:
    return node.op == LOOKUP and any(tensor.name == ITEM_ROWS for tensor in node.outputs)
