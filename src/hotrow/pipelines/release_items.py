"""Turns changed or new items into a delta of a ranking bundle's table of items."""

from collections.abc import Iterator

import numpy as np

from hotrow.bundle.bundle import Bundle
from hotrow.bundle.delta import Delta
from hotrow.bundle.file_names import FEATURES
from hotrow.bundle.items import Items
from hotrow.bundle.signature import Arrays, count_rows
from hotrow.common.errors import HotrowError
from hotrow.features.encoding.catalogue import encode_items, read_item_ids
from hotrow.features.encoding.encoder import Encoding
from hotrow.features.readers.log import Log
from hotrow.features.readers.tensor_columns import TensorColumns


def _items_of(bundle: Bundle) -> Items:
    if (items := bundle.manifest.items) is None:
        raise HotrowError(
            f"{bundle.folder} holds no catalogue; `hotrow convert --items` and "
            "`hotrow train --candidate` make bundles that do"
        )
    return items


def _read_items(bundle: Bundle, items: Items, catalogue: Log) -> Iterator[Arrays]:
    """A trained model's catalogue has raw columns, and a converted model's has its inputs."""
    if FEATURES in bundle.manifest.checksums:
        yield from encode_items(catalogue, Encoding.read(bundle.folder / FEATURES))
        return
    if catalogue.joins:
        raise HotrowError("--join is for the raw columns of a bundle from `hotrow train`")
    file = TensorColumns(catalogue.path)
    key = next(spec for spec in bundle.manifest.graph_inputs if spec.name == items.key)
    ids, first = read_item_ids(file, key), 0
    for columns in file.read(items.columns):
        count = count_rows(columns)
        yield columns | {items.key: ids[first : first + count]}
        first += count


def delta_of_file(bundle: Bundle, catalogue: Log) -> Delta:
    items, keys, rows = _items_of(bundle), [], []
    for columns in _read_items(bundle, items, catalogue):
        keys.append(columns[items.key])
        rows.append(items.encode(columns))
    return Delta.of(np.concatenate(keys), np.concatenate(rows))


def delta_of_arrays(bundle: Bundle, arrays: Arrays) -> Delta:
    """`arrays` has the ids and the source model's inputs, with an entry for each item."""
    items = _items_of(bundle)
    if FEATURES in bundle.manifest.checksums:
        raise HotrowError("items: a bundle from `hotrow train` takes its raw columns in a file")
    if lacking := {items.key, *(column.name for column in items.columns)} - arrays.keys():
        raise HotrowError(f"items: found no {min(lacking)}, only {', '.join(arrays)}")
    key = next(spec for spec in bundle.manifest.graph_inputs if spec.name == items.key)
    ids = key.model_copy(update={"shape": [-1]}).conform(np.ravel(arrays[items.key]))
    if len(np.unique(ids)) < len(ids):
        raise HotrowError(f"items: {items.key} repeats an id; each item may have only one row")
    columns = {}
    for column in items.columns:
        spec = column.model_copy(update={"shape": [len(ids), *column.shape]})
        columns[column.name] = spec.conform(arrays[column.name])
    return Delta.of(ids, items.encode(columns))
