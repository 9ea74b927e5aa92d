"""Runs a measurement in a process of its own, and reads the memory that processes use."""

import contextlib
import gc
import multiprocessing
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from hotrow.common.errors import HotrowError

_Value = TypeVar("_Value")
_SAMPLE_SECONDS = 0.005


def run_in_fresh_process(function: Callable[..., _Value], *arguments: Any) -> _Value:
    """Call a function in a new process, so that its threads and peak memory are its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        return fresh.submit(function, *arguments).result()


def release_gpu_memory() -> None:
    import torch  # The processes that only measure memory must not load it.

    gc.collect()
    torch.cuda.empty_cache()


def memory_bytes(file: Path, *fields: str) -> int:
    """Sum these fields of a file in /proc, such as `status`. They are 0 for an ended process."""
    total = 0
    for line in file.read_text().splitlines():
        name, _, size = line.partition(":")
        if name in fields:
            total += int(size.split()[0]) * 1024
    return total


def tree_anonymous_bytes(process_id: int) -> int:
    """Return the resident anonymous memory of a process and all its descendants."""
    process, total = Path("/proc", str(process_id)), 0
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # It has just ended.
        total += memory_bytes(process / "status", "RssAnon")
        for children in process.glob("task/*/children"):
            total += sum(tree_anonymous_bytes(int(child)) for child in children.read_text().split())
    return total


def peak_anonymous_bytes(command: Sequence[str]) -> int:
    """Run a command and sample `tree_anonymous_bytes`, of which the kernel records no peak."""
    peak = 0
    with (
        tempfile.TemporaryFile("w+") as errors,
        subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=errors) as process,
    ):
        while process.poll() is None:
            peak = max(peak, tree_anonymous_bytes(process.pid))
            time.sleep(_SAMPLE_SECONDS)
        if process.returncode != 0:
            errors.seek(0)
            raise HotrowError(f"the measured command failed: {errors.read().strip()}")
    return peak
