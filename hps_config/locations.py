"""Resolving the paths and URLs that a configuration names."""

import json
import os
import re
from pathlib import Path

_URL = re.compile("(?P<scheme>[a-z][a-z0-9+]*)://+(?P<rest>.*)", re.S)
_MAX_PATH_BYTES = 4000


def is_url(text: str) -> bool:
    return _URL.fullmatch(text) is not None


def check_table_location(text: str) -> str:
    """A URL names its download folder and appears in messages, so it must hold no credentials."""
    after_scheme = text.partition("://")[2]
    if "@" in after_scheme.partition(":")[2] or "=" in after_scheme.partition("?")[2]:
        raise ValueError("found a URL with a password or a query, expected neither")
    if "\0" in text or len(text.encode()) > _MAX_PATH_BYTES:
        raise ValueError(
            f"found {json.dumps(text[:60])}, "
            f"expected a path of at most {_MAX_PATH_BYTES} bytes, with no NUL"
        )
    if is_url(text) and ".." in text.split("/"):
        raise ValueError(f"found \"{text}\", expected a URL without '..'")
    return text


def resolve_path(text: str, config_path: Path) -> Path:
    """Look for a relative path beside the configuration, and then in the working folder."""
    path = Path(text if text.startswith("/") else text.replace("\\", "/"))
    beside = config_path.absolute().parent / path
    # Path.exists would raise an error for a name that is too long.
    if os.path.exists(path) and not os.path.exists(beside):  # noqa: PTH110
        return path.absolute()
    return beside


def resolve_table_folder(text: str, config_path: Path) -> Path:
    """For a URL, this is the folder that the table is downloaded to."""
    url = _URL.fullmatch(text)
    if url is None:
        return resolve_path(text, config_path)
    default = Path(os.environ.get("HOME", ""), ".cache/hotrow/tables")
    downloads = Path(os.environ.get("HOTROW_DOWNLOADS") or default)
    return (downloads / url["scheme"] / url["rest"]).absolute()
