"""Tables at s3://, gs:// and other URLs, which are copied to a local folder before they load."""

import fcntl
import json
import re
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from hotrow.bundle.table_files import KEY_FILE, VECTOR_FILE
from hotrow.common.atomic import replacing_file
from hotrow.common.errors import HotrowError, require, warn
from hotrow.common.progress import progress
from hotrow.plugin import _native

_RECEIPT = ".downloaded"
_FILES = (KEY_FILE, VECTOR_FILE)
# Whichever of these a file system reports tell one content of a file from another.
_STAMPS = ("size", "ETag", "etag", "generation", "md5Hash", "mtime", "LastModified")
_RARER_STAMPS = ("Last-Modified", "Content-MD5", "Digest", "last_modified", "modify")
_CHUNK_BYTES = 32 << 20
_PASSWORD = re.compile(r"://[^/@:]*:(?!\d+/)[^@]*@")
_QUERY = re.compile(r"\?[^\s'\"]*=[^\s'\"]*")


def download_tables(tables: Iterable[_native.TableConfig]) -> None:
    """Copies nothing where a folder already has what is at its URL. Credentials are fsspec's."""
    for table in tables:
        if table.url:
            _download(table.url, Path(table.folder))


def _stamps(found: list[dict[str, Any]]) -> str:
    return json.dumps(
        [
            [str(info.get(key)) for key in _STAMPS]
            + [str(info[key]) for key in _RARER_STAMPS if key in info]
            for info in found
        ]
    )


def _examine(remote: Any, root: str) -> list[dict[str, Any]]:
    remote.invalidate_cache()
    return [remote.info(f"{root}/{name}") for name in _FILES]


def _cause(error: BaseException) -> str:
    """Over HTTP, an error may quote the signed URL that a request was redirected to."""
    return _QUERY.sub("?...", _PASSWORD.sub("://...@", str(error) or type(error).__name__))


def _download(url: str, folder: Path) -> None:
    """`url` is safe to quote: the config readers refuse one with a password or a query."""
    fsspec = require("fsspec", "cloud")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        remote, root = fsspec.core.url_to_fs(url.rstrip("/"))
        with (folder / _RECEIPT).open("a+") as receipt:
            fcntl.flock(receipt, fcntl.LOCK_EX)
            found = _examine(remote, root)
            receipt.seek(0)
            if receipt.read() == _stamps(found) and all((folder / n).exists() for n in _FILES):
                if not any(found[0].get(key) for key in (*_STAMPS[1:], *_RARER_STAMPS)):
                    warn(f"{url} tells only its files' sizes; delete {folder} if they have changed")
                return
            receipt.truncate(0)
            _copy(remote, root, folder, found)
            receipt.write(_stamps(found))
    except ImportError as error:
        raise HotrowError(
            f"{url}: {error}; in hotrow's folder, run: pip install '.[cloud]'"
        ) from None
    except FileNotFoundError as error:
        # fsspec's HTTP calls every failure a missing file, and keeps the real one as the cause.
        why = f" ({_cause(error.__cause__)})" if error.__cause__ else ""
        raise HotrowError(f"{url}: the table's file is missing: {_cause(error)}{why}") from None
    except Exception as error:  # Each file system has errors of its own.
        raise HotrowError(f"{url}: cannot download: {_cause(error)}") from None


def _copy(remote: Any, root: str, folder: Path, found: list[dict[str, Any]]) -> None:
    """Neither file takes its place until both have arrived, whole and of one version."""
    done, total = 0, sum(info["size"] or 0 for info in found)
    with ExitStack() as stack, progress(f"download {folder.name}", only_if_slow=True) as report:
        for name, info in zip(_FILES, found, strict=True):
            draft = stack.enter_context(replacing_file(folder / name))
            with remote.open(f"{root}/{name}", "rb") as source, draft.open("wb") as target:
                while chunk := source.read(_CHUNK_BYTES):
                    done += target.write(chunk)
                    report(done, max(done, total))
                if info["size"] not in (None, target.tell()):
                    raise HotrowError(
                        f"{name}: found {target.tell()} bytes, expected {info['size']}"
                    )
        if _stamps(_examine(remote, root)) != _stamps(found):
            raise HotrowError("its files changed meanwhile; try again once the upload has ended")
