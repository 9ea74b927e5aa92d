"""Outputs are written beside their place and renamed, so a failure leaves the old ones whole."""

import os
import shutil
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from hotrow.common.errors import HotrowError


def _beside(path: Path, purpose: str) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f".{path.name}.{purpose}-{uuid.uuid4().hex[:8]}")


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing_file(path: Path) -> Iterator[Path]:
    """Yield a path to write, which becomes `path` if the block succeeds."""
    if path.exists() and not path.is_file():
        raise HotrowError(f"{path}: found a folder or a device, expected a file to write")
    path = path.resolve()
    draft = _beside(path, "draft")
    try:
        yield draft
        _flush(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def check_replaceable(path: Path, own_names: Collection[str]) -> None:
    """Refuse a folder that holds anything but `own_names`, since replacing it would lose that."""
    if path.exists() and not path.is_dir():
        raise HotrowError(f"{path}: found a file, expected a folder to write")
    if path.exists() and (others := sorted({p.name for p in path.iterdir()} - set(own_names))):
        raise HotrowError(
            f"{path}: will not replace this folder, as it holds {others[0]}, which hotrow did "
            "not write; choose a new or empty folder"
        )


@contextmanager
def replacing_folder(path: Path, own_names: Collection[str]) -> Iterator[Path]:
    """Yield an empty folder to fill, which becomes `path` if the block succeeds."""
    check_replaceable(path, own_names)
    path = path.resolve()
    draft, retired = _beside(path, "draft"), _beside(path, "old")
    draft.mkdir()
    try:
        yield draft
        for written in draft.rglob("*"):
            _flush(written)
        if path.exists():
            path.rename(retired)
        draft.rename(path)
    finally:
        if retired.exists() and not path.exists():
            retired.rename(path)
        shutil.rmtree(draft, ignore_errors=True)
        shutil.rmtree(retired, ignore_errors=True)
