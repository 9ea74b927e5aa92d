"""Weights that are read a few rows at a time, so that a table never has to fit in memory."""

import math
import mmap
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from hotrow.common.errors import HotrowError

_CHUNK_BYTES = 32 << 20
_LARGEST_LOADED = 1 << 16
# Without this flag, Linux refuses a private mapping of a file that is larger than its memory.
_MAP_NORESERVE = 0x4000


def _map(path: Path, offset: int, length: int) -> Tensor:
    """The pages leave memory with the tensor, and writing to them does not change the file."""
    skipped = offset % mmap.ALLOCATIONGRANULARITY
    with path.open("rb") as file:
        flags = mmap.MAP_PRIVATE | _MAP_NORESERVE
        pages = mmap.mmap(file.fileno(), skipped + length, flags, offset=offset - skipped)
    return torch.frombuffer(pages, dtype=torch.uint8, offset=skipped)


@dataclass(frozen=True)
class StoredTensor:
    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[slice], Tensor]
    """Returns a range of rows on the CPU. A scalar has no rows, and is returned whole."""

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        def read(rows: slice) -> Tensor:
            return (tensor.detach()[rows] if tensor.ndim else tensor.detach()).cpu()

        return cls(tuple(tensor.shape), tensor.dtype, read)

    @classmethod
    def in_file(
        cls,
        path: Path,
        span: range,
        dtype: torch.dtype,
        shape: Sequence[int],
        strides: Sequence[int] | None = None,
        first: int = 0,
    ) -> Self:
        """`span` is the bytes of the tensor's storage, and `first` its first element in them."""
        strides = strides or torch.empty(tuple(shape), device="meta").stride()
        if not math.prod(shape):
            return cls.of(torch.empty(tuple(shape), dtype=dtype))
        last = first + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
        length = (last + 1) * dtype.itemsize
        if length > len(span) or not 0 <= span.start <= path.stat().st_size - length:
            raise HotrowError(f"{path} is truncated or damaged: it ends inside a tensor")

        def read(rows: slice) -> Tensor:
            whole = _map(path, span.start, length).view(dtype).as_strided(shape, strides, first)
            return whole[rows] if shape else whole

        return cls(tuple(shape), dtype, read)

    def __getitem__(self, rows: slice) -> Tensor:
        return self.read(rows)

    def whole(self) -> Tensor:
        return self.read(slice(None))

    def to(self, dtype: torch.dtype) -> "StoredTensor":
        return StoredTensor(self.shape, dtype, lambda rows: self.read(rows).to(dtype))


class WeightFolder:
    """Copies large weights into files, which PyTorch and the ONNX model then both map."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._mapped: dict[int, tuple[Tensor, str]] = {}
        self.table_folders: dict[str, Path] = {}
        """The folder that has the rows of each stub, by the name of the stub's file."""

    def load(self, stored: StoredTensor) -> Tensor:
        count = math.prod(stored.shape)
        if count <= _LARGEST_LOADED:
            return stored.whole().clone(memory_format=torch.contiguous_format)
        size = count * stored.dtype.itemsize
        if size > shutil.disk_usage(self.folder).free:
            raise HotrowError(
                f"{self.folder} has no room for a weight's {size:,} bytes; set TMPDIR"
            )
        step = max(1, _CHUNK_BYTES * stored.shape[0] // size)
        with self._next_path().open("wb") as file:
            for first in range(0, stored.shape[0], step):
                rows = stored[first : first + step].contiguous()
                file.write(rows.reshape(-1).view(torch.uint8).numpy().data)
        return self._map_next(stored.shape, stored.dtype)

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """The file is sparse, so it takes no room."""
        with self._next_path().open("wb") as file:
            file.truncate(math.prod(shape) * dtype.itemsize)
        return self._map_next(shape, dtype)

    def table_stub(self, shape: Sequence[int]) -> tuple[Tensor, Path]:
        """Make a float32 stub, and name the table folder in which the caller must put its rows."""
        path = self._next_path()
        self.table_folders[path.name] = path.with_suffix(".table")
        return self.zeros(shape, torch.float32), self.table_folders[path.name]

    def file_of(self, tensor: Tensor) -> str | None:
        """Name the file that holds exactly this tensor, if there is one."""
        mapped, name = self._mapped.get(tensor.data_ptr(), (None, None))
        is_whole = mapped is not None and mapped.nbytes == tensor.nbytes and tensor.is_contiguous()
        return name if is_whole else None

    def _next_path(self) -> Path:
        return self.folder / f"weight{len(self._mapped)}"

    def _map_next(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        path = self._next_path()
        tensor = StoredTensor.in_file(path, range(path.stat().st_size), dtype, shape).whole()
        self._mapped[tensor.data_ptr()] = tensor, path.name
        return tensor
