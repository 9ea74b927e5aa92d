"""HPS's Python configuration classes, under their own names. Together they spell its JSON."""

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
    """In HPS's order. `name=key` has another name in the JSON, and `name=` has none."""
    _REQUIRED: ClassVar[str] = ""

    def __init__(self, *positional: Any, **named: Any) -> None:
        keys = {item.partition("=")[0]: item.rpartition("=")[2] for item in self._ARGUMENTS.split()}
        given = dict(zip(keys, positional, strict=False))
        if len(positional) > len(keys) or given.keys() & named.keys():
            raise TypeError(f"{type(self).__name__}: found too many arguments, or one given twice")
        self.arguments = given | named
        if missing := [name for name in self._REQUIRED.split() if name not in self.arguments]:
            raise TypeError(f"{type(self).__name__}: expected {', '.join(missing)}")
        # Any other argument is a key of the JSON, which knows hotrow's own and warns of the rest.
        self.section = {
            key: value for name, value in self.arguments.items() if (key := keys.get(name, name))
        }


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
    """The JSON is written elsewhere, and the caller meant the working folder."""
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
        if len(widths := {bool(p.arguments["i64_input_key"]) for p in inference_params_array}) != 1:
            raise HotrowError("inference_params_array: expected models with one i64_input_key")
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
                **{key: given.get(each.section["model"]) for key, given in by_table.items()},
                "sparse_files": list(map(_absolute, each.section["sparse_files"])),
            }
            for each in inference_params_array
        ]
        self.document: dict[str, Any] = {"supportlonglong": widths.pop(), "models": models}
        for key, shared in (
            ("volatile_db", volatile_db),
            ("persistent_db", persistent_db),
            ("update_source", update_source),
        ):
            choices = (shared, *(each.arguments.get(key) for each in inference_params_array))
            if chosen := next(filter(None, choices), None):
                self.document[key] = {
                    name: _absolute(value) if name == "path" else value
                    for name, value in chosen.section.items()
                }
