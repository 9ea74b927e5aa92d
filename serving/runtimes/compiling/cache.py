"""The cache of compiled code, under $XDG_CACHE_HOME/hotrow.

Its entries are loaded and run, so code enters it only by being compiled here: never from a bundle,
and never into a folder that another user can write to.
"""

import contextlib
import fcntl
import functools
import hashlib
import os
import stat
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic import Field

from hotrow.common.atomic import replacing_folder
from hotrow.common.document import Document
from hotrow.common.errors import HotrowError

LIBRARY, RECORD = "model.so", "compiled.json"
_PRIVATE = 0o700


class CompileRecord(Document):
    why_not: str = ""
    """Why the graph cannot be compiled. It is kept so that the attempt is not repeated."""
    guards: list[Any] = Field(default_factory=list)
    faults: list[str] = Field(default_factory=list)


def _cache_folder() -> Path:
    """A user with no writable home, as in most containers, gets a folder in the temporary one."""
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    folder = Path(base, "hotrow", "compiled")
    with contextlib.suppress(OSError):
        if folder.is_absolute():
            folder.mkdir(_PRIVATE, parents=True, exist_ok=True)
    if not (folder.is_absolute() and folder.is_dir()):
        folder = Path(tempfile.gettempdir(), f"hotrow-compiled-{os.geteuid()}")
        folder.mkdir(_PRIVATE, exist_ok=True)
    status = folder.lstat()
    is_trusted_owner = status.st_uid in (0, os.geteuid())
    if not is_trusted_owner or not stat.S_ISDIR(status.st_mode) or status.st_mode & 0o022:
        raise HotrowError(
            f"{folder} holds code, but another user could change it; make it private, or point "
            "XDG_CACHE_HOME elsewhere"
        )
    return folder


@functools.cache
def digest_of_sources(*paths: Path) -> str:
    """Entries depend on the code that made them, which changes between releases."""
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def cached_folder(kind: str, key: object, fill: Callable[[Path], None]) -> Path:
    """Return the entry for `key`. If there is none, `fill` writes it into an empty folder."""
    entry = _cache_folder() / f"{kind}-{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}"
    if entry.is_dir():
        return entry
    # Processes that need the same entry wait for the first of them.
    with entry.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not entry.is_dir():
            with replacing_folder(entry, ()) as draft:
                fill(draft)
    return entry
