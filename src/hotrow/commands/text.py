"""`hotrow text`."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from hotrow.commands.log_options import Separator, TextEncoding, open_log
from hotrow.commands.options import BundleOut, Runtime, TrustRemoteCode
from hotrow.common.errors import HotrowError, require

app = typer.Typer(help="Serve Hugging Face text models, and embed items.", no_args_is_help=True)
_USUAL_MODEL = "sentence-transformers/all-MiniLM-L6-v2"


@app.command()
def export(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A Hugging Face name or folder.")],
    out: BundleOut,
    task: Annotated[
        Literal["embed", "classify", "answer", "generate"] | None,
        typer.Option(help="By default, what the model declares."),
    ] = None,
    int8: Annotated[
        Path | None,
        typer.Option(metavar="TEXTS", help="Quantise to INT8, calibrated on these texts."),
    ] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="Of a completion.")] = 32,
    max_batch: Annotated[
        int | None, typer.Option(min=1, max=2**24, help="The most texts in one batch.")
    ] = None,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Export a text model as a bundle that takes strings, and compare it with its source."""
    for module in ("torch", "transformers", "onnxscript"):
        require(module, "text")
    from hotrow.bundle.bundle import Bundle, writing_bundle
    from hotrow.graph_surgery.convert import model_name_for
    from hotrow.text.export import export_text
    from hotrow.text.quality import Standard
    from hotrow.text.source import SourceText

    inputs = [path for path in (Path(model), int8) if path and path.exists()]
    with writing_bundle(out, inputs) as draft:
        source = SourceText.load(model, task, trust_remote_code)
        export_text(
            source,
            draft,
            name=model_name_for(out),
            max_new_tokens=max_new_tokens,
            max_batch=max_batch,
            calibration=int8,
        )
    bundle = Bundle.open(out)
    print(f"wrote {out}, to {source.task}{' in INT8' if int8 else ''}")
    print(next(Standard.stored_in(bundle).hold_runtimes(bundle, [])))


@contextlib.contextmanager
def _embedder(
    bundle: Path | None, runtime: Runtime, url: str | None, model: str | None, is_trusted: bool
) -> Iterator[Callable[[Any], Any]]:
    if url:
        from hotrow.client import Client

        with Client(url, model) as client:
            yield client.predict
    elif bundle:
        from hotrow.pipelines.loading import load

        yield load(bundle, runtime).predict
    else:
        from hotrow.text.source import SourceText

        source = SourceText.load(model or _USUAL_MODEL, "embed", is_trusted)
        yield functools.partial(source.predict, description=source.describe(1))


@app.command()
def embed(
    items: Annotated[Path, typer.Argument(metavar="ITEMS", help="CSV, TSV or Parquet.")],
    id_column: Annotated[str, typer.Option("--id", metavar="COLUMN")],
    text: Annotated[list[str], typer.Option(metavar="COLUMN", help="Repeat it to join several.")],
    out: Annotated[Path, typer.Option(metavar="FOLDER", help="The table's folder, to write.")],
    bundle: Annotated[Path | None, typer.Option(help="Embed with this text bundle.")] = None,
    url: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Or on a server.")] = None,
    model: Annotated[
        str | None,
        typer.Option(
            help=f"The server's model, or else a Hugging Face one; by default {_USUAL_MODEL}."
        ),
    ] = None,
    runtime: Runtime = "auto",
    key_column: Annotated[
        str | None,
        typer.Option(help="The ids' column in the training log, if it is named otherwise."),
    ] = None,
    key_type: Annotated[
        Literal["int64", "int32"],
        typer.Option(help="int32 is for updating a model trained with it."),
    ] = "int64",
    separator: Separator = None,
    encoding: TextEncoding = None,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Write a table with a vector for each item, keyed as training keys its id."""
    from hotrow.text.items import embed_items

    if bundle and (url or model):
        raise HotrowError("found --bundle, expected no --url or --model beside it")
    log = open_log(items, separator, None, encoding, None)
    for column in (id_column, *text):
        log.header.position(column)
    with _embedder(bundle, runtime, url, model, trust_remote_code) as predict:
        rows = embed_items(
            log,
            id_column,
            text,
            predict,
            out,
            key_column=key_column or id_column,
            int32_keys=key_type == "int32",
        )
    print(f"wrote {rows:,} vectors to {out}")
