"""The HPS JSON configuration. plugin/core/config.cpp reads the same files for the lookup."""

from pathlib import Path
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import ConfigDict, Field, model_validator

from hotrow.common.errors import warn
from hotrow.hps_config.document import Document
from hotrow.hps_config.table import MAX_WIDTH

_FLOAT32_MAX = float(np.finfo(np.float32).max)
_INT64_MAX = 2**63 - 1

Name = Annotated[str, Field(pattern=r"^[a-zA-Z0-9_-]{1,120}$")]
Count = Annotated[int, Field(ge=1, le=_INT64_MAX)]
Storage = Literal["fp32", "fp16", "bf16", "int8"]


class ModelConfig(Document):
    """One entry of `models`. Keys that tune HPS's internals are accepted and have no effect."""

    model: Name
    sparse_files: Annotated[list[Annotated[str, Field(min_length=1)]], Field(min_length=1)]
    embedding_vecsize_per_table: list[Annotated[int, Field(ge=1, le=MAX_WIDTH)]]
    maxnum_catfeature_query_per_table_per_sample: list[Count]
    default_value_for_each_table: list[Annotated[float, Field(ge=-_FLOAT32_MAX, le=_FLOAT32_MAX)]]
    deployed_device_list: Annotated[
        list[Annotated[int, Field(ge=0, le=_INT64_MAX)]], Field(min_length=1)
    ]
    embedding_table_names: list[Name] | None = None
    max_batch_size: Count = 64
    gpucache: bool = True
    gpucacheper: Annotated[float, Field(ge=0, le=1)] = 0.2
    hit_rate_threshold: float = 0.9
    embedding_cache_type: Literal["dynamic", "static", "uvm", "stochastic"] = "dynamic"
    use_static_table: bool = False
    enable_pagelock: bool = False
    init_ec: bool = True

    # hotrow's additions, which HPS ignores.
    embedding_storage_per_table: list[Storage] | None = None
    gpucache_bytes_per_table: list[Count] | None = None
    index_placement: Literal["auto", "gpu", "host"] = "auto"

    @model_validator(mode="after")
    def _one_item_for_each_table(self) -> Self:
        tables = len(self.sparse_files)
        for key in (
            "embedding_vecsize_per_table",
            "maxnum_catfeature_query_per_table_per_sample",
            "default_value_for_each_table",
            "embedding_table_names",
            "embedding_storage_per_table",
            "gpucache_bytes_per_table",
        ):
            items = getattr(self, key)
            may_be_short = key == "default_value_for_each_table"
            if items is not None and (
                len(items) > tables if may_be_short else len(items) != tables
            ):
                raise ValueError(
                    f"{key}: found {len(items)} items, expected {tables}, "
                    "one for each of sparse_files"
                )
        return self

    def table_name(self, table_id: int) -> str:
        names = self.embedding_table_names
        return names[table_id] if names else f"sparse_embedding{table_id}"

    def default_value(self, table_id: int) -> float:
        values = self.default_value_for_each_table
        return values[table_id] if table_id < len(values) else 0.0

    def table_folder(self, table_id: int, config_path: Path) -> Path:
        """A relative path is looked for beside the configuration, then in the working folder."""
        folder = Path(self.sparse_files[table_id])
        beside = config_path.absolute().parent / folder
        return folder.absolute() if folder.exists() and not beside.exists() else beside


class StoreConfig(Document):
    """A database or update section. Only its type is read."""

    model_config = ConfigDict(extra="allow")
    type: str = "disabled"


class HpsConfig(Document):
    supportlonglong: bool
    models: Annotated[list[ModelConfig], Field(min_length=1)]
    volatile_db: StoreConfig | None = None
    persistent_db: StoreConfig | None = None
    update_source: StoreConfig | None = None

    @model_validator(mode="after")
    def _distinct_names(self) -> Self:
        names = [entry.model for entry in self.models]
        for position, name in enumerate(names):
            if name in names[:position]:
                raise ValueError(
                    f'models[{position}].model: found "{name}", '
                    "expected a name that no other model has"
                )
        return self


def read_config(path: Path) -> HpsConfig:
    """Validate a configuration. Opens no table and connects to nothing."""
    config = HpsConfig.read(path)
    for section in ("volatile_db", "persistent_db", "update_source"):
        store = getattr(config, section)
        if store and store.type.startswith(("redis", "rocks", "kafka")):
            warn(
                f'{path}: {section} of type "{store.type}" has no effect; '
                "every row is served from sparse_files"
            )
    return config
