"""Training's place and state on disk, so that a killed run can go on to the same result."""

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


class Place(Document):
    model_config = ConfigDict(frozen=False)
    NEWEST_VERSION: ClassVar[int] = 1

    format_version: Literal[1] = 1
    run: str
    """A digest of the log and the settings."""
    fewest_epochs: int = 1
    epochs: list[Epoch] = Field(default_factory=list)
    finishing: bool = False
    steps: int = 0
    window: int = 0
    window_rows: int = 0
    epoch_rows: int = 0
    deep_loss: float = 0.0
    linear_loss: float = 0.0
    """The last five say how far the current pass has come."""

    @property
    def best_epoch(self) -> int:
        """From 1. A later epoch must do better by more than noise."""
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
    """The latest state, and that of the best epoch."""

    def __init__(self, folder: Path) -> None:
        self.latest = folder / LATEST

    def of_epoch(self, epoch: int) -> Path:
        return self.latest.with_name(f"epoch-{epoch}.npz")

    def save(self, place: Place, state: State, *, as_best: bool = False) -> None:
        best = self.of_epoch(place.best_epoch)
        with replacing_file(self.latest) as draft:
            with draft.open("wb") as file:
                np.savez(file, allow_pickle=False, **state)
            with zipfile.ZipFile(draft, "a") as archive:
                archive.writestr("place.json", place.model_dump_json())
            if as_best:
                # In place before any checkpoint that names it.
                best.unlink(missing_ok=True)
                try:
                    os.link(draft, best)
                except OSError:
                    shutil.copyfile(draft, best)
        for older in set(self.latest.parent.glob("epoch-*.npz")) - {best}:
            older.unlink()

    def place(self, path: Path) -> Place:
        with _reading(path) as archive:
            return Place.parse(archive.read("place.json"), path)

    def load(self, path: Path, state: State) -> None:
        """Into the arrays of `state`, so that no table is in memory twice."""
        with _reading(path) as archive:
            for name, array in state.items():
                with archive.open(f"{name}.npy") as file:
                    np.lib.format.read_magic(file)
                    if np.lib.format.read_array_header_1_0(file) != (
                        array.shape,
                        False,
                        array.dtype,
                    ):
                        raise ValueError(f"its {name} has another shape")
                    data = array.reshape(-1).view(np.uint8)
                    for first in range(0, len(data), _READ_BYTES):
                        part = data[first : first + _READ_BYTES]
                        part[:] = np.frombuffer(file.read(len(part)), np.uint8)
