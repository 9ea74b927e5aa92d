"""Runs a server for any kind of bundle, and sends commands to one that is running."""

import contextlib
import signal
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

from hotrow.bundle.bundle import Bundle
from hotrow.bundle.trust import Trust
from hotrow.client.transports.base import Endpoint
from hotrow.common.progress import progress
from hotrow.serving.runtimes.base import RuntimeName
from hotrow.serving.triton.repository.planning import ServeOverrides
from hotrow.serving.triton.server.control import Listener, ask
from hotrow.serving.triton.server.serve import ServeOptions, Source, serving
from hotrow.serving.triton.server.supervisor import Supervisor
from hotrow.text.triton.ensemble import text_ensemble_of


def serve_overrides(
    runtime: RuntimeName = "auto", gpus: list[int] | None = None, **settings: Any
) -> ServeOverrides:
    """Overrides with which text bundles can be served too. `settings` are serving.json's."""
    return ServeOverrides(runtime, gpus, ensemble_of=text_ensemble_of).with_settings(**settings)


def open_sources(
    bundles: Sequence[Path], hps_config: Path | None, trust: Collection[Trust]
) -> list[Source]:
    sources: list[Source] = [Bundle.open(folder, trust) for folder in bundles]
    if hps_config:
        sources.append(hps_config)
    return sources


def stop_on_termination() -> None:
    """Treat SIGTERM and a closed terminal like Ctrl-C, so that Triton is stopped in good order."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it on purpose.
        signal.signal(signal.SIGHUP, signal.default_int_handler)


def serve_until_stopped(
    sources: Sequence[Source], options: ServeOptions, on_ready: Callable[[list[str]], None]
) -> None:
    """`on_ready` is given the models' names once all of them answer."""
    options.address.check_free()
    stop_on_termination()
    with (
        contextlib.suppress(KeyboardInterrupt),
        Listener(options.address.host, options.address.http_port) as listener,
        serving(sources, options) as server,
    ):
        on_ready(list(server.models.deployments))
        Supervisor(server).run(listener)


def change_models(url: str, action: str, name: str | None, **details: object) -> str:
    """Have the `hotrow serve` at `url` load, roll back or unload a model. Returns its report."""
    endpoint = Endpoint.parse(url)
    with progress(action):
        return ask(endpoint.host, endpoint.port, {"action": action, "name": name, **details})
