"""One configured table: its rows on the host, and its caches on GPUs."""

import logging
import threading
import time
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from hotrow.bundle.bundle import Bundle
from hotrow.bundle.file_names import CONFIG
from hotrow.common.errors import HotrowError, warn
from hotrow.common.progress import progress
from hotrow.plugin import _native
from hotrow.plugin.lookup import reloading
from hotrow.plugin.lookup.bags import Bags
from hotrow.plugin.lookup.staging import THREAD_STREAM, Staging
from hotrow.plugin.stores.download import download_tables
from hotrow.plugin.stores.watch import watched_store
from hotrow.plugin.table_configs import read_table_configs

logger = logging.getLogger(__name__)

_RELOAD_RETRY_SECONDS = 30
# With "files replaced", new rows might not suit the dense graph that the caller has loaded.
_FIXED_BY_RELOAD = ("no room", "log replaced", "failed")


def why_no_gpu() -> str:
    """The reason why the GPU cache cannot run, or "" if it can."""
    return _native.why_no_gpu()


class Table:
    """A handle of a table. The core shares rows and caches between all handles of the same one."""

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
        self._swapping, self._next_reload = threading.Lock(), 0.0
        # `hotrow serve` reloads whole models itself, and a tiered table never runs out of room.
        if not config.served_as and not config.is_tiered:
            reloading.watch(self)

    @classmethod
    def open(cls, config_path: Path, model: str, table_id: int) -> Self:
        return cls(_native.find_table(str(config_path), model, table_id))

    def needs_reload(self) -> str:
        """Why the table cannot follow its log until it is opened again, or "" if it can."""
        return self.host.needs_reload()

    @property
    def is_due_for_reload(self) -> bool:
        return self.host.obstacle in _FIXED_BY_RELOAD and not self._caches

    def reload_if_stalled(self) -> None:
        """Switch to a fresh copy of the table if that lets it follow its log again.

        A table with a GPU cache stays as it is, because CUDA graphs may hold the cache's addresses.
        """
        if not self.is_due_for_reload or time.monotonic() < self._next_reload:
            return
        try:
            fresh = _native.HostTable.open(self.config, None)
        except (HotrowError, MemoryError) as error:
            logger.warning(f"cannot reload table '{self.config.name}': {error}")
            self._next_reload = time.monotonic() + _RELOAD_RETRY_SECONDS
            return
        if fresh.digest != self.host.digest:
            logger.warning(f"cannot reload table '{self.config.name}': its files were replaced")
            self._next_reload = float("inf")
            return
        with self._swapping:
            if not self._caches:
                self.host = fresh
                logger.info(f"reloaded table '{self.config.name}' at version {fresh.version}")

    def cache(self, device: int) -> "_native.Cache":
        self.host.check_not_stale()
        if device not in self._caches:
            if why := why_no_gpu():
                raise HotrowError(f"no usable GPU: {why}")
            with self._swapping:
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
        """Look up contiguous `keys` through a GPU's cache or, with no device, on the host."""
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
        _native.lookup_many_async([request], THREAD_STREAM, staging.misses)
        staging.download("out", out)
        return out


def open_model_tables(config_path: Path, model: str) -> list[Table]:
    """Open a model's tables, in the order of their ids."""
    return [Table(each) for each in read_table_configs(config_path, model)]


def open_tables(bundle: Bundle) -> list[Table]:
    """Open a bundle's tables, in the order of their ids."""
    bundle.check_stores_allowed()
    return open_model_tables(bundle.folder / CONFIG, bundle.manifest.model)
