"""Converts an Arrow table, a DataFrame or a KeyedJaggedTensor to a model's inputs."""

import functools
from typing import Any

import pyarrow as pa

from hotrow.bundle.request_forms import is_keyed_jagged, named_inputs
from hotrow.bundle.signature import Arrays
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


def inputs_of(table: Any, served: ServedModel) -> Arrays:
    """Take the columns that are named after the inputs, or else encode the raw columns."""
    shapes = {spec.name: spec.shape for spec in served.signature.inputs}
    if is_keyed_jagged(table):
        return named_inputs(table, shapes)
    columns = getattr(table, "column_names", None) or getattr(table, "columns", ())
    if served.features and len(columns) and not all(name in columns for name in shapes):
        return _encoding(served.features).encode(table)
    return named_inputs(_as_arrow(table), shapes)
