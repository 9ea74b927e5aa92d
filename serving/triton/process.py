"""A tritonserver process that never outlives its parent."""

import contextlib
import ctypes
import http.client
import os
import signal
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from hotrow.common.errors import HotrowError

_PR_SET_PDEATHSIG = 1
_POLL_SECONDS = 0.1
# Triton waits this long for its HTTP clients to go, idle ones included, and then exits regardless.
_DRAIN_SECONDS = 10
_STOP_SECONDS = _DRAIN_SECONDS + 15
_QUOTED_LOG_LINES = 12


@dataclass(frozen=True)
class Address:
    host: str = "127.0.0.1"
    http_port: int = 8000
    grpc_port: int = 8001
    metrics_port: int = 8002

    @classmethod
    def unused(cls) -> "Address":
        """Three free loopback ports."""
        with contextlib.ExitStack() as stack:
            held = [stack.enter_context(socket.create_server((cls.host, 0))) for _ in range(3)]
            return cls(cls.host, *(listener.getsockname()[1] for listener in held))

    @property
    def reachable_host(self) -> str:
        return "127.0.0.1" if self.host == "0.0.0.0" else self.host

    @property
    def url(self) -> str:
        return f"{self.reachable_host}:{self.http_port}"

    @property
    def _ports(self) -> dict[str, int]:
        return {"http": self.http_port, "grpc": self.grpc_port, "metrics": self.metrics_port}

    def flags(self) -> list[str]:
        return [
            flag
            for service, port in self._ports.items()
            for flag in (f"--{service}-address={self.host}", f"--{service}-port={port}")
        ]

    def check_free(self) -> None:
        """Otherwise another server on the port could pass for ours."""
        with contextlib.ExitStack() as stack:
            for service, port in self._ports.items():
                try:
                    stack.enter_context(socket.create_server((self.host, port)))
                except OSError as error:
                    raise HotrowError(
                        f"cannot listen on {self.host}:{port} (--{service}-port): {error.strerror}"
                    ) from None


class Server:
    def __init__(
        self, process: "subprocess.Popen[bytes]", address: Address, log: Path | None
    ) -> None:
        self.process, self.address, self._log = process, address, log

    def _failure(self, when: str) -> HotrowError:
        lines = self._log.read_text(errors="replace").splitlines() if self._log else []
        errors = [line for line in lines if line.startswith(("E", "error")) or "Error" in line]
        detail = "".join(f"\n  {line}" for line in (errors or lines)[-_QUOTED_LOG_LINES:])
        return HotrowError(f"Triton ended with status {self.process.returncode} {when}{detail}")

    def _is_ready(self) -> bool:
        connection = http.client.HTTPConnection(
            self.address.reachable_host, self.address.http_port, timeout=5
        )
        try:
            connection.request("GET", "/v2/health/ready")
            return connection.getresponse().status == http.client.OK
        except (OSError, http.client.HTTPException):
            return False
        finally:
            connection.close()

    def wait_until_ready(self) -> None:
        while not self._is_ready():
            if self.process.poll() is not None:
                raise self._failure("before it was ready")
            time.sleep(_POLL_SECONDS)

    def wait(self) -> None:
        if self.process.wait() != 0:
            raise self._failure("while serving")


@contextlib.contextmanager
def running(
    command: list[str], environment: Mapping[str, str], address: Address, log: Path | None
) -> Iterator[Server]:
    """Triton's output goes to `log`, or else to ours. It is stopped if the calling thread dies."""
    prctl = ctypes.CDLL(None).prctl
    with log.open("wb") if log else contextlib.nullcontext() as output:
        process = subprocess.Popen(
            [*command, *address.flags(), f"--exit-timeout-secs={_DRAIN_SECONDS}"],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            # A group of its own: Ctrl-C reaches it through us alone, and its stubs can be found.
            start_new_session=True,
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, int(signal.SIGTERM)),
        )
    try:
        yield Server(process, address, log)
    finally:
        try:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_STOP_SECONDS)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
