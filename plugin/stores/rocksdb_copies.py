"""Choosing which copy of a table to read from RocksDB, so that versions can live side by side.

The database at `path` has HPS's layout, and only one process can write to it. A version of the
files that cannot have its column family there gets a database of its own, in
`path/hotrow-copies/<tag>/<content>/`. Such a side copy never changes once it is filled, so any
number of processes can read it. Each holds a shared lock on its folder, which keeps it from being
deleted.
"""

import fcntl
import os
import shutil
import stat
import time
import weakref
from contextlib import suppress
from pathlib import Path

from hotrow.common.errors import HotrowError
from hotrow.hps_config.stores import PersistentDb
from hotrow.plugin.stores.bookmark import FOREIGN, Bookmark, BookmarkV1
from hotrow.plugin.stores.files import TableFiles
from hotrow.plugin.stores.locks import lock_path
from hotrow.plugin.stores.rocksdb import RocksDb, RocksTier
from hotrow.plugin.stores.source import TableSource
from hotrow.plugin.stores.tier import UNUSED_COPY_SECONDS, LogPosition

_COPIES, _DATABASE, _DRAFT, _PINNED = "hotrow-copies", "db", "draft", "pinned"
_OPEN_ATTEMPTS, _RETRY_SECONDS = 20, 0.1
_CLEANUP_SECONDS = 60


def _make_private(path: Path) -> None:
    """The default folder is in the temporary folder, where any user could read or plant it."""
    path.mkdir(mode=0o700, exist_ok=True)
    status = path.lstat()
    if status.st_uid != os.geteuid() or not stat.S_ISDIR(status.st_mode):
        raise HotrowError(f"{path} is not a folder of this user's; set persistent_db.path")
    path.chmod(0o700)


def open_main_database(settings: PersistentDb) -> RocksDb:
    """Open the database at `path`, as a snapshot if another process is its writer."""
    path = Path(settings.path)
    if settings.read_only:
        return RocksDb(settings, path, read_only=True)
    if settings.has_default_path:
        _make_private(path)
    attempts_left = _OPEN_ATTEMPTS
    while True:
        try:
            return RocksDb(settings, path, read_only=False)
        except HotrowError as error:
            if str(path / "LOCK") not in str(error):
                raise
        try:
            return RocksDb(settings, path, read_only=True)
        except HotrowError:  # The writer may have been creating it, or compacting its files.
            attempts_left -= 1
            if attempts_left == 0:
                raise
            time.sleep(_RETRY_SECONDS)


def _delete_unused(copies: Path, for_seconds: float) -> None:
    for folder in copies.glob("*"):
        with suppress(OSError):  # It is in use, or another process has just deleted it.
            unused_seconds = time.time() - folder.stat().st_mtime
            descriptor = lock_path(folder, os.O_RDONLY, fcntl.LOCK_EX | fcntl.LOCK_NB)
            try:
                is_old = for_seconds == 0 or unused_seconds >= for_seconds
                if is_old and not (folder / _PINNED).exists():
                    # The rename comes first, so that a kill cannot leave half of a database.
                    if (folder / _DATABASE).exists():
                        (folder / _DATABASE).rename(folder / _DRAFT)
                    shutil.rmtree(folder)
            finally:
                os.close(descriptor)


class RocksCopy(RocksTier):
    """The chosen copy. `side_folder` is None for the one in the main database."""

    def __init__(
        self,
        database: RocksDb,
        source: TableSource,
        bookmark: Bookmark,
        side_folder: Path | None = None,
    ) -> None:
        super().__init__(database, source.layout, bookmark, source.log_position)
        self._copies, self._side_folder = _copies_folder(database.settings, source), side_folder
        self._next_cleanup = time.monotonic() + _CLEANUP_SECONDS

    def fill(self, files: TableFiles) -> None:
        self.update_bookmark(version=0)
        self.version = 0
        for rows in files.chunks(range(len(files.keys))):
            self.write(rows)
        self.update_bookmark(filled=1.0, complete=True)

    def maintain(self, log: LogPosition) -> None:
        if time.monotonic() >= self._next_cleanup and not self._database.settings.read_only:
            self._next_cleanup = time.monotonic() + _CLEANUP_SECONDS
            _delete_unused(self._copies, UNUSED_COPY_SECONDS)

    def renew_lease(self) -> None:
        """The folder's modification time tells how long ago a side copy was last in use."""
        if self._side_folder and not self._database.settings.read_only:
            os.utime(self._side_folder)


def _copies_folder(settings: PersistentDb, source: TableSource) -> Path:
    return Path(settings.path, _COPIES, source.layout.tag)


def _open_side_copy(settings: PersistentDb, source: TableSource, folder: Path) -> RocksCopy:
    """Fill it first if it does not exist."""
    while True:
        folder.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError):  # It has just been deleted as unused.
            descriptor = lock_path(folder, os.O_RDONLY, fcntl.LOCK_SH)
            break
    try:
        if not (folder / _DATABASE).exists():
            _fill_side_copy(settings, source, folder)
        database = RocksDb(settings, folder / _DATABASE, read_only=True)
        bookmark = Bookmark(content=folder.name, filled=1.0, complete=True)
        copy = RocksCopy(database, source, bookmark, folder)
    except BaseException:
        os.close(descriptor)
        raise
    weakref.finalize(copy, os.close, descriptor)
    return copy


def _fill_side_copy(settings: PersistentDb, source: TableSource, folder: Path) -> None:
    assert source.files is not None
    with (folder / "fill.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if (folder / _DATABASE).exists():
            return
        shutil.rmtree(folder / _DRAFT, ignore_errors=True)
        draft = RocksDb(settings, folder / _DRAFT, read_only=False)
        draft.create_empty_family(source.layout.tag)
        copy = RocksCopy(draft, source, Bookmark(content=folder.name))
        copy.fill(source.files)
        with draft.translating_errors():
            copy.family.close()
            draft.root.close()
        (folder / _DRAFT).rename(folder / _DATABASE)


def open_copy_of_files(main: RocksDb, source: TableSource, files: TableFiles) -> RocksCopy:
    """Find or fill a copy that holds the rows of these files and no others."""
    tag, log = source.layout.tag, source.log_position
    side_folder = _copies_folder(main.settings, source) / files.content
    if (side_folder / _DATABASE).exists():
        return _open_side_copy(main.settings, source, side_folder)
    found = main.read_bookmark(tag) if tag in main.families else None
    if isinstance(found, Bookmark):
        is_ours = found.content == files.content and found.follows(log)
        if is_ours and found.complete:
            return RocksCopy(main, source, found)

    files.check()
    # Making room first bounds the disk space to the copies in use, plus the new one.
    _delete_unused(side_folder.parent, for_seconds=0)
    bookmark = None if main.read_only else _claim_family(main, source, files, found)
    if bookmark is None:
        return _open_side_copy(main.settings, source, side_folder)
    copy = RocksCopy(main, source, bookmark)
    copy.fill(files)
    return copy


def _claim_family(
    main: RocksDb, source: TableSource, files: TableFiles, found: Bookmark | BookmarkV1 | None
) -> Bookmark | None:
    """Prepare the main database for a fill, unless that would lose rows that exist only there."""
    tag, log = source.layout.tag, source.log_position
    bookmark = Bookmark(content=files.content)
    is_empty = next(main.scan(source.layout), None) is None
    if is_empty or (isinstance(found, Bookmark) and not found.pinned):
        if isinstance(found, Bookmark):
            main.write_bookmark(tag, Bookmark(content=found.content))  # It is no longer complete.
        main.create_empty_family(tag)
        return bookmark
    if not source.agrees_with(main.scan(source.layout)):
        return None
    is_from_files = isinstance(found, BookmarkV1) and bool(found.files)
    return bookmark.model_copy(
        update={"pinned": not is_from_files, "log_id": log.log_id, "started_version": log.version}
    )


def open_copy_in_place(main: RocksDb, source: TableSource) -> RocksCopy:
    """Read the table as it is found. From then on it is pinned, as it may be the only copy."""
    tag, files, settings = source.layout.tag, source.files, main.settings
    sides = [path.parent for path in _copies_folder(settings, source).glob(f"*/{_DATABASE}")]
    if files:
        sides = [folder for folder in sides if folder.name == files.content]
    bookmark = _bookmark_in_place(main, source) if tag in main.families else None
    is_of_other_files = bool(
        bookmark and files and bookmark.content not in (FOREIGN, files.content)
    )
    if bookmark and not is_of_other_files and (bookmark.pinned or files or not sides):
        if not bookmark.complete:
            raise main.error(f"it holds only a part of {tag}, because a fill was interrupted")
        copy = RocksCopy(main, source, bookmark)
        if not main.read_only:
            copy.update_bookmark(pinned=True)
        return copy
    sides = [folder for folder in sides if (folder / _PINNED).exists()] or sides
    if len(sides) == 1 and (files or not bookmark):
        copy = _open_side_copy(settings, source, sides[0])
        if not files and not settings.read_only:
            (sides[0] / _PINNED).touch()
        return copy
    if is_of_other_files:
        raise main.error(f"{tag} was filled from other files than those in {source.config.folder}")
    if sides:
        raise main.error(
            f"it holds several versions of {tag}, and {source.config.folder} has no files to "
            "choose one by; restore the files"
        )
    raise main.error(
        f"it has no column family {tag}, only {main.families}, and {source.config.folder} has no "
        "files to fill one from"
    )


def _bookmark_in_place(main: RocksDb, source: TableSource) -> Bookmark:
    found, log = main.read_bookmark(source.layout.tag), source.log_position
    if isinstance(found, Bookmark):
        return found
    version = found.version_of(log) if found else 0
    return Bookmark(
        content=FOREIGN,
        complete=True,
        pinned=True,
        log_id=log.log_id if version else "",
        started_version=version,
        version=version,
    )
