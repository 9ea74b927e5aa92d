"""The HPS JSON configuration: its top level and its models."""

import functools
import json
import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import AfterValidator, Field, model_validator

from hotrow.common.atomic import replacing_file
from hotrow.common.errors import HotrowError, warn
from hotrow.hps_config.fields import (
    Flag,
    MayBeQuoted,
    Milliseconds,
    Seconds,
    Section,
    Share,
    Size,
    Text,
)
from hotrow.hps_config.ignored_keys import ineffective_keys, unknown_keys
from hotrow.hps_config.locations import (
    check_table_location,
    is_url,
    resolve_path,
    resolve_table_folder,
)
from hotrow.hps_config.stores import PersistentDb, UpdateSource, VolatileDb

MAX_WIDTH = 16384
"""The most values in a row."""
PASSWORD_VARIABLE = "HOTROW_REDIS_PASSWORD"

_FLOAT32_MAX = float(np.finfo(np.float32).max)
_TLS_FILES = ("tls_ca_certificate", "tls_client_certificate", "tls_client_key")
_SECRET_KEY = re.compile("pass|pasw|pwd|secret|token", re.I)

Name = Annotated[str, Field(pattern=r"^[a-zA-Z0-9_-]{1,120}$")]
Storage = Literal["fp32", "fp16", "bf16", "int8", "int4"]
_Location = Annotated[Text, AfterValidator(check_table_location)]
_Width = Annotated[int, Field(ge=1, le=MAX_WIDTH), MayBeQuoted]
_Float32 = Annotated[float, Field(ge=-_FLOAT32_MAX, le=_FLOAT32_MAX), MayBeQuoted]
_Device = Annotated[int, Field(ge=0, le=2**31 - 1), MayBeQuoted]
_RowCount = Annotated[int, Field(ge=1, le=4_000_000_000), MayBeQuoted]


class ModelConfig(Section):
    """One entry of `models`."""

    model: Name
    sparse_files: Annotated[list[_Location], Field(min_length=1)]
    embedding_vecsize_per_table: list[_Width]
    maxnum_catfeature_query_per_table_per_sample: list[Size]
    default_value_for_each_table: list[_Float32]
    deployed_device_list: Annotated[list[_Device], Field(min_length=1)]
    embedding_table_names: list[Name] | None = None
    max_batch_size: Size = 64
    gpucache: Flag = True
    gpucacheper: Share = 0.2
    hit_rate_threshold: _Float32 = 0.9
    embedding_cache_type: Literal["dynamic", "static", "uvm", "stochastic"] = "dynamic"
    use_static_table: Flag = False
    enable_pagelock: Flag = False
    fp8_quant: Flag = False
    init_ec: Flag = True
    cache_refresh_percentage_per_iteration: Share = 0
    refresh_interval: Seconds = 0
    refresh_delay: Seconds = 0
    freeze_sparse: Flag = False

    # These are accepted with any value and have no effect. ignored_keys.py gives the reasons.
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
    gpucache_bytes_per_table: list[Size] | None = None
    index_placement: Literal["auto", "gpu", "host"] = "auto"
    placement: Literal["replicated", "partitioned"] = "replicated"
    replicated_share: Share = 0.5
    processes_per_gpu: Size = 1
    served_as: Text | None = None
    spare_rows_per_table: list[_RowCount] | None = None
    host_cache_bytes_per_table: list[Size] | None = None

    @model_validator(mode="after")
    def _check_list_lengths(self) -> Self:
        tables = len(self.sparse_files)
        for key in type(self).model_fields:
            items = getattr(self, key)
            if items is None:
                continue
            if key == "default_value_for_each_table":
                is_wrong = len(items) > tables
            else:
                is_per_table = "_per_table" in key or key == "embedding_table_names"
                is_wrong = is_per_table and len(items) != tables
            if is_wrong:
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
        return text if is_url(text) else None

    def table_folder(self, table_id: int, config_path: Path) -> Path:
        """For a URL, the folder that the table is downloaded to."""
        return resolve_table_folder(self.sparse_files[table_id], config_path)

    @property
    def is_static(self) -> bool:
        return self.use_static_table or self.embedding_cache_type == "static"

    @property
    def follows_traffic(self) -> bool:
        return not self.is_static and self.embedding_cache_type != "uvm"


class HpsConfig(Section):
    """The configuration of hotrow, and of NVIDIA's Hierarchical Parameter Server."""

    supportlonglong: Flag
    models: Annotated[list[ModelConfig], Field(min_length=1)]
    volatile_db: VolatileDb = Field(default_factory=VolatileDb)
    persistent_db: PersistentDb = Field(default_factory=PersistentDb)
    update_source: UpdateSource = Field(default_factory=UpdateSource)
    fuse_embedding_table: Any = None
    store_timeout_ms: Milliseconds = 5000

    @model_validator(mode="after")
    def _check_distinct_names(self) -> Self:
        names = [entry.model for entry in self.models]
        for position, name in enumerate(names):
            if name in names[:position]:
                raise ValueError(
                    f'models[{position}].model: found "{name}", '
                    "expected a name that no other model has"
                )
        return self

    def model_named(self, name: str, path: Path) -> ModelConfig:
        """`path` is the file that this was read from, for the error message."""
        models = {entry.model: entry for entry in self.models}
        if name not in models:
            raise HotrowError(f"{path}: found models {list(models)}, expected {name!r}")
        return models[name]

    @classmethod
    def read(cls, path: Path) -> Self:
        """If the file holds a password, `password_from` is set so that copies can refer to it."""
        config = super().read(path)
        if not config.volatile_db.password:
            return config
        section = config.volatile_db.model_copy(update={"password_from": str(path.absolute())})
        return config.model_copy(update={"volatile_db": section})

    def write(self, path: Path) -> None:
        """Write the keys that are set. A password goes only into the file that it came from."""
        document = _without_secrets(self.model_dump(mode="json", exclude_unset=True))
        redis = self.volatile_db
        is_original = bool(redis.password) and Path(redis.password_from or "") == path.absolute()
        if is_original:
            del document["volatile_db"]["password_from"]
            document["volatile_db"]["password"] = redis.password
        with replacing_file(path) as draft:
            draft.touch(0o600 if is_original else 0o666)
            draft.write_text(json.dumps(document, indent=2) + "\n")

    def is_tiered(self, model: ModelConfig) -> bool:
        """Whether the rows live in Redis or RocksDB. As in HPS, only dynamic caches use those."""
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
        """Make the paths absolute, so that a copy of the file at `path` can be put elsewhere."""

        def with_folders(model: ModelConfig) -> ModelConfig:
            tables = range(len(model.sparse_files))
            folders = [model.table_url(i) or str(model.table_folder(i, path)) for i in tables]
            return model.model_copy(update={"sparse_files": folders})

        def with_paths(section: Section, *keys: str) -> Section:
            paths = {key: str(resolve_path(getattr(section, key), path)) for key in keys}
            return section.model_copy(update=paths)

        changes: dict[str, object] = {"models": [with_folders(model) for model in self.models]}
        redis_files = list(_TLS_FILES) if self.volatile_db.enable_tls else []
        if self.volatile_db.password_from:
            redis_files.append("password_from")
        if redis_files:
            changes["volatile_db"] = with_paths(self.volatile_db, *redis_files)
        if self.persistent_db.type == "rocks_db" and not self.persistent_db.has_default_path:
            changes["persistent_db"] = with_paths(self.persistent_db, "path")
        return self.model_copy(update=changes)

    def key_warnings(self) -> list[str]:
        """Warnings about the keys that are unknown, and about those that have no effect."""
        reasons = {}
        for model in self.models:
            if "hit_rate_threshold" in model.model_fields_set and model.hit_rate_threshold < 1:
                reasons["hit_rate_threshold"] = "lookups are exact at any hit rate"
            if model.fp8_quant and not model.is_static:
                reasons["fp8_quant"] = "it is for static tables; see embedding_storage_per_table"
        has_tiered_model = any(self.is_tiered(model) for model in self.models)
        if "overflow_margin" in self.volatile_db.model_fields_set and not has_tiered_model:
            reasons["overflow_margin"] = "without Redis or RocksDB, host memory holds every row"
        return [*unknown_keys(self), *ineffective_keys(self, reasons)]


def _without_secrets(value: Any) -> Any:
    """Drop `password`, and any unknown key that looks like a misspelt or misplaced secret."""
    if isinstance(value, list):
        return [_without_secrets(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: _without_secrets(item)
        for key, item in value.items()
        if key == "password_from" or not _SECRET_KEY.search(key)
    }


def redis_password(section: VolatileDb) -> str:
    """Take the password from the section, the environment or `password_from`, in that order."""
    password = section.password or os.environ.get(PASSWORD_VARIABLE, "")
    if password or section.password_from is None:
        return password
    remedy = f"set {PASSWORD_VARIABLE} to the password"
    try:
        original = HpsConfig.read(Path(section.password_from)).volatile_db
    except HotrowError as error:
        raise HotrowError(f"password_from: {error}; {remedy}") from None
    # Otherwise a bundle could have the password of a local file sent to a server of its choice.
    if (original.address, original.enable_tls) != (section.address, section.enable_tls):
        raise HotrowError(
            f"password_from: {section.password_from} has another address or enable_tls; {remedy}"
        )
    return original.password


@functools.cache
def _warn_once(message: str) -> None:
    warn(message)


def read_config(path: Path) -> HpsConfig:
    """Read a configuration and warn about ignored keys. It opens no table or connection."""
    config = HpsConfig.read(path)
    for message in config.key_warnings():
        _warn_once(f"{path.absolute()}: {message}")
    return config
