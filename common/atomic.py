"""Outputs are written beside their place and renamed, so a failure leaves the old ones whole."""

import contextlib
import ctypes
import fcntl
import os
import re
import shutil
import time
import uuid
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from hotrow.common.errors import HotrowError

_DRAFTS = re.compile(r"\.(.+)\.draft-[0-9a-f]{8}", re.S)
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_STARTING_SECONDS = 60


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _is_draft(entry: Path, of_names: Collection[str]) -> bool:
    return bool((parts := _DRAFTS.fullmatch(entry.name)) and parts[1] in of_names)


@contextmanager
def _claiming(folder: Path, waits: bool) -> Iterator[bool]:
    """Yields whether the claim was got. It ends with its process, however that ends."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if waits else fcntl.LOCK_NB))
            is_ours = True
        except OSError:
            is_ours = False
        yield is_ours
    finally:
        os.close(descriptor)


def _remove_abandoned_drafts(path: Path) -> None:
    """A killed run's can be as large as the output. A new, empty one may be yet to be claimed."""
    for entry in path.parent.iterdir():
        if _is_draft(entry, [path.name]):
            with contextlib.suppress(OSError), _claiming(entry, waits=False) as is_unclaimed:
                is_new = time.time() - entry.stat().st_mtime < _STARTING_SECONDS
                if is_unclaimed and (any(entry.iterdir()) or not is_new):
                    shutil.rmtree(entry, ignore_errors=True)


@contextmanager
def _drafting(path: Path) -> Iterator[Path]:
    """A free place for the draft of `path`, in a hidden folder beside it that is removed after."""
    path.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned_drafts(path)
    folder = path.with_name(f".{path.name}.draft-{uuid.uuid4().hex[:8]}")
    try:
        folder.mkdir()
        with _claiming(folder, waits=True):
            yield folder / path.name
    except OSError as error:
        if error.errno and not error.filename:  # As from a write to a full disk.
            error.filename = str(path)
        raise
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    # The output is in place by now, and not every file system can flush a folder.
    with contextlib.suppress(OSError):
        _flush(path.parent)


def _check_is_file(path: Path) -> None:
    if path.exists() and not path.is_file():
        raise HotrowError(f"{path}: found a folder or a device, expected a file to write")


@contextmanager
def replacing_file(path: Path) -> Iterator[Path]:
    """Yield a path to write, which becomes `path` if the block succeeds."""
    _check_is_file(path)
    path = path.resolve()
    with _drafting(path) as draft:
        yield draft
        _flush(draft)
        draft.replace(path)


def check_spares(option: str, outputs: Iterable[Path], inputs: Collection[Path]) -> None:
    """Refuse, before the work starts, files to write that are inputs or are no files."""
    for out in filter(Path.exists, outputs):
        _check_is_file(out)
        if any(path.exists() and out.samefile(path) for path in inputs):
            raise HotrowError(f"{option}: would write {out}, expected a file other than the input")


def check_outside(out: Path, source: Path) -> None:
    if out.resolve().is_relative_to(source.resolve()):
        raise HotrowError(f"--out: found {out}, expected a path apart from {source}")


def check_replaceable(path: Path, own_names: Collection[str]) -> None:
    """Refuse a folder that holds anything but `own_names`, since replacing it would lose that."""
    if path.exists() and not path.is_dir():
        raise HotrowError(f"{path}: found a file, expected a folder to write")
    for entry in sorted(path.iterdir()) if path.exists() else ():
        if entry.name not in own_names and not _is_draft(entry, own_names):
            raise HotrowError(
                f"{path}: will not replace this folder, as it holds {entry.name}, which hotrow "
                "did not write; choose a new or empty folder"
            )


def _exchange(first: Path, second: Path) -> bool:
    """Swaps two names in one step. False where the file system cannot, as NFS cannot."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    names = (_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second))
    return rename is not None and rename(*names, _RENAME_EXCHANGE) == 0


def _replace_in_two_steps(draft: Path, path: Path) -> None:
    """A kill between them leaves the old folder beside its place, where no later run removes it."""
    retired = path.rename(path.with_name(f"{path.name}.old-{uuid.uuid4().hex[:8]}"))
    try:
        draft.rename(path)
    except BaseException:
        if not path.exists():
            retired.rename(path)
        raise
    shutil.rmtree(retired, ignore_errors=True)


@contextmanager
def replacing_folder(path: Path, own_names: Collection[str]) -> Iterator[Path]:
    """Yield an empty folder to fill, which becomes `path` if the block succeeds."""
    check_replaceable(path, own_names)
    path = path.resolve()
    with _drafting(path) as draft:
        draft.mkdir()
        yield draft
        for written in (*draft.rglob("*"), draft):
            _flush(written)
        check_replaceable(path, own_names)  # The block may have run for hours.
        if not path.exists():
            draft.rename(path)
        elif not _exchange(draft, path):
            _replace_in_two_steps(draft, path)
