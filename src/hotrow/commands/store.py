"""`hotrow store`."""

from pathlib import Path
from typing import Annotated

import typer


def store(path: Annotated[Path, typer.Argument(metavar="HPS.json")]) -> None:
    """Connect a plain Triton, or any program with the plugin, to Redis, RocksDB and Kafka.

    `hotrow serve` and the Python API run this by themselves.
    """
    import contextlib

    from hotrow.common.errors import HotrowError
    from hotrow.hps_config.config import read_config
    from hotrow.plugin import _native
    from hotrow.plugin.stores.download import download_tables
    from hotrow.plugin.stores.store import Store
    from hotrow.plugin.stores.watch import StoreLock

    read_config(path)
    tables = _native.read_config(str(path))
    if not any(table.needs_store for table in tables):
        raise HotrowError(f"{path}: found nothing to connect to, expected Redis, RocksDB or Kafka")
    download_tables(tables)
    socket_path = _native.store_socket(tables[0])
    lock = StoreLock(socket_path)
    if not lock.try_to_take():
        raise HotrowError(f"{path}: its store is already running, at {socket_path}")
    try:
        with contextlib.suppress(KeyboardInterrupt):
            opened = Store(path)
            print(f"serving {path} at {socket_path}", flush=True)
            opened.run(socket_path)
    finally:
        lock.release()
