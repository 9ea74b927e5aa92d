"""Chooses the item ids for made-up requests to a bundle that has a catalogue."""

import numpy as np
import onnx_graphsurgeon as gs

from hotrow.bundle.bundle import Bundle
from hotrow.bundle.file_names import TABLES
from hotrow.bundle.items import ITEM_TABLE
from hotrow.bundle.table_files import map_table
from hotrow.graph_surgery.analysis.id_tracing import Integers, KeysOfTable
from hotrow.graph_surgery.ir.item_nodes import BELOW_END, is_item_lookup
from hotrow.graph_surgery.ir.lookup_nodes import lookups_of
from hotrow.graph_surgery.ir.nodes import LOOKUP, REARRANGING, all_nodes, scalar_value, skip

_MOST_IDS = 1 << 22


def known_items(bundle: Bundle, graph: gs.Graph, keys_of: KeysOfTable) -> dict[str, Integers]:
    """Map the input of item ids, if there is one, to ids that the catalogue has.

    A catalogue may have items that are newer than the model. The source model fails on those, so
    the ids that its embedding tables lack are left out, unless that would leave none.
    """
    items = bundle.manifest.items
    if items is None:
        return {}
    keys, _ = map_table(bundle.folder / TABLES / ITEM_TABLE, items.width)
    ids = np.array(keys[:: -(-len(keys) // _MOST_IDS)])
    is_trained = np.ones(len(ids), bool)

    def is_key(tensor: gs.Tensor) -> bool:
        return bool(skip(tensor, "Cast", *REARRANGING).name == items.key)

    for _, node in all_nodes(graph, LOOKUP, "Less"):
        if node.op == LOOKUP and not is_item_lookup(node):
            for lookup in lookups_of(node):
                if is_key(_before_wrapping(lookup.keys)):
                    is_trained &= np.isin(ids, keys_of(lookup.table_id))
        elif node.outputs[0].name.endswith(BELOW_END) and is_key(node.inputs[0]):
            is_trained &= (ids >= 0) & (ids < scalar_value(node.inputs[1]))
    return {items.key: ids[is_trained] if is_trained.any() else ids}


def _before_wrapping(keys: gs.Tensor) -> gs.Tensor:
    """Skip the Where with which `without_offset` makes negative keys count from the end."""
    is_wrapped = keys.inputs and keys.inputs[0].op == "Where"
    return keys.inputs[0].inputs[2] if is_wrapped else keys
