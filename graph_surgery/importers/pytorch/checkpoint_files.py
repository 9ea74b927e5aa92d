"""Lists the tensors of a checkpoint, without reading their values or running pickled code."""

import io
import json
import math
import pickle
import sys
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hotrow.common.errors import HotrowError, wrapping_errors
from hotrow.graph_surgery.importers.pytorch.tensors import StoredTensor

_SAFETENSORS_TYPES = {
    **{"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16},
    **{"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8},
    **{"U8": torch.uint8, "BOOL": torch.bool, "F8_E4M3": torch.float8_e4m3fn},
}


class _FilePart(io.RawIOBase):
    """A range of an open file's bytes, as a file of its own."""

    def __init__(self, file: io.BufferedReader, span: range) -> None:
        self._file, self._span = file, span
        file.seek(span.start)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origin = (self._span.start, self._file.tell(), self._span.stop)[whence]
        return self._file.seek(origin + offset) - self._span.start

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        left = max(0, self._span.stop - self._file.tell())
        return self._file.readinto(memoryview(buffer)[:left])


def _tensors_in(nested: Any, prefix: str, separator: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(nested, Tensor):
        yield prefix, getattr(nested, "elem", nested)  # TorchRec wraps the bytes of 4-bit rows.
    elif isinstance(nested, Mapping):
        for name, inner in nested.items():
            yield from _tensors_in(inner, f"{prefix}{separator if prefix else ''}{name}", separator)


def check_uncompressed(archive: zipfile.ZipFile) -> None:
    if any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist()):
        raise ValueError("it was zipped again with compression; use the file as PyTorch wrote it")


def read_saved(path: Path, span: range, separator: str = ".") -> dict[str, StoredTensor]:
    """Read what torch.save wrote at `span`. The keys of nested dicts are joined by `separator`."""
    torchrec = sys.modules.get("torchrec.tensor_types")
    wrappers = [torchrec.UInt4Tensor, torchrec.UInt2Tensor] if torchrec else []
    with path.open("rb") as file, torch.serialization.safe_globals(wrappers):
        part: Any = _FilePart(file, span)
        with zipfile.ZipFile(part) as archive:
            check_uncompressed(archive)
        part.seek(0)
        try:
            # On the meta device, PyTorch only notes where each storage lies in the file.
            saved = torch.load(part, "meta", weights_only=True)
        except pickle.UnpicklingError:
            raise ValueError(
                "it holds pickled objects other than tensors, and loading those could run code; "
                "save the model's state_dict() alone"
            ) from None
    found = {}
    for name, tensor in _tensors_in(saved, "", separator):
        storage: Any = tensor.untyped_storage()
        # A tensor that was saved from the meta device has no values.
        if (offset := getattr(storage, "_checkpoint_offset", None)) is not None:
            layout = tensor.dtype, tensor.shape, tensor.stride(), int(tensor.storage_offset())
            found[name] = StoredTensor.in_file(path, span[offset:][: storage.nbytes()], *layout)
    return found


def _read_safetensors(path: Path) -> dict[str, StoredTensor]:
    with path.open("rb") as file:
        start = 8 + int.from_bytes(file.read(8), "little")
        if start > path.stat().st_size:
            raise ValueError("it is truncated, or not a safetensors file")
        header = json.loads(file.read(start - 8))
    header.pop("__metadata__", None)
    found = {}
    for name, entry in header.items():
        span = range(*(start + offset for offset in entry["data_offsets"]))
        dtype = _SAFETENSORS_TYPES[entry["dtype"]]
        found[name] = StoredTensor.in_file(path, span, dtype, entry["shape"])
    return found


class _Record:
    """Takes the place of every class in a checkpoint's metadata, and only keeps its state."""

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.__dict__.update(state if isinstance(state, dict) else {"state": state})

    def __setitem__(self, *_: Any) -> None:
        pass


class _MetadataReader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        known = vars(torch).get(name) if module == "torch" else None
        return known if known is torch.Size or isinstance(known, torch.dtype) else _Record


def _sharded(folder: Path, name: str, entry: Any, places: Mapping[Any, Any]) -> StoredTensor:
    shape, dtype = tuple(entry.size), entry.properties.state[0]
    if sum(math.prod(chunk.sizes) for chunk in entry.chunks) != math.prod(shape):
        raise ValueError(f"the shards of {name} do not add up to its shape {list(shape)}")

    def shard(chunk: Any) -> StoredTensor:
        place = places[name, tuple(chunk.offsets)]
        path = folder / place.relative_path
        if Path(place.relative_path).name != place.relative_path or not path.is_file():
            raise HotrowError(f"{folder} has no file {place.relative_path}, a shard of {name}")
        if getattr(place, "transform_descriptors", None):
            raise HotrowError(f"{path} is compressed; save the checkpoint without extensions")
        if path.stat().st_size < place.offset + place.length:
            raise HotrowError(f"{path} is truncated: it ends inside a shard of {name}")
        with wrapping_errors(path, f"read a shard of {name}"):
            return read_saved(path, range(place.offset, place.offset + place.length))[""]

    def read(rows: slice) -> Tensor:
        if not shape:
            return shard(entry.chunks[0]).whole()
        start, stop, _ = rows.indices(shape[0])
        result = torch.zeros((stop - start, *shape[1:]), dtype=dtype)
        for chunk in entry.chunks:
            top = chunk.offsets[0]
            first, last = max(start, top), min(stop, top + chunk.sizes[0])
            if first < last and math.prod(chunk.sizes):
                others = [
                    slice(at, at + n) for at, n in zip(chunk.offsets, chunk.sizes, strict=True)
                ]
                values = shard(chunk)[first - top : last - top]
                result[first - start : last - start, *others[1:]] = values
        return result

    return StoredTensor(shape, dtype, read)


def _read_distributed(folder: Path) -> dict[str, StoredTensor]:
    if not (folder / ".metadata").is_file():
        raise HotrowError(
            f"{folder} has no .metadata, which torch.distributed.checkpoint writes last; "
            "the save did not finish, or a copy left out that hidden file"
        )
    with (folder / ".metadata").open("rb") as file:
        metadata = _MetadataReader(file).load()
    places = {
        (index.fqn, tuple(getattr(index, "offset", None) or ())): place
        for index, place in metadata.storage_data.items()
    }
    return {
        name: _sharded(folder, name, entry, places)
        for name, entry in metadata.state_dict_metadata.items()
        if hasattr(entry, "chunks")
    }


def read_checkpoint(path: Path, separator: str = ".") -> dict[str, StoredTensor]:
    """`path` is a file from torch.save or safetensors, or a torch.distributed.checkpoint folder."""
    if not path.exists():
        raise HotrowError(f"{path}: cannot open: No such file or directory")
    with wrapping_errors(path, "read its weights"):
        if path.is_dir():
            return _read_distributed(path)
        if path.suffix == ".safetensors":
            return _read_safetensors(path)
        return read_saved(path, range(path.stat().st_size), separator)
