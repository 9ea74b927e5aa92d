"""Reads a model's inputs from a click log, or from an .npz of named arrays."""

import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from hotrow.bundle.file_names import FEATURES
from hotrow.bundle.signature import Arrays
from hotrow.common.errors import HotrowError
from hotrow.common.progress import progress
from hotrow.features.encoding.batches import Batch, read_batches
from hotrow.features.encoding.encoder import Encoding
from hotrow.features.readers.log import Log


class ColumnReader(Protocol):
    """Reads a file for a model that takes its columns as they are, such as a text model."""

    def row_id_columns(self, log: Log) -> list[str]: ...

    def batches(
        self, log: Log, keep: Sequence[str] = (), skip_bad_rows: bool = False, start: int = 0
    ) -> Iterator[Batch]: ...


def holds_arrays(path: Path) -> bool:
    return path.suffix == ".npz"


def read_arrays(path: Path) -> Arrays:
    try:
        with np.lib.npyio.NpzFile(path.open("rb"), own_fid=True) as archive:
            return dict(archive)
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise HotrowError(f"{path}: expected arrays saved by numpy.savez: {error}") from None


def no_encoding_error(path: Path) -> HotrowError:
    return HotrowError(
        f"{path}: the model has no {FEATURES} to say how raw rows become its inputs; "
        "give an .npz file with an array for each input"
    )


def read_inputs(
    path: Path, encoding: Encoding | None, joins: Sequence[Path] = ()
) -> Iterator[tuple[Arrays, NDArray[np.float32] | None]]:
    """Yield batches of model inputs, each with its labels if the file has any."""
    if holds_arrays(path):
        yield read_arrays(path), None
        return
    if encoding is None:
        raise no_encoding_error(path)
    log = Log.open(path, joins=joins)
    with progress(f"read {path.name}") as report:
        for batch in read_batches(log, encoding):
            yield batch.inputs, batch.labels
            report(batch.bytes_done, log.size)
