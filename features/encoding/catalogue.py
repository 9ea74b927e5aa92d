"""Reads a catalogue, a file with a row for each item, as the inputs that a model takes."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hotrow.bundle.signature import Arrays, TensorSpec
from hotrow.common.errors import HotrowError
from hotrow.features.encoding.batches import read_batches
from hotrow.features.encoding.encoder import Encoding
from hotrow.features.encoding.sides import CANDIDATE_INPUT, item_side, with_only
from hotrow.features.readers.log import Log
from hotrow.features.readers.tensor_columns import TensorColumns


def _first_repeat(keys: NDArray[Any]) -> tuple[int, int] | None:
    """Return the positions of two equal keys, if there are any."""
    ordered = np.sort(keys)
    repeated = ordered[1:][ordered[1:] == ordered[:-1]]
    if not repeated.size:
        return None
    first, second = np.flatnonzero(keys == repeated[0])[:2].tolist()
    return first, second


def read_item_ids(file: TensorColumns, key: TensorSpec) -> NDArray[np.int64]:
    """Read the ids, which must be distinct integers that the model's input `key` can hold."""
    as_keys = TensorSpec(name=key.name, dtype="int64", shape=[])
    ids = np.concatenate([chunk[key.name] for chunk in file.read([as_keys])])
    try:
        key.model_copy(update={"shape": [len(ids)]}).conform(ids)
    except HotrowError as error:
        raise HotrowError(f"{file.path}: {error}") from None
    if repeat := _first_repeat(ids):
        raise HotrowError(
            f"{file.path}: column {key.name}: the id {ids[repeat[0]]} is repeated, in rows "
            f"{repeat[0] + 1} and {repeat[1] + 1}; each item may have only one row"
        )
    return ids


def encode_items(catalogue: Log, encoding: Encoding) -> Iterator[Arrays]:
    """Encode the raw item columns of a trained model. It fails at the end if an id is repeated."""
    keys = []
    for batch in read_batches(catalogue, item_side(encoding), skip_bad_rows=True):
        if batch.bad:  # The reader's own error would offer to skip it, which would lose an item.
            raise HotrowError(str(batch.bad[0]))
        keys.append(batch.inputs[CANDIDATE_INPUT])
        yield batch.inputs
    if not keys:
        raise HotrowError(f"{catalogue.path}: found no rows")
    if repeat := _first_repeat(np.concatenate(keys)):
        name = catalogue.columns[catalogue.header.position(encoding.candidate or "")]
        batches = read_batches(
            catalogue, with_only(encoding, [encoding.candidate or ""]), keep=[name]
        )
        ids = pa.chunked_array([batch.kept[name] for batch in batches])
        first, second = (ids[row].as_py() for row in repeat)
        cause = f"the id {first!r} is repeated"
        if first != second:
            cause = f"the ids {first!r} and {second!r} have the same {encoding.key_type} key"
        raise HotrowError(
            f"{catalogue.path}: column {name}: {cause}; each item may have only one row"
        )
