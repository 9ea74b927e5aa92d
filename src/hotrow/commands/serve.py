"""`hotrow serve`."""

import contextlib
import signal
from pathlib import Path
from typing import Annotated

import typer

from hotrow.commands.options import Precision, Runtime
from hotrow.common.errors import HotrowError

Port = Annotated[int, typer.Option(min=1, max=65535)]


def _parse_gpus(text: str) -> list[int]:
    parts = [part.strip() for part in text.split(",")]
    if not all(part.isdecimal() for part in parts) or len(set(map(int, parts))) < len(parts):
        raise HotrowError(f"--gpus: found {text!r}, expected distinct numbers such as 0,1,2,3")
    return [int(part) for part in parts]


def stop_on_termination() -> None:
    """Treat SIGTERM and a closed terminal like Ctrl-C, so that Triton is stopped in good order."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As under nohup.
        signal.signal(signal.SIGHUP, signal.default_int_handler)


def serve(
    bundles: Annotated[list[Path], typer.Argument(metavar="BUNDLE...")],
    gpus: Annotated[
        str | None, typer.Option(metavar="0,1,2,3", help="By default, deployed_device_list.")
    ] = None,
    host: Annotated[str, typer.Option(help="The IPv4 address to listen on.")] = "127.0.0.1",
    http_port: Port = 8000,
    grpc_port: Port = 8001,
    metrics_port: Port = 8002,
    runtime: Runtime = "auto",
    precision: Precision = "fp32",
    save_hot_keys: Annotated[
        bool,
        typer.Option("--save-hot-keys", help="Record what the caches hold, for the next start."),
    ] = False,
    verbose: Annotated[bool, typer.Option("--verbose", help="Show Triton's log.")] = False,
) -> None:
    """Serve bundles with Triton, until Ctrl-C or SIGTERM."""
    from hotrow.hps_config.bundle import Bundle
    from hotrow.serving.triton.process import Address
    from hotrow.serving.triton.serve import ServeOptions, serving

    options = ServeOptions(
        Address(host, http_port, grpc_port, metrics_port),
        runtime,
        precision,
        None if gpus is None else _parse_gpus(gpus),
        save_hot_keys,
        verbose,
    )
    opened = [Bundle.open(folder) for folder in bundles]
    stop_on_termination()
    with contextlib.suppress(KeyboardInterrupt), serving(opened, options) as server:
        names = ", ".join(bundle.manifest.model for bundle in opened)
        print(
            f"ready: {names} on {host}, HTTP {http_port}, gRPC {grpc_port}, metrics {metrics_port}",
            flush=True,
        )
        server.wait()
