"""Builds the hps.json of a converted model."""

import math
from dataclasses import dataclass
from typing import Any

from hotrow.bundle.bundle import TableRecord
from hotrow.bundle.file_names import TABLES
from hotrow.bundle.narrow_rows import RowFormat
from hotrow.graph_surgery.importers.hps_graph import HpsImport
from hotrow.graph_surgery.ir.lookup_nodes import Lookup
from hotrow.hps_config.config import HpsConfig, ModelConfig, Storage

_NEW_MODEL = {
    "deployed_device_list": [0],
    "max_batch_size": 1024,
    "gpucache": True,
    # hotrow is exact at any threshold. This one makes HPS exact too, if it is given the file.
    "hit_rate_threshold": 1.0,
}
# Tables this small take less GPU memory than CUDA's own context, so misses would buy nothing.
_SMALL_MODEL_BYTES = 256 << 20
# Beside its row, each cached key has an index entry and a slot.
_BYTES_PER_KEY = 28


@dataclass(frozen=True)
class TableEntry:
    """What the configuration needs to know of one table."""

    record: TableRecord
    lookups: list[Lookup]
    storage: Storage = "fp32"
    tensor: str = ""
    """The name of the constant in the source model that it replaces, if there is one."""
    is_storage_chosen: bool = False
    """If so, it overrides the storage in a configuration from HPS."""


def _default_cache_fraction(entries: list[TableEntry]) -> float:
    size = sum(
        each.record.rows * (RowFormat(each.storage, each.record.width).bytes + _BYTES_PER_KEY)
        for each in entries
    )
    return 1.0 if size <= _SMALL_MODEL_BYTES else 0.2


def _keys_per_sample(lookups: list[Lookup]) -> int:
    total = 0
    for lookup in lookups:
        sizes = (lookup.keys.shape or [])[1:]
        total += math.prod(size for size in sizes if isinstance(size, int))
    return max(1, total)


def build_configuration(
    name: str,
    entries: list[TableEntry],
    hps: HpsImport | None,
    *,
    cache_fraction: float | None,
    max_batch: int | None,
) -> HpsConfig:
    """A configuration imported from HPS keeps all its settings except where its tables are."""
    tables = [each.record for each in entries]
    top = hps.config.model_dump(exclude_unset=True) if hps else {"supportlonglong": True}
    entry: dict[str, Any] = {"model": name}
    entry |= hps.entry.model_dump(exclude_unset=True) if hps else _NEW_MODEL

    # The bundle's tables may be in another order than HPS's, and some may be new.
    old_ids = [hps.table_ids.get(each.tensor) if hps else None for each in entries]
    old_storages = entry.pop("embedding_storage_per_table", None)
    storages = [
        old_storages[old_id]
        if old_storages and old_id is not None and not each.is_storage_chosen
        else each.storage
        for each, old_id in zip(entries, old_ids, strict=True)
    ]
    for key in ModelConfig.model_fields:
        if key.endswith("_per_table") and key in entry:
            entry[key] = [entry[key][old_id or 0] for old_id in old_ids]

    entry |= {
        "sparse_files": [f"{TABLES}/{table.name}" for table in tables],
        "embedding_table_names": [table.name for table in tables],
        "embedding_vecsize_per_table": [table.width for table in tables],
        "default_value_for_each_table": [table.default_value for table in tables],
        "maxnum_catfeature_query_per_table_per_sample": [
            _keys_per_sample(each.lookups) for each in entries
        ],
    }
    if set(storages) != {"fp32"}:
        entry["embedding_storage_per_table"] = storages
    if cache_fraction is not None:
        entry["gpucacheper"] = cache_fraction
    elif not hps:
        entry["gpucacheper"] = _default_cache_fraction(entries)
    if max_batch is not None:
        entry["max_batch_size"] = max_batch
    return HpsConfig.model_validate(top | {"models": [entry]})
