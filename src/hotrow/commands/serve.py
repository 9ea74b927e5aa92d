"""`hotrow serve`."""

import contextlib
import signal
from pathlib import Path
from typing import Annotated

import typer

from hotrow.bundle.trust import granted
from hotrow.commands.options import Runtime, TrustEngine, TrustStores
from hotrow.commands.serve_options import (
    BatchLimit,
    CacheShare,
    FreezeSparse,
    Gpus,
    Instances,
    MaxQueue,
    Placement,
    QueueDelay,
    ServedPrecision,
    parse_gpus,
)
from hotrow.common.errors import HotrowError

Port = Annotated[int, typer.Option(min=1, max=65535)]


def stop_on_termination() -> None:
    """Treat SIGTERM and a closed terminal like Ctrl-C, so that Triton is stopped in good order."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As under nohup.
        signal.signal(signal.SIGHUP, signal.default_int_handler)


def serve(
    bundles: Annotated[list[Path] | None, typer.Argument(metavar="BUNDLE...")] = None,
    hps_config: Annotated[
        Path | None,
        typer.Option(metavar="HPS.json", help="Serve its tables bare, as HPS's backend did."),
    ] = None,
    gpus: Gpus = None,
    instances: Instances = None,
    host: Annotated[str, typer.Option(help="The IPv4 address to listen on.")] = "127.0.0.1",
    http_port: Port = 8000,
    grpc_port: Port = 8001,
    metrics_port: Port = 8002,
    runtime: Runtime = "auto",
    precision: ServedPrecision = None,
    max_batch: BatchLimit = None,
    queue_delay_us: QueueDelay = None,
    max_queue: MaxQueue = None,
    cache_fraction: CacheShare = None,
    placement: Placement = None,
    freeze_sparse: FreezeSparse = None,
    save_hot_keys: Annotated[
        bool,
        typer.Option("--save-hot-keys", help="Record what the caches hold, for the next start."),
    ] = False,
    drain_seconds: Annotated[
        int, typer.Option(min=0, max=3600, help="How long a stop waits for connected clients.")
    ] = 10,
    triton_flag: Annotated[
        list[str] | None, typer.Option(metavar="--FLAG=VALUE", help="Passed on to tritonserver.")
    ] = None,
    write_only: Annotated[
        bool,
        typer.Option("--write-only", help="Leave a repository, and print the line that serves it."),
    ] = False,
    repository: Annotated[
        Path | None, typer.Option(help="Where --write-only leaves it; build/repository by default.")
    ] = None,
    verbose: Annotated[bool, typer.Option("--verbose", help="Show Triton's log.")] = False,
    trust_engine: TrustEngine = False,
    trust_stores: TrustStores = False,
) -> None:
    """Serve bundles with Triton, until Ctrl-C or SIGTERM. Options override serving.json."""
    if not bundles and not hps_config:
        raise HotrowError("expected a BUNDLE to serve, or --hps-config HPS.json")
    if repository and not write_only:
        raise HotrowError("--repository goes with --write-only")
    if not bundles and (runtime != "auto" or precision):
        raise HotrowError("--runtime and --precision go with a BUNDLE; bare tables have no model")
    from hotrow.bundle.bundle import Bundle
    from hotrow.serving.triton.repository.deployment import Wishes
    from hotrow.serving.triton.server.control import Listener
    from hotrow.serving.triton.server.process import Address
    from hotrow.serving.triton.server.serve import ServeOptions, Source, serving, write_repository
    from hotrow.serving.triton.server.supervisor import Supervisor

    wishes = Wishes(runtime, parse_gpus(gpus)).with_settings(
        instances=instances,
        precision=precision,
        max_batch=max_batch,
        queue_delay_us=queue_delay_us,
        max_queue=max_queue,
        cache_fraction=cache_fraction,
        placement=placement,
        freeze_sparse=freeze_sparse,
    )
    address = Address(host, http_port, grpc_port, metrics_port)
    options = ServeOptions(
        address, wishes, save_hot_keys, verbose, drain_seconds, triton_flag or []
    )
    trust = granted(engine=trust_engine, stores=trust_stores)
    sources: list[Source] = [Bundle.open(folder, trust) for folder in bundles or []]
    sources += [hps_config] if hps_config else []
    if write_only:
        print(write_repository(sources, options, repository or Path("build/repository")))
        return
    address.check_free()
    stop_on_termination()
    with (
        contextlib.suppress(KeyboardInterrupt),
        Listener(host, http_port) as listener,
        serving(sources, options) as server,
    ):
        names = ", ".join(server.models.deployments)
        print(
            f"ready: {names} on {host}, HTTP {http_port}, gRPC {grpc_port}, metrics {metrics_port}",
            flush=True,
        )
        Supervisor(server).run(listener)
