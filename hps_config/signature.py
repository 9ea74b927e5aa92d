"""A model's inputs and outputs, and the checks that callers' arrays must pass."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hotrow.common.errors import HotrowError
from hotrow.hps_config.document import Document

Arrays = dict[str, NDArray[Any]]
DYNAMIC = -1
DataType = Literal[
    "bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"
]


class TensorSpec(Document):
    name: str
    dtype: DataType
    shape: list[int]

    def conform(self, value: ArrayLike) -> NDArray[Any]:
        """`value` as a contiguous array of this type. Integers are never silently changed."""
        try:
            array = np.asarray(value)
        except ValueError:
            raise HotrowError(f"input {self.name}: expected rows of equal length") from None
        if len(array.shape) != len(self.shape) or any(
            wanted not in (DYNAMIC, found)
            for wanted, found in zip(self.shape, array.shape, strict=True)
        ):
            raise HotrowError(
                f"input {self.name}: found shape {list(array.shape)}, expected {self.shape}"
            )
        if array.dtype == self.dtype:
            return np.asarray(array, order="C")
        kind = np.dtype(self.dtype).kind
        if array.dtype.kind not in {"b": "b", "f": "biuf"}.get(kind, "iu"):
            raise HotrowError(f"input {self.name}: found {array.dtype}, expected {self.dtype}")
        converted = array.astype(self.dtype, order="C")
        # Unsigned keys of the same size keep their bits, as in HPS.
        narrowed = kind in "iu" and array.itemsize > converted.itemsize
        if narrowed and (changed := array[converted != array]).size:
            raise HotrowError(
                f"input {self.name}: found {changed[0]}, expected values that fit {self.dtype}"
            )
        return converted


class Signature(Document):
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]

    @property
    def is_batched(self) -> bool:
        """Whether every tensor leads with a free axis, along which requests split and join."""
        return all(spec.shape[:1] == [DYNAMIC] for spec in (*self.inputs, *self.outputs))

    def conform(self, inputs: Mapping[str, ArrayLike]) -> Arrays:
        names = [spec.name for spec in self.inputs]
        if set(inputs) != set(names):
            raise HotrowError(f"inputs: found {sorted(inputs)}, expected {names}")
        arrays = {spec.name: spec.conform(inputs[spec.name]) for spec in self.inputs}
        if self.is_batched and len({len(array) for array in arrays.values()}) > 1:
            found = ", ".join(f"{len(array)} in {name}" for name, array in arrays.items())
            raise HotrowError(f"inputs: found rows {found}, expected the same number in each")
        return arrays

    def run_in_batches(
        self, inputs: Mapping[str, ArrayLike], max_batch: int, run: Callable[[Arrays], Arrays]
    ) -> Arrays:
        """Check `inputs`, then call `run` on 1 to `max_batch` rows at a time, in order."""
        arrays = self.conform(inputs)
        if not self.is_batched:
            return run(arrays)
        rows = len(next(iter(arrays.values())))
        if rows == 0:
            return {s.name: np.empty([max(n, 0) for n in s.shape], s.dtype) for s in self.outputs}
        return join_batches(
            [
                run({name: array[first : first + max_batch] for name, array in arrays.items()})
                for first in range(0, rows, max_batch)
            ]
        )


def join_batches(batches: Sequence[Arrays]) -> Arrays:
    if len(batches) == 1:
        return batches[0]
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
