"""Checkpoints, from which a killed run resumes and reaches the same result."""

import os
import shutil
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import ConfigDict, Field

from hotrow.common.atomic import replacing_file
from hotrow.common.document import Document
from hotrow.common.errors import HotrowError

State = Mapping[str, NDArray[Any]]
LATEST = "checkpoint.npz"
_READ_BYTES = 16 << 20


class Epoch(Document):
    training_loss: float
    validation_loss: float
    deep_share: float
    """The DLRM's share of the logit. The linear model has the rest."""


class Position(Document):
    """How far a run has come."""

    model_config = ConfigDict(frozen=False)
    NEWEST_VERSION: ClassVar[int] = 1

    format_version: Literal[1] = 1
    run: str
    """A digest of the log and the settings."""
    fewest_epochs: int = 1
    epochs: list[Epoch] = Field(default_factory=list)
    finishing: bool = False
    """Whether the last pass, which includes the validation rows, has begun."""
    steps: int = 0
    # The remaining fields describe the current pass over the data.
    window: int = 0
    window_rows: int = 0
    epoch_rows: int = 0
    deep_loss: float = 0.0
    linear_loss: float = 0.0

    @property
    def best_epoch(self) -> int:
        """The best epoch's number, counted from 1. A later one must be better by 0.01%."""
        losses = [epoch.validation_loss for epoch in self.epochs]
        best = max(min(self.fewest_epochs, len(losses)) - 1, 0)
        for number in range(best, len(losses)):
            if losses[number] < losses[best] * (1 - 1e-4):
                best = number
        return best + 1

    def start_pass(self) -> None:
        self.window = self.window_rows = self.epoch_rows = 0
        self.deep_loss = self.linear_loss = 0.0


@contextmanager
def _reading(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except (OSError, zipfile.BadZipFile, KeyError, ValueError) as error:
        raise HotrowError(
            f"{path}: cannot read this checkpoint ({error}); remove {path.parent} to start afresh"
        ) from None


class Checkpoints:
    """Keeps two checkpoints: the latest, and that of the best epoch."""

    def __init__(self, folder: Path) -> None:
        self.latest = folder / LATEST

    def of_epoch(self, epoch: int) -> Path:
        return self.latest.with_name(f"epoch-{epoch}.npz")

    def save(self, position: Position, state: State, *, as_best: bool = False) -> None:
        best = self.of_epoch(position.best_epoch)
        with replacing_file(self.latest) as draft:
            with draft.open("wb") as file:
                np.savez(file, allow_pickle=False, **state)
            with zipfile.ZipFile(draft, "a") as archive:
                archive.writestr("place.json", position.model_dump_json())
            if as_best:
                # This must exist before the checkpoint that refers to it does.
                best.unlink(missing_ok=True)
                try:
                    os.link(draft, best)
                except OSError:
                    shutil.copyfile(draft, best)
        for older in set(self.latest.parent.glob("epoch-*.npz")) - {best}:
            older.unlink()

    def position(self, path: Path) -> Position:
        with _reading(path) as archive:
            return Position.parse(archive.read("place.json"), path)

    def load(self, path: Path, state: State) -> None:
        """Read into the existing arrays of `state`, so that no table is in memory twice."""
        with _reading(path) as archive:
            for name, array in state.items():
                with archive.open(f"{name}.npy") as file:
                    np.lib.format.read_magic(file)
                    shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(file)
                    if shape != array.shape or is_fortran or dtype != array.dtype:
                        raise ValueError(f"its {name} has another shape")
                    data = array.reshape(-1).view(np.uint8)
                    for first in range(0, len(data), _READ_BYTES):
                        part = data[first : first + _READ_BYTES]
                        part[:] = np.frombuffer(file.read(len(part)), np.uint8)
