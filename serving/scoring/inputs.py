"""A model's inputs from a file: a click log, or an .npz of named arrays."""

import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from hotrow.bundle.bundle import FEATURES, Bundle
from hotrow.bundle.signature import Arrays
from hotrow.common.errors import HotrowError
from hotrow.common.progress import progress
from hotrow.features.encoding.batches import read_batches
from hotrow.features.encoding.encoder import Encoding, encoding_of
from hotrow.features.readers.log import Log
from hotrow.text.description import Description
from hotrow.text.files import TextColumns


def holds_arrays(path: Path) -> bool:
    return path.suffix == ".npz"


def read_arrays(path: Path) -> Arrays:
    try:
        with np.lib.npyio.NpzFile(path.open("rb"), own_fid=True) as archive:
            return dict(archive)
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise HotrowError(f"{path}: expected arrays saved by numpy.savez: {error}") from None


def reading_for(bundle: Bundle) -> Encoding | TextColumns | None:
    if text := Description.of(bundle.folder):
        return TextColumns(text.input_names)
    return encoding_of(bundle)


def require_encoding(encoding: Encoding | None, path: Path) -> Encoding:
    if encoding is None:
        raise HotrowError(
            f"{path}: the model has no {FEATURES} to say how raw rows become its inputs; "
            "expected an .npz file with an array for each input"
        )
    return encoding


def read_inputs(
    path: Path, encoding: Encoding | None
) -> Iterator[tuple[Arrays, NDArray[np.float32] | None]]:
    """Model inputs, and labels if there are any."""
    if holds_arrays(path):
        yield read_arrays(path), None
        return
    encoding, log = require_encoding(encoding, path), Log.open(path)
    with progress(f"read {path.name}") as report:
        for batch in read_batches(log, encoding):
            yield batch.inputs, batch.labels
            report(batch.bytes_done, log.size)
