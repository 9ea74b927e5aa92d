"""Keeps a configuration's store running for as long as this process has a table that needs it."""

import fcntl
import logging
import os
import socket
import subprocess
import sys
import threading
import time
import weakref
from pathlib import Path

from hotrow.common.errors import HotrowError
from hotrow.plugin import _native
from hotrow.plugin.stores.download import download_tables

logger = logging.getLogger(__name__)

_POLL_SECONDS, _RETRY_SECONDS, _STOP_SECONDS = 0.05, 1, 5


class StoreLock:
    """The right to run the store of one socket."""

    def __init__(self, socket_path: str) -> None:
        self._path = Path(f"{socket_path}.lock")
        self.descriptor: int | None = None

    def try_to_take(self) -> bool:
        if self.descriptor is None:
            descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                # Its last holder may have removed the file since we opened it.
                if os.path.samestat(os.fstat(descriptor), self._path.stat()):
                    self.descriptor = descriptor
            except (BlockingIOError, FileNotFoundError):
                pass
            if self.descriptor is None:
                os.close(descriptor)
        return self.descriptor is not None

    def release(self) -> None:
        if self.descriptor is not None:
            self._path.unlink(missing_ok=True)
            os.close(self.descriptor)
            self.descriptor = None


def _is_listening(socket_path: str) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(socket_path) == 0


class _Watcher:
    """Whichever process gets the lock runs the store. The others stand by to take over."""

    def __init__(self, config_path: str, socket_path: str) -> None:
        self._config_path, self._socket = config_path, socket_path
        self._lock, self._process = StoreLock(socket_path), os.getpid()
        self._child: subprocess.Popen[str] | None = None
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def start(self) -> None:
        while not _is_listening(self._socket):
            if (problem := self._tend()) is not None:
                raise HotrowError(problem)
            time.sleep(_POLL_SECONDS)
        self._thread.start()

    def stop(self) -> None:
        if os.getpid() != self._process:
            return
        self._stopping.set()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join()
        if self._child:
            self._child.terminate()
            try:
                self._child.communicate(timeout=_STOP_SECONDS)
            except subprocess.TimeoutExpired:
                self._child.kill()
                self._child.communicate()
        self._lock.release()

    def _tend(self) -> str | None:
        """Starts the store if it falls to us, or returns why ours has ended."""
        if self._child and self._child.poll() is not None:
            child, self._child = self._child, None
            return (
                child.communicate()[0].strip() or f"the store ended with status {child.returncode}"
            )
        if not self._child and not self._stopping.is_set() and self._lock.try_to_take():
            assert self._lock.descriptor is not None
            self._child = subprocess.Popen(
                [
                    sys.executable,
                    "-m",
                    "hotrow.plugin.stores.store",
                    self._config_path,
                    self._socket,
                ],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                pass_fds=[self._lock.descriptor],
                process_group=0,  # Ctrl-C is for the server, which drains before we stop.
            )
        return None

    def _watch(self) -> None:
        last_problem, last_time = "", -float("inf")
        while not self._stopping.wait(_POLL_SECONDS):
            if (problem := self._tend()) is None:
                continue
            is_repeating = problem == last_problem and time.monotonic() - last_time < 60
            if is_repeating:
                self._stopping.wait(_RETRY_SECONDS)
            else:
                logger.warning(f"starting the store again: {problem}")
            last_problem, last_time = problem, time.monotonic()


class WatchedStore:
    """A handle. The store stops when the last one goes."""

    def __init__(self, config_path: str, socket_path: str) -> None:
        watcher = _Watcher(config_path, socket_path)
        stop = weakref.finalize(self, watcher.stop)
        try:
            watcher.start()
        except BaseException:
            stop()
            raise


_stores = weakref.WeakValueDictionary[str, WatchedStore]()
_opening = threading.Lock()


def watched_store(config: _native.TableConfig) -> WatchedStore:
    """Returns once the store answers."""
    with _opening:
        if _native.store_socket(config) not in _stores:
            # A store starts with all the tables, and its socket is named for their files.
            download_tables(_native.read_config(config.path))
        socket_path = _native.store_socket(config)
        if (store := _stores.get(socket_path)) is None:
            store = _stores[socket_path] = WatchedStore(config.path, socket_path)
        return store
