"""Converts typed columns, from Parquet or from memory, to the text that a CSV file would have."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
_NUMERIC = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean)


def is_list(values: pa.Array) -> bool:
    return isinstance(values.type, _LISTS)


def is_numeric(values: pa.Array) -> bool:
    return any(test(values.type) for test in _NUMERIC)


def _spell(value: Any) -> Any:
    if isinstance(value, Iterable) and not isinstance(value, str | bytes):
        return [_spell(item) for item in value]
    return value if value is None or isinstance(value, str | bytes) else str(value)


def as_array(values: Any) -> pa.Array:
    """Convert an Arrow, pandas, NumPy or Python column to one plain Arrow array."""
    if not isinstance(values, pa.Array | pa.ChunkedArray):
        try:
            values = pa.array(values, from_pandas=True)
        except (pa.ArrowException, OverflowError):
            # The column has integers beyond int64, or mixes numbers with strings.
            values = pa.array(_spell(values))
    if isinstance(values, pa.ChunkedArray):
        values = values.combine_chunks()
    if isinstance(values.type, pa.UuidType):
        return pa.array(_spell(values.to_pylist()), pa.string())
    return values.dictionary_decode() if pa.types.is_dictionary(values.type) else values


def _float_text(values: pa.Array) -> pa.Array:
    """Write whole floats as integers.

    A float too large to be an exact integer gets an exponent, so that it is refused as an id.
    """
    numbers = values.to_numpy(zero_copy_only=False)
    exact = 2.0 ** (np.finfo(numbers.dtype).nmant + 1)
    whole, rounded = (np.floor(numbers) == numbers), np.abs(numbers) >= exact
    integers = pa.array(np.where(whole & ~rounded, numbers, 0).astype(np.int64)).cast(pa.string())
    text = pc.if_else(whole, integers, values.cast(pa.string()))
    if not rounded.any():
        return text
    return pc.replace_with_mask(text, rounded, pa.array([f"{n:e}" for n in numbers[rounded]]))


def id_text(values: pa.Array) -> pa.Array:
    """Convert a column of any type to strings or bytes. A list is written as Python prints it."""
    values = as_array(values)
    kind = values.type
    if pa.types.is_floating(kind):
        return _float_text(values)
    if pa.types.is_decimal(kind) or pa.types.is_timestamp(kind):
        return pc.replace_substring_regex(values.cast(pa.string()), r"\.0+(Z?)$", r"\1")
    if "binary" in str(kind) and not pa.types.is_nested(kind):
        return values.cast(pa.binary())
    if pa.types.is_nested(kind) or isinstance(kind, pa.BaseExtensionType):
        return pa.array([v if v is None else str(v) for v in values.to_pylist()], pa.string())
    return values.cast(pa.string())


def in_one_type(parts: Sequence[pa.Array]) -> list[pa.Array]:
    """Parts of a column from different files keep their type if they share it, or become text."""
    if len({part.type for part in parts}) == 1:
        return list(parts)
    texts = [id_text(part) for part in parts]
    has_bytes = any(pa.types.is_binary(text.type) for text in texts)
    return [text.cast(pa.binary()) for text in texts] if has_bytes else texts
