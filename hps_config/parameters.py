"""The configuration classes of HPS's Python API, which build the equivalent JSON document."""

import enum
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from hotrow.common.errors import HotrowError


class DatabaseType_t(enum.StrEnum):
    disabled = enum.auto()
    hash_map = enum.auto()
    parallel_hash_map = enum.auto()
    multi_process_hash_map = enum.auto()
    redis_cluster = enum.auto()
    rocks_db = enum.auto()


class DatabaseOverflowPolicy_t(enum.StrEnum):
    evict_random = enum.auto()
    evict_least_used = enum.auto()
    evict_oldest = enum.auto()


class UpdateSourceType_t(enum.StrEnum):
    null = enum.auto()
    kafka_message_queue = enum.auto()


class EmbeddingCacheType_t(enum.StrEnum):
    Dynamic = enum.auto()
    Static = enum.auto()
    UVM = enum.auto()
    stochastic = enum.auto()


class _Parameters:
    """Keeps only the arguments that were given, so that the JSON's own defaults apply."""

    _ARGUMENTS: ClassVar[str]
    """The constructor's arguments in HPS's order, separated by spaces.

    `name=key` is an argument whose JSON key has another name, and `name=` one with no JSON key.
    """
    _REQUIRED: ClassVar[str] = ""

    def __init__(self, *positional: Any, **named: Any) -> None:
        class_name, json_keys = type(self).__name__, self._json_keys()
        if len(positional) > len(json_keys):
            raise TypeError(f"{class_name} takes at most {len(json_keys)} positional arguments")
        by_position = dict(zip(json_keys, positional, strict=False))
        if repeated := by_position.keys() & named.keys():
            raise TypeError(f"{class_name} got {', '.join(sorted(repeated))} twice")
        self.arguments = by_position | named
        if missing := [name for name in self._REQUIRED.split() if name not in self.arguments]:
            raise TypeError(f"{class_name}: expected {', '.join(missing)}")
        self.section: dict[str, Any] = {}
        for name, value in self.arguments.items():
            # An argument that HPS lacks is passed on, since it may be one of hotrow's own keys.
            if key := json_keys.get(name, name):
                self.section[key] = value

    @classmethod
    def _json_keys(cls) -> dict[str, str]:
        keys = {}
        for item in cls._ARGUMENTS.split():
            name, has_other_key, key = item.partition("=")
            keys[name] = key if has_other_key else name
        return keys


class VolatileDatabaseParams(_Parameters):
    _ARGUMENTS = """type address user_name password num_partitions allocation_rate
        shared_memory_size shared_memory_name shared_memory_auto_remove num_node_connections
        max_batch_size enable_tls tls_ca_certificate tls_client_certificate tls_client_key
        tls_server_name_identification overflow_margin overflow_policy overflow_resolution_target
        initialize_after_startup initial_cache_rate cache_missed_embeddings update_filters"""


class PersistentDatabaseParams(_Parameters):
    _ARGUMENTS = """backend=type path num_threads read_only max_batch_size initialize_after_startup
        update_filters"""


class UpdateSourceParams(_Parameters):
    _ARGUMENTS = """type brokers metadata_refresh_interval_ms receive_buffer_size poll_timeout_ms
        max_batch_size failure_backoff_ms max_commit_interval"""


class InferenceParams(_Parameters):
    """One model. The arguments that describe HugeCTR's dense network have no effect."""

    _ARGUMENTS = """model_name=model max_batchsize=max_batch_size hit_rate_threshold
        dense_model_file= sparse_model_files=sparse_files device_id=
        use_gpu_embedding_cache=gpucache cache_size_percentage=gpucacheper i64_input_key=
        use_mixed_precision= scaler= use_algorithm_search= use_cuda_graph=
        number_of_worker_buffers_in_pool=num_of_worker_buffer_in_pool
        number_of_refresh_buffers_in_pool=num_of_refresher_buffer_in_pool thread_pool_size
        cache_refresh_percentage_per_iteration deployed_devices=deployed_device_list
        default_value_for_each_table volatile_db= persistent_db= update_source=
        maxnum_des_feature_per_sample= refresh_delay refresh_interval
        maxnum_catfeature_query_per_table_per_sample embedding_vecsize_per_table
        embedding_table_names network_file= label_dim= slot_num= non_trainable_params_file=
        use_static_table embedding_cache_type use_context_stream fuse_embedding_table
        use_hctr_cache_implementation init_ec enable_pagelock fp8_quant"""
    _REQUIRED = """model_name max_batchsize hit_rate_threshold dense_model_file sparse_model_files
        use_gpu_embedding_cache cache_size_percentage i64_input_key"""


def _absolute(location: str | os.PathLike[str]) -> str:
    """A relative path means the working folder, not the folder that the JSON is written to."""
    return str(location) if "://" in str(location) else str(Path(location).absolute())


class ParameterServerConfig:
    """The first three arguments map each model's name to a list with an item for each table."""

    def __init__(
        self,
        emb_table_name: Mapping[str, Sequence[str]],
        embedding_vec_size: Mapping[str, Sequence[int]],
        max_feature_num_per_sample_per_emb_table: Mapping[str, Sequence[int]],
        inference_params_array: Sequence[InferenceParams],
        volatile_db: VolatileDatabaseParams | None = None,
        persistent_db: PersistentDatabaseParams | None = None,
        update_source: UpdateSourceParams | None = None,
    ) -> None:
        key_sizes = {bool(each.arguments["i64_input_key"]) for each in inference_params_array}
        if len(key_sizes) != 1:
            raise HotrowError(
                "inference_params_array needs one or more models, all with the same i64_input_key"
            )
        by_table = {
            "embedding_table_names": emb_table_name,
            "embedding_vecsize_per_table": embedding_vec_size,
            "maxnum_catfeature_query_per_table_per_sample": (
                max_feature_num_per_sample_per_emb_table
            ),
        }
        models = [
            {
                "deployed_device_list": [each.arguments.get("device_id", 0)],
                "default_value_for_each_table": [0.0],
                **each.section,
                **{key: lists.get(each.section["model"]) for key, lists in by_table.items()},
                "sparse_files": list(map(_absolute, each.section["sparse_files"])),
            }
            for each in inference_params_array
        ]
        self.document: dict[str, Any] = {"supportlonglong": key_sizes.pop(), "models": models}
        for key, shared in (
            ("volatile_db", volatile_db),
            ("persistent_db", persistent_db),
            ("update_source", update_source),
        ):
            # A section may also be given with a model. The first one that is given applies to all.
            candidates = [shared, *(each.arguments.get(key) for each in inference_params_array)]
            given = [candidate for candidate in candidates if candidate is not None]
            if given:
                self.document[key] = {
                    name: _absolute(value) if name == "path" else value
                    for name, value in given[0].section.items()
                }
