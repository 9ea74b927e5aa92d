"""Supervises a configuration's store process for as long as this process has a table that needs it.

Whichever process gets the socket's lock runs the store as its child, and replaces it if it dies or
hangs. The others only check its health, and take over if that process goes away.
"""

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
from hotrow.hps_config.config import HpsConfig
from hotrow.plugin import _native
from hotrow.plugin.stores.download import download_tables
from hotrow.plugin.stores.locks import SocketLock
from hotrow.plugin.stores.protocol import HEALTH_CHECK, REPLY, STUCK

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
_START_POLL_SECONDS = 0.02
_RETRY_SECONDS = 1
_STOP_SECONDS = 5
_REPEAT_WARNING_SECONDS = 60
# A busy machine can delay a reply. So however short store_timeout_ms is, a store counts as
# unavailable only after the first of these, and is killed only after the second.
_MIN_SILENCE_SECONDS, _MIN_HANG_SECONDS = 1, 5
_MAX_REPLY_BYTES = 1 << 16


class _HealthProbe:
    """Sends the store one health check at a time, and never waits for the reply."""

    def __init__(self, socket_path: str) -> None:
        self._socket_path = socket_path
        self._connection: socket.socket | None = None

    def poll(self) -> str | None:
        """Return the reply to the last check, or None. Raises OSError if nothing is listening."""
        try:
            if self._connection is None:
                self._connection = socket.socket(socket.AF_UNIX)
                self._connection.setblocking(False)
                self._connection.connect(self._socket_path)
                self._connection.send(HEALTH_CHECK)
                return None
            reply = self._connection.recv(_MAX_REPLY_BYTES)
            if not reply:
                raise ConnectionResetError
            self._connection.send(HEALTH_CHECK)
        except BlockingIOError:
            return None
        except OSError:
            self.close()
            raise
        return reply[REPLY.size :].decode(errors="replace")

    def close(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None


class _Watcher:
    def __init__(self, config_path: str, socket_path: str) -> None:
        self.problem = ""
        self._config_path, self._socket_path = config_path, socket_path
        timeout = HpsConfig.read(Path(config_path)).store_timeout_ms / 1000
        self._silence_limit = max(_MIN_SILENCE_SECONDS, timeout / 2)
        self._hang_limit = max(_MIN_HANG_SECONDS, timeout)
        self._lock, self._probe = SocketLock(socket_path), _HealthProbe(socket_path)
        self._process_id = os.getpid()
        self._child: subprocess.Popen[str] | None = None
        self._child_has_answered = False
        # This counts polls rather than time, so that a pause of this process is not taken for one
        # of the store.
        self._silent_seconds = 0.0
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def start(self) -> None:
        """Return once the store answers, or raise the error with which it ended."""
        while not self._check_health(_START_POLL_SECONDS):
            if (exit_reason := self._reap_or_start_child()) is not None:
                raise HotrowError(exit_reason)
            if self._silent_seconds > 2 * self._hang_limit:
                raise HotrowError(
                    f"the store of {self._config_path} is running but does not answer"
                )
            time.sleep(_START_POLL_SECONDS)
        self._thread.start()

    def stop(self) -> None:
        if os.getpid() != self._process_id:  # A forked child does not own the store.
            return
        self._stopping.set()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join()
        self._probe.close()
        if self._child:
            self._child.terminate()
            try:
                self._child.communicate(timeout=_STOP_SECONDS)
            except subprocess.TimeoutExpired:
                self._child.kill()
                self._child.communicate()
        self._lock.release()

    def _watch(self) -> None:
        last_reason, last_time = "", -float("inf")
        while not self._stopping.wait(_POLL_SECONDS):
            try:
                self._check_health(_POLL_SECONDS)
                exit_reason = self._reap_or_start_child()
            except OSError as error:
                exit_reason = f"cannot start a process: {error}"
            if exit_reason is None:
                continue
            self.problem = f"the store is being started again: {exit_reason}"
            is_recent = time.monotonic() - last_time < _REPEAT_WARNING_SECONDS
            if exit_reason == last_reason and is_recent:
                self._stopping.wait(0 if self._child_has_answered else _RETRY_SECONDS)
            else:
                logger.warning("starting the store again: %s", exit_reason)
            last_reason, last_time = exit_reason, time.monotonic()

    def _check_health(self, seconds_since_last: float) -> bool:
        """Update `problem`, kill a child that hangs, and return whether the store has replied."""
        try:
            reply = self._probe.poll()
            is_silent = reply is None
        except OSError:
            # A store does not listen while it fills the databases, which may take any time.
            reply, is_silent = None, self._child_is_stopped()
            self.problem = self.problem or "the store is not running"
        self._silent_seconds = self._silent_seconds + seconds_since_last if is_silent else 0
        if reply is not None:
            self.problem, self._child_has_answered = reply, True
        elif self._silent_seconds > self._silence_limit:
            self.problem = "the store does not answer"
        if self._child and (reply == STUCK or self._silent_seconds > self._hang_limit):
            logger.warning("killing the store: %s", self.problem)
            self._child.kill()
            self._silent_seconds = 0
        return reply is not None

    def _child_is_stopped(self) -> bool:
        if self._child is None or self._child.poll() is not None:
            return False
        try:
            options = os.WSTOPPED | os.WNOHANG | os.WNOWAIT
            return os.waitid(os.P_PID, self._child.pid, options) is not None
        except ChildProcessError:  # It has just ended.
            return False

    def _reap_or_start_child(self) -> str | None:
        """Return why the child has ended, if it has. If there is none, try to start one."""
        if self._child and self._child.poll() is not None:
            child, self._child = self._child, None
            output, _ = child.communicate()
            return output.strip() or f"the store ended with status {child.returncode}"
        if not self._child and not self._stopping.is_set() and self._lock.try_acquire():
            assert self._lock.descriptor is not None
            module = "hotrow.pipelines.store"
            self._child_has_answered = False
            self._child = subprocess.Popen(
                [sys.executable, "-m", module, self._config_path, self._socket_path],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                pass_fds=[self._lock.descriptor],
                process_group=0,  # Ctrl-C must not stop the store before the server has drained.
            )
        return None


class WatchedStore:
    """A handle to a running store. The store is stopped when the last handle is dropped."""

    def __init__(self, config_path: str, socket_path: str) -> None:
        self._watcher = _Watcher(config_path, socket_path)
        stop = weakref.finalize(self, self._watcher.stop)
        try:
            self._watcher.start()
        except BaseException:
            stop()
            raise

    @property
    def problem(self) -> str:
        return self._watcher.problem


_store_by_socket = weakref.WeakValueDictionary[str, WatchedStore]()
# A socket's name depends on the files at the time, so it cannot be computed again later.
_socket_by_table = weakref.WeakKeyDictionary[_native.TableConfig, str]()
_opening = threading.Lock()


def watched_store(config: _native.TableConfig) -> WatchedStore:
    """Start the table's store unless it is running, and return once it answers."""
    with _opening:
        if _native.store_socket(config) not in _store_by_socket:
            # A store opens all the tables of its configuration, so all must have been downloaded.
            download_tables(_native.read_config(config.path))
        socket_path = _native.store_socket(config)
        if (store := _store_by_socket.get(socket_path)) is None:
            store = _store_by_socket[socket_path] = WatchedStore(config.path, socket_path)
        _socket_by_table[config] = socket_path
        return store


def store_problem(config: _native.TableConfig) -> str:
    """Why the table's store, or a database behind it, cannot answer. Empty if all is well.

    This never blocks: it returns the result of the last health check. The table must be open in
    this process.
    """
    if not config.needs_store:
        return ""
    socket_path = _socket_by_table.get(config) or _native.store_socket(config)
    store = _store_by_socket.get(socket_path)
    return store.problem if store else "the store has not been started"
