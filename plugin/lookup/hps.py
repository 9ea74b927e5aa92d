"""`hotrow.HPS`: lookups in the tables of an HPS configuration."""

import contextlib
import functools
import json
import operator
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from hotrow.bundle.table_files import as_keys
from hotrow.common.errors import HotrowError
from hotrow.hps_config.config import HpsConfig, read_config
from hotrow.hps_config.parameters import ParameterServerConfig
from hotrow.plugin import _native
from hotrow.plugin.lookup.bags import Bags
from hotrow.plugin.lookup.foreign_arrays import ArrayView, empty_on_same_gpu, is_on_a_gpu, view_of
from hotrow.plugin.lookup.in_place import look_up_from_host, look_up_in_place, to_numpy
from hotrow.plugin.lookup.table import Table, why_no_gpu
from hotrow.plugin.updates.log import check_32_bit

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def _with_keyword_aliases(
    **aliases: str,
) -> Callable[[Callable[_Arguments, _Result]], Callable[_Arguments, _Result]]:
    """Accept HPS's keywords for some arguments."""

    def decorate(method: Callable[..., _Result]) -> Callable[..., _Result]:
        @functools.wraps(method)
        def call(*positional: Any, **named: Any) -> _Result:
            renamed = {aliases.get(name, name): value for name, value in named.items()}
            return method(*positional, **renamed)

        return call

    return decorate


def _as_json(value: Any) -> Any:
    """Convert the NumPy values and paths that `json` does not know."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return os.fspath(value)


def _is_index(number: Any, limit: int) -> bool:
    try:
        return 0 <= operator.index(number) < limit
    except TypeError:
        return False


def _is_fp16(dtype: DTypeLike) -> bool:
    with contextlib.suppress(TypeError):
        if (dtype := np.dtype(dtype)) in (np.float32, np.float16):
            return bool(dtype == np.float16)
    raise HotrowError(f"dtype: found {dtype}, expected float32 or float16")


class HPS:
    """Exact lookups: the stored row, or the table's default for an absent key.

    They go through a GPU's cache where there is one, and run on the host otherwise. `device_id`
    defaults to the first of the model's `deployed_device_list`. Threads may share an instance.
    """

    @_with_keyword_aliases(hps_json_config_file="ps_config")
    def __init__(self, ps_config: str | os.PathLike[str] | ParameterServerConfig) -> None:
        if isinstance(ps_config, ParameterServerConfig):
            # The core and the store read only files. This one may hold a password, and is private.
            self._file = tempfile.NamedTemporaryFile("w", prefix="hps-", suffix=".json")  # noqa: SIM115
            text = json.dumps(ps_config.document, default=_as_json)
            self._file.write(text)
            self._file.flush()
            HpsConfig.parse(text, "ParameterServerConfig")
            ps_config = self._file.name
        self._path = Path(ps_config)
        self._models = {entry.model: entry for entry in read_config(self._path).models}
        self._tables: dict[str, list[Table]] = {name: [] for name in self._models}
        for config in _native.read_config(str(self._path)):
            self._tables[config.model].append(Table(config))
        self._has_gpu = not why_no_gpu()

    @_with_keyword_aliases(h_keys="keys")
    def lookup(
        self,
        keys: Any,
        model_name: str,
        table_id: int,
        device_id: int | None = None,
        *,
        dtype: DTypeLike = np.float32,
    ) -> Any:
        """Keys [n], or of any other shape, give rows [n, D], as float32 or float16.

        Keys on the host give a NumPy array. PyTorch, CuPy or Numba keys on a GPU give an array of
        that library on that GPU. Such a lookup is asynchronous, on the caller's stream.
        """
        table, device = self._table(model_name, table_id), self._device(model_name, device_id)
        as_fp16 = _is_fp16(dtype)
        if not is_on_a_gpu(keys):
            return table.lookup(self._keys(keys, table), device, None, as_fp16)
        given = view_of(keys, "keys")
        rows = empty_on_same_gpu(keys, (*given.shape, table.config.width), dtype)
        self._look_up_into_gpu(table, given, view_of(rows, "rows"), device_id)
        return rows

    def lookup_fromdlpack(
        self,
        keys: Any,
        out_tensor: Any,
        model_name: str,
        table_id: int,
        device_id: int | None = None,
    ) -> None:
        """Write the rows into `out_tensor`. Both are DLPack capsules or arrays, on a GPU or not.

        If both are arrays on a GPU, the lookup is asynchronous, on the caller's stream. A capsule
        has no stream, so its lookup runs on the default stream and waits for it.
        """
        table, device = self._table(model_name, table_id), self._device(model_name, device_id)
        given, out = view_of(keys, "keys"), view_of(out_tensor, "out_tensor", is_written=True)
        needed, as_fp16 = given.size * table.config.width, _is_fp16(out.dtype)
        if out.size < needed or out.flat_stride("out_tensor") != 1:
            raise HotrowError(
                f"out_tensor: found shape {list(out.shape)}, expected at least {needed} "
                "contiguous values"
            )
        if out.device is not None:
            self._look_up_into_gpu(table, given, out, device_id)
        else:
            rows = table.lookup(self._keys(to_numpy(given), table), device, None, as_fp16)
            out.as_numpy().reshape(-1)[:needed] = rows.reshape(-1)

    def _look_up_into_gpu(
        self, table: Table, keys: ArrayView, out: ArrayView, device_id: int | None
    ) -> None:
        assert out.device is not None
        if keys.device not in (None, out.device):
            raise HotrowError(f"the keys are on GPU {keys.device}, but the output on {out.device}")
        if device_id not in (None, out.device):
            raise HotrowError(f"device_id is {device_id}, but the output is on GPU {out.device}")
        if keys.device is None:
            look_up_from_host(table, self._keys(keys.as_numpy(), table), out)
            return
        if table.config.keys_are_32_bit and keys.dtype.itemsize == 8:
            self._keys(to_numpy(keys), table)  # Only the host can refuse a key that does not fit.
        look_up_in_place(table, keys, out)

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
        """Return one row for each bag of keys. An empty bag gives zeros.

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
        """Cache as many of these keys' rows as fit, in order. It does nothing without a GPU."""
        table = self._table(model_name, table_id)
        array = self._keys(keys, table)
        if (device := self._device(model_name, device_id)) is not None:
            table.cache(device).prefetch(array)

    def counters(
        self, model_name: str, table_id: int, device_id: int | None = None
    ) -> dict[str, int]:
        """Return a GPU cache's `hits`, `misses`, `absent`, `admissions` and `evictions`."""
        counters = self._cache(model_name, table_id, device_id).counters()
        names = ("hits", "misses", "absent", "admissions", "evictions")
        return {name: getattr(counters, name) for name in names}

    def save_hot_keys(self, model_name: str, table_id: int, device_id: int | None = None) -> None:
        """Write the cached keys to the table's folder, so that later caches start with them."""
        keys = self._cache(model_name, table_id, device_id).hot_keys()
        _native.write_hot_keys(self._table(model_name, table_id).config.folder, keys)

    def _table(self, model_name: str, table_id: int) -> Table:
        if model_name not in self._tables:
            raise HotrowError(
                f"{self._path}: found no model named {model_name!r}, "
                f"expected one of {', '.join(self._tables)}"
            )
        tables = self._tables[model_name]
        if not _is_index(table_id, len(tables)):
            raise HotrowError(
                f"{self._path}: found table_id {table_id!r} for model {model_name!r}, "
                f"expected 0 to {len(tables) - 1}"
            )
        return tables[table_id]

    def _device(self, model_name: str, device_id: int | None) -> int | None:
        model = self._models[model_name]
        if device_id is not None and not _is_index(device_id, 2**31):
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
        if table.config.keys_are_32_bit:
            check_32_bit(array)
        return array
