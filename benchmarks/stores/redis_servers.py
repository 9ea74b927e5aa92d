"""Real Redis servers on the loopback, for the benchmarks and the tests."""

import shutil
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from hotrow.common.errors import HotrowError, require

HOST = "127.0.0.1"
_SLOTS = 16384
_START_SECONDS = 30


def redis_program() -> str | None:
    return shutil.which("redis-server") or shutil.which("valkey-server")


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        return [
            stack.enter_context(socket.create_server((HOST, 0))).getsockname()[1]
            for _ in range(count)
        ]


class RedisServer:
    """`options` are the server's arguments, and `client` is redis-py's, such as a password."""

    def __init__(
        self, folder: Path, in_cluster: bool, options: Sequence[object], client: dict[str, Any]
    ) -> None:
        self.port, bus_port = free_ports(2)
        folder.mkdir(parents=True)
        ports = (
            ["--port", 0, "--tls-port", self.port] if client.get("ssl") else ["--port", self.port]
        )
        cluster = ["--cluster-enabled", "yes", "--cluster-port", bus_port] if in_cluster else []
        command = [redis_program(), "--bind", HOST, *ports, "--dir", folder, "--save", ""]
        self._command = [str(part) for part in (*command, *cluster, *options)]
        self.bus_port = bus_port
        self.client = require("redis", "stores").Redis(HOST, self.port, retry=None, **client)
        self.start()

    def start(self) -> None:
        self.process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        self.wait_for("PING", True)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def wait_for(self, command: str, expected: object) -> None:
        """Repeat a command until its reply contains `expected`."""
        deadline = time.monotonic() + _START_SECONDS
        errors = require("redis", "stores").exceptions
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                if str(expected) in str(self.client.execute_command(command)):
                    return
            except errors.ConnectionError:
                pass
            time.sleep(0.02)
        self.kill()
        raise HotrowError(f"Redis did not become ready: {' '.join(self._command)}")


def address_of(servers: Sequence[RedisServer]) -> str:
    return ",".join(f"{HOST}:{server.port}" for server in servers)


def _form_cluster(servers: Sequence[RedisServer]) -> None:
    for number, server in enumerate(servers):
        slots = range(number * _SLOTS // len(servers), (number + 1) * _SLOTS // len(servers))
        server.client.execute_command("CLUSTER", "ADDSLOTS", *slots)
        for other in servers[:number]:
            server.client.execute_command("CLUSTER", "MEET", HOST, other.port, other.bus_port)
    for server in servers:
        server.wait_for("CLUSTER INFO", "'ok'")


@contextmanager
def running_redis(
    folder: Path, nodes: int, *options: object, **client: Any
) -> Iterator[list[RedisServer]]:
    """Start one server, or several that form a Cluster."""
    with ExitStack() as stack:
        servers = []
        for number in range(nodes):
            servers.append(RedisServer(folder / f"redis{number}", nodes > 1, options, client))
            stack.callback(servers[-1].kill)
        if nodes > 1:
            _form_cluster(servers)
        yield servers
