"""`hotrow serve`."""

import logging
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated

import typer

from hotrow.commands.option_groups import with_option_groups
from hotrow.commands.options import Runtime
from hotrow.commands.serve_options import Gpus, ModelOptions, Placement, TrustOptions, parse_gpus
from hotrow.common.errors import HotrowError

Port = Annotated[int, typer.Option(min=1, max=65535)]


@dataclass(frozen=True)
class _AddressOptions:
    host: Annotated[str, typer.Option(help="The IPv4 address to listen on.")] = "127.0.0.1"
    http_port: Port = 8000
    grpc_port: Port = 8001
    metrics_port: Port = 8002


@dataclass(frozen=True)
class _DeviceOptions:
    runtime: Runtime = "auto"
    gpus: Gpus = None
    placement: Placement = None


@dataclass(frozen=True)
class _TritonOptions:
    save_hot_keys: Annotated[
        bool,
        typer.Option("--save-hot-keys", help="Record what the caches hold, for the next start."),
    ] = False
    drain_seconds: Annotated[
        int, typer.Option(min=0, max=3600, help="How long a stop waits for connected clients.")
    ] = 10
    triton_flag: Annotated[
        list[str] | None, typer.Option(metavar="--FLAG=VALUE", help="Pass this to tritonserver.")
    ] = None
    verbose: Annotated[bool, typer.Option("--verbose", help="Show Triton's log.")] = False


@dataclass(frozen=True)
class _RepositoryOptions:
    write_only: Annotated[
        bool,
        typer.Option("--write-only", help="Write a repository, and print the line that serves it."),
    ] = False
    repository: Annotated[
        Path | None, typer.Option(help="Where --write-only writes it; build/repository by default.")
    ] = None


@with_option_groups
def serve(
    bundles: Annotated[list[Path] | None, typer.Argument(metavar="BUNDLE...")] = None,
    hps_config: Annotated[
        Path | None,
        typer.Option(metavar="HPS.json", help="Serve its tables alone, as HPS's backend did."),
    ] = None,
    raw_columns: Annotated[
        bool,
        typer.Option(
            "--raw-columns", help="Take the log's columns, and turn them into keys on the server."
        ),
    ] = False,
    *,
    address: _AddressOptions,
    devices: _DeviceOptions,
    model: ModelOptions,
    triton: _TritonOptions,
    output: _RepositoryOptions,
    trust: TrustOptions,
) -> None:
    """Serve bundles with Triton, until Ctrl-C or SIGTERM. Options override serving.json."""
    if not bundles and not hps_config:
        raise HotrowError("name a BUNDLE to serve, or give --hps-config HPS.json")
    if output.repository and not output.write_only:
        raise HotrowError("--repository goes with --write-only")
    if not bundles and raw_columns:
        raise HotrowError("--raw-columns goes with a BUNDLE from `hotrow train`")
    if not bundles and (devices.runtime != "auto" or model.precision):
        raise HotrowError("--runtime and --precision go with a BUNDLE; bare tables have no model")
    from hotrow.pipelines.serving import open_sources, serve_overrides, serve_until_stopped
    from hotrow.serving.triton.server.process import Address
    from hotrow.serving.triton.server.serve import ServeOptions, write_repository

    overrides = serve_overrides(
        devices.runtime, parse_gpus(devices.gpus), placement=devices.placement, **asdict(model)
    )
    options = ServeOptions(
        address=Address(**asdict(address)),
        overrides=replace(overrides, raw_columns=raw_columns),
        save_hot_keys=triton.save_hot_keys,
        verbose=triton.verbose or logging.getLogger(__name__).isEnabledFor(logging.DEBUG),
        drain_seconds=triton.drain_seconds,
        triton_flags=triton.triton_flag or [],
    )
    sources = open_sources(bundles or [], hps_config, trust.granted())
    if output.write_only:
        print(write_repository(sources, options, output.repository or Path("build/repository")))
        return

    def announce(names: list[str]) -> None:
        ports = (
            f"HTTP {address.http_port}, gRPC {address.grpc_port}, metrics {address.metrics_port}"
        )
        print(f"ready: {', '.join(names)} on {address.host}, {ports}", flush=True)

    serve_until_stopped(sources, options, announce)
