"""`hotrow models`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from hotrow.commands.option_groups import with_option_groups
from hotrow.commands.serve_options import ModelOptions, TrustOptions
from hotrow.common.errors import HotrowError

app = typer.Typer(help="Change or show what a running server serves.", no_args_is_help=True)

Url = Annotated[str, typer.Option(metavar="HOST:PORT", help="The server's HTTP address.")]
Model = Annotated[
    str | None, typer.Argument(metavar="[MODEL]", help="Which, if the server has several.")
]
_LOCAL = "localhost:8000"


def _change(url: str, action: str, name: str | None, **details: object) -> None:
    from hotrow.pipelines.serving import change_models

    print(change_models(url, action, name, **details))


@app.command()
@with_option_groups
def load(
    bundle: Annotated[Path | None, typer.Argument(metavar="[BUNDLE]")] = None,
    hps_config: Annotated[
        Path | None, typer.Option(metavar="HPS.json", help="Load its tables in place of a bundle.")
    ] = None,
    name: Annotated[
        str | None, typer.Option(help="The model to add or replace; by default the bundle's own.")
    ] = None,
    url: Url = _LOCAL,
    discard_updates: Annotated[
        bool,
        typer.Option(
            "--discard-updates",
            help="Load it even if it has the served tables without their live updates.",
        ),
    ] = False,
    *,
    settings: ModelOptions,
    trust: TrustOptions,
) -> None:
    """Add a model, or replace one without failing a request. Options override the server's."""
    if (bundle is None) == (hps_config is None):
        raise HotrowError("give exactly one of BUNDLE and --hps-config HPS.json")
    _change(
        url,
        "load",
        name,
        bundle=bundle and str(bundle.absolute()),
        hps_config=hps_config and str(hps_config.absolute()),
        trust=sorted(trust.granted()),
        settings=asdict(settings),
        discard_updates=discard_updates,
    )


@app.command()
def rollback(model: Model = None, url: Url = _LOCAL) -> None:
    """Go back to what a model served before its last load."""
    _change(url, "rollback", model)


@app.command()
def unload(model: Model = None, url: Url = _LOCAL) -> None:
    """Retire a model, once it has answered the requests that it holds."""
    _change(url, "unload", model)


@app.command()
def status(
    url: Url = _LOCAL,
    metrics_url: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="The metrics' address, if their port is mapped."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show each model's version, latency, scores and tables. Works from any machine."""
    from hotrow.client.status import read_status
    from hotrow.client.status_text import describe_status

    models = read_status(url, metrics_url)
    print(json.dumps({"models": models}, indent=2) if as_json else describe_status(models))
