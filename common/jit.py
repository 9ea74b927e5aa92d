"""Compiles the inner loops of reading and training with Numba."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

_Function = TypeVar("_Function", bound=Callable[..., Any])


def compiled(function: _Function) -> _Function:
    """Compile a function to machine code that releases the GIL, and cache that code on disk."""
    try:
        return cast(_Function, numba.njit(nogil=True, cache=True)(function))
    except RuntimeError:
        # Numba found nowhere to write, as for a user with no home folder in a container.
        return cast(_Function, numba.njit(nogil=True)(function))
