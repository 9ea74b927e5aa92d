"""The faults that the soak injects into a `hotrow serve` of its own, and into that one's stores."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from hotrow.benchmarks.stores.redis_servers import RedisServer
from hotrow.common.errors import HotrowError
from hotrow.serving.triton.server.process import Address

_STALL_SECONDS = 1.5  # Just longer than Triton waits for a stub's heartbeat.
_LONG_STALL_SECONDS = 14  # Longer than `hotrow serve` waits for Triton.
_STOP_SECONDS = 60
_HOTROW = [sys.executable, "-m", "hotrow"]


def _descendants(process: int) -> Iterator[int]:
    for listing in Path(f"/proc/{process}/task").glob("*/children"):
        with contextlib.suppress(OSError):  # The thread has just ended.
            for child in map(int, listing.read_text().split()):
                yield child
                yield from _descendants(child)


def _command_line(process: int) -> str:
    with contextlib.suppress(OSError):
        return " ".join(Path(f"/proc/{process}/cmdline").read_text().split("\0")[:3])
    return ""


class ServeProcess:
    """`hotrow serve`, which is started again when it ends, as a container would be."""

    def __init__(self, bundles: Sequence[Path], log: Path, runtime: str = "torch") -> None:
        self.address, self._log = Address.unused(), log
        self._command = [
            *(*_HOTROW, "serve", *map(str, bundles)),
            *(f"--runtime={runtime}", "--instances=2", "--trust-stores", "--drain-seconds=1"),
            f"--http-port={self.address.http_port}",
            f"--grpc-port={self.address.grpc_port}",
            f"--metrics-port={self.address.metrics_port}",
        ]
        self._start()

    def keep_running(self) -> None:
        if self.process.poll() is not None:
            self._start()

    def stop(self) -> None:
        self.process.terminate()
        self.process.wait(_STOP_SECONDS)

    def last_lines(self) -> str:
        return "\n".join(self._log.read_text(errors="replace").splitlines()[-20:])

    def find(self, word: str) -> int | None:
        """A process below the server that has this word at the start of its command line."""
        return next((p for p in _descendants(self.process.pid) if word in _command_line(p)), None)

    def change_models(self, *arguments: object) -> None:
        command = [*_HOTROW, "models", *map(str, arguments), f"--url={self.address.url}"]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode != 0:
            raise HotrowError(f"`hotrow models {arguments[0]}` failed: {done.stderr}")

    def _start(self) -> None:
        with self._log.open("a") as log:
            self.process = subprocess.Popen(self._command, stdout=log, stderr=log)


def _stall(process: int | None, seconds: float = _STALL_SECONDS) -> None:
    if process is None:
        raise HotrowError("the process to stall is not running")
    # The signal goes to this very process, even if it is replaced and its id is reused meanwhile.
    handle = os.pidfd_open(process)
    signal.pidfd_send_signal(handle, signal.SIGSTOP)
    try:
        time.sleep(seconds)
    finally:
        with contextlib.suppress(ProcessLookupError):
            signal.pidfd_send_signal(handle, signal.SIGCONT)
        os.close(handle)


def _end(process: int | None, number: int = signal.SIGKILL) -> None:
    if process is None:
        raise HotrowError("the process to end is not running")
    os.kill(process, number)


def _swap_and_roll_back(server: ServeProcess, bundle: Path) -> None:
    server.change_models("load", bundle, "--trust-stores")
    server.change_models("rollback", bundle.name)


def _restart_redis(redis: RedisServer, from_a_snapshot: bool) -> None:
    snapshot = Path(redis.client.config_get("dir")["dir"], "dump.rdb")
    snapshot.unlink(missing_ok=True)
    if from_a_snapshot:
        redis.client.save()
        time.sleep(_STALL_SECONDS)  # Updates arrive that the snapshot lacks.
    redis.kill()
    redis.start()


def all_faults(
    server: ServeProcess, bundles: Sequence[Path], redis: RedisServer | None
) -> dict[str, Callable[[], None]]:
    """Each fault by its name. One may return before the server has noticed it."""
    triton, stub, store = "bin/tritonserver", "backend_stub", "pipelines.store"
    faults: dict[str, Callable[[], None]] = {
        "stalls of Triton": lambda: _stall(server.find(triton)),
        "hangs of Triton": lambda: _stall(server.find(triton), _LONG_STALL_SECONDS),
        "crashes of Triton": lambda: _end(server.find(triton), signal.SIGABRT),
        "kills of Triton": lambda: _end(server.find(triton)),
        "stalls of serve": lambda: _stall(server.process.pid),
        "kills of serve": lambda: _end(server.process.pid),
    }
    if server.find(stub):
        faults["stalls of a stub"] = lambda: _stall(server.find(stub))
        faults["kills of a stub"] = lambda: _end(server.find(stub))
    for bundle in bundles:
        faults[f"rollbacks of {bundle.name}"] = partial(_swap_and_roll_back, server, bundle)
    if server.find(store):
        faults["stalls of the store"] = lambda: _stall(server.find(store))
        faults["hangs of the store"] = lambda: _stall(server.find(store), _LONG_STALL_SECONDS)
        faults["kills of the store"] = lambda: _end(server.find(store))
    if redis:
        faults["stalls of Redis"] = lambda: _stall(redis.process.pid)
        faults["empty restarts of Redis"] = partial(_restart_redis, redis, False)
        faults["snapshot restarts of Redis"] = partial(_restart_redis, redis, True)
    return faults
