"""A model's inputs and outputs, and the checks that a request must pass."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import Field

from hotrow.bundle.request_forms import named_inputs
from hotrow.bundle.table_files import as_array
from hotrow.common.document import Document
from hotrow.common.errors import HotrowError

Arrays = dict[str, NDArray[Any]]
DYNAMIC = -1
MOST_CANDIDATES = 1_000_000
"""The most rows in a request to a model that has shared inputs."""
DataType = Literal[
    "bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64", "string"
]
# For each NumPy kind of input, the kinds that are converted to it.
_ACCEPTED_KINDS = {"b": "b", "f": "biuf", "i": "iu", "u": "iu"}


class TensorSpec(Document):
    name: str
    dtype: DataType
    shape: list[int]

    @property
    def numpy_dtype(self) -> np.dtype[Any]:
        """A string tensor is an array of Python `str` objects."""
        return np.dtype(object if self.dtype == "string" else self.dtype)

    def _as_text(self, item: object) -> str:
        try:
            if isinstance(item, bytes):
                return item.decode()
            if isinstance(item, str):
                # A str may hold a lone surrogate, which UTF-8 cannot encode.
                return item.encode().decode()
        except UnicodeError:
            pass
        raise HotrowError(f"input {self.name}: found {item!r:.60}, expected UTF-8 text")

    def _check_shape(self, shape: tuple[int, ...]) -> None:
        fits = len(shape) == len(self.shape) and all(
            wanted in (DYNAMIC, found) for wanted, found in zip(self.shape, shape, strict=True)
        )
        if not fits:
            raise HotrowError(
                f"input {self.name}: found shape {list(shape)}, expected {self.shape}"
            )

    def _convert(self, array: NDArray[Any]) -> NDArray[Any]:
        """Floats may be rounded to a narrower float, but an integer must keep its value."""
        kind = self.numpy_dtype.kind
        if array.dtype.kind not in _ACCEPTED_KINDS[kind]:
            raise HotrowError(f"input {self.name}: found {array.dtype}, expected {self.dtype}")
        if array.dtype.kind not in "iu":
            return array.astype(self.dtype, order="C")
        with np.errstate(over="ignore", invalid="ignore"):
            converted = array.astype(self.dtype, order="C")
            if kind == "f":
                rounded = array[(converted.astype(array.dtype) != array) | np.isinf(converted)]
                if rounded.size:
                    raise HotrowError(
                        f"input {self.name} is {self.dtype}, which cannot hold the integer "
                        f"{rounded[0]} exactly; if it is an id, export the model with an integer "
                        "input, and otherwise pass it as a float"
                    )
        # Unsigned keys of the same size keep their bits, as in HPS.
        if kind != "f" and array.itemsize > converted.itemsize:
            changed = array[converted != array]
            if changed.size:
                raise HotrowError(
                    f"input {self.name}: found {changed[0]}, expected values that fit {self.dtype}"
                )
        return converted

    def conform(self, value: ArrayLike) -> NDArray[Any]:
        """Check `value`, and return it as a contiguous array of this tensor's type."""
        array = as_array(value, f"input {self.name}", object if self.dtype == "string" else None)
        if self.dtype == "string" and array.ndim < len(self.shape):
            array = array.reshape(-1, 1)  # The caller gave one string, or a flat list of them.
        self._check_shape(array.shape)
        if self.dtype == "string":
            texts = [self._as_text(item) for item in array.flat]
            return np.array(texts, object).reshape(array.shape)
        if array.dtype == self.dtype:
            return np.asarray(array, order="C")
        return self._convert(array)


class Signature(Document):
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    independent_rows: bool = True
    """Whether the first axes are one batch, in which no row's result depends on another row."""
    why_unbatched: str = ""
    """If the rows are not independent, the operator or input at fault."""
    rows_vouched_for: bool = False
    """Whether the user declared the rows independent, which replaces the proof."""
    shared: list[str] = Field(default_factory=list)
    """The inputs that are the same for all rows of a request. Each has a first axis of 1."""
    repeated_in_source: list[str] = Field(default_factory=list)
    """The shared inputs that the source model takes again in each row."""
    jagged: list[str] = Field(default_factory=list)
    """The inputs whose first axis is not the rows: jagged values, and offsets with their end."""

    @property
    def is_batched(self) -> bool:
        """Whether requests may be split, joined and padded along the first axis of all tensors."""
        return self.can_split and not self.shared

    @property
    def can_split(self) -> bool:
        """Whether a request may be cut along the first axis of the inputs that are not shared."""
        specs = [spec for spec in (*self.inputs, *self.outputs) if spec.name not in self.shared]
        has_rows = not self.jagged and all(spec.shape[:1] == [DYNAMIC] for spec in specs)
        return self.independent_rows and has_rows

    def conform(self, inputs: Mapping[str, ArrayLike]) -> Arrays:
        """Check a request, and return its inputs as contiguous arrays of the model's types."""
        names = [spec.name for spec in self.inputs]
        if isinstance(inputs, np.ndarray | list | tuple):
            raise HotrowError(f"inputs: found {type(inputs).__name__}, expected a dict of {names}")
        if not isinstance(inputs, dict) or inputs.keys() != set(names):
            inputs = named_inputs(inputs, {spec.name: spec.shape for spec in self.inputs})
        if set(inputs) != set(names):
            raise HotrowError(f"inputs: found {sorted(inputs)}, expected {names}")
        arrays = {spec.name: spec.conform(inputs[spec.name]) for spec in self.inputs}
        rows = {name: len(a) for name, a in arrays.items() if a.ndim and name not in self.shared}
        if self.shared and (most := max(rows.values(), default=0)) > MOST_CANDIDATES:
            raise HotrowError(
                f"inputs: found {most:,} candidates, expected at most {MOST_CANDIDATES:,}"
            )
        if self.can_split and len(set(rows.values())) > 1:
            found = ", ".join(f"{count} in {name}" for name, count in rows.items())
            raise HotrowError(
                f"inputs: found rows {found}, expected the same number in each; if the model "
                "broadcasts one input over the others, convert it with --shared or "
                "--no-independent-rows"
            )
        return arrays

    def empty_outputs(self) -> Arrays:
        """Return the outputs for a request of no rows, which never reaches a runtime."""
        outputs = {}
        for spec in self.outputs:
            shape = [0 if size == DYNAMIC else size for size in spec.shape]
            outputs[spec.name] = np.empty(shape, spec.numpy_dtype)
        return outputs

    def run_in_batches(
        self, inputs: Mapping[str, ArrayLike], max_batch: int, run: Callable[[Arrays], Arrays]
    ) -> Arrays:
        """Check `inputs` and `run` them: `max_batch` rows at a time if batched, or else whole."""
        arrays = self.conform(inputs)
        if not self.can_split:
            return run(arrays)
        rows = count_rows(arrays, self.shared)
        if rows == 0:
            return self.empty_outputs()
        return join_batches([run(batch) for batch in split(arrays, rows, max_batch, self.shared)])


def count_rows(inputs: Arrays, shared: Collection[str] = ()) -> int:
    """Read the first axis of the first input that is not shared. A scalar counts as one row."""
    shape = next(array.shape for name, array in inputs.items() if name not in shared)
    return shape[0] if shape else 1


def split(inputs: Arrays, rows: int, limit: int, shared: Collection[str] = ()) -> list[Arrays]:
    return [
        {name: a if name in shared else a[first : first + limit] for name, a in inputs.items()}
        for first in range(0, rows, limit)
    ]


def join_batches(batches: Sequence[Arrays]) -> Arrays:
    if len(batches) == 1:
        return batches[0]
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
