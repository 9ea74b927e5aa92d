"""Tables at s3://, gs:// and other URLs, which are copied to a local folder before they load."""

import fcntl
import filecmp
import json
import re
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from hotrow.bundle.table_files import KEY_FILE, NARROW_FILE, VECTOR_FILE
from hotrow.common.atomic import replacing_file
from hotrow.common.errors import HotrowError, require
from hotrow.common.progress import progress
from hotrow.plugin import _native

_RECORD_FILE, _DRAFT_FOLDER = ".downloaded", ".downloading"
_Infos = dict[str, dict[str, Any]]
"""What the remote file system says of each of a table's files, by the file's name."""
# The metadata by which file systems tell one version of a file from another.
_VERSION_KEYS = ("size", "ETag", "etag", "generation", "md5Hash", "mtime", "LastModified")
_OPTIONAL_VERSION_KEYS = ("Last-Modified", "Content-MD5", "Digest", "last_modified", "modify")
_CHUNK_BYTES = 32 << 20
_PASSWORD = re.compile(r"://[^/@:]*:(?!\d+/)[^@]*@")
_QUERY = re.compile(r"\?[^\s'\"]*=[^\s'\"]*")


def download_tables(tables: Iterable[_native.TableConfig]) -> None:
    """Download the tables that are not up to date. fsspec finds the credentials."""
    for table in tables:
        if table.url:
            _download(table.url, Path(table.folder))


def _describe_version(infos: _Infos) -> str:
    return json.dumps(
        [
            [str(info.get(key)) for key in _VERSION_KEYS]
            + [str(info[key]) for key in _OPTIONAL_VERSION_KEYS if key in info]
            for info in infos.values()
        ]
    )


def _has_only_size(info: dict[str, Any]) -> bool:
    keys = {*_VERSION_KEYS, *_OPTIONAL_VERSION_KEYS} - {"size"}
    return not any(info.get(key) for key in keys)


def _file_infos(remote: Any, root: str) -> _Infos:
    remote.invalidate_cache()
    infos = {KEY_FILE: remote.info(f"{root}/{KEY_FILE}")}
    try:
        return infos | {VECTOR_FILE: remote.info(f"{root}/{VECTOR_FILE}")}
    except FileNotFoundError:
        if not remote.exists(f"{root}/{NARROW_FILE}"):
            raise
    return infos | {NARROW_FILE: remote.info(f"{root}/{NARROW_FILE}")}


def _redacted(error: BaseException) -> str:
    """An error's text without secrets. It may quote a signed URL that HTTP redirected to."""
    return _QUERY.sub("?...", _PASSWORD.sub("://...@", str(error) or type(error).__name__))


def _download(url: str, folder: Path) -> None:
    """`url` is safe to quote: the config readers refuse one with a password or a query."""
    fsspec = require("fsspec", "cloud")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        remote, root = fsspec.core.url_to_fs(url.rstrip("/"))
        with (folder / _RECORD_FILE).open("a+") as record:
            fcntl.flock(record, fcntl.LOCK_EX)
            infos = _file_infos(remote, root)
            record.seek(0)
            has_files = all((folder / name).exists() for name in infos)
            # Equal sizes say nothing about the rows, so such files are fetched every time.
            is_comparable = not any(_has_only_size(info) for info in infos.values())
            if has_files and is_comparable and record.read() == _describe_version(infos):
                return
            record.truncate(0)
            _copy(remote, root, folder, infos)
            record.write(_describe_version(infos))
    except ImportError as error:
        raise HotrowError(
            f"{url}: {error}; in hotrow's folder, run: pip install '.[cloud]'"
        ) from None
    except FileNotFoundError as error:
        # fsspec reports every HTTP failure as a missing file, with the real error as the cause.
        why = f" ({_redacted(error.__cause__)})" if error.__cause__ else ""
        raise HotrowError(f"{url}: the table's file is missing: {_redacted(error)}{why}") from None
    except Exception as error:  # Each file system has errors of its own.
        raise HotrowError(f"{url}: cannot download: {_redacted(error)}") from None


def _copy(remote: Any, root: str, folder: Path, infos: _Infos) -> None:
    """Neither file is replaced until both have arrived in full, and from the same version."""
    # The caller holds the folder's lock, so this name is free, and reuses what a kill left behind.
    drafts = folder / _DRAFT_FOLDER
    drafts.mkdir(exist_ok=True)
    try:
        _fetch_files(remote, root, drafts, infos)
        if _describe_version(_file_infos(remote, root)) != _describe_version(infos):
            raise HotrowError("its files changed during the download; try again after the upload")
        # Running processes know a table by its files' inodes, so unchanged files must stay.
        filecmp.clear_cache()
        unchanged, _, _ = filecmp.cmpfiles(drafts, folder, infos, shallow=False)
        for name in {VECTOR_FILE, NARROW_FILE} - infos.keys():
            (folder / name).unlink(missing_ok=True)
        for name in infos:
            if name not in unchanged:
                with replacing_file(folder / name) as replacement:
                    (drafts / name).rename(replacement)
    finally:
        shutil.rmtree(drafts, ignore_errors=True)


def _fetch_files(remote: Any, root: str, folder: Path, infos: _Infos) -> None:
    done, total = 0, sum(info["size"] or 0 for info in infos.values())
    with progress(f"download {folder.parent.name}", only_if_slow=True) as report:
        for name, info in infos.items():
            with remote.open(f"{root}/{name}", "rb") as source, (folder / name).open("wb") as file:
                while chunk := source.read(_CHUNK_BYTES):
                    done += file.write(chunk)
                    report(done, max(done, total))
                if info["size"] not in (None, file.tell()):
                    raise HotrowError(f"{name} ended after {file.tell()} of {info['size']} bytes")
