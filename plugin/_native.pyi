# Device memory and streams are passed as integer addresses; 0 is a null pointer.
from collections.abc import Callable, Sequence
from typing import ClassVar, overload

import numpy as np
from numpy.typing import NDArray

from hotrow.common.errors import HotrowError

class NativeError(HotrowError): ...

class CacheSettings:
    fraction: float
    budget_bytes: int | None
    adaptive: bool
    start_warm: bool
    index: str

class TableConfig:
    model: str
    name: str
    folder: str
    default_value: float
    keys_are_32_bit: bool
    cache: CacheSettings
    width: int
    storage: str

class CachePlan:
    capacity: int
    index_on_host: bool
    row_bytes: int
    index_bytes: int
    total_bytes: int

class Combiner:
    __members__: ClassVar[dict[str, Combiner]]

class Pooling:
    @overload
    def __init__(self) -> None: ...
    @overload
    def __init__(
        self, combiner: Combiner, bags: int, offsets: int, weights: int, padding_key: int | None, /
    ) -> None: ...

class HostTable:
    row_count: int
    duplicate_keys: int
    index_bytes: int
    bytes: int
    @staticmethod
    def open(config: TableConfig, progress: Callable[[int, int], None] | None, /) -> HostTable: ...
    def lookup(
        self, keys: NDArray[np.int64], default_value: float, pooling: Pooling, /
    ) -> NDArray[np.float32]: ...

def read_config(path: str, /) -> list[TableConfig]: ...
def find_table(path: str, model: str, table_id: int, /) -> TableConfig: ...
def plan_cache(table: TableConfig, rows: int, free_bytes: int, /) -> CachePlan: ...
def read_hot_keys(folder: str, /) -> NDArray[np.int64] | None: ...
def write_hot_keys(folder: str, keys: NDArray[np.int64], /) -> None: ...
def register_plugins() -> None: ...
def why_no_gpu() -> str: ...

# A host-only build has none of what follows.

class DeviceBuffer:
    bytes: int
    address: int
    def __init__(self, device: int, size: int, /) -> None: ...
    def upload(self, source: int, size: int, stream: int, /) -> None: ...
    def download(self, target: int, size: int, stream: int, /) -> None: ...

class CacheCounters:
    hits: int
    misses: int
    absent: int
    admissions: int
    evictions: int

class Cache:
    plan: CachePlan
    @staticmethod
    def open(config: TableConfig, table: HostTable, device: int, /) -> Cache: ...
    def counters(self) -> CacheCounters: ...
    def prefetch(self, keys: NDArray[np.int64], /) -> None: ...
    def hot_keys(self) -> NDArray[np.int64]: ...

class LookupRequest:
    def __init__(
        self,
        cache: Cache,
        keys: int,
        keys_are_int64: bool,
        count: int,
        out: int,
        out_is_fp16: bool,
        pooling: Pooling,
        live_samples: int,
        keys_per_sample: int,
        /,
    ) -> None: ...

class Interaction:
    def __init__(
        self, cache: Cache, keys_per_sample: int, columns: Sequence[int], portable: bool, /
    ) -> None: ...
    def run_async(
        self,
        keys: int,
        keys_are_int64: bool,
        dense: int,
        out: int,
        is_fp16: bool,
        samples: int,
        live_samples: int,
        stream: int,
        /,
    ) -> None: ...

def exchange_device(device: int, /) -> int: ...
def synchronize(stream: int, /) -> None: ...
def lookup_async(
    cache: Cache,
    keys: int,
    keys_are_int64: bool,
    count: int,
    out: int,
    out_is_fp16: bool,
    stream: int,
    /,
) -> None: ...
def lookup_many_async(requests: Sequence[LookupRequest], stream: int, /) -> None: ...
def plain_gather_async(
    cache: Cache,
    gpu_rows: int,
    gpu_row_count: int,
    positions: int,
    count: int,
    out: int,
    stream: int,
    /,
) -> None: ...
