"""The HPS JSON configuration. plugin/core/config/config.cpp reads the same files for the lookup."""

import functools
import json
import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import AfterValidator, Field, model_validator

from hotrow.common.errors import HotrowError, warn
from hotrow.hps_config.ignored_keys import idle_keys, unknown_keys
from hotrow.hps_config.stores import Count as Count
from hotrow.hps_config.stores import (
    Milliseconds,
    PersistentDb,
    Section,
    Share,
    Text,
    UpdateSource,
    VolatileDb,
)

MAX_WIDTH = 16384
"""The most values in a row."""

_FLOAT32_MAX = float(np.finfo(np.float32).max)
_URL = re.compile("([a-z][a-z0-9+]*)://+(.*)", re.S)
_LONGEST_PATH = 4000
_TLS_FILES = ("tls_ca_certificate", "tls_client_certificate", "tls_client_key")

Name = Annotated[str, Field(pattern=r"^[a-zA-Z0-9_-]{1,120}$")]
Seconds = Annotated[float, Field(ge=0, le=1e9)]
Storage = Literal["fp32", "fp16", "bf16", "int8"]


def _check_location(text: str) -> str:
    # The downloads' folder is named for the URL, and both are printed.
    rest = text.partition("://")[2]
    if "@" in rest.partition(":")[2] or "=" in rest.partition("?")[2]:
        raise ValueError("found a URL with a password or a query, expected neither")
    if "\0" in text or len(text.encode()) > _LONGEST_PATH:
        raise ValueError(
            f"found {json.dumps(text[:60])}, "
            f"expected a path of at most {_LONGEST_PATH} bytes, with no NUL"
        )
    if _URL.fullmatch(text) and ".." in text.split("/"):
        raise ValueError(f"found \"{text}\", expected a URL without '..'")
    return text


def _locate(text: str, config_path: Path) -> Path:
    """A relative path is looked for beside the configuration, then in the working folder."""
    path = Path(text if text.startswith("/") else text.replace("\\", "/"))
    beside = config_path.absolute().parent / path
    # Unlike Path.exists, this takes a name that is too long for a missing one.
    return path.absolute() if os.path.exists(path) and not os.path.exists(beside) else beside  # noqa: PTH110


class ModelConfig(Section):
    """One entry of `models`."""

    model: Name
    sparse_files: Annotated[
        list[Annotated[Text, AfterValidator(_check_location)]], Field(min_length=1)
    ]
    embedding_vecsize_per_table: list[Annotated[int, Field(ge=1, le=MAX_WIDTH)]]
    maxnum_catfeature_query_per_table_per_sample: list[Count]
    default_value_for_each_table: list[Annotated[float, Field(ge=-_FLOAT32_MAX, le=_FLOAT32_MAX)]]
    deployed_device_list: Annotated[
        list[Annotated[int, Field(ge=0, le=2**31 - 1)]], Field(min_length=1)
    ]
    embedding_table_names: list[Name] | None = None
    max_batch_size: Count = 64
    gpucache: bool = True
    gpucacheper: Share = 0.2
    hit_rate_threshold: float = 0.9
    embedding_cache_type: Literal["dynamic", "static", "uvm", "stochastic"] = "dynamic"
    use_static_table: bool = False
    enable_pagelock: bool = False
    fp8_quant: bool = False
    init_ec: bool = True
    cache_refresh_percentage_per_iteration: Share = 0
    refresh_interval: Seconds = 0
    refresh_delay: Seconds = 0
    freeze_sparse: bool = False

    # No effect, whatever they hold; see remarks.py.
    use_hctr_cache_implementation: Any = None
    num_of_worker_buffer_in_pool: Any = None
    num_of_refresher_buffer_in_pool: Any = None
    thread_pool_size: Any = None
    use_context_stream: Any = None
    fuse_embedding_table: Any = None
    dense_file: Any = None
    network_file: Any = None
    maxnum_des_feature_per_sample: Any = None
    label_dim: Any = None
    slot_num: Any = None
    mixed_precision: Any = None

    # hotrow's additions, which HPS ignores.
    embedding_storage_per_table: list[Storage] | None = None
    gpucache_bytes_per_table: list[Count] | None = None
    index_placement: Literal["auto", "gpu", "host"] = "auto"
    placement: Literal["replicated", "partitioned"] = "replicated"
    replicated_share: Share = 0.5
    processes_per_gpu: Count = 1
    served_as: Text | None = None
    spare_rows_per_table: list[Annotated[int, Field(ge=1, le=4_000_000_000)]] | None = None
    host_cache_bytes_per_table: list[Count] | None = None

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
            "spare_rows_per_table",
            "host_cache_bytes_per_table",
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

    def table_url(self, table_id: int) -> str | None:
        text = self.sparse_files[table_id]
        return text if _URL.fullmatch(text) else None

    def table_folder(self, table_id: int, config_path: Path) -> Path:
        """For a URL, the folder that the table is downloaded to."""
        if url := _URL.fullmatch(self.sparse_files[table_id]):
            usual = Path(os.environ.get("HOME", ""), ".cache/hotrow/tables")
            return Path(os.environ.get("HOTROW_DOWNLOADS") or usual, url[1], url[2]).absolute()
        return _locate(self.sparse_files[table_id], config_path)

    @property
    def is_static(self) -> bool:
        return self.use_static_table or self.embedding_cache_type == "static"

    @property
    def follows_traffic(self) -> bool:
        return not self.is_static and self.embedding_cache_type != "uvm"


class HpsConfig(Section):
    """The configuration of hotrow, and of NVIDIA's Hierarchical Parameter Server."""

    supportlonglong: bool
    models: Annotated[list[ModelConfig], Field(min_length=1)]
    volatile_db: VolatileDb = Field(default_factory=VolatileDb)
    persistent_db: PersistentDb = Field(default_factory=PersistentDb)
    update_source: UpdateSource = Field(default_factory=UpdateSource)
    fuse_embedding_table: Any = None
    store_timeout_ms: Milliseconds = 5000

    @model_validator(mode="after")
    def _distinct_names(self) -> Self:
        first_places: dict[str, int] = {}
        for position, name in enumerate(entry.model for entry in self.models):
            if first_places.setdefault(name, position) != position:
                raise ValueError(
                    f'models[{position}].model: found "{name}", '
                    "expected a name that no other model has"
                )
        return self

    def model_named(self, name: str, path: Path) -> ModelConfig:
        """`path` is where this was read from."""
        models = {entry.model: entry for entry in self.models}
        if name not in models:
            raise HotrowError(f"{path}: found models {list(models)}, expected {name!r}")
        return models[name]

    @property
    def holds_a_secret(self) -> bool:
        return bool(self.volatile_db.password)

    def is_tiered(self, model: ModelConfig) -> bool:
        """Whether the model's rows live in Redis or RocksDB. As in HPS, only if it is dynamic."""
        in_redis = self.volatile_db.type == "redis_cluster"
        return (in_redis or self.persistent_db.type == "rocks_db") and model.follows_traffic

    def stores_of(self, model: ModelConfig) -> list[str]:
        """The sections whose store is contacted when the model's tables are opened."""
        used = {
            "volatile_db": self.volatile_db.type == "redis_cluster",
            "persistent_db": self.persistent_db.type == "rocks_db",
            "update_source": self.update_source.type != "null",
        }
        needs_store = self.is_tiered(model) or used["update_source"]
        return [section for section, is_used in used.items() if is_used and needs_store]

    def located(self, path: Path) -> Self:
        """The configuration read from `path`, with absolute paths, so that it can lie elsewhere."""

        def folders(model: ModelConfig) -> list[str]:
            tables = range(len(model.sparse_files))
            return [model.table_url(i) or str(model.table_folder(i, path)) for i in tables]

        def absolute(section: Section, *keys: str) -> Section:
            return section.model_copy(
                update={key: str(_locate(getattr(section, key), path)) for key in keys}
            )

        changes: dict[str, object] = {
            "models": [m.model_copy(update={"sparse_files": folders(m)}) for m in self.models]
        }
        if self.volatile_db.enable_tls:
            changes["volatile_db"] = absolute(self.volatile_db, *_TLS_FILES)
        if self.persistent_db.type == "rocks_db":
            changes["persistent_db"] = absolute(self.persistent_db, "path")
        return self.model_copy(update=changes)

    def remarks(self) -> list[str]:
        """On the keys that are unknown, and on those that have no effect."""
        idle = {}
        for model in self.models:
            if "hit_rate_threshold" in model.model_fields_set and model.hit_rate_threshold < 1:
                idle["hit_rate_threshold"] = "lookups are exact at any hit rate"
            if model.fp8_quant and not model.is_static:
                idle["fp8_quant"] = "it is for static tables; see embedding_storage_per_table"
        if "overflow_margin" in self.volatile_db.model_fields_set and not any(
            map(self.is_tiered, self.models)
        ):
            idle["overflow_margin"] = (
                "with no database to fall back on, host memory holds every row"
            )
        return [*unknown_keys(self), *idle_keys(self, idle)]


@functools.cache
def _warn_once(message: str) -> None:
    warn(message)


def read_config(path: Path) -> HpsConfig:
    """Validate a configuration. Opens no table and connects to nothing."""
    config = HpsConfig.read(path)
    for remark in config.remarks():
        _warn_once(f"{path.absolute()}: {remark}")
    return config
