"""One configured table: its rows on the host, and its caches on GPUs."""

from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from hotrow.bundle.bundle import CONFIG, Bundle
from hotrow.common.errors import HotrowError, warn
from hotrow.common.progress import progress
from hotrow.plugin import _native
from hotrow.plugin.lookup.bags import Bags
from hotrow.plugin.lookup.staging import THREAD_STREAM, Staging
from hotrow.plugin.stores.download import download_tables
from hotrow.plugin.stores.watch import watched_store


def why_no_gpu() -> str:
    """Empty when the GPU cache can run."""
    return _native.why_no_gpu()


class Table:
    """A handle: the core shares rows and caches between all handles of the same table."""

    def __init__(self, config: _native.TableConfig) -> None:
        self.config = config
        download_tables([config])
        self._store = watched_store(config) if config.needs_store else None
        with progress(f"load {config.name}", only_if_slow=True) as report:
            self.host = _native.HostTable.open(config, report)
        if self.host.duplicate_keys:
            warn(
                f"{config.folder}: {self.host.duplicate_keys} keys repeat an earlier one; "
                "each key keeps its last row"
            )
        self._caches: dict[int, _native.Cache] = {}
        self._staging: dict[int, Staging] = {}

    @classmethod
    def open(cls, config_path: Path, model: str, table_id: int) -> Self:
        return cls(_native.find_table(str(config_path), model, table_id))

    def cache(self, device: int) -> "_native.Cache":
        if device not in self._caches:
            if why := why_no_gpu():
                raise HotrowError(f"no usable GPU: {why}")
            self._staging[device] = Staging(device)
            self._caches[device] = _native.Cache.open(self.config, self.host, device)
        return self._caches[device]

    def lookup(
        self,
        keys: NDArray[np.int64],
        device: int | None = None,
        bags: Bags | None = None,
        as_fp16: bool = False,
    ) -> NDArray[Any]:
        """Rows for contiguous `keys`, through a GPU's cache or, with no device, on the host."""
        shape = (*(keys.shape if bags is None else [bags.count]), self.config.width)
        dtype = np.float16 if as_fp16 else np.float32
        if device is None:
            pooling = bags.pooling(lambda _, a: a.ctypes.data) if bags else _native.Pooling()
            rows = self.host.lookup(keys, self.config.default_value, pooling)
            return rows.reshape(shape).astype(dtype, copy=False)
        cache, staging = self.cache(device), self._staging[device]
        out = np.empty(shape, dtype)
        request = _native.LookupRequest(
            cache,
            staging.upload("keys", keys),
            True,
            keys.size,
            staging.reserve("out", out.nbytes),
            as_fp16,
            bags.pooling(staging.upload) if bags else _native.Pooling(),
            0,
            0,
        )
        _native.lookup_many_async([request], THREAD_STREAM)
        staging.download("out", out)
        return out


def open_model_tables(config_path: Path, model: str) -> list[Table]:
    """By table id."""
    return [Table(each) for each in _native.read_config(str(config_path)) if each.model == model]


def open_tables(bundle: Bundle) -> list[Table]:
    """The bundle's tables, by table id."""
    bundle.check_stores_allowed()
    return open_model_tables(bundle.folder / CONFIG, bundle.manifest.model)
