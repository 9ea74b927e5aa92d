"""The sections of the HPS JSON that describe Redis, RocksDB and Kafka."""

import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    WithJsonSchema,
    model_validator,
)

from hotrow.common.document import Document

Count = Annotated[int, Field(ge=1, le=2**63 - 1)]
Share = Annotated[float, Field(ge=0, le=1)]
Text = Annotated[str, Field(min_length=1)]
Milliseconds = Annotated[int, Field(ge=1, le=2**31 - 1)]
NO_LIMIT = 2**64 - 1
_ADDRESS = re.compile(r"\s*(?:\w+://)?(?:\[([\w:.%]+)\]|([\w.-]+))(?::(\d{1,5}))?/?\s*")


class Section(Document):
    """Keeps the keys that it does not know, so that they can be reported.

    A password may lie under any such key, or in what was meant as a section, so neither is shown.
    """

    model_config = ConfigDict(extra="allow", hide_input_in_errors=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unquoted(cls, data: Any) -> Any:
        if isinstance(data, str | list):
            found = "a string" if isinstance(data, str) else f"a list of {len(data)}"
            raise ValueError(f"found {found}, expected an object")
        return data

    def __repr_args__(self) -> Iterator[tuple[str | None, Any]]:
        unknown = self.model_extra or {}
        return (argument for argument in super().__repr_args__() if argument[0] not in unknown)


def _spelled(**aliases: str) -> tuple[BeforeValidator, WithJsonSchema]:
    """For an enum: each name, with its other spellings separated by spaces."""
    names = {alias: name for name, others in aliases.items() for alias in [name, *others.split()]}

    def canonical(value: Any) -> Any:
        return names.get(value, value) if isinstance(value, str) else value

    return BeforeValidator(canonical), WithJsonSchema({"enum": list(names)})


def _check_pattern(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f'found "{pattern}", expected a regular expression: {error}') from None
    return pattern


def _check_password(value: Any) -> Any:
    if not isinstance(value, str):
        raise ValueError("found no string, expected one in double quotes")
    return value


def _check_no_login(value: Any) -> Any:
    """Addresses are quoted in errors and logs, ours and the libraries'."""
    if re.search("[@=?]", str(value)):
        raise ValueError("found a login or an option, expected only host:port items")
    return value


def split_addresses(text: str) -> list[tuple[str, int]]:
    """Of "host:port" items, separated by commas or semicolons."""
    addresses = []
    for item in re.split("[,;]", text):
        found = _ADDRESS.fullmatch(item)
        host = (found[1] or found[2]) if found else ""
        is_name = all(0 < len(label) < 64 for label in host.removesuffix(".").split("."))
        if not found or not is_name or int(found[3] or 0) > 65535:
            raise ValueError(f'found "{text}", expected host:port items, separated by commas')
        addresses.append((host, int(found[3] or 6379)))
    return addresses


def _check_addresses(text: str) -> str:
    split_addresses(text)
    return text


Addresses = Annotated[str, BeforeValidator(_check_no_login), AfterValidator(_check_addresses)]
VolatileType = Annotated[
    Literal["disabled", "hash_map", "parallel_hash_map", "multi_process_hash_map", "redis_cluster"],
    *_spelled(
        disabled="disable none",
        hash_map="hashmap hash map",
        parallel_hash_map="parallel_hashmap parallel_hash parallel_map",
        multi_process_hash_map="multi_process_hashmap multi_process_hash multi_process_map",
        redis_cluster="redis",
    ),
]
PersistentType = Annotated[
    Literal["disabled", "rocks_db"], *_spelled(disabled="disable none", rocks_db="rocksdb rocks")
]
UpdateSourceType = Annotated[
    Literal["null", "kafka_message_queue"],
    *_spelled(null="none", kafka_message_queue="kafka kafka_mq"),
]
OverflowPolicy = Annotated[
    Literal["evict_random", "evict_least_used", "evict_oldest"],
    *_spelled(evict_random="random", evict_least_used="least_used", evict_oldest="oldest"),
]


class Database(Section):
    max_batch_size: Count = 65536
    max_get_batch_size: Count | None = None
    max_set_batch_size: Count | None = None
    initialize_after_startup: bool = True
    update_filters: list[Annotated[str, AfterValidator(_check_pattern)]] = ["^hps_.+$"]  # noqa: RUF012

    @property
    def keys_per_read(self) -> int:
        return self.max_get_batch_size or self.max_batch_size

    @property
    def keys_per_write(self) -> int:
        return self.max_set_batch_size or self.max_batch_size

    def takes_updates(self, model: str, tag: str) -> bool:
        """A filter may match the model's name, as it does in HPS, or the table's whole tag."""
        return any(re.fullmatch(f, name) for f in self.update_filters for name in (model, tag))


class VolatileDb(Database):
    type: VolatileType = "parallel_hash_map"
    address: Addresses = "127.0.0.1:7000"
    user_name: str = "default"
    password: Annotated[str, BeforeValidator(_check_password)] = Field(default="", repr=False)
    num_partitions: Count = Field(default_factory=lambda: min(16, os.cpu_count() or 1))
    num_node_connections: Count = 5
    enable_tls: bool = False
    tls_ca_certificate: str = "cacertbundle.crt"
    tls_client_certificate: str = "client_cert.pem"
    tls_client_key: str = "client_key.pem"
    tls_server_name_identification: str = "redis.localhost"
    overflow_margin: Annotated[int, Field(ge=1, le=NO_LIMIT)] = NO_LIMIT
    overflow_policy: OverflowPolicy = "evict_random"
    overflow_resolution_target: Share = 0.8
    initial_cache_rate: Share = 1.0
    cache_missed_embeddings: bool = False
    refresh_time_after_fetch: bool = True

    # No effect, whatever they hold; see remarks.py.
    allocation_rate: Any = None
    shared_memory_size: Any = None
    shared_memory_name: Any = None
    shared_memory_auto_remove: Any = None
    algorithm: Any = None

    @model_validator(mode="after")
    def _tls_is_meant(self) -> Self:
        """The scheme is otherwise ignored, and the password would travel in the clear."""
        if "rediss://" in self.address.lower() and not self.enable_tls:
            raise ValueError("found rediss:// in address, expected enable_tls to be true too")
        return self


class PersistentDb(Database):
    type: PersistentType = "disabled"
    path: Text = Field(default_factory=lambda: str(Path(tempfile.gettempdir(), "rocksdb")))
    num_threads: Annotated[int, Field(ge=1, le=1024)] = 16
    read_only: bool = False


class UpdateSource(Section):
    type: UpdateSourceType = "null"
    brokers: Annotated[Text, BeforeValidator(_check_no_login)] = "127.0.0.1:9092"
    metadata_refresh_interval_ms: Annotated[int, Field(ge=1, le=3_600_000)] = 30_000
    receive_buffer_size: Annotated[int, Field(ge=1, le=100_000_000)] = 262_144
    poll_timeout_ms: Milliseconds = 500
    failure_backoff_ms: Milliseconds = 50
    max_batch_size: Count = 8192
    max_receive_buffer_size: Count | None = None
    max_commit_interval: Annotated[int, Field(ge=1, le=1_000_000)] = 32

    @property
    def rows_per_version(self) -> int:
        return self.max_receive_buffer_size or self.max_batch_size
