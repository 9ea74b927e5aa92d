"""Reads Parquet columns that hold a model's inputs as they are: numbers, or lists of numbers."""

import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from hotrow.bundle.signature import DYNAMIC, Arrays, TensorSpec
from hotrow.common.errors import HotrowError
from hotrow.features.readers.files import find_files
from hotrow.features.readers.parquet_file import ParquetFile
from hotrow.features.readers.typed import as_array, is_list, is_numeric

# The smallest float32 is 2**-149.
_FINEST_FLOAT32_BIT = 149


def _without_ones(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def _is_changed(values: NDArray[Any], converted: NDArray[Any]) -> NDArray[np.bool_]:
    """As in a request, a float may be rounded to a narrower one, and a uint64 keeps its bits."""
    if converted.dtype.kind == values.dtype.kind == "f":
        changed = ~np.isfinite(converted.astype(np.float32))
        if converted.dtype == np.float64:  # It is stored as a sum of float32 values.
            changed |= np.ldexp(converted, _FINEST_FLOAT32_BIT) % 1 != 0
        return np.asarray(changed)
    changed = converted.astype(values.dtype) != values
    if values.dtype.kind == "f":  # Beyond this, it may be an id that was rounded when it was saved.
        changed |= np.abs(values) >= 2.0 ** (np.finfo(values.dtype).nmant + 1)
    if (values.dtype.name, converted.dtype.name) != ("uint64", "int64"):
        changed |= (converted < 0) != (values < 0)
    return np.asarray(changed)


class _Cells:
    """Some consecutive cells of one column. Each level of nested lists becomes an axis."""

    def __init__(self, place: str, values: pa.Array, first_row: int) -> None:
        self._place, self._first_row, self._rows = place, first_row, len(values)
        self.shape: list[int] = []
        self._check_present(values)
        if isinstance(values.type, pa.FixedShapeTensorType):
            self.shape = list(values.type.shape)
            self._check_present(values.storage.flatten())
            tensors = values.to_numpy_ndarray()
            self.shape, values = list(tensors.shape[1:]), pa.array(tensors.ravel())
        while is_list(values):
            lengths = pc.list_value_length(values).to_numpy()
            length = int(lengths[0]) if len(lengths) else 0
            if (other := np.flatnonzero(lengths != length)).size:
                raise self.error(
                    f"found a list of {lengths[other[0]]} values, but row {first_row} has "
                    f"{length}; pad the lists to one length, as the model was trained",
                    other[0],
                )
            self.shape.append(length)
            values = as_array(values.flatten())
            self._check_present(values)
        self._values = values

    def error(self, cause: str, element: int = 0) -> HotrowError:
        row = self._first_row + element // max(1, math.prod(self.shape))
        return HotrowError(f"{self._place}, row {row}: {cause}")

    def _check_present(self, values: pa.Array) -> None:
        if values.null_count:
            first = pc.index(values.is_null(), True).as_py()
            raise self.error("found a null; fill it as the model was trained", first)

    def as_tensor(self, spec: TensorSpec) -> NDArray[Any]:
        """`spec.shape` is that of one cell."""
        if _without_ones(self.shape) != _without_ones(spec.shape):
            raise self.error(f"found shape {self.shape}, expected {spec.shape}")
        numbers = self._values
        if not is_numeric(numbers):
            raise HotrowError(f"{self._place}: found {numbers.type}, expected {spec.dtype}")
        if pa.types.is_decimal(numbers.type):
            is_whole = spec.numpy_dtype.kind != "f" and numbers.type.scale == 0
            try:
                numbers = numbers.cast(pa.int64() if is_whole else pa.float64())
            except pa.ArrowInvalid:
                raise HotrowError(f"{self._place}: found a number beyond int64") from None
        values = numbers.to_numpy(zero_copy_only=False)
        with np.errstate(all="ignore"):
            converted: NDArray[Any] = values.astype(spec.dtype)
            changed = np.flatnonzero(_is_changed(values, converted))
        if changed.size:
            raise self.error(
                f"found the {values.dtype} {values[changed[0]]}, which cannot be kept exactly as "
                f"a finite {spec.dtype}",
                changed[0],
            )
        return converted.reshape(self._rows, *spec.shape)


def _read_cells(file: ParquetFile, names: Sequence[str]) -> Iterator[list[_Cells]]:
    present = file.header.names
    if lacking := [name for name in names if name not in present]:
        raise HotrowError(
            f"{file.path}: found no column {lacking[0]}; it has {', '.join(present[:50])}"
        )
    columns, rows_done = {name: present.index(name) for name in names}, 0
    for chunk in file.chunks(columns.values()):
        if len(rows := chunk.load()):
            yield [
                _Cells(f"{file.path}: column {name}", rows.array(column), rows_done + 1)
                for name, column in columns.items()
            ]
        rows_done += len(rows)


class TensorColumns:
    """A Parquet file, or a folder of them, whose columns have the names of a model's inputs."""

    def __init__(self, path: Path) -> None:
        self.path, self._files = path, [ParquetFile(file) for file in find_files(path)]
        self.names = self._files[0].header.names

    def _chunks(self, names: Sequence[str]) -> Iterator[list[_Cells]]:
        chunks = itertools.chain.from_iterable(_read_cells(file, names) for file in self._files)
        if (first := next(chunks, None)) is None:
            raise HotrowError(f"{self.path}: found no rows")
        return itertools.chain([first], chunks)

    def with_sizes(self, spec: TensorSpec) -> TensorSpec:
        """Give the free axes of `spec`, which describes one cell, the sizes of the first cell."""
        if DYNAMIC not in spec.shape:
            return spec
        (cells,) = next(self._chunks([spec.name]))
        found = [*cells.shape, *[1] * (len(spec.shape) - len(cells.shape))]
        fits = len(found) == len(spec.shape) and all(
            size > 0 and wanted in (DYNAMIC, size)
            for wanted, size in zip(spec.shape, found, strict=True)
        )
        if not fits:
            raise cells.error(f"found shape {cells.shape}, expected {spec.shape}")
        return spec.model_copy(update={"shape": found})

    def read(self, specs: Sequence[TensorSpec]) -> Iterator[Arrays]:
        """Yield a few thousand rows at a time. Each spec describes one cell of its column."""
        for chunk in self._chunks([spec.name for spec in specs]):
            yield {s.name: cells.as_tensor(s) for s, cells in zip(specs, chunk, strict=True)}
