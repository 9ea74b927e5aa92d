"""`hotrow train`."""

import dataclasses
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from hotrow.commands.log_options import (
    Decimal,
    Join,
    Separator,
    SkipBadRows,
    TextEncoding,
    open_log,
)
from hotrow.commands.options import BundleOut, CacheFraction, Fuse, MaxBatch, named_paths
from hotrow.pipelines.training import CHECKPOINT_SECONDS, train_bundle
from hotrow.training.settings import PRESETS, Settings


def train(
    data: Annotated[
        Path,
        typer.Argument(metavar="DATA", help="CSV, TSV, gzip or Parquet: a file, folder or glob."),
    ],
    out: BundleOut,
    label: Annotated[
        str | None,
        typer.Option(metavar="COLUMN", help="Of 0 and 1; or a rule: 'rating>=4', 'act=click'."),
    ] = None,
    time: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Split by this, not by the rows' order.")
    ] = None,
    schema: Annotated[
        Path | None, typer.Option(metavar="FILE.toml", help="Overrides the columns' roles.")
    ] = None,
    join: Join = None,
    separator: Separator = None,
    decimal: Decimal = None,
    encoding: TextEncoding = None,
    skip_bad_rows: SkipBadRows = False,
    continue_from: Annotated[
        Path | None,
        typer.Option("--from", metavar="BUNDLE", help="Train its rows further, and write a delta."),
    ] = None,
    frozen: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN=FOLDER", help="Fixed vectors for a column's ids. Repeatable."),
    ] = None,
    preset: Annotated[
        Literal["small", "reference"], typer.Option(help="reference is the DLRM of HPS's demo.")
    ] = "small",
    tables: Annotated[
        Literal["shared", "per-feature"] | None,
        typer.Option(help="One table, or one for each column.", show_default="shared"),
    ] = None,
    width: Annotated[int | None, typer.Option(min=1, max=1024, help="Of a table's rows.")] = None,
    linear: Annotated[
        bool | None, typer.Option(help="Blend in a first-order model, as small does.")
    ] = None,
    fallback: Annotated[
        bool | None,
        typer.Option(help="Learn a row for ids with none, as small does. Rules out --fuse."),
    ] = None,
    min_count: Annotated[
        int | None,
        typer.Option(min=1, help="Rarer ids get no row.", show_default=str(Settings.min_count)),
    ] = None,
    regularisation: Annotated[
        float | None,
        typer.Option(
            min=0,
            max=1e6,
            help="Scales the L2 penalties.",
            show_default=str(Settings.regularisation),
        ),
    ] = None,
    epochs: Annotated[
        int | None,
        typer.Option(
            min=1, help="At most; training stops early.", show_default=str(Settings.max_epochs)
        ),
    ] = None,
    batch_size: Annotated[
        int | None, typer.Option(min=1, max=2**16, help="By default it grows with the log.")
    ] = None,
    seed: Annotated[
        int | None, typer.Option(min=0, max=2**31 - 1, show_default=str(Settings.seed))
    ] = None,
    checkpoint_seconds: Annotated[
        float, typer.Option(min=0, help="Between checkpoints; each epoch ends with one too.")
    ] = CHECKPOINT_SECONDS,
    key_type: Literal["int64", "int32"] = "int64",
    onnx: Annotated[Path | None, typer.Option(help="Also keep the unconverted model here.")] = None,
    fuse: Fuse = True,
    cache_fraction: CacheFraction = 0.2,
    max_batch: MaxBatch = 1024,
) -> None:
    """Train a DLRM, then export, convert and verify it.

    The last 20% of the rows are the test set, which training never sees. After a kill, the same
    command resumes. With TF_CONFIG set, run it on each worker.
    """
    from hotrow.features.encoding.roles import Choices

    options: dict[str, Any] = {
        "width": width,
        "linear_term": linear,
        "fallback": fallback,
        "table_per_feature": tables and tables == "per-feature",
        "batch_size": batch_size,
        "min_count": min_count,
        "regularisation": regularisation,
        "max_epochs": epochs,
        "seed": seed,
    }
    given = {name: value for name, value in options.items() if value is not None}
    settings = dataclasses.replace(PRESETS[preset], **given)
    choices = Choices.read_toml(schema) if schema else Choices()
    flags = {"label": label or choices.label, "time": time or choices.time}
    train_bundle(
        open_log(data, separator, decimal, encoding, join),
        out,
        settings,
        choices=choices.model_copy(update=flags),
        key_type=key_type,
        frozen=named_paths("--frozen", frozen or []),
        skip_bad_rows=skip_bad_rows,
        continue_from=continue_from,
        named=given,
        checkpoint_seconds=checkpoint_seconds,
        onnx=onnx,
        fuse=fuse,
        cache_fraction=cache_fraction,
        max_batch=max_batch,
    )
