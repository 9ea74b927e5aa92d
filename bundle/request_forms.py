"""Turns the other forms of a request into arrays by name: jagged tensors, lists and tables.

A jagged feature F is the inputs F_values and F_lengths, and F_weights if it is weighted. TorchRec's
tensors are recognised by their methods, so a client needs no PyTorch.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotrow.common.errors import HotrowError

VALUES, LENGTHS, WEIGHTS = "_values", "_lengths", "_weights"
Shapes = Mapping[str, Sequence[int]]
"""The declared shape of each input, by its name."""


def jagged_features(input_names: Collection[str]) -> list[str]:
    stems = [name.removesuffix(LENGTHS) for name in input_names if name.endswith(LENGTHS)]
    return [stem for stem in stems if stem + VALUES in input_names]


def resize_rows(
    inputs: Mapping[str, NDArray[Any]], rows: int, kept: Collection[str] = ()
) -> dict[str, NDArray[Any]]:
    """Cut or repeat a request's rows. Scalars, and the inputs named in `kept`, stay as they are."""
    resized = {
        name: np.resize(array, (rows, *array.shape[1:])) if array.ndim else array
        for name, array in inputs.items()
    }
    for feature in jagged_features(inputs):
        count = int(resized[feature + LENGTHS].sum())
        for name in {feature + VALUES, feature + WEIGHTS} & inputs.keys():
            resized[name] = np.resize(inputs[name], (count, *inputs[name].shape[1:]))
    return resized | {name: inputs[name] for name in kept}


def is_jagged(value: Any) -> bool:
    """Tell whether this is a JaggedTensor or a KeyedJaggedTensor."""
    return hasattr(type(value), "weights_or_none")


def is_keyed_jagged(value: Any) -> bool:
    return is_jagged(value) and hasattr(value, "keys")


def split_jagged(name: str, value: Any) -> dict[str, dict[str, Any]]:
    """Return each feature's tensors by their suffix. A plain JaggedTensor is the feature `name`."""
    features = {name: value}
    if is_keyed_jagged(value):
        if value.variable_stride_per_key():
            raise HotrowError(
                f"{name}: found a KeyedJaggedTensor with a batch size for each key, "
                "expected one length for each feature and row"
            )
        features = value.to_dict()
    found = {}
    for feature, part in features.items():
        found[feature] = {VALUES: part.values(), LENGTHS: part.lengths().reshape(-1)}
        if (weights := part.weights_or_none()) is not None:
            found[feature][WEIGHTS] = weights
    return found


def _as_column(name: str, values: Any) -> Any:
    import pyarrow as pa  # Callers who pass arrays need not load Arrow.

    if isinstance(values, pa.ChunkedArray):
        return values.combine_chunks()
    if hasattr(values, "detach"):
        values = values.detach().cpu().numpy()
    try:
        if isinstance(values, np.ndarray) and values.ndim > 1:
            values = list(values)
        if isinstance(values, list | tuple):
            values = [row.tolist() if hasattr(row, "detach") else row for row in values]
        column = values if isinstance(values, pa.Array) else pa.array(values, from_pandas=True)
    except (TypeError, ValueError, OverflowError, pa.ArrowException) as error:
        raise HotrowError(f"column {name}: cannot read it: {error}") from None
    return column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column


def _is_list(column: Any) -> bool:
    import pyarrow as pa

    return bool(pa.types.is_nested(column.type) and hasattr(column, "value_lengths"))


def _flat_values(name: str, values: Any) -> NDArray[Any]:
    if values.null_count:
        raise HotrowError(f"column {name} has a missing value")
    array = np.asarray(values.to_numpy(zero_copy_only=False))
    # Empty lists have no type, or NumPy's default one. Any numeric input takes integers.
    return array.astype(int) if not array.size and array.dtype.kind in "fO" else array


def _bags(name: str, values: Any) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the values and lengths. A lone value is a bag of one, and a missing cell is empty."""
    column = _as_column(name, values)
    if not _is_list(column):
        lengths = column.is_valid().to_numpy(zero_copy_only=False).astype(np.int64)
        flat = _flat_values(name, column.drop_null())
        # pandas stores integers as floats once a cell is missing, which is exact below 2^53.
        is_whole = flat.dtype == float and np.array_equal(flat, flat.round().clip(-2e15, 2e15))
        return flat.astype(np.int64) if is_whole and column.null_count else flat, lengths
    return _flat_values(name, column.flatten()), column.value_lengths().fill_null(0).to_numpy()


def _tensor(name: str, declared: Sequence[int], values: Any) -> NDArray[Any]:
    """Each level of nested lists becomes an axis. A column of scalars gets axes of size 1."""
    column = _as_column(name, values)
    shape = [len(column)]
    while not column.null_count and _is_list(column):
        lengths = np.unique(column.value_lengths())
        if len(lengths) > 1:
            raise HotrowError(
                f"column {name} has lists of {lengths[0]} and of {lengths[-1]} values, "
                "but all must have the same length"
            )
        shape.append(int(lengths[0]) if len(lengths) else abs(declared[-1]))
        column = column.flatten()
    shape += [1] * (len(declared) - len(shape))
    return _flat_values(name, column).reshape(shape)


def _flatten_lists(given: dict[str, Any], shapes: Shapes) -> dict[str, Any]:
    """Take out of `given` each jagged feature that has a list for each row, and flatten it."""
    flat = {}
    for feature in jagged_features(shapes):
        if feature not in given or feature in shapes or is_jagged(given[feature]):
            continue
        flat[feature + VALUES], flat[feature + LENGTHS] = _bags(feature, given.pop(feature))
        name = feature + WEIGHTS
        if name in shapes and name in given:
            flat[name], lengths = _bags(name, given.pop(name))
            if not np.array_equal(lengths, flat[feature + LENGTHS]):
                raise HotrowError(f"column {name} must have one weight for each id in {feature}")
    return flat


def _table_inputs(columns: dict[str, Any], shapes: Shapes) -> dict[str, Any]:
    names = list(columns)
    arrays = _flatten_lists(columns, shapes)
    feature_of = {f + part: f for f in jagged_features(shapes) for part in (VALUES, LENGTHS)}
    for name, shape in shapes.items():
        if name in arrays:
            continue
        if name not in columns:
            raise HotrowError(f"the table has no column {feature_of.get(name, name)}, only {names}")
        arrays[name] = _tensor(name, shape, columns[name])
    return arrays


def named_inputs(inputs: Any, shapes: Shapes) -> dict[str, Any]:
    """Return the request by the names of the model's inputs. The caller checks what is there.

    A table's columns and a KeyedJaggedTensor's features that the model lacks are left out.
    """
    if is_keyed_jagged(inputs):
        inputs = {"inputs": inputs}
    if not isinstance(inputs, Mapping):
        names = getattr(inputs, "column_names", getattr(inputs, "columns", None))
        if names is None:
            raise HotrowError(
                f"inputs: found {type(inputs).__name__}, expected a dict of {list(shapes)}, "
                "an Arrow table or a DataFrame"
            )
        return _table_inputs({name: inputs[name] for name in names}, shapes)
    given = dict(inputs)
    arrays = _flatten_lists(given, shapes)
    for name, value in given.items():
        parts = {name: value}
        if is_jagged(value):
            parts = {
                feature + suffix: tensor.detach().cpu().numpy()
                for feature, tensors in split_jagged(name, value).items()
                for suffix, tensor in tensors.items()
                if feature + suffix in shapes
            }
        if repeated := sorted(parts.keys() & arrays.keys()):
            raise HotrowError(f"inputs: {repeated[0]} is given twice")
        arrays |= parts
    return arrays
