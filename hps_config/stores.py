"""The sections of the HPS JSON that describe Redis, RocksDB and Kafka."""

import re
import tempfile
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from hotrow.hps_config.fields import (
    Flag,
    MayBeQuoted,
    Milliseconds,
    Section,
    Share,
    Size,
    Text,
    with_aliases,
)

NO_LIMIT = 2**64 - 1
_DEFAULT_REDIS_PORT = 6379
_ADDRESS = re.compile(
    r"""\s* (?:\w+://)?
    (?: \[ (?P<ipv6>[\w:.%]+) \] | (?P<name>[\w.-]+) )
    (?: : (?P<port>\d{1,5}) )? /? \s*""",
    re.VERBOSE,
)


def _check_pattern(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f'"{pattern}" is not a regular expression: {error}') from None
    return pattern


def _check_password(value: Any) -> Any:
    """Pydantic's own error would quote the value."""
    if not isinstance(value, str):
        raise ValueError("it must be a string, in double quotes")
    return value


def _check_no_login(value: Any) -> Any:
    """Addresses appear in errors and logs, so they must not hold credentials."""
    if re.search("[@=?]", str(value)):
        raise ValueError("found a login or an option, expected only host:port items")
    return value


def split_addresses(text: str) -> list[tuple[str, int]]:
    """Parse "host:port" items that are separated by commas or semicolons."""
    invalid = ValueError(f'found "{text}", expected host:port items, separated by commas')
    addresses = []
    for item in re.split("[,;]", text):
        match = _ADDRESS.fullmatch(item)
        if match is None:
            raise invalid
        host, port = match["ipv6"] or match["name"], int(match["port"] or _DEFAULT_REDIS_PORT)
        labels = host.removesuffix(".").split(".")
        if port > 65535 or not all(0 < len(label) < 64 for label in labels):
            raise invalid
        addresses.append((host, port))
    return addresses


def _check_addresses(text: str) -> str:
    split_addresses(text)
    return text


Addresses = Annotated[str, BeforeValidator(_check_no_login), AfterValidator(_check_addresses)]
Password = Annotated[
    str, Field(json_schema_extra={"writeOnly": True}), BeforeValidator(_check_password)
]
VolatileType = Annotated[
    Literal["disabled", "hash_map", "parallel_hash_map", "multi_process_hash_map", "redis_cluster"],
    *with_aliases(
        disabled=["disable", "none"],
        hash_map=["hashmap", "hash", "map"],
        parallel_hash_map=["parallel_hashmap", "parallel_hash", "parallel_map"],
        multi_process_hash_map=["multi_process_hashmap", "multi_process_hash", "multi_process_map"],
        redis_cluster=["redis"],
    ),
]
PersistentType = Annotated[
    Literal["disabled", "rocks_db"],
    *with_aliases(disabled=["disable", "none"], rocks_db=["rocksdb", "rocks"]),
]
UpdateSourceType = Annotated[
    Literal["null", "kafka_message_queue"],
    *with_aliases(null=["none"], kafka_message_queue=["kafka", "kafka_mq"]),
]
OverflowPolicy = Annotated[
    Literal["evict_random", "evict_least_used", "evict_oldest"],
    *with_aliases(
        evict_random=["random"], evict_least_used=["least_used"], evict_oldest=["oldest"]
    ),
]


class Database(Section):
    """The keys that `volatile_db` and `persistent_db` have in common."""

    max_batch_size: Size = 65536
    max_get_batch_size: Size | None = None
    max_set_batch_size: Size | None = None
    initialize_after_startup: Flag = True
    update_filters: list[Annotated[str, AfterValidator(_check_pattern)]] = ["^hps_.+$"]  # noqa: RUF012

    @property
    def keys_per_read(self) -> int:
        return self.max_get_batch_size or self.max_batch_size

    @property
    def keys_per_write(self) -> int:
        return self.max_set_batch_size or self.max_batch_size

    def takes_updates(self, model: str, tag: str) -> bool:
        """A filter may match the model's name, as it does in HPS, or the table's whole tag."""
        return any(
            re.fullmatch(pattern, model) or re.fullmatch(pattern, tag)
            for pattern in self.update_filters
        )


class VolatileDb(Database):
    """Redis, or the size and eviction policy of the cache in host memory."""

    type: VolatileType = "parallel_hash_map"
    address: Addresses = "127.0.0.1:7000"
    user_name: str = "default"
    password: Password = Field(default="", repr=False)
    password_from: Text | None = None
    # HPS's default depends on the number of cores, so two machines could disagree about one Redis.
    num_partitions: Size = 16
    num_node_connections: Size = 5
    enable_tls: Flag = False
    tls_ca_certificate: str = "cacertbundle.crt"
    tls_client_certificate: str = "client_cert.pem"
    tls_client_key: str = "client_key.pem"
    tls_server_name_identification: str = "redis.localhost"
    tls_verify_server_name: Flag = True
    overflow_margin: Annotated[int, Field(ge=1, le=NO_LIMIT), MayBeQuoted] = NO_LIMIT
    overflow_policy: OverflowPolicy = "evict_random"
    overflow_resolution_target: Share = 0.8
    initial_cache_rate: Share = 1.0
    cache_missed_embeddings: Flag = False
    refresh_time_after_fetch: Flag = True

    # These are accepted with any value and have no effect. ignored_keys.py gives the reasons.
    allocation_rate: Any = None
    shared_memory_size: Any = None
    shared_memory_name: Any = None
    shared_memory_auto_remove: Any = None
    algorithm: Any = None

    @model_validator(mode="after")
    def _check_tls_scheme(self) -> Self:
        """The scheme is otherwise ignored, so the password would be sent unencrypted."""
        if "rediss://" in self.address.lower() and not self.enable_tls:
            raise ValueError("address has rediss://, so enable_tls must be true")
        return self


class PersistentDb(Database):
    """RocksDB."""

    type: PersistentType = "disabled"
    path: Text = Field(default_factory=lambda: str(Path(tempfile.gettempdir(), "rocksdb")))
    num_threads: Annotated[int, Field(ge=1, le=1024), MayBeQuoted] = 16
    read_only: Flag = False

    @property
    def has_default_path(self) -> bool:
        return "path" not in self.model_fields_set


class UpdateSource(Section):
    """Kafka."""

    type: UpdateSourceType = "null"
    brokers: Annotated[Text, BeforeValidator(_check_no_login)] = "127.0.0.1:9092"
    metadata_refresh_interval_ms: Annotated[int, Field(ge=1, le=3_600_000), MayBeQuoted] = 30_000
    receive_buffer_size: Annotated[int, Field(ge=1, le=100_000_000), MayBeQuoted] = 262_144
    poll_timeout_ms: Milliseconds = 500
    failure_backoff_ms: Milliseconds = 50
    max_batch_size: Size = 8192
    max_receive_buffer_size: Size | None = None
    max_commit_interval: Annotated[int, Field(ge=1, le=1_000_000), MayBeQuoted] = 32

    @property
    def rows_per_version(self) -> int:
        return self.max_receive_buffer_size or self.max_batch_size
