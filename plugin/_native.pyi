# Device memory and streams are passed as integer addresses; 0 is a null pointer.
from collections.abc import Callable, Sequence
from typing import ClassVar, overload

import numpy as np
from numpy.typing import NDArray

from hotrow.common.errors import HotrowError

class NativeError(HotrowError): ...
class StoreError(NativeError): ...
class DeviceError(NativeError): ...

class CacheSettings:
    fraction: float
    budget_bytes: int | None
    adaptive: bool
    start_warm: bool
    index: str
    processes: int
    devices: list[int]

class TableConfig:
    model: str
    name: str
    path: str
    table_id: int
    served_as: str
    url: str
    is_tiered: bool
    needs_store: bool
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
    warm_rows: int
    warm_bytes: int

class TableShape:
    rows: int
    spare_rows: int
    is_direct: bool
    bytes: int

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
    version: int
    index_bytes: int
    bytes: int
    digest: int
    obstacle: str
    @staticmethod
    def open(config: TableConfig, progress: Callable[[int, int], None] | None, /) -> HostTable: ...
    def lookup(
        self,
        keys: NDArray[np.int64],
        default_value: float,
        pooling: Pooling,
    ) -> NDArray[np.float32]: ...
    def check_not_stale(self) -> None: ...
    def needs_reload(self) -> str: ...

class ReleaseFollower:
    def __init__(
        self,
        config_path: str,
        tables: Sequence[HostTable],
        weights: str,
        takes_offers: bool,
        is_reloaded: bool,
        is_draft: bool,
        /,
    ) -> None: ...
    def offer(self, weights: str, failure: str, /) -> list[str]: ...

class ReadTransaction:
    def __init__(self, model: ReleaseFollower, uses_gpu: bool, /) -> None: ...
    def begin(self) -> str: ...
    def finish(self) -> int | None: ...

class ModelProgress:
    version: int
    time: float
    lag_seconds: float

def model_progress(table: HostTable, /) -> ModelProgress: ...

class DlpackTensor:
    address: int
    shape: list[int]
    strides: list[int] | None
    dtype: str
    device: int | None
    def __init__(self, capsule: object, /) -> None: ...

class LogRecord:
    version: int
    upserts: int
    deletes: int
    start: int
    note_offset: int
    keys_offset: int
    rows_offset: int
    header: bytes
    end: int

class UpdateLog:
    descriptor: int
    is_current: bool
    lineage: int
    table_digest: int | None
    end: int
    @staticmethod
    def open(folder: str, width: int, /) -> UpdateLog | None: ...
    def read_new(self) -> list[LogRecord]: ...
    def check_tail(self) -> None: ...
    def check(self, record: LogRecord, /) -> None: ...
    def check_is_for(self, digest: int, sample_checksum: int, /) -> None: ...
    def replay(
        self, records: Sequence[LogRecord], /
    ) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.uint64]]: ...

class StatusLock:
    def __init__(self, folder: str, /) -> None: ...
    def post_refusal(self) -> None: ...
    def withdraw(self) -> None: ...

class FollowerStatus:
    version: int
    room: int
    obstacle: str

def sample_checksum(folder: str, /) -> int: ...
def has_refusal(folder: str, /) -> bool: ...
def crc32c(data: NDArray[np.uint8], so_far: int, /) -> int: ...
def check_rows(
    config: TableConfig, keys: NDArray[np.int64], rows: NDArray[np.float32], /
) -> None: ...
def read_statuses(folder: str, /) -> list[FollowerStatus]: ...
def store_socket(config: TableConfig, /) -> str: ...
def shape_of_files(config: TableConfig, /) -> TableShape: ...
def shape_table(config: TableConfig, rows: int, /) -> TableShape: ...
def available_memory(root: str, /) -> int | None: ...
def read_config(path: str, /) -> list[TableConfig]: ...
def find_table(path: str, model: str, table_id: int, /) -> TableConfig: ...
def plan_cache(table: TableConfig, shape: TableShape, free_bytes: int, /) -> CachePlan: ...
def farmhash(text: str | bytes, /) -> int: ...
def read_hot_keys(folder: str, /) -> NDArray[np.int64] | None: ...
def with_cached_share(table: TableConfig, model_rows: list[int], /) -> TableConfig: ...
def write_hot_keys(folder: str, keys: NDArray[np.int64], /) -> None: ...
def register_plugins() -> None: ...
def cuda_version() -> int: ...
def cuda_architectures() -> str: ...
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
    def open(
        config: TableConfig, table: HostTable, device: int, /, partition: int = 0
    ) -> Cache: ...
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
        key_stride: int = 1,
        negative_offset: int = 0,
        out_stride: int = 0,
        fp8_scale: int = 0,
    ) -> None: ...

class MissBuffer:
    bytes: int
    def __init__(self, smallest_table_bytes: int = ...) -> None: ...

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

def gpu_fault() -> str: ...
def exchange_device(device: int, /) -> int: ...
def download(target: int, source: int, size: int, stream: int, /) -> None: ...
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
def lookup_many_async(
    requests: Sequence[LookupRequest], stream: int, /, misses: MissBuffer | None = None
) -> None: ...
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
def exit_with_parent() -> None: ...

class Measurement:
    name: str
    description: str
    bounds: list[float]
    labels: list[tuple[str, str]]
    value: float
    times: int

class Meter:
    def __init__(self, config: TableConfig, measured: HostTable | Cache, /) -> None: ...
    def read(self) -> list[Measurement]: ...
