"""Running a configuration's store in the foreground."""

from collections.abc import Callable
from pathlib import Path

from hotrow.common.errors import HotrowError
from hotrow.hps_config.config import read_config
from hotrow.plugin import _native
from hotrow.plugin.stores.download import download_tables
from hotrow.plugin.stores.locks import SocketLock
from hotrow.plugin.stores.store import Store


def run_store(path: Path, on_ready: Callable[[str], None]) -> None:
    """Download the tables, fill the databases and serve. `on_ready` gets the socket's path."""
    read_config(path)  # This warns about ignored keys.
    tables = _native.read_config(str(path))
    if not any(table.needs_store for table in tables):
        raise HotrowError(f"{path} needs no store, as it uses neither Redis, RocksDB nor Kafka")
    download_tables(tables)
    socket_path = _native.store_socket(tables[0])
    lock = SocketLock(socket_path)
    if not lock.try_acquire():
        raise HotrowError(f"{path}: its store is already running, at {socket_path}")
    try:
        Store(path).run(socket_path, on_listening=lambda: on_ready(socket_path))
    finally:
        lock.release()
