"""Converts a model to a bundle: finds its tables, runs the passes, and writes the files."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from numpy.typing import NDArray

from hotrow.bundle.bundle import Bundle, TableRecord, write_manifest
from hotrow.bundle.file_names import CONFIG, GRAPH, TABLES
from hotrow.bundle.items import ITEM_TABLE
from hotrow.bundle.table_files import copy_table, map_table, write_table_chunks
from hotrow.common.errors import HotrowError, warn
from hotrow.graph_surgery.analysis.key_paths import EXACT_INTEGER_LIMITS, float_type_on_path
from hotrow.graph_surgery.analysis.table_copies import find_copy
from hotrow.graph_surgery.configuration import TableEntry, build_configuration
from hotrow.graph_surgery.importers.raw_inputs import RawInputs
from hotrow.graph_surgery.importers.source import SourceModel, as_onnx
from hotrow.graph_surgery.ir.interpreter import Interpreter
from hotrow.graph_surgery.ir.lookup_nodes import Lookup
from hotrow.graph_surgery.ir.nodes import constants_of
from hotrow.graph_surgery.ir.protos import export_graph
from hotrow.graph_surgery.passes.catalogue import Catalogue
from hotrow.graph_surgery.passes.found_table import FoundTable
from hotrow.graph_surgery.passes.lookups import swap_lookups
from hotrow.graph_surgery.passes.merged_weights import separate_merged_weights
from hotrow.graph_surgery.passes.optimise import Choices, optimise
from hotrow.graph_surgery.passes.reused_tables import ReusedTables
from hotrow.graph_surgery.passes.tables import choose_storages, find_tables
from hotrow.graph_surgery.passes.vocabulary_search import search_vocabularies
from hotrow.hps_config.config import Storage

_PROTOBUF_LIMIT = 2_000_000_000
# A ranking request has some hundreds of candidates, and a batch should hold several requests.
_RANKING_MAX_BATCH = 8192


@dataclass(frozen=True)
class Conversion:
    """What a conversion did."""

    moved: list[TableRecord]
    notes: dict[str, list[str]]
    """What else the user should know about each moved table, by its name."""
    left: dict[str, str]
    """Why each of the other tables stays in the graph."""
    pooled: int
    fused_interactions: int
    merged: int
    why_unbatched: str
    """Empty if requests may be split and joined."""
    sharing: str
    """What now runs once for each request, as lines to print. Empty without shared inputs."""
    catalogue: str
    """Which inputs the server looks up, as lines to print. Empty without a catalogue."""
    hashing: str
    """Which inputs the server turns into keys, as a line to print. Empty if there are none."""
    source_rows: Mapping[int, Callable[[NDArray[np.int64]], NDArray[np.float32]]]
    """For the id of each rounded table, a function that reads its unrounded rows by number."""
    linked: Sequence[str] = ()
    """The tables whose files are those of another bundle."""

    @property
    def is_batched(self) -> bool:
        return not self.why_unbatched


def model_name_for(folder: Path) -> str:
    """Derive from a bundle's folder a model name that HPS and Triton accept."""
    return re.sub(r"[^a-zA-Z0-9_-]+", "_", folder.resolve().name).strip("_")[:120] or "model"


def _largest_key(table: FoundTable) -> int:
    if table.vocabulary:
        keys = table.vocabulary.keys
    elif table.folder:
        keys, _ = map_table(table.folder, table.width)
    else:
        return table.rows - 1
    return max(int(keys.max()), -int(keys.min()))


def _warn_of_float_ids(table: FoundTable, lookups: list[Lookup]) -> None:
    types = {name for lookup in lookups if (name := float_type_on_path(lookup.keys))}
    if not types:
        return
    narrowest = min(types, key=EXACT_INTEGER_LIMITS.__getitem__)
    limit, largest = EXACT_INTEGER_LIMITS[narrowest], _largest_key(table)
    if largest >= limit:
        warn(
            f"table {table.name}: its ids travel as {narrowest}, which rounds integers above "
            f"{limit:,}, and its keys reach {largest:,}; export the model with integer inputs"
        )


def _check_size(graph: gs.Graph, model_path: Path) -> None:
    sizes = {constant.name: constant.values.nbytes for constant in constants_of(graph)}
    total = sum(sizes.values())
    if total > _PROTOBUF_LIMIT:
        raise HotrowError(
            f"{model_path}: the weights outside the tables take {total:,} bytes, but a graph holds "
            f"at most {_PROTOBUF_LIMIT:,}; the largest is {max(sizes, key=sizes.__getitem__)}"
        )


def _move_table(table: FoundTable, model: str, table_id: int) -> TableEntry:
    if table.name == ITEM_TABLE:
        raise HotrowError(f"table {table.name}: this name is kept for --items; rename the table")
    lookups = swap_lookups(table, model, table_id)
    _warn_of_float_ids(table, lookups)
    default = float(np.float32(table.default_value))
    record = TableRecord(name=table.name, rows=table.rows, width=table.width, default_value=default)
    is_chosen = table.chosen_storage is not None
    return TableEntry(record, lookups, table.storage, table.weights.name, is_chosen)


def _as_rounded(record: TableRecord, table: FoundTable, graph: gs.Graph) -> TableRecord:
    holder = find_copy(graph, record, table.source_rows)
    return record.model_copy(
        update={"rounded": True} | ({"copy_in_graph": holder} if holder else {})
    )


def _catalogue_entry(catalogue: Catalogue, lookup: Lookup) -> TableEntry:
    rows, width = len(catalogue.ids), catalogue.items.width
    return TableEntry(
        TableRecord(name=ITEM_TABLE, rows=rows, width=width, default_value=0.0), [lookup]
    )


def convert(
    model_path: Path,
    folder: Path | None,
    *,
    name: str,
    min_rows: int = 1,
    fuse: bool = True,
    cache_fraction: float | None = None,
    max_batch: int | None = None,
    tables: Mapping[str, Path] | None = None,
    hps_config: Path | None = None,
    independent_rows: bool | None = None,
    table_copies: bool = True,
    shared: Sequence[str] = (),
    items: Path | None = None,
    item_key: str | None = None,
    storage: Mapping[str, Storage] | None = None,
    exported_tables: Mapping[str, Path] | None = None,
    unfused_graph: Path | None = None,
    tables_from: Bundle | None = None,
) -> Conversion:
    """Write a bundle into `folder`, which exists and holds none yet. With None, write nothing.

    `tables` attaches key/vector folders to stub tables. A graph made for HPS keeps its model name
    instead of `name`. `independent_rows` overrides the axis analysis. `shared` names the inputs
    that are the same for all rows of a request. The inputs that are columns of `items` are looked
    up by the input `item_key`. `storage` is as for `choose_storages`, and `exported_tables` as for
    `find_tables`. The bundle shares the files of the tables that `tables_from` has too, and takes
    that bundle's name and settings. Their updates are for the caller to copy.

    A source with stub tables cannot run by itself. For such a source, its graph is also saved to
    `unfused_graph` with plain lookups and no other change, as a reference to compare with.
    """
    with as_onnx(model_path) as onnx_path:
        source = SourceModel.read(onnx_path, hps_config)
        graph, interpreter = source.graph, Interpreter(source.model, model_path)
        raw_inputs = RawInputs.of(source.model, model_path, item_key)
        catalogue = Catalogue.open(graph, items, item_key, shared)
        reused = ReusedTables.of(tables_from) if tables_from else None
        kept_items = reused.items_for(graph) if reused and not catalogue else None
        layout = catalogue.items if catalogue else kept_items
        found, left = find_tables(
            source, interpreter, min_rows, tables or {}, table_copies, exported_tables or {}, reused
        )
        linked = [table.name for table in found if table.is_linked]
        linked += [ITEM_TABLE] if kept_items else []
        if reused:
            reused.check_linked(linked, found)
        if not found and not layout:
            reasons = "".join(f"\n  {table} stays: {reason}" for table, reason in left.items())
            raise HotrowError(
                f"{model_path}: found no table to move; a table is a constant of floats from "
                f"which a Gather picks rows{reasons}"
            )
        choose_storages(found, storage or {})
        settings = reused.settings(found) if reused else source.hps
        if settings:
            name = settings.entry.model
        entries = [_move_table(table, name, table_id) for table_id, table in enumerate(found)]
        graph.cleanup().toposort()
        left |= search_vocabularies(graph, min_rows)
        _check_size(graph, model_path)
        if unfused_graph and any(table.folder for table in found):
            onnx.save(export_graph(graph, source.model), unfused_graph)

        def keys_of(table_id: int) -> NDArray[np.int64]:
            if catalogue and table_id == len(found):
                return catalogue.ids
            if reused and table_id == len(found):
                return map_table(reused.folder(ITEM_TABLE), reused.record(ITEM_TABLE).width)[0]
            return found[table_id].first_keys

        choices = Choices(fuse, independent_rows, shared, layout)
        done = optimise(graph, interpreter, keys_of, choices, name, len(found))
        separate_merged_weights(graph)
        signature = done.signature
        if catalogue and done.item_lookup:
            entries.append(_catalogue_entry(catalogue, done.item_lookup))
        elif reused and done.item_lookup:
            entries.append(
                TableEntry(reused.record(ITEM_TABLE), [done.item_lookup], tensor=ITEM_TABLE)
            )

        if max_batch is None and signature.shared and not settings:
            max_batch = _RANKING_MAX_BATCH
        config = build_configuration(
            name, entries, settings, cache_fraction=cache_fraction, max_batch=max_batch
        )
        records = [entry.record for entry in entries]
        if reused:
            records = [
                reused.record(each.name) if each.name in linked else each for each in records
            ]
        rounded = {table_id: table for table_id, table in enumerate(found) if table.is_rounded}
        for table_id, table in rounded.items():
            records[table_id] = _as_rounded(records[table_id], table, graph)
        signature, encoded = raw_inputs.for_callers(signature)
        if folder is not None:
            if catalogue:  # It comes first, because a bad value in it ends the conversion.
                write_table_chunks(folder / TABLES / ITEM_TABLE, catalogue.chunks())
            elif reused and kept_items:
                copy_table(reused.folder(ITEM_TABLE), folder / TABLES / ITEM_TABLE, True)
            for table in found:
                table.write(folder / TABLES / table.name)
            onnx.save(export_graph(graph, source.model), folder / GRAPH)
            config.write(folder / CONFIG)
            write_manifest(folder, name, signature, records, layout, encoded)
    item_notes = [reused.note] if reused and kept_items else []
    notes = {ITEM_TABLE: item_notes, **{table.name: table.notes for table in found}}
    looked_up = catalogue.describe() if catalogue else ""
    return Conversion(
        records,
        notes,
        left,
        done.pooled,
        done.fused,
        done.merged,
        signature.why_unbatched,
        done.sharing,
        looked_up,
        raw_inputs.describe(),
        {table_id: table.source_rows for table_id, table in rounded.items()},
        linked,
    )
