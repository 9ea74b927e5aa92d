"""Arrow tables and DataFrames as a model's inputs."""

import functools
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from hotrow.bundle.signature import Arrays, TensorSpec
from hotrow.client.served import ServedModel
from hotrow.common.errors import HotrowError
from hotrow.features.encoding.encoder import FEATURES_PARAMETER, Encoding


def features_of(served: ServedModel) -> str:
    return served.parameters.get(FEATURES_PARAMETER, "")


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
    """Each level of lists becomes an axis. A plain column serves for rows of one value."""
    values, shape = column.combine_chunks(), [len(column)]
    while not values.null_count and pa.types.is_nested(values.type) and hasattr(values, "values"):
        lengths = np.unique(pc.list_value_length(values))
        if len(lengths) > 1:
            raise HotrowError(
                f"column {spec.name}: found lists of {lengths[0]} and of {lengths[-1]} values, "
                "expected one length"
            )
        shape.append(int(lengths[0]) if len(lengths) else abs(spec.shape[-1]))
        values = values.flatten()
    if values.null_count:
        raise HotrowError(f"column {spec.name}: found a missing value, expected none")
    shape += [1] * (len(spec.shape) - len(shape))
    return np.asarray(values.to_numpy(zero_copy_only=False)).reshape(shape)


def inputs_of(table: Any, served: ServedModel) -> Arrays:
    specs = served.signature.inputs
    columns = getattr(table, "column_names", None) or getattr(table, "columns", ())
    if features_of(served) and len(columns) and not all(spec.name in columns for spec in specs):
        return _encoding(features_of(served)).encode(table)
    arrow = _as_arrow(table)
    if missing := [spec.name for spec in specs if spec.name not in arrow.column_names]:
        raise HotrowError(f"inputs: found columns {arrow.column_names}, expected {missing[0]}")
    return {spec.name: _tensor(spec, arrow[spec.name]) for spec in specs}
