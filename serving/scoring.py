"""Scores a file, with one row out for each row in."""

import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv as arrow_csv
from numpy.typing import NDArray

from hotrow.common.atomic import replacing_file
from hotrow.common.errors import HotrowError
from hotrow.common.metrics import auc, log_loss
from hotrow.common.progress import progress
from hotrow.features.criteo import read_rows
from hotrow.features.encoding import Encoding
from hotrow.hps_config.bundle import FEATURES
from hotrow.hps_config.signature import Arrays


@dataclass(frozen=True)
class Scored:
    rows: int
    auc: float | None = None
    log_loss: float | None = None


def read_inputs(
    path: Path, encoding: Encoding | None
) -> Iterator[tuple[Arrays, NDArray[np.float32] | None]]:
    """Model inputs, and labels if there are any, from a click log or an .npz of named arrays."""
    if path.suffix == ".npz":
        try:
            with np.lib.npyio.NpzFile(path.open("rb"), own_fid=True) as archive:
                arrays = dict(archive)
        except (ValueError, zipfile.BadZipFile) as error:
            raise HotrowError(f"{path}: expected arrays saved by numpy.savez: {error}") from None
        yield arrays, None
    elif encoding is None:
        raise HotrowError(
            f"{path}: the model has no {FEATURES} to say how raw rows become its inputs; "
            "expected an .npz file with an array for each input"
        )
    else:
        with progress(f"read {path.name}") as report:
            for rows in read_rows(path, report):
                yield encoding.encode(rows), rows.labels


def _as_columns(outputs: Arrays) -> pa.Table:
    """The first output is `score`, and any other keeps its name. Wide ones number their columns."""
    columns = {}
    for position, (name, array) in enumerate(outputs.items()):
        stem = name if position else "score"
        matrix = np.atleast_1d(array).reshape(
            len(np.atleast_1d(array)), int(np.prod(array.shape[1:]))
        )
        for i, column in enumerate(matrix.T):
            columns[f"{stem}_{i}" if i else stem] = column
    if len({len(column) for column in columns.values()}) > 1:
        raise HotrowError(f"the outputs {list(outputs)} differ in their rows, so fit no CSV file")
    return pa.table(columns)


def score_file(
    path: Path, out: Path, predict: Callable[[Arrays], Arrays], encoding: Encoding | None
) -> Scored:
    if out.exists() and path.exists() and out.samefile(path):
        raise HotrowError(f"--out: found {out}, expected a file other than the input")
    rows, labelled = 0, []
    with replacing_file(out) as draft, draft.open("wb") as file:
        for inputs, labels in read_inputs(path, encoding):
            table = _as_columns(predict(inputs))
            if file.tell() == 0:
                file.write(",".join(table.column_names).encode() + b"\n")
            arrow_csv.write_csv(table, file, arrow_csv.WriteOptions(include_header=False))
            rows += table.num_rows
            if labels is not None:
                labelled.append(np.stack([labels, table["score"].to_numpy()]))
        if file.tell() == 0:
            file.write(b"score\n")
    if not labelled or rows == 0:
        return Scored(rows)
    labels, scores = np.concatenate(labelled, axis=1)
    return Scored(rows, auc(labels, scores), log_loss(labels, scores))
