"""Imports and exports tables as NumPy and Parquet files, a chunk at a time."""

import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from hotrow.bundle.table_files import KEY_FILE, as_keys, write_table, write_table_chunks
from hotrow.common.atomic import replacing_file
from hotrow.common.errors import HotrowError
from hotrow.graph_surgery.importers.checkpoints import check_not_quantised, export_table
from hotrow.hps_config.config import MAX_WIDTH, Storage
from hotrow.plugin.updates.stored_table import StoredTable

KEYS, VECTORS = "key", "vector"
_PARQUET_ROWS = 1 << 14


def _write_npz(table: StoredTable, path: Path) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        with archive.open(f"{KEYS}.npy", "w", force_zip64=True) as member:
            np.save(member, table.keys)
        with archive.open(f"{VECTORS}.npy", "w", force_zip64=True) as member:
            header = {
                "descr": "<f4",
                "fortran_order": False,
                "shape": (len(table.keys), table.width),
            }
            np.lib.format.write_array_header_1_0(member, header)
            for _, rows in table.chunks():
                member.write(rows.reshape(-1).view(np.uint8).data)


def _write_parquet(table: StoredTable, path: Path) -> None:
    schema = pa.schema({KEYS: pa.int64(), VECTORS: pa.list_(pa.float32(), table.width)})
    with pq.ParquetWriter(path, schema, use_dictionary=False) as writer:
        for keys, rows in table.chunks():
            vectors = pa.FixedSizeListArray.from_arrays(rows.reshape(-1), table.width)
            writer.write_table(pa.table([keys, vectors], schema=schema))


def export_file(table: StoredTable, path: Path) -> None:
    writers = {".npz": _write_npz, ".parquet": _write_parquet}
    if path.suffix not in writers:
        raise HotrowError(f"{path}: the name must end in {' or '.join(writers)}")
    with replacing_file(path) as draft:
        writers[path.suffix](table, draft)


def _column(path: Path, names: list[str], wanted: str, option: str) -> str:
    if wanted not in names:
        raise HotrowError(f"{path}: found {names}, expected {wanted!r}; choose with {option}")
    return wanted


def _parquet_chunks(
    path: Path, key: str, vector: str
) -> Iterator[tuple[NDArray[np.int64], NDArray[Any]]]:
    file = pq.ParquetFile(path)
    names = file.schema_arrow.names
    columns = [_column(path, names, key, "--keys"), _column(path, names, vector, "--name")]
    kind = file.schema_arrow.field(vector).type
    values = getattr(kind, "value_type", pa.null())
    is_numeric = pa.types.is_floating(values) or pa.types.is_integer(values)
    if not is_numeric or not file.metadata.num_rows:
        raise HotrowError(
            f"{path}: {vector}: found {file.metadata.num_rows} rows of {kind}, "
            "expected some lists of numbers"
        )
    check_not_quantised(values.byte_width, values, path)
    width, first = 0, 0
    for batch in file.iter_batches(_PARQUET_ROWS, columns=columns):
        keys, flat = batch[key], batch[vector].flatten()
        lengths = batch[vector].value_lengths().fill_null(0).to_numpy()
        width = width or int(lengths[0])
        is_valid_width = 1 <= width <= MAX_WIDTH
        wrong = np.flatnonzero(lengths != width) if is_valid_width else [0]
        if len(wrong):
            raise HotrowError(
                f"{path}: row {first + wrong[0] + 1}: found {lengths[wrong[0]]} values, "
                f"expected as many in each row, from 1 to {MAX_WIDTH}"
            )
        if keys.null_count or flat.null_count:
            raise HotrowError(f"{path}: found a null after row {first}; tables have no nulls")
        yield as_keys(keys.to_numpy(zero_copy_only=False)), flat.to_numpy().reshape(-1, width)
        first += len(batch)


def import_file(
    path: Path,
    folder: Path,
    name: str | None,
    keys: str | None,
    *,
    storage: Storage = "fp32",
    discard_updates: bool = False,
) -> None:
    """`name` picks the vectors. `keys` names a Parquet column, an .npz member or an .npy file."""
    try:
        if (path / KEY_FILE).is_file():
            if name or keys:
                raise HotrowError(f"{path} is a table's folder, which takes no --name or --keys")
            table = StoredTable.open(path)
            if not len(table.keys):
                raise HotrowError(f"{path}: its updates have deleted all its keys")
            write_table_chunks(folder, table.encoded_chunks(), discard_updates, storage)
        elif path.suffix == ".parquet":
            chunks = _parquet_chunks(path, keys or KEYS, name or VECTORS)
            write_table_chunks(folder, chunks, discard_updates, storage)
        elif path.suffix == ".npz":
            with np.lib.npyio.NpzFile(path.open("rb"), own_fid=True) as archive:
                key_array = archive[_column(path, archive.files, keys or KEYS, "--keys")]
                rows = archive[_column(path, archive.files, name or VECTORS, "--name")]
            check_not_quantised(rows.itemsize, rows.dtype, path)
            write_table(folder, key_array, rows, storage=storage, discard_updates=discard_updates)
        else:
            given = np.load(keys) if keys else None
            export_table(
                path,
                folder,
                name=name,
                keys=given,
                storage=storage,
                discard_updates=discard_updates,
            )
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error, pa.ArrowException) as error:
        raise HotrowError(f"{path}: cannot read a table from it: {error}") from None
