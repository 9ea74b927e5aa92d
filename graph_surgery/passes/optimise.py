"""The passes that follow once a graph's tables have become lookups, in their order."""

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_graphsurgeon as gs

from hotrow.bundle.items import Items
from hotrow.bundle.signature import Signature
from hotrow.graph_surgery.analysis.id_tracing import KeysOfTable
from hotrow.graph_surgery.analysis.signature import read_signature
from hotrow.graph_surgery.ir.interpreter import Interpreter
from hotrow.graph_surgery.ir.lookup_nodes import Lookup
from hotrow.graph_surgery.passes.catalogue import look_up_items
from hotrow.graph_surgery.passes.embedding_bag import pool_bag_loops
from hotrow.graph_surgery.passes.interaction import fuse_interactions
from hotrow.graph_surgery.passes.lookups import merge_lookups, simplify_lone_lookups
from hotrow.graph_surgery.passes.pooling import pool_lookups
from hotrow.graph_surgery.passes.sharing.share import share_inputs
from hotrow.graph_surgery.passes.squeeze import keep_row_axis_in_squeezes
from hotrow.graph_surgery.passes.unknown_ids import allow_unknown_ids


@dataclass(frozen=True)
class Choices:
    """The options of `convert` that shape the graph."""

    fuse: bool
    independent_rows: bool | None
    shared: Sequence[str]
    items: Items | None


@dataclass(frozen=True)
class Optimised:
    signature: Signature
    pooled: int
    fused: int
    merged: int
    sharing: str
    item_lookup: Lookup | None


def optimise(
    graph: gs.Graph,
    interpreter: Interpreter,
    keys_of: KeysOfTable,
    choices: Choices,
    model: str,
    item_table_id: int,
) -> Optimised:
    pooled, item_lookup = pool_bag_loops(graph, interpreter), None
    if choices.fuse:
        pooled += pool_lookups(graph)
    if choices.independent_rows is not False:
        keep_row_axis_in_squeezes(graph)
    if items := choices.items:
        allow_unknown_ids(graph, {items.key, *(column.name for column in items.columns)})
        item_lookup = look_up_items(graph, items, model, item_table_id)
    signature = read_signature(graph, interpreter, keys_of, choices.independent_rows)
    fused = fuse_interactions(graph) if choices.fuse else 0
    signature, sharing = share_inputs(graph, signature, choices.shared)
    merged = merge_lookups(graph) if choices.fuse else 0
    simplify_lone_lookups(graph)
    return Optimised(signature, pooled, fused, merged, sharing, item_lookup)
