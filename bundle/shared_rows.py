"""Turns rows into the requests of a model that takes its shared inputs once for each request.

A file or a table has the shared inputs in every row, and may have many users' rows.
"""

import itertools
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from hotrow.bundle.signature import DYNAMIC, Arrays, Signature, count_rows, join_batches
from hotrow.common.errors import HotrowError


def conform_rows(signature: Signature, inputs: Arrays) -> Arrays:
    """Check rows that may belong to several requests. Every input gets an entry for each row."""
    if not signature.shared:
        return signature.conform(inputs)
    specs = {spec.name: spec for spec in signature.inputs}
    if set(inputs) != set(specs):
        raise HotrowError(f"inputs: found {sorted(inputs)}, expected {list(specs)}")
    arrays = {}
    for name, spec in specs.items():
        shape = [DYNAMIC, *spec.shape[1:]]
        arrays[name] = spec.model_copy(update={"shape": shape}).conform(inputs[name])
    rows = next((len(a) for name, a in arrays.items() if name not in signature.shared), 1)
    for name, array in arrays.items():
        if name in signature.shared and len(array) == 1:
            arrays[name] = np.broadcast_to(array, (rows, *array.shape[1:]))
        elif len(array) != rows:
            raise HotrowError(f"input {name}: found {len(array)} rows, expected {rows}")
    return arrays


def request_of(rows: Arrays, shared: Sequence[str], first: int, end: int) -> Arrays:
    """The rows from `first` to `end` are the candidates, and the first has the shared inputs."""
    return {name: a[first : first + 1 if name in shared else end] for name, a in rows.items()}


def requests_of(signature: Signature, inputs: Arrays) -> list[Arrays]:
    """Make a checked request of each run of consecutive rows whose shared inputs are equal."""
    if all(np.shape(inputs.get(name, ()))[:1] == (1,) for name in signature.shared):
        return [signature.conform(inputs)]
    rows = conform_rows(signature, inputs)
    count = count_rows(rows)
    starts = np.arange(count) == 0
    for name in signature.shared:
        values = rows[name]
        if values.dtype.kind == "f":  # NaN differs from itself, so the bits are compared.
            values = values.view(f"u{values.itemsize}")
        starts[1:] |= (values[1:] != values[:-1]).any(axis=tuple(range(1, values.ndim)))
    bounds = [*np.flatnonzero(starts).tolist(), count]
    requests = [request_of(rows, signature.shared, *run) for run in itertools.pairwise(bounds)]
    if requests:  # The others differ from the longest only in having fewer candidates.
        signature.conform(requests[int(np.diff(bounds).argmax())])
    return requests


def _order_by_shared(rows: Arrays, shared: Sequence[str]) -> NDArray[np.intp]:
    """Return an order of the rows in which those with equal shared inputs are consecutive."""
    count = count_rows(rows)
    parts = [np.ascontiguousarray(rows[name]).reshape(count, -1).view(np.uint8) for name in shared]
    as_bytes = np.concatenate(parts, axis=1)
    return np.argsort(as_bytes.view(f"V{as_bytes.shape[1]}").ravel(), kind="stable")


def predict_rows(
    signature: Signature,
    rows: Arrays,
    predict_many: Callable[[list[Arrays]], Sequence[Arrays]],
    *,
    are_independent: bool,
) -> Arrays:
    """Score rows of any users with a model that has shared inputs, and keep their order.

    If no candidate's score depends on the others, a user's rows are gathered into one request.
    """
    requests, order = requests_of(signature, rows), None
    if not requests:
        return signature.empty_outputs()
    has_text = any(spec.dtype == "string" for spec in signature.inputs)
    if are_independent and not has_text and len(requests) > 2:
        rows = conform_rows(signature, rows)
        order = _order_by_shared(rows, signature.shared)
        requests = requests_of(signature, {name: array[order] for name, array in rows.items()})
    outputs = join_batches(predict_many(requests))
    if order is None:
        return outputs
    places = np.argsort(order)
    return {name: array[places] for name, array in outputs.items()}
