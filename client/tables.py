"""Converts an Arrow table or a DataFrame to a model's inputs."""

import functools
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from hotrow.bundle.signature import Arrays, TensorSpec
from hotrow.client.served import ServedModel
from hotrow.common.errors import HotrowError
from hotrow.features.encoding.encoder import Encoding


@functools.lru_cache(maxsize=8)
def _encoding(features: str) -> Encoding:
    return Encoding.parse(features, "the served model's features")


def _as_arrow(table: Any) -> pa.Table:
    if isinstance(table, pa.Table):
        return table
    try:
        return pa.table(table)
    except (TypeError, ValueError) as error:
        raise HotrowError(
            f"inputs: found {type(table).__name__}, expected arrays by name, an Arrow table or a "
            f"DataFrame ({error})"
        ) from None


def _tensor(spec: TensorSpec, column: pa.ChunkedArray) -> NDArray[Any]:
    """Each level of nested lists becomes an axis. A column of scalars gets axes of size 1."""
    values, shape = column.combine_chunks(), [len(column)]
    while not values.null_count and pa.types.is_nested(values.type) and hasattr(values, "values"):
        lengths = np.unique(pc.list_value_length(values))
        if len(lengths) > 1:
            raise HotrowError(
                f"column {spec.name} has lists of {lengths[0]} and of {lengths[-1]} values, "
                "but all must have the same length"
            )
        shape.append(int(lengths[0]) if len(lengths) else abs(spec.shape[-1]))
        values = values.flatten()
    if values.null_count:
        raise HotrowError(f"column {spec.name} has a missing value")
    shape += [1] * (len(spec.shape) - len(shape))
    return np.asarray(values.to_numpy(zero_copy_only=False)).reshape(shape)


def inputs_of(table: Any, served: ServedModel) -> Arrays:
    """Take the columns that are named after the inputs, or else encode the raw columns."""
    specs = served.signature.inputs
    columns = getattr(table, "column_names", None) or getattr(table, "columns", ())
    if served.features and len(columns) and not all(spec.name in columns for spec in specs):
        return _encoding(served.features).encode(table)
    arrow = _as_arrow(table)
    if missing := [spec.name for spec in specs if spec.name not in arrow.column_names]:
        raise HotrowError(f"the table has no column {missing[0]}, only {arrow.column_names}")
    return {spec.name: _tensor(spec, arrow[spec.name]) for spec in specs}
