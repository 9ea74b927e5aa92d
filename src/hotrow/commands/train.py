"""`hotrow train`."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from hotrow.commands.convert import DiscardUpdates
from hotrow.commands.log_options import (
    Decimal,
    Join,
    Separator,
    SkipBadRows,
    TextEncoding,
    open_log,
)
from hotrow.commands.options import BundleOut, CacheFraction, Fuse, named_paths
from hotrow.training.settings import CHECKPOINT_SECONDS, Settings


def train(
    data: Annotated[
        Path,
        typer.Argument(metavar="DATA", help="CSV, TSV, gzip or Parquet: a file, folder or glob."),
    ],
    out: BundleOut,
    label: Annotated[
        str | None,
        typer.Option(
            metavar="COLUMN",
            help="A column of 0 and 1, or a rule such as 'rating>=4' or 'act=click'.",
        ),
    ] = None,
    time: Annotated[
        str | None,
        typer.Option(
            metavar="COLUMN", help="Split the rows by this column and not by their order."
        ),
    ] = None,
    schema: Annotated[
        Path | None,
        typer.Option(metavar="FILE.toml", help="A file that overrides the columns' roles."),
    ] = None,
    join: Join = None,
    candidate: Annotated[
        str | None,
        typer.Option(
            metavar="COLUMN",
            help="Make a model that ranks this column's ids. The bundle keeps the columns that "
            "are joined on it, and a request sends all the others once.",
        ),
    ] = None,
    separator: Separator = None,
    decimal: Decimal = None,
    encoding: TextEncoding = None,
    skip_bad_rows: SkipBadRows = False,
    continue_from: Annotated[
        Path | None,
        typer.Option(
            "--from", metavar="BUNDLE", help="Train this bundle's rows further, and write deltas."
        ),
    ] = None,
    train_dense: Annotated[
        bool, typer.Option("--train-dense", help="With --from, train the dense weights too.")
    ] = False,
    frozen: Annotated[
        list[str] | None,
        typer.Option(
            metavar="COLUMN=FOLDER",
            help="Use this table's fixed vectors for a column's ids. It may be repeated.",
        ),
    ] = None,
    preset: Annotated[
        Literal["small", "reference"] | None,
        typer.Option(
            help="The model's size. reference is the DLRM of HPS's demo.", show_default="small"
        ),
    ] = None,
    tables: Annotated[
        Literal["shared", "per-feature"] | None,
        typer.Option(help="Use one table, or one for each column.", show_default="shared"),
    ] = None,
    width: Annotated[
        int | None, typer.Option(min=1, max=1024, help="The length of an embedding vector.")
    ] = None,
    linear: Annotated[
        bool | None, typer.Option(help="Blend in a linear model, as the small preset does.")
    ] = None,
    fallback: Annotated[
        bool | None,
        typer.Option(
            help="Learn a shared row for rare and unseen ids, as the small preset does. "
            "This rules out --fuse."
        ),
    ] = None,
    min_count: Annotated[
        int | None,
        typer.Option(
            min=1,
            help="Ids that occur fewer times than this get no row.",
            show_default=str(Settings.min_count),
        ),
    ] = None,
    regularisation: Annotated[
        float | None,
        typer.Option(
            min=0,
            max=1e6,
            help="A factor on all L2 penalties.",
            show_default=str(Settings.regularisation),
        ),
    ] = None,
    epochs: Annotated[
        int | None,
        typer.Option(
            min=1,
            help="The most epochs. Training may stop earlier.",
            show_default=str(Settings.max_epochs),
        ),
    ] = None,
    batch_size: Annotated[
        int | None,
        typer.Option(
            min=1, max=2**16, help="The rows in one step. The default grows with the log."
        ),
    ] = None,
    seed: Annotated[
        int | None,
        typer.Option(
            min=0, max=2**31 - 1, help="The random seed.", show_default=str(Settings.seed)
        ),
    ] = None,
    checkpoint_seconds: Annotated[
        float,
        typer.Option(min=0, help="The time between checkpoints. Each epoch also ends with one."),
    ] = CHECKPOINT_SECONDS,
    key_type: Annotated[
        Literal["int64", "int32"], typer.Option(help="The type of the model's key inputs.")
    ] = "int64",
    onnx: Annotated[Path | None, typer.Option(help="Also keep the unconverted model here.")] = None,
    fuse: Fuse = True,
    cache_fraction: CacheFraction = None,
    max_batch: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=2**24,
            help="The most rows in one batch.",
            show_default="1024, or 8192 with --candidate",
        ),
    ] = None,
    discard_updates: DiscardUpdates = False,
) -> None:
    """Train a DLRM, then export, convert and verify it.

    The last 20% of the rows are the test set, which training never sees. After a kill, the same
    command resumes. With TF_CONFIG set, run it on each worker.
    """
    from hotrow.features.encoding.roles import SchemaOverrides
    from hotrow.pipelines.training import ModelOptions, RunOptions, train_bundle

    settings: dict[str, Any] = {
        "width": width,
        "linear_term": linear,
        "fallback": fallback,
        "table_per_feature": None if tables is None else tables == "per-feature",
        "batch_size": batch_size,
        "min_count": min_count,
        "regularisation": regularisation,
        "max_epochs": epochs,
        "seed": seed,
    }
    columns = SchemaOverrides.read_toml(schema) if schema else SchemaOverrides()
    flags = {"label": label or columns.label, "time": time or columns.time}
    model = ModelOptions(
        preset=preset,
        settings={name: value for name, value in settings.items() if value is not None},
        columns=columns.model_copy(update=flags),
        key_type=key_type,
        frozen=named_paths("--frozen", frozen or []),
        continue_from=continue_from,
        train_dense=train_dense,
        candidate=candidate,
    )
    run = RunOptions(
        skip_bad_rows=skip_bad_rows,
        checkpoint_seconds=checkpoint_seconds,
        onnx=onnx,
        fuse=fuse,
        cache_fraction=cache_fraction,
        max_batch=max_batch,
        discard_updates=discard_updates,
    )
    log = open_log(data, separator, decimal, encoding, join)
    train_bundle(log, out, model, run, partial(print, flush=True))
