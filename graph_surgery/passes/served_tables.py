"""Finds a bundle's tables in a retrained model, so that they move out just as they did before.

The model's own tables may be stubs. So their sizes decide nothing, and the bundle says which
constants move and how their keys are read.
"""

from collections.abc import Sequence

import onnx_graphsurgeon as gs

from hotrow.bundle.bundle import TableRecord
from hotrow.bundle.items import ITEM_TABLE
from hotrow.graph_surgery.analysis.key_paths import KeyReading, key_readings
from hotrow.graph_surgery.analysis.same_graph import DifferentGraphError
from hotrow.graph_surgery.importers.hps_graph import HpsImport
from hotrow.graph_surgery.ir.interpreter import Interpreter
from hotrow.graph_surgery.ir.nodes import all_nodes, skip
from hotrow.graph_surgery.passes.found_table import UNKNOWN_MARK, FoundTable
from hotrow.graph_surgery.passes.tables import (
    find_candidates,
    split_by_vocabulary,
    table_name,
    why_it_cannot_move,
)
from hotrow.graph_surgery.passes.tied_tables import handle_other_uses


def _staying_shapes(served: gs.Graph) -> set[tuple[int, ...]]:
    """`allow_unknown_ids` puts a Concat between some of the small tables and their Gather."""
    read = (skip(node.inputs[0], "Concat") for _, node in all_nodes(served, "Gather"))
    return {tuple(tensor.shape) for tensor in read if isinstance(tensor, gs.Constant)}


def _in_order_of(records: Sequence[TableRecord], found: list[FoundTable]) -> list[FoundTable]:
    names, by_name = [record.name for record in records], {table.name: table for table in found}
    if len(found) < len(records):
        missing = [name for name in names if name not in by_name]
        raise DifferentGraphError(f"it lacks the table {' or '.join(missing)}")
    if len(found) > len(records):
        extra = [name for name in by_name if name not in names]
        raise DifferentGraphError(f"it has a table {' or '.join(extra)}, which the bundle lacks")
    return [by_name[name] for name in names] if by_name.keys() == set(names) else found


def _make_like(table: FoundTable, record: TableRecord, negative_offset: int) -> None:
    if table.width != record.width:
        raise DifferentGraphError(
            f"its table {table.name} has width {table.width}, where the bundle's {record.name} "
            f"has {record.width}"
        )
    if table.vocabulary and record.default_value not in (UNKNOWN_MARK, table.default_value):
        raise DifferentGraphError(
            f"its table {table.name} has another row for unknown ids than the bundle's default of "
            f"{record.default_value:g}, which cannot change"
        )
    table.name, table.default_value = record.name, record.default_value
    table.chosen_offset = negative_offset


def find_served_tables(
    graph: gs.Graph,
    hps: HpsImport | None,
    interpreter: Interpreter,
    served: gs.Graph,
    tables: Sequence[TableRecord],
    *,
    by_vocabulary: bool,
) -> list[FoundTable]:
    """Return the counterparts of `tables`, in order. `graph` has had its gathers made plain.

    Tables are matched by name. If the exporter has renamed any, they are matched by their order.
    """
    records = [record for record in tables if record.name != ITEM_TABLE]
    names = {record.name for record in records}
    named = [tensor for tensor in graph.tensors() if table_name(tensor, hps, []) in names]
    candidates = find_candidates(graph, named)
    moving = [tensor for tensor in candidates if table_name(tensor, hps, []) in names]
    if len(moving) != len(records):
        staying = _staying_shapes(served)
        weights = (uses[0].gather.inputs[0] for uses in candidates.values())
        moving = [
            each.name
            for each in weights
            if tuple(each.shape) not in staying and not why_it_cannot_move(each)
        ]
    found: list[FoundTable] = []
    for tensor in moving:
        uses = candidates[tensor]
        constant = uses[0].gather.inputs[0]
        handle_other_uses(graph, constant, uses, is_stub=False, allow_copy=False)
        parts = [FoundTable("", constant, uses)]
        for table in split_by_vocabulary(constant, uses, interpreter) if by_vocabulary else parts:
            table.name = table_name(tensor, hps, found)
            found.append(table)
    found, readings = _in_order_of(records, found), key_readings(served)
    for table_id, (table, record) in enumerate(zip(found, records, strict=True)):
        _make_like(table, record, readings.get(table_id, KeyReading()).negative_offset)
    return found
