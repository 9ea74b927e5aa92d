"""From a model to a bundle."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from hotrow.bundle.bundle import CONFIG, GRAPH, TABLES, TableRecord, write_manifest
from hotrow.bundle.table_files import map_table
from hotrow.common.errors import HotrowError, warn
from hotrow.graph_surgery.analysis.keys import float_limit
from hotrow.graph_surgery.analysis.signature import read_signature
from hotrow.graph_surgery.importers.hps_graph import HpsImport
from hotrow.graph_surgery.importers.source import SourceModel, as_onnx
from hotrow.graph_surgery.ir.interpreter import Interpreter
from hotrow.graph_surgery.ir.lookup_nodes import Lookup
from hotrow.graph_surgery.ir.nodes import all_nodes
from hotrow.graph_surgery.ir.protos import export_graph
from hotrow.graph_surgery.passes.embedding_bag import pool_bag_loops
from hotrow.graph_surgery.passes.interaction import fuse_interactions
from hotrow.graph_surgery.passes.lookups import merge_lookups, simplify_lone_lookups, swap_lookups
from hotrow.graph_surgery.passes.pooling import pool_lookups
from hotrow.graph_surgery.passes.tables import FoundTable, find_tables
from hotrow.hps_config.config import HpsConfig, ModelConfig

_PROTOBUF_LIMIT = 2_000_000_000
# We are exact at any threshold; this one makes HPS exact on the same file.
_NEW_MODEL = {
    "deployed_device_list": [0],
    "max_batch_size": 1024,
    "gpucache": True,
    "gpucacheper": 0.2,
    "hit_rate_threshold": 1.0,
}


@dataclass(frozen=True)
class Conversion:
    moved: list[TableRecord]
    remarks: dict[str, list[str]]
    """What else there is to know about each moved table."""
    left: dict[str, str]
    """Why each of the other tables stays in the graph."""
    pooled: int
    fused_interactions: int
    merged: int
    is_batched: bool


def model_name_for(folder: Path) -> str:
    """A name that HPS and Triton accept, from the bundle's folder."""
    return re.sub(r"[^a-zA-Z0-9_-]+", "_", folder.resolve().name).strip("_")[:120] or "model"


def _keys_per_sample(lookups: list[Lookup]) -> int:
    shapes = [lookup.keys.shape or [] for lookup in lookups]
    return max(1, sum(math.prod(n for n in shape[1:] if isinstance(n, int)) for shape in shapes))


def _configuration(
    hps: HpsImport | None, tables: list[FoundTable], entry: dict[str, Any]
) -> HpsConfig:
    """An imported configuration keeps all that it sets, but for where its tables are."""
    top = hps.config.model_dump(exclude_unset=True) if hps else {"supportlonglong": True}
    base: dict[str, Any] = hps.entry.model_dump(exclude_unset=True) if hps else dict(_NEW_MODEL)
    origins = [hps.table_ids.get(table.weights.name) if hps else None for table in tables]
    storages = base.pop("embedding_storage_per_table", None)
    formats = [
        storages[i] if storages and i is not None else table.storage
        for table, i in zip(tables, origins, strict=True)
    ]
    for key in [
        key for key in ModelConfig.model_fields if key.endswith("_per_table") and key in base
    ]:
        base[key] = [base[key][i or 0] for i in origins]
    base |= {
        "sparse_files": [f"{TABLES}/{table.name}" for table in tables],
        "embedding_table_names": [table.name for table in tables],
        "embedding_vecsize_per_table": [table.width for table in tables],
        "default_value_for_each_table": [table.default_value for table in tables],
    }
    if set(formats) != {"fp32"}:
        base["embedding_storage_per_table"] = formats
    entry = {"model": entry["model"]} | base | {k: v for k, v in entry.items() if v is not None}
    return HpsConfig.model_validate(top | {"models": [entry]})


def _warn_of_float_ids(table: FoundTable, lookups: list[Lookup]) -> None:
    limits = {limit for lookup in lookups if (limit := float_limit(lookup.keys))}
    if not limits:
        return
    name, exact = min(limits, key=lambda limit: limit[1])
    keys = map_table(table.folder, table.width)[0] if table.folder else np.array([table.rows - 1])
    keys = table.vocabulary.keys if table.vocabulary else keys
    if (largest := max(int(keys.max()), -int(keys.min()))) >= exact:
        warn(
            f"table {table.name}: its ids travel as {name}, which cannot tell neighbours apart "
            f"past {exact:,}, and its keys reach {largest:,}; export the model with integer inputs"
        )


def _check_size(graph: gs.Graph, model_path: Path) -> None:
    read = [tensor for _, node in all_nodes(graph) for tensor in node.inputs]
    sizes = {t.name: t.values.nbytes for t in read if isinstance(t, gs.Constant)}
    if (total := sum(sizes.values())) > _PROTOBUF_LIMIT:
        raise HotrowError(
            f"{model_path}: found {total:,} bytes of weights outside the tables, most in "
            f"{max(sizes, key=sizes.__getitem__)}, expected at most {_PROTOBUF_LIMIT:,}"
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
) -> Conversion:
    """Write a bundle into `folder`, which exists and holds none yet. With None, write nothing.

    `tables` attaches key/vector folders to stub tables. A graph made for HPS keeps HPS's name.
    """
    with as_onnx(model_path) as onnx_path:
        source = SourceModel.read(onnx_path, hps_config)
        graph, interpreter = source.graph, Interpreter(source.model, model_path)
        found, left = find_tables(source, interpreter, min_rows, tables or {})
        if not found:
            reasons = "".join(f"\n  {table} stays: {reason}" for table, reason in left.items())
            raise HotrowError(
                f"{model_path}: found no table to move, expected a Gather of rows from a constant "
                f"of floats{reasons}"
            )
        name = source.hps.entry.model if source.hps else name
        lookups = [swap_lookups(table, name, table_id) for table_id, table in enumerate(found)]
        for table, its_lookups in zip(found, lookups, strict=True):
            _warn_of_float_ids(table, its_lookups)
        entry = {
            "model": name,
            "maxnum_catfeature_query_per_table_per_sample": list(map(_keys_per_sample, lookups)),
            "gpucacheper": cache_fraction,
            "max_batch_size": max_batch,
        }
        config = _configuration(source.hps, found, entry)
        graph.cleanup().toposort()
        _check_size(graph, model_path)

        pooled = pool_bag_loops(graph, interpreter) + (pool_lookups(graph) if fuse else 0)
        signature = read_signature(graph, interpreter, lambda i: next(found[i].chunks())[0])
        fused = fuse_interactions(graph) if fuse else 0
        merged = merge_lookups(graph) if fuse else 0
        simplify_lone_lookups(graph)
        records = [
            TableRecord(name=t.name, rows=t.rows, width=t.width, default_value=_as_float32(t))
            for t in found
        ]
        if folder is not None:
            for table in found:
                table.write(folder / TABLES / table.name)
            onnx.save(export_graph(graph, source.model), folder / GRAPH)
            config.write(folder / CONFIG)
            write_manifest(folder, name, signature, records)
    remarks = {table.name: table.remarks for table in found}
    return Conversion(records, remarks, left, pooled, fused, merged, signature.is_batched)


def _as_float32(table: FoundTable) -> float:
    return float(np.float32(table.default_value))
