"""features.json: how raw rows become a trained model's inputs."""

from typing import Annotated, ClassVar, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from hotrow.common.errors import HotrowError
from hotrow.features.criteo import Rows
from hotrow.features.keys import fold_to_int32, keys_of
from hotrow.hps_config.bundle import FEATURES, Bundle
from hotrow.hps_config.document import Document
from hotrow.hps_config.signature import Arrays

KEY_INPUT, DENSE_INPUT = "categorical_features", "numerical_features"
FEATURES_PARAMETER = "features"
"""The parameter of a served model that carries its features.json to clients."""
KeyType = Literal["int64", "int32"]


def compress(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """A signed logarithm, since counts span many magnitudes. A missing value counts as zero."""
    present = np.nan_to_num(values)
    compressed: NDArray[np.float64] = np.sign(present) * np.log1p(np.abs(present))
    return compressed


class DenseColumn(Document):
    name: str
    mean: float
    deviation: Annotated[float, Field(gt=0)]


class Encoding(Document):
    NEWEST_VERSION: ClassVar[int] = 1

    format_version: Literal[1]
    key_type: KeyType
    id_columns: list[str]
    dense_columns: list[DenseColumn]

    @classmethod
    def fit(
        cls, id_columns: list[str], numbers: dict[str, NDArray[np.float64]], key_type: KeyType
    ) -> Self:
        """Standardise each column as it is in `numbers`, which must be training rows only."""
        dense = []
        for name, values in numbers.items():
            compressed = compress(values)
            deviation = float(compressed.std()) if np.ptp(compressed) > 0 else 1.0
            dense.append(DenseColumn(name=name, mean=float(compressed.mean()), deviation=deviation))
        return cls(format_version=1, key_type=key_type, id_columns=id_columns, dense_columns=dense)

    def encode(self, rows: Rows) -> Arrays:
        try:
            keys = np.stack([keys_of(name, rows.ids[name]) for name in self.id_columns], axis=1)
            dense = [
                (compress(rows.numbers[c.name]) - c.mean) / c.deviation for c in self.dense_columns
            ]
        except KeyError as error:
            raise HotrowError(f"the rows lack column {error}, which the model needs") from None
        return {
            KEY_INPUT: fold_to_int32(keys) if self.key_type == "int32" else keys,
            DENSE_INPUT: np.stack(dense, axis=1, dtype=np.float32),
        }


def encoding_of(bundle: Bundle) -> Encoding | None:
    return (
        Encoding.read(bundle.folder / FEATURES) if FEATURES in bundle.manifest.checksums else None
    )
