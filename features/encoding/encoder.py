"""Turns parsed rows into a trained model's inputs, as its features.json describes."""

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from hotrow.bundle.bundle import Bundle
from hotrow.bundle.file_names import FEATURES
from hotrow.bundle.signature import Arrays, join_batches
from hotrow.features.encoding.schema import Schema
from hotrow.features.encoding.sides import DENSE_INPUT as DENSE_INPUT
from hotrow.features.encoding.sides import KEY_INPUT as KEY_INPUT
from hotrow.features.encoding.sides import request_side, split_sides
from hotrow.features.readers.names import canonical_name

# Numba and Arrow load only once there are rows to encode.
if TYPE_CHECKING:
    from hotrow.features.encoding.parser import Parsed
    from hotrow.features.readers.log import Log

FEATURES_PARAMETER = "features"
"""The parameter of a served model that carries its features.json to clients."""
# Standardised values are clipped to this, because an outlier would swamp every other feature.
MOST_DEVIATIONS = 8.0


def signed_log(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return sign(x) * log(1 + |x|), which tames counts that span many orders of magnitude."""
    compressed: NDArray[np.float64] = np.copysign(np.log1p(np.abs(values)), values)
    return compressed


class Encoding(Schema):
    def standardise(self, numbers: NDArray[np.float64]) -> NDArray[np.float32]:
        columns = self.dense_columns
        mean = np.array([column.mean for column in columns])
        deviation = np.array([column.deviation for column in columns])
        values = (signed_log(numbers) - mean) / deviation
        if self.format_version > 1:
            values.clip(-MOST_DEVIATIONS, MOST_DEVIATIONS, out=values)
        missing = [column.missing_input for column in columns]
        return np.where(np.isnan(values), missing, values).astype(np.float32)

    def key_inputs(self, parsed: "Parsed") -> Arrays:
        from hotrow.features.encoding.keys import fold_to_int32

        inputs = {KEY_INPUT: parsed.keys} if self.id_columns else {}
        inputs |= {bag.input: keys for bag, keys in zip(self.bag_columns, parsed.bags, strict=True)}
        if self.key_type == "int32":
            return {name: fold_to_int32(keys) for name, keys in inputs.items()}
        return inputs

    def inputs(self, parsed: "Parsed") -> Arrays:
        dense = {DENSE_INPUT: self.standardise(parsed.numbers)} if self.dense_columns else {}
        return split_sides(self, self.key_inputs(parsed) | dense)

    def encode(self, table: Any) -> Arrays:
        """Encode the raw columns of an Arrow table, a DataFrame or a dict."""
        from hotrow.features.encoding.in_memory import parse_table

        return join_batches([self.inputs(parsed) for parsed in parse_table(self, table)])

    def row_id_columns(self, log: "Log") -> list[str]:
        """Name the columns of `log` that identify its rows, as it spells them."""
        wanted = {"ID", *self.row_ids} - set(self.feature_names)
        return [name for name in log.columns if canonical_name(name) in wanted]


def encoding_of(bundle: Bundle) -> Encoding | None:
    """Say how raw rows become the bundle's inputs. Only one from `hotrow train` can."""
    if FEATURES not in bundle.manifest.checksums:
        return None
    return request_side(Encoding.read(bundle.folder / FEATURES))
