"""A model's inputs and outputs, and the checks that callers' arrays must pass."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hotrow.bundle.table_files import as_array
from hotrow.common.document import Document
from hotrow.common.errors import HotrowError

Arrays = dict[str, NDArray[Any]]
DYNAMIC = -1
DataType = Literal[
    "bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64", "string"
]


class TensorSpec(Document):
    name: str
    dtype: DataType
    shape: list[int]

    @property
    def numpy_dtype(self) -> np.dtype[Any]:
        """Strings are Python's own, in an array of objects."""
        return np.dtype(object if self.dtype == "string" else self.dtype)

    def _as_text(self, item: object) -> str:
        with contextlib.suppress(UnicodeError):
            if isinstance(item, str | bytes):
                # A lone surrogate passes for a str, but is no text.
                return (item.encode() if isinstance(item, str) else item).decode()
        raise HotrowError(f"input {self.name}: found {item!r:.60}, expected UTF-8 text")

    def conform(self, value: ArrayLike) -> NDArray[Any]:
        """`value` as a contiguous array of this type. Integers are narrowed only if they fit."""
        array = as_array(value, f"input {self.name}", object if self.dtype == "string" else None)
        if self.dtype == "string" and array.ndim < len(self.shape):
            array = array.reshape(-1, 1)  # One string, or a plain list of them.
        if len(array.shape) != len(self.shape) or any(
            wanted not in (DYNAMIC, found)
            for wanted, found in zip(self.shape, array.shape, strict=True)
        ):
            raise HotrowError(
                f"input {self.name}: found shape {list(array.shape)}, expected {self.shape}"
            )
        if self.dtype == "string":
            return np.array(list(map(self._as_text, array.flat)), object).reshape(array.shape)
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
    independent_rows: bool = True
    """Whether the first axes are one batch, in which no row's result depends on another row."""
    why_unbatched: str = ""
    """If the rows are not independent, the operator or input at fault."""
    rows_vouched_for: bool = False
    """Whether the user declared the rows independent, which replaces the proof."""

    @property
    def is_batched(self) -> bool:
        """Whether every tensor leads with a free axis, along which requests split and join."""
        specs = (*self.inputs, *self.outputs)
        return self.independent_rows and all(spec.shape[:1] == [DYNAMIC] for spec in specs)

    def conform(self, inputs: Mapping[str, ArrayLike]) -> Arrays:
        names = [spec.name for spec in self.inputs]
        if isinstance(inputs, np.ndarray | list | tuple):
            raise HotrowError(f"inputs: found {type(inputs).__name__}, expected a dict of {names}")
        if set(inputs) != set(names):
            raise HotrowError(f"inputs: found {sorted(inputs)}, expected {names}")
        arrays = {spec.name: spec.conform(inputs[spec.name]) for spec in self.inputs}
        if self.is_batched and len({len(array) for array in arrays.values()}) > 1:
            found = ", ".join(f"{len(array)} in {name}" for name, array in arrays.items())
            raise HotrowError(f"inputs: found rows {found}, expected the same number in each")
        return arrays

    def empty_outputs(self) -> Arrays:
        """The answer for no rows, which no runtime or server is asked for."""
        return {s.name: np.empty([max(n, 0) for n in s.shape], s.numpy_dtype) for s in self.outputs}

    def run_in_batches(
        self, inputs: Mapping[str, ArrayLike], max_batch: int, run: Callable[[Arrays], Arrays]
    ) -> Arrays:
        """Check `inputs`, then call `run` on 1 to `max_batch` rows at a time, in order."""
        arrays = self.conform(inputs)
        if not self.is_batched:
            return run(arrays)
        rows = len(next(iter(arrays.values())))
        if rows == 0:
            return self.empty_outputs()
        return join_batches(list(map(run, split(arrays, rows, max_batch))))


def split(inputs: Arrays, rows: int, limit: int) -> list[Arrays]:
    return [
        {name: array[first : first + limit] for name, array in inputs.items()}
        for first in range(0, rows, limit)
    ]


def join_batches(batches: Sequence[Arrays]) -> Arrays:
    if len(batches) == 1:
        return batches[0]
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
