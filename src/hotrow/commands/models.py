"""`hotrow models`."""

from pathlib import Path
from typing import Annotated

import typer

from hotrow.bundle.trust import granted
from hotrow.commands.options import TrustEngine, TrustStores
from hotrow.commands.serve_options import (
    BatchLimit,
    CacheShare,
    FreezeSparse,
    Instances,
    MaxQueue,
    QueueDelay,
    ServedPrecision,
)
from hotrow.common.errors import HotrowError

app = typer.Typer(help="Change or show what a running server serves.", no_args_is_help=True)

Url = Annotated[str, typer.Option(metavar="HOST:PORT", help="The server's HTTP address.")]
Model = Annotated[
    str | None, typer.Argument(metavar="[MODEL]", help="Which, if the server has several.")
]
_LOCAL = "localhost:8000"


def _order(url: str, action: str, name: str | None, **details: object) -> None:
    from hotrow.common.progress import progress
    from hotrow.serving.triton.server.control import ask

    with progress(action):
        result = ask(url, {"action": action, "name": name, **details})
    print(result)


@app.command()
def load(
    bundle: Annotated[Path | None, typer.Argument(metavar="[BUNDLE]")] = None,
    hps_config: Annotated[
        Path | None, typer.Option(metavar="HPS.json", help="Load its tables in place of a bundle.")
    ] = None,
    name: Annotated[
        str | None, typer.Option(help="The model to add or replace; by default the bundle's own.")
    ] = None,
    url: Url = _LOCAL,
    instances: Instances = None,
    precision: ServedPrecision = None,
    max_batch: BatchLimit = None,
    queue_delay_us: QueueDelay = None,
    max_queue: MaxQueue = None,
    cache_fraction: CacheShare = None,
    freeze_sparse: FreezeSparse = None,
    trust_engine: TrustEngine = False,
    trust_stores: TrustStores = False,
) -> None:
    """Add a model, or replace one without failing a request. Options override the server's."""
    if (bundle is None) == (hps_config is None):
        raise HotrowError("expected exactly one of BUNDLE and --hps-config HPS.json")
    _order(
        url,
        "load",
        name,
        bundle=bundle and str(bundle.absolute()),
        hps_config=hps_config and str(hps_config.absolute()),
        trust=sorted(granted(engine=trust_engine, stores=trust_stores)),
        settings={
            "instances": instances,
            "precision": precision,
            "max_batch": max_batch,
            "queue_delay_us": queue_delay_us,
            "max_queue": max_queue,
            "cache_fraction": cache_fraction,
            "freeze_sparse": freeze_sparse,
        },
    )


@app.command()
def rollback(model: Model = None, url: Url = _LOCAL) -> None:
    """Go back to what a model served before its last load."""
    _order(url, "rollback", model)


@app.command()
def unload(model: Model = None, url: Url = _LOCAL) -> None:
    """Retire a model, once it has answered the requests that it holds."""
    _order(url, "unload", model)


@app.command()
def status(url: Url = _LOCAL) -> None:
    """Show each model's version, source and traffic. Works from any machine."""
    from hotrow.client.status import describe_models

    print(describe_models(url))
