"""`hotrow store`."""

import contextlib
from pathlib import Path
from typing import Annotated

import typer


def store(path: Annotated[Path, typer.Argument(metavar="HPS.json")]) -> None:
    """Connect a plain Triton, or any program with the plugin, to Redis, RocksDB and Kafka.

    `hotrow serve` and the Python API start this process by themselves.
    """
    from hotrow.pipelines.store import run_store

    with contextlib.suppress(KeyboardInterrupt):
        run_store(path, lambda socket_path: print(f"serving {path} at {socket_path}", flush=True))
