"""Embeds items' texts, and stores the vectors under the keys that training gives their ids."""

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
    discard_updates: bool = False,
) -> int:
    """Write a table folder, and return its row count. `key_column` is the ids' name in training."""
    written = 0

    def chunks() -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
        nonlocal written
        for batch in TextColumns([id_column, *text_columns]).batches(log):
            ids, *parts = (batch.inputs[n].ravel().tolist() for n in (id_column, *text_columns))
            for row, item_id in enumerate(ids, written + 1):
                if not item_id.strip():
                    raise HotrowError(f"{log.path}: row {row}, column {id_column}: found no id")
            keys: NDArray[Any] = keys_of(key_column, pa.array(ids))
            if int32_keys:
                keys = fold_to_int32(keys)
            texts = strings([" ".join(filter(None, row)) for row in zip(*parts, strict=True)])
            # Sorting puts texts of similar length in one batch, which saves padding.
            order = np.argsort([len(text) for text in texts.flat], kind="stable")
            vectors = predict({"text": texts[order]}).get("embedding")
            if vectors is None:
                raise HotrowError("the model has no output `embedding`; use an embedding model")
            yield keys, vectors[np.argsort(order)]
            written += len(keys)
        if not written:
            raise HotrowError(f"{log.path}: found no items")

    with progress("embed"):
        write_table_chunks(folder, chunks(), discard_updates)
    return written
