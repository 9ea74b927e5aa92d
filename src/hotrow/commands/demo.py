"""`hotrow demo`."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from hotrow.commands.convert import DiscardUpdates


def demo(
    data: Annotated[
        Path | None,
        typer.Argument(
            metavar="[DATA]", help="A labelled log in Criteo's format. The default is synthetic."
        ),
    ] = None,
    out: Annotated[Path, typer.Option(help="The folder that the demo writes to.")] = Path(
        "build/demo"
    ),
    discard_updates: DiscardUpdates = False,
) -> None:
    """Run every stage once: train, convert, verify, build, serve and score."""
    from hotrow.pipelines.demo import run_demo

    run_demo(data, out, discard_updates, partial(print, flush=True))
