"""Measuring in a process of its own, and reading a process's memory."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

_Value = TypeVar("_Value")


def run_in_fresh_process(function: Callable[..., _Value], *arguments: Any) -> _Value:
    """In a fresh process, whose threads and peak memory are then the function's own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        return fresh.submit(function, *arguments).result()


def memory_bytes(file: Path, *fields: str) -> int:
    """The sum of these fields in a file of /proc, such as `status`. An ended process has none."""
    lines = (line.partition(":") for line in file.read_text().splitlines())
    return sum(int(size.split()[0]) * 1024 for name, _, size in lines if name in fields)
