"""Measuring in a process of its own."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

_Value = TypeVar("_Value")


def apart(function: Callable[..., _Value], *arguments: Any) -> _Value:
    """In a fresh process, whose threads and peak memory are then the function's own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        return fresh.submit(function, *arguments).result()
