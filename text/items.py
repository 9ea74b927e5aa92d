"""Vectors for items, from their texts, under the keys that training gives their ids."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hotrow.bundle.signature import Arrays
from hotrow.bundle.table_files import write_table_chunks
from hotrow.common.errors import HotrowError
from hotrow.common.progress import progress
from hotrow.features.encoding.keys import fold_to_int32, keys_of
from hotrow.features.readers.log import Log
from hotrow.text.answers import strings
from hotrow.text.files import TextColumns


def embed_items(
    log: Log,
    id_column: str,
    text_columns: list[str],
    predict: Callable[[Arrays], Arrays],
    folder: Path,
    *,
    key_column: str,
    int32_keys: bool,
) -> int:
    """Write a table folder, and return its rows. `key_column` is the ids' name in training."""
    written = 0

    def chunks() -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
        nonlocal written
        for batch in TextColumns([id_column, *text_columns]).batches(log):
            ids, *parts = (batch.inputs[n].ravel().tolist() for n in (id_column, *text_columns))
            if "" in (bare := [each.strip() for each in ids]):
                row = written + bare.index("") + 1
                raise HotrowError(f"{log.path}: row {row}, column {id_column}: found no id")
            keys = keys_of(key_column, pa.array(ids))
            texts = strings([" ".join(filter(None, row)) for row in zip(*parts, strict=True)])
            # Texts of like length share a batch, and so waste little on padding.
            order = np.argsort([len(text) for text in texts.flat], kind="stable")
            if (vectors := predict({"text": texts[order]}).get("embedding")) is None:
                raise HotrowError("found a model that gives no embedding, expected one that does")
            yield fold_to_int32(keys) if int32_keys else keys, vectors[np.argsort(order)]
            written += len(keys)
        if not written:
            raise HotrowError(f"{log.path}: found no items, expected some")

    with progress("embed"):
        write_table_chunks(folder, chunks())
    return written
