"""Atomic replacement of files and folders.

An output is written as a draft beside its destination and then renamed, so a failure leaves the
old output whole. A replacement keeps the owner and mode of what it replaces.
"""

import contextlib
import ctypes
import fcntl
import os
import re
import shutil
import stat
import time
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from hotrow.common.errors import HotrowError

_DRAFT_NAME = re.compile(r"\.(.+)\.draft-[0-9a-f]{8}", re.S)
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
# An empty draft folder younger than this may belong to a process that has yet to lock it.
_STARTING_SECONDS = 60


def flush(path: Path) -> None:
    """Wait until a file's contents, or a folder's entries, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def set_permissions(path: Path, owner: os.stat_result, mode: int) -> None:
    """Give `path` this mode, and the user and group of `owner` as far as this process may.

    If the group cannot be set, the file's actual group gets no more rights than all other users.
    """
    for user in (owner.st_uid, -1):
        with contextlib.suppress(OSError):
            os.chown(path, user, owner.st_gid)
            break
    if path.stat().st_gid != owner.st_gid:
        rights_of_others = mode & stat.S_IRWXO
        mode &= ~stat.S_IRWXG | rights_of_others << 3
    # File systems without modes, such as FAT and mounted buckets, refuse this.
    with contextlib.suppress(PermissionError):
        path.chmod(mode)


def _keep_permissions(old: Path, draft: Path) -> None:
    """Give a draft the owner and mode of what it replaces. A private draft stays private."""
    if not old.exists() or old.is_symlink() or draft.is_symlink() or old.is_dir() != draft.is_dir():
        return
    if draft.is_file() and draft.stat().st_nlink > 1:  # Its other name is not ours to change.
        return
    status, shared = old.stat(), stat.S_IRWXG | stat.S_IRWXO
    mode = stat.S_IMODE(status.st_mode)
    if not draft.stat().st_mode & shared:
        mode &= ~shared
    if draft.is_dir():
        mode |= stat.S_IRWXU  # A folder cannot be moved or emptied without these.
    set_permissions(draft, status, mode)


def _is_draft(entry: Path, of_names: Collection[str]) -> bool:
    match = _DRAFT_NAME.fullmatch(entry.name)
    return match is not None and match[1] in of_names


@contextmanager
def _locking(folder: Path, waits: bool) -> Iterator[bool]:
    """Yield whether the lock was acquired. The kernel releases it if the process dies."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if waits else fcntl.LOCK_NB))
            is_locked = True
        except OSError:
            is_locked = False
        yield is_locked
    finally:
        os.close(descriptor)


def _remove_abandoned_drafts(path: Path) -> None:
    """Remove the drafts that killed runs left behind, which can be as large as the output."""
    for entry in path.parent.iterdir():
        if _is_draft(entry, [path.name]):
            with contextlib.suppress(OSError), _locking(entry, waits=False) as is_unused:
                is_new = time.time() - entry.stat().st_mtime < _STARTING_SECONDS
                if is_unused and (any(entry.iterdir()) or not is_new):
                    shutil.rmtree(entry, ignore_errors=True)


@contextmanager
def _drafting(path: Path) -> Iterator[Path]:
    """Yield an unused path for the draft, in a private folder that is removed afterwards."""
    path.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned_drafts(path)
    folder = path.with_name(f".{path.name}.draft-{uuid.uuid4().hex[:8]}")
    try:
        folder.mkdir(mode=0o700)
        with _locking(folder, waits=True):
            yield folder / path.name
    except OSError as error:
        if error.errno and not error.filename:  # A failed write does not name its file.
            error.filename = str(path)
        raise
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    # The output is in place by now, and not every file system can flush a folder.
    with contextlib.suppress(OSError):
        flush(path.parent)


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
        flush(draft)
        _keep_permissions(path, draft)
        draft.replace(path)


def check_inputs_are_safe(option: str, outputs: Iterable[Path], inputs: Collection[Path]) -> None:
    """Check, before the work starts, that writing `outputs` will not overwrite any of `inputs`."""
    for out in filter(Path.exists, outputs):
        _check_is_file(out)
        if any(path.exists() and out.samefile(path) for path in inputs):
            raise HotrowError(f"{option}: would write {out}; choose a file other than the input")


def check_outside(out: Path, source: Path) -> None:
    if out.resolve().is_relative_to(source.resolve()):
        raise HotrowError(f"--out: found {out}, expected a path apart from {source}")


def check_replaceable(path: Path, own_names: Collection[str]) -> None:
    """Refuse a folder that holds anything but `own_names`, since replacing it would lose that."""
    if not path.exists():
        return
    if not path.is_dir():
        raise HotrowError(f"{path}: found a file, expected a folder to write")
    for entry in sorted(path.iterdir()):
        if entry.name not in own_names and not _is_draft(entry, own_names):
            raise HotrowError(
                f"{path}: will not replace this folder, as it holds {entry.name}, which hotrow "
                "did not write; choose a new or empty folder"
            )


def _exchange(first: Path, second: Path) -> bool:
    """Swap two names atomically. Returns False on file systems that cannot, such as NFS."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    names = (_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second))
    return rename is not None and rename(*names, _RENAME_EXCHANGE) == 0


def _replace_in_two_steps(draft: Path, path: Path) -> None:
    """A kill between the two renames leaves the old folder as NAME.old-*, which nothing removes."""
    retired = path.rename(path.with_name(f"{path.name}.old-{uuid.uuid4().hex[:8]}"))
    try:
        draft.rename(path)
    except BaseException:
        if not path.exists():
            retired.rename(path)
        raise
    shutil.rmtree(retired, ignore_errors=True)


@contextmanager
def replacing_folder(
    path: Path, own_names: Collection[str], check: Callable[[], None] = lambda: None
) -> Iterator[Path]:
    """Yield an empty folder to fill, which becomes `path` if the block succeeds.

    `check` can refuse the replacement by raising. It runs before the block and again just before
    the rename, because the block may take hours.
    """
    check()
    check_replaceable(path, own_names)
    path = path.resolve()
    with _drafting(path) as draft:
        draft.mkdir()
        yield draft
        for written in (*draft.rglob("*"), draft):
            flush(written)
            _keep_permissions(path / written.relative_to(draft), written)
        check()
        check_replaceable(path, own_names)
        if not path.exists():
            draft.rename(path)
        elif not _exchange(draft, path):
            _replace_in_two_steps(draft, path)
