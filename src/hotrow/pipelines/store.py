"""Running a configuration's store, in the foreground or as the child of a program with tables."""

import os
import signal
import sys
import threading
from collections.abc import Callable
from pathlib import Path

from hotrow.bundle.bundle import Bundle
from hotrow.bundle.calibration import Calibration
from hotrow.bundle.file_names import CALIBRATION, GRAPH, TEXT, TRAINING
from hotrow.common.errors import HotrowError
from hotrow.hps_config.config import read_config
from hotrow.plugin import _native
from hotrow.plugin.stores.download import download_tables
from hotrow.plugin.stores.locks import SocketLock
from hotrow.plugin.stores.release_messages import SentRelease
from hotrow.plugin.stores.store import Store


def write_sent_weights(bundle: Bundle, release: SentRelease, folder: Path) -> None:
    """Check the weights that came through Kafka, and write the bundle's own graph with them."""
    # Importing ONNX takes a while, and most stores never need it.
    from hotrow.graph_surgery.new_weights import weights_of_bytes

    if (bundle.folder / TEXT).exists():
        raise HotrowError(f"{bundle.folder} is a text model, whose weights cannot be released")
    (folder / GRAPH).write_bytes(weights_of_bytes(bundle, release.weights or {}).graph)
    if TRAINING in release.files:
        (folder / TRAINING).write_bytes(release.files[TRAINING].data)
    if CALIBRATION in release.files:
        sent = Calibration.parse(release.files[CALIBRATION].tobytes(), CALIBRATION)
        own = sent.model_copy(update={"graph_checksum": bundle.with_draft(folder).graph_checksum})
        (folder / CALIBRATION).write_text(own.model_dump_json(indent=2) + "\n", "utf-8")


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
        store = Store(path, write_sent_weights)
        store.run(socket_path, on_listening=lambda: on_ready(socket_path))
    finally:
        lock.release()


def _run_as_child(path: str, socket_path: str) -> None:
    """The entry point for plugin/stores/watch.py. It prints why it cannot go on, for its parent."""

    def stop_with_parent() -> None:
        os.read(0, 1)  # The parent holds the other end, so this returns when the parent ends.
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=stop_with_parent, daemon=True).start()
    try:
        # The socket is named after the files. Its clients must never get rows of other ones.
        if _native.store_socket(_native.read_config(path)[0]) != socket_path:
            raise HotrowError(f"{path} or its tables' files have changed; reload the model")
        Store(Path(path), write_sent_weights).run(socket_path)
    except (HotrowError, OSError) as error:
        print(error)


if __name__ == "__main__":
    _run_as_child(*sys.argv[1:])
