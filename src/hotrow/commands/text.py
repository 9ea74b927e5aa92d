"""`hotrow text`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from hotrow.commands.convert import DiscardUpdates
from hotrow.commands.log_options import Separator, TextEncoding, open_log
from hotrow.commands.options import BundleOut, Runtime, TrustRemoteCode
from hotrow.common.errors import HotrowError

app = typer.Typer(help="Serve Hugging Face text models, and embed items.", no_args_is_help=True)
_DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"


@app.command()
def export(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A Hugging Face name or folder.")],
    out: BundleOut,
    task: Annotated[
        Literal["embed", "classify", "answer", "generate"] | None,
        typer.Option(help="By default, the task that the model declares."),
    ] = None,
    int8: Annotated[
        Path | None,
        typer.Option(metavar="TEXTS", help="Quantise to INT8, calibrated on these texts."),
    ] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The length of a completion.")] = 32,
    max_batch: Annotated[
        int | None, typer.Option(min=1, max=2**24, help="The most texts in one batch.")
    ] = None,
    tolerance: Annotated[
        float | None,
        typer.Option(min=0, help="The largest mean loss to accept, instead of the task's own."),
    ] = None,
    trust_remote_code: TrustRemoteCode = False,
    discard_updates: DiscardUpdates = False,
) -> None:
    """Export a text model as a bundle that takes strings, and compare it with its source."""
    from hotrow.pipelines.text import ExportOptions, export_model

    options = ExportOptions(
        task=task,
        int8=int8,
        max_new_tokens=max_new_tokens,
        max_batch=max_batch,
        tolerance=tolerance,
        trust_remote_code=trust_remote_code,
        discard_updates=discard_updates,
    )
    report = export_model(model, out, options)
    print(f"wrote {out}, to {report.loss.task}{' in INT8' if int8 else ''}")
    if report.why_unbatched:
        print(f"each request runs alone and whole, because {report.why_unbatched}")
    print(report.loss)


@app.command()
def embed(
    items: Annotated[Path, typer.Argument(metavar="ITEMS", help="CSV, TSV or Parquet.")],
    id_column: Annotated[str, typer.Option("--id", metavar="COLUMN", help="The items' ids.")],
    text: Annotated[
        list[str],
        typer.Option(metavar="COLUMN", help="The text to embed. Repeat it to join several."),
    ],
    out: Annotated[Path, typer.Option(metavar="FOLDER", help="The folder to write the table to.")],
    bundle: Annotated[Path | None, typer.Option(help="Embed with this text bundle.")] = None,
    url: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Embed on this server.")
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(
            help=f"The server's model, or else a Hugging Face one; by default {_DEFAULT_MODEL}."
        ),
    ] = None,
    runtime: Runtime = "auto",
    key_column: Annotated[
        str | None,
        typer.Option(help="The ids' column in the training log, if it is named otherwise."),
    ] = None,
    key_type: Annotated[
        Literal["int64", "int32"],
        typer.Option(help="Use int32 to update a model that has 32-bit keys."),
    ] = "int64",
    separator: Separator = None,
    encoding: TextEncoding = None,
    trust_remote_code: TrustRemoteCode = False,
    discard_updates: Annotated[
        bool,
        typer.Option("--discard-updates", help="Replace a table even if that deletes its updates."),
    ] = False,
) -> None:
    """Write a table with a vector for each item, keyed as training keys its id."""
    from hotrow.pipelines.text import open_embedder
    from hotrow.text.items import embed_items

    if bundle and (url or model):
        raise HotrowError("--bundle cannot be combined with --url or --model")
    if not url:
        model = model or _DEFAULT_MODEL
    log = open_log(items, separator, None, encoding, None)
    for column in (id_column, *text):
        log.header.position(column)  # A missing column should fail before the model loads.
    with open_embedder(bundle, runtime, url, model, trust_remote_code) as predict:
        rows = embed_items(
            log,
            id_column,
            text,
            predict,
            out,
            key_column=key_column or id_column,
            int32_keys=key_type == "int32",
            discard_updates=discard_updates,
        )
    print(f"wrote {rows:,} vectors to {out}")
