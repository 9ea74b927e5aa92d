"""`hotrow.HPS`: lookups in the tables of an HPS configuration."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from hotrow.common.errors import HotrowError
from hotrow.hps_config.config import read_config
from hotrow.hps_config.table import as_keys
from hotrow.plugin import _native
from hotrow.plugin.bags import Bags
from hotrow.plugin.table import Table, why_no_gpu


def _is_fp16(dtype: DTypeLike) -> bool:
    if np.dtype(dtype) not in (np.float32, np.float16):
        raise HotrowError(f"dtype: found {np.dtype(dtype)}, expected float32 or float16")
    return bool(np.dtype(dtype) == np.float16)


class HPS:
    """Exact lookups: the stored row, or the table's default for an absent key.

    They go through a GPU's cache where there is one, and run on the host otherwise. `device_id`
    defaults to the first of the model's `deployed_device_list`. Threads may share an instance.
    """

    def __init__(self, ps_config: str | os.PathLike[str]) -> None:
        self._path = Path(ps_config)
        self._models = {entry.model: entry for entry in read_config(self._path).models}
        self._tables: dict[str, list[Table]] = {name: [] for name in self._models}
        for config in _native.read_config(str(self._path)):
            self._tables[config.model].append(Table(config))
        self._has_gpu = not why_no_gpu()

    def lookup(
        self,
        keys: ArrayLike,
        model_name: str,
        table_id: int,
        device_id: int | None = None,
        *,
        dtype: DTypeLike = np.float32,
    ) -> NDArray[Any]:
        """Keys [n], or of any other shape, give rows [n, D], as float32 or float16."""
        table, device = self._table(model_name, table_id), self._device(model_name, device_id)
        return table.lookup(self._keys(keys, table), device, None, _is_fp16(dtype))

    def lookup_pooled(
        self,
        keys: ArrayLike,
        model_name: str,
        table_id: int,
        device_id: int | None = None,
        *,
        combiner: str = "sum",
        offsets: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        padding_key: int | None = None,
        dtype: DTypeLike = np.float32,
    ) -> NDArray[Any]:
        """One row for each bag of keys; an empty bag gives zeros.

        Bags are the rows of `keys` [bags, size], or, with `offsets` [bags + 1], ranges of `keys`
        [n]. `padding_key` is left out of every bag. `combiner` is "sum" of weight x row, "mean"
        (divided by the weights' sum) or "sqrtn" (divided by the root of their squares' sum).
        """
        table = self._table(model_name, table_id)
        array = self._keys(keys, table)
        bags = Bags.of(array, combiner, offsets, weights, padding_key)
        return table.lookup(array, self._device(model_name, device_id), bags, _is_fp16(dtype))

    def prefetch(
        self, keys: ArrayLike, model_name: str, table_id: int, device_id: int | None = None
    ) -> None:
        """Cache these keys' rows, earliest first, as far as they fit. Without a GPU, a no-op."""
        table = self._table(model_name, table_id)
        array = self._keys(keys, table)
        if (device := self._device(model_name, device_id)) is not None:
            table.cache(device).prefetch(array)

    def counters(
        self, model_name: str, table_id: int, device_id: int | None = None
    ) -> dict[str, int]:
        """A GPU cache's `hits`, `misses`, `absent`, `admissions` and `evictions` so far."""
        counters = self._cache(model_name, table_id, device_id).counters()
        names = ("hits", "misses", "absent", "admissions", "evictions")
        return {name: getattr(counters, name) for name in names}

    def save_hot_keys(self, model_name: str, table_id: int, device_id: int | None = None) -> None:
        """Write what a GPU's cache holds to the table's folder, for later caches to start from."""
        keys = self._cache(model_name, table_id, device_id).hot_keys()
        _native.write_hot_keys(self._table(model_name, table_id).config.folder, keys)

    def _table(self, model_name: str, table_id: int) -> Table:
        if model_name not in self._tables:
            raise HotrowError(
                f"{self._path}: found no model named {model_name!r}, "
                f"expected one of {', '.join(self._tables)}"
            )
        tables = self._tables[model_name]
        if table_id not in range(len(tables)):
            raise HotrowError(
                f"{self._path}: found table_id {table_id!r} for model {model_name!r}, "
                f"expected 0 to {len(tables) - 1}"
            )
        return tables[table_id]

    def _device(self, model_name: str, device_id: int | None) -> int | None:
        model = self._models[model_name]
        if device_id is not None and device_id not in range(2**31):
            raise HotrowError(f"device_id: found {device_id!r}, expected a GPU's number")
        if not (self._has_gpu and model.gpucache):
            return None
        return model.deployed_device_list[0] if device_id is None else device_id

    def _cache(self, model_name: str, table_id: int, device_id: int | None) -> "_native.Cache":
        table = self._table(model_name, table_id)
        if (device := self._device(model_name, device_id)) is None:
            raise HotrowError(
                f"{model_name} has no GPU cache: {why_no_gpu() or 'gpucache is false'}"
            )
        return table.cache(device)

    @staticmethod
    def _keys(keys: ArrayLike, table: Table) -> NDArray[np.int64]:
        array = as_keys(keys)
        if (
            table.config.keys_are_32_bit
            and (wide := array[(array < -(2**31)) | (array >= 2**32)]).size
        ):
            raise HotrowError(
                f"keys: found {wide[0]}, expected 32-bit keys because supportlonglong is false"
            )
        return array
