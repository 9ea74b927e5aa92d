"""`hotrow.export_table`: writes a table folder from a framework's module or checkpoint."""

import contextlib
import functools
import os
import sys
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hotrow.bundle.narrow_rows import NarrowRows, TableRows
from hotrow.bundle.table_files import as_keys, chunk_slices, write_table_chunks
from hotrow.common.errors import HotrowError, require, wrapping_errors
from hotrow.graph_surgery.importers.source import is_distributed_checkpoint
from hotrow.graph_surgery.importers.tensorflow_source import import_tensorflow
from hotrow.hps_config.config import MAX_WIDTH, Storage

_TORCH_SUFFIXES = (".bin", ".ckpt", ".pt", ".pth", ".safetensors")


@dataclass(frozen=True)
class _Weights:
    shape: tuple[int, ...]
    rows: Any
    """An array-like object that can be sliced by rows, or a function that loads one."""


def _as_weights(arrays: Mapping[str, Any]) -> dict[str, _Weights]:
    return {name: _Weights(tuple(a.shape), a) for name, a in arrays.items()}


def _flattened(nested: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    if hasattr(nested, "shape"):
        yield prefix, nested
    elif hasattr(nested, "items"):
        for name, inner in nested.items():
            yield from _flattened(inner, f"{prefix}/{name}" if prefix else str(name))


def _weights_in_object(source: Any) -> dict[str, _Weights]:
    if hasattr(source, "state_dict"):
        weights = dict(_flattened(source.state_dict()))
        if "torchrec" in sys.modules and hasattr(source, "named_modules"):
            from hotrow.graph_surgery.importers.pytorch.torchrec_models import quantised_tables

            # The state has such a table's bytes under its name, and its scales under longer ones.
            tables = quantised_tables(source)
            weights = {k: v for k, v in weights.items() if not k.startswith(tuple(tables))} | tables
        return _as_weights(weights)
    if hasattr(source, "weights"):
        return _as_weights({getattr(each, "path", each.name): each for each in source.weights})
    return _as_weights(dict(_flattened(source)))


def _weights_in_file(path: Path, stack: contextlib.ExitStack) -> dict[str, _Weights]:
    if not path.exists() and not path.with_name(f"{path.name}.index").exists():
        raise HotrowError(f"{path}: cannot open: No such file or directory")
    if path.suffix == ".npy":
        return _as_weights({"": np.load(path, mmap_mode="r")})
    if (path.suffix in _TORCH_SUFFIXES and path.is_file()) or is_distributed_checkpoint(path):
        require("torch", "torch")
        from hotrow.graph_surgery.importers.pytorch.checkpoint_files import read_checkpoint

        return _as_weights(read_checkpoint(path, "/"))
    if path.suffix in (".h5", ".keras"):
        stored: Any = path
        if path.suffix == ".keras":
            archive = stack.enter_context(zipfile.ZipFile(path))
            stored = stack.enter_context(archive.open("model.weights.h5"))
        return _weights_in_object(stack.enter_context(require("h5py", "train").File(stored, "r")))
    # TensorFlow's reader cannot read part of a tensor, so only the chosen one is loaded.
    prefix = path / "variables" / "variables" if (path / "saved_model.pb").exists() else path
    reader = import_tensorflow().train.load_checkpoint(str(prefix))
    return {
        name: _Weights(tuple(shape), functools.partial(reader.get_tensor, name))
        for name, shape in reader.get_variable_to_shape_map().items()
    }


def _choose(weights: Mapping[str, _Weights], name: str | None, source: object) -> _Weights:
    matrices = {known: each for known, each in weights.items() if len(each.shape) == 2}
    if name in matrices:
        return matrices[name]
    matches = [known for known in matrices if name is None or name in known]
    if len(matches) != 1:
        listed = ", ".join(
            f"{known} {list(matrices[known].shape)}" for known in matches or matrices
        )
        named = f" named {name!r}" if name else ""
        raise HotrowError(
            f"{source}: found {len(matches)} matrices{named}, "
            f"expected one; it has {listed or 'none'}"
        )
    return matrices[matches[0]]


def check_not_quantised(bytes_per_value: int, dtype: object, source: object) -> None:
    """Byte-sized values are quantised codes, whose scales and layout depend on the library."""
    if bytes_per_value == 1:
        raise HotrowError(
            f"{source}: the matrix holds {dtype}, so it is quantised and its bytes are not its "
            "values; import the table from before quantisation, or dequantise it first"
        )


def _as_array(rows: Any, source: object) -> TableRows:
    if isinstance(rows, NarrowRows):
        return rows
    if hasattr(rows, "detach"):  # It is a PyTorch tensor, whose type NumPy may not have.
        check_not_quantised(1 if rows.is_quantized else rows.element_size(), rows.dtype, source)
        rows = rows.detach().cpu()
        if not rows.is_complex():
            rows = rows.float()
    array = np.asarray(rows)
    if array.dtype.kind in "cUSO":
        raise HotrowError(f"{source}: found {array.dtype}, expected real numbers")
    check_not_quantised(array.itemsize, array.dtype, source)
    return array


def export_table(
    source: Any,
    folder: str | os.PathLike[str],
    *,
    name: str | None = None,
    keys: ArrayLike | None = None,
    storage: Storage = "fp32",
    discard_updates: bool = False,
) -> None:
    """Write one matrix of weights as a table folder, without copying it whole.

    `source` is a PyTorch module, tensor or state dict; a Keras model, layer or variable; an array;
    or the path of a .pt, .safetensors, .keras, .h5 or .npy file, or of a checkpoint of TensorFlow
    or of torch.distributed.
    `name` is any part of the matrix's name, where there are several. Row i gets `keys[i]`, or i.
    `storage` is as for `write_table`.
    A table that has an update log is replaced only with `discard_updates`, which deletes the log.
    """
    is_path = isinstance(source, str | os.PathLike)
    label = source if is_path else type(source).__name__
    with contextlib.ExitStack() as stack:
        with wrapping_errors(label, "read its weights"):
            found = _weights_in_file(Path(source), stack) if is_path else _weights_in_object(source)
            chosen = _choose(found, name, label)
            matrix = chosen.rows() if callable(chosen.rows) else chosen.rows
        rows, width = chosen.shape
        if rows == 0 or not 1 <= width <= MAX_WIDTH:
            raise HotrowError(
                f"{label}: found shape {[rows, width]}, expected rows of 1 to {MAX_WIDTH} values"
            )
        given = None if keys is None else as_keys(keys)
        if given is not None and given.shape != (rows,):
            raise HotrowError(f"keys: found shape {list(given.shape)}, expected [{rows}]")

        def chunks() -> Iterator[tuple[NDArray[np.int64], TableRows]]:
            for part in chunk_slices(rows, width):
                part_keys = np.arange(part.start, part.stop) if given is None else given[part]
                yield part_keys, _as_array(matrix[part], label)

        write_table_chunks(Path(folder), chunks(), discard_updates, storage)
