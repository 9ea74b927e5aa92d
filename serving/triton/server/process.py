"""A tritonserver process that never outlives its parent."""

import contextlib
import ctypes
import http.client
import json
import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hotrow.common.errors import HotrowError
from hotrow.common.triton_protocol import Json
from hotrow.serving.system.environment import CONTROL_SOCKET_VARIABLE
from hotrow.serving.triton.server.launch import Launch

_PR_SET_PDEATHSIG = 1
_POLL_SECONDS = 0.1
_UNLOAD_SECONDS = 15
_GATE_SECONDS = 10
_EXIT_SECONDS = 2
_SENT_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT)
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
    def grpc_url(self) -> str:
        return f"grpc://{self.reachable_host}:{self.grpc_port}"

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
        """Fails if a port is taken, since another server there could be mistaken for ours."""
        with contextlib.ExitStack() as stack:
            for service, port in self._ports.items():
                try:
                    stack.enter_context(socket.create_server((self.host, port)))
                except OSError as error:
                    raise HotrowError(
                        f"cannot listen on {self.host}:{port} (--{service}-port): {error.strerror}"
                    ) from None


class TritonFailedError(HotrowError):
    """Triton has crashed, hung or lost its GPU, and a new process would probably work."""


class Triton:
    """Its output goes to the file `log`, or without one to our own."""

    process: "subprocess.Popen[bytes]"

    def __init__(self, address: Address, log: Path | None) -> None:
        self.address, self.log = address, log

    @contextlib.contextmanager
    def running(self, launch: Launch, drain_seconds: int) -> Iterator[None]:
        """Triton is also stopped if the calling thread dies."""
        self._launch = launch
        self._start()
        try:
            yield
        finally:
            self._stop(drain_seconds + _UNLOAD_SECONDS)

    def restart(self) -> None:
        """Replace the process with one that serves the repository as it is now."""
        self._stop(0)
        self._start()
        self.wait_until_ready()

    def wait_until_ready(self) -> None:
        while not self._is_ready():
            self._check_running("before it was ready")
            time.sleep(_POLL_SECONDS)
        # Without the gate, anyone could load code into this Triton, so it must not stay up.
        self._command("index", seconds=_GATE_SECONDS)

    def load(self, model: str) -> None:
        """Returns once the version that config.pbtxt names is ready, and has replaced any other."""
        self._command("load", model)

    def unload(self, model: str) -> None:
        """Returns at once, while the model finishes the requests that it holds."""
        self._command("unload", model)

    def index(self) -> list[Json]:
        return list(self._command("index"))

    def mark_ready(self, model: str, is_ready: bool) -> None:
        """While a model is marked unready, so is the server."""
        self._command("ready" if is_ready else "unready", model, _GATE_SECONDS)

    def broken_models(self) -> set[str]:
        """The models that have lost a process. Raises if Triton itself has failed."""
        health = self._command("health", seconds=_GATE_SECONDS)
        if health["gpu_fault"]:
            raise TritonFailedError(f"Triton has lost a GPU: {health['gpu_fault']}")
        # A step of an ensemble is named MODEL.VERSION.STEP.
        return {name.partition(".")[0] for name in health["broken_models"]}

    def _start(self) -> None:
        self._control, theirs = socket.socketpair()
        self._answers = self._control.makefile("rb")
        with theirs, self.log.open("wb") if self.log else contextlib.nullcontext() as output:
            self.process = subprocess.Popen(
                self._launch.command,
                env=self._launch.environment() | {CONTROL_SOCKET_VARIABLE: str(theirs.fileno())},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                # In its own group, Ctrl-C reaches it through us alone, and its stubs can be found.
                start_new_session=True,
                preexec_fn=end_with_parent(),
            )

    def _stop(self, seconds: float) -> None:
        with self._control, self._answers:
            stop_group(self.process, seconds)

    def _check_running(self, when: str) -> None:
        if (status := self.process.poll()) is None:
            return
        if -status in _SENT_FROM_OUTSIDE:
            raise HotrowError(
                f"Triton was ended by {signal.Signals(-status).name} {when}; someone sent that, or "
                "the machine ran out of memory"
            )
        lines = self.log.read_text(errors="replace").splitlines() if self.log else []
        errors = [line for line in lines if line.startswith(("E", "error")) or "Error" in line]
        detail = "".join(f"\n  {line}" for line in (errors or lines)[-_QUOTED_LOG_LINES:])
        # Triton exits with 0 when it is asked to stop.
        kind = HotrowError if status == 0 else TritonFailedError
        raise kind(f"Triton ended with status {status} {when}{detail}")

    def _command(self, action: str, model: str = "all", seconds: float | None = None) -> Any:
        """Send a command to plugin/triton/gate/control.cpp, and return its result."""
        try:
            self._control.settimeout(seconds)
            self._control.sendall(f"{action} {model}\n".encode())
            answer = json.loads(self._answers.readline())
        except (OSError, ValueError):
            # The socket closes a moment before the process ends.
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(_EXIT_SECONDS)
            self._check_running("while serving")
            raise TritonFailedError(
                "there was no answer from libhotrow_gate.so inside Triton"
            ) from None
        if "error" in answer:
            raise HotrowError(answer["error"])
        return answer["result"]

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


def end_with_parent() -> Callable[[], object]:
    """Return a `preexec_fn` after which the child gets SIGTERM if the calling thread dies."""
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(_PR_SET_PDEATHSIG, int(signal.SIGTERM))


def stop_group(process: "subprocess.Popen[bytes]", seconds: float) -> None:
    """Ask it to end, and after `seconds`, or a second Ctrl-C, kill what is left of its group."""
    try:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(seconds)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
