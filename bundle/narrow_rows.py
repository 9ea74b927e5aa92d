"""Rows in the storage formats, laid out as in a table's file and in memory.

plugin/core/config/row_format.cpp gives the same bytes and values, and docs/formats.md defines them.
"""

from dataclasses import dataclass
from typing import Any, Self, get_args

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from hotrow.common.errors import HotrowError
from hotrow.hps_config.config import Storage

STORAGES: tuple[Storage, ...] = get_args(Storage)
_FLOAT_TYPES: dict[str, Any] = {"fp32": np.float32, "fp16": np.float16, "bf16": ml_dtypes.bfloat16}
_CODE_BITS = {"int8": 8, "int4": 4}
_SCALE_AND_BIAS_BYTES = 8
# Encoding makes several passes over the values, so it takes as many as stay in the CPU's cache.
_VALUES_PER_STEP = 1 << 16


def as_storage(name: object, option: str = "storage") -> Storage:
    if name not in STORAGES:
        raise HotrowError(f"{option}: found {name!r}, expected one of {', '.join(STORAGES)}")
    return name


@dataclass(frozen=True)
class RowFormat:
    storage: Storage
    width: int

    @property
    def bytes(self) -> int:
        if bits := _CODE_BITS.get(self.storage):
            return (self.width * bits + 63) // 64 * 8 + _SCALE_AND_BIAS_BYTES
        return self.width * (4 if self.storage == "fp32" else 2)

    def holds_exactly(self, other: Storage) -> bool:
        """Whether rows that are stored as `other` keep their values in this format."""
        return self.storage in (other, "fp32")

    def largest_errors(self, rows: NDArray[np.float32]) -> NDArray[np.float32]:
        """How far rounding to this format may move each value: half of a step."""
        if bits := _CODE_BITS.get(self.storage):
            half_steps = np.ptp(rows, axis=-1, keepdims=True) / np.float32(2 * (2**bits - 1))
            return np.broadcast_to(half_steps, rows.shape)
        return np.abs(rows) * np.float32(ml_dtypes.finfo(_FLOAT_TYPES[self.storage]).eps / 2)


@dataclass(frozen=True)
class NarrowRows:
    """Encoded rows. Indexing them, as an array [N, width], decodes just those rows to float32."""

    format: RowFormat
    encoded: NDArray[np.uint8]
    """[N, format.bytes]"""

    def __post_init__(self) -> None:
        if self.encoded.dtype != np.uint8 or self.encoded.shape[1:] != (self.format.bytes,):
            raise HotrowError(
                f"encoded rows: found {self.encoded.dtype} {list(self.encoded.shape)}, "
                f"expected uint8 [N, {self.format.bytes}]"
            )

    @classmethod
    def of_codes(
        cls, row_format: RowFormat, codes: NDArray[np.uint8], scale: Any, bias: Any
    ) -> Self:
        """Lay out integer rows. `codes` has a byte for each value, and the others are [N, 1]."""
        encoded = np.zeros((len(codes), row_format.bytes), np.uint8)
        if row_format.storage == "int4":
            encoded[:, : (row_format.width + 1) // 2] = codes[:, ::2]
            encoded[:, : row_format.width // 2] |= codes[:, 1::2] << 4
        else:
            encoded[:, : row_format.width] = codes
        floats = encoded.view(np.float32)
        floats[:, -2:-1], floats[:, -1:] = scale, bias
        return cls(row_format, encoded)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.encoded), self.format.width

    def __len__(self) -> int:
        return len(self.encoded)

    def part(self, rows: Any) -> "NarrowRows":
        """Choose rows by a slice or an array of row numbers, without decoding them."""
        return NarrowRows(self.format, self.encoded[rows])

    def __getitem__(self, index: Any) -> NDArray[np.float32]:
        if isinstance(index, tuple):
            return self[index[0]][..., index[1]]
        encoded, width = np.ascontiguousarray(self.encoded[index]), self.format.width
        if dtype := _FLOAT_TYPES.get(self.format.storage):
            return np.asarray(encoded.view(dtype), np.float32)
        codes = encoded[..., :-_SCALE_AND_BIAS_BYTES]
        if self.format.storage == "int4":
            pairs = np.stack([codes & 15, codes >> 4], axis=-1)
            codes = pairs.reshape(*codes.shape[:-1], 2 * codes.shape[-1])
        floats = encoded.view(np.float32)
        values: NDArray[np.float32] = codes[..., :width].astype(np.float32)
        values *= floats[..., -2:-1]
        values += floats[..., -1:]
        return values


TableRows = NDArray[Any] | NarrowRows
"""Either way, indexing by rows gives an array."""


class OutOfRangeError(HotrowError):
    """The format cannot hold a value of the row numbered `row`."""

    row: int


def _as_floats(values: NDArray[Any], dtype: Any) -> tuple[NDArray[np.uint8], NDArray[np.bool_]]:
    rounded = values.astype(dtype)
    overflows = np.isinf(rounded)
    if overflows.any():
        overflows &= np.isfinite(values)
    return rounded.view(np.uint8), ~overflows.any(axis=1)


def _as_codes(
    values: NDArray[np.float32], row_format: RowFormat
) -> tuple[NDArray[np.uint8], NDArray[np.bool_]]:
    last_code = np.float32(2 ** _CODE_BITS[row_format.storage] - 1)
    bias = values.min(axis=1, keepdims=True) + np.float32(0)  # The sum is never -0.
    span = np.abs(values.max(axis=1, keepdims=True) - bias)
    # With only 11 significant bits, encoding a decoded row finds the same scale again.
    scale = (((span / last_code).view(np.uint32) + 0x1000) >> 13 << 13).view(np.float32)
    steps = values - bias
    steps /= np.where(scale > 0, scale, np.float32(np.inf))
    codes = np.minimum(np.rint(steps, out=steps), last_code, out=steps).astype(np.uint8)
    fits = np.isfinite(span) & np.isfinite(last_code * scale + bias)
    return NarrowRows.of_codes(row_format, codes, scale, bias).encoded, fits[:, 0]


def part_of(rows: TableRows, part: Any) -> TableRows:
    return rows.part(part) if isinstance(rows, NarrowRows) else rows[part]


def storage_of(rows: TableRows) -> Storage:
    """The narrowest format that is sure to hold the rows exactly."""
    if isinstance(rows, NarrowRows):
        return rows.format.storage
    return next((name for name in STORAGES if rows.dtype == _FLOAT_TYPES.get(name, "V")), "fp32")


def encode_rows(rows: TableRows, storage: Storage) -> NarrowRows:
    """Round rows [N, D] to nearest. Rows that are already in that format are left as they are."""
    row_format = RowFormat(storage, rows.shape[1])
    if isinstance(rows, NarrowRows):
        if rows.format == row_format:
            return rows
    elif storage == "fp32" or storage == storage_of(rows):
        floats = np.ascontiguousarray(rows, _FLOAT_TYPES[storage])
        return NarrowRows(row_format, floats.view(np.uint8))
    encoded = np.empty((len(rows), row_format.bytes), np.uint8)
    step = _VALUES_PER_STEP // row_format.width
    with np.errstate(all="ignore"):
        for first in range(0, len(rows), step):
            values = np.ascontiguousarray(rows[first : first + step], np.float32)
            if storage == "fp32":
                encoded[first : first + step] = values.view(np.uint8)
                continue
            if storage in _CODE_BITS:
                encoded[first : first + step], fits = _as_codes(values, row_format)
            else:
                encoded[first : first + step], fits = _as_floats(values, _FLOAT_TYPES[storage])
            if not fits.all():
                error = OutOfRangeError(
                    f"a row has a value outside the range of {storage}; choose a wider storage"
                )
                error.row = first + int(fits.argmin())
                raise error
    return NarrowRows(row_format, encoded)
