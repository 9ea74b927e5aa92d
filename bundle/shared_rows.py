"""Turns rows into the requests of a model that takes its shared inputs once for each request.

A file or a table has the shared inputs in every row, and may have many users' rows.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from hotrow.bundle.signature import DYNAMIC, Arrays, Signature, count_rows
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
