"""The errors and warnings that users see."""

import importlib
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType


class HotrowError(Exception):
    """A failure whose message names its cause. The CLI prints it without a traceback."""


class HotrowWarning(UserWarning):
    """Something that works, but perhaps not as the user meant."""


def warn(message: str) -> None:
    warnings.warn(message, HotrowWarning, stacklevel=3)


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise HotrowError(
            f"cannot import {module} ({error}); in hotrow's folder, run: pip install '.[{extra}]'"
        ) from error


@contextmanager
def wrapping_errors(source: object, doing: str) -> Iterator[None]:
    """Turn any exception that a framework raises into "SOURCE: cannot DOING: cause"."""
    try:
        yield
    except (HotrowError, MemoryError):
        raise
    except Exception as error:
        raise HotrowError(f"{source}: cannot {doing}: {str(error).strip()[:1000]}") from None
