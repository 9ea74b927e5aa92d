"""`hotrow convert`."""

from pathlib import Path
from typing import Annotated

import typer

from hotrow.commands.options import CacheFraction, named_paths
from hotrow.common.errors import HotrowError

IndependentRows = Annotated[
    bool | None,
    typer.Option(
        help="Declare whether each row's scores depend only on that row, so that requests may be "
        "split and joined. By default they are only if the graph proves it."
    ),
]
DiscardUpdates = Annotated[
    bool,
    typer.Option("--discard-updates", help="Replace a bundle even if that deletes its updates."),
]


def convert(
    model: Annotated[
        Path,
        typer.Argument(
            metavar="MODEL",
            help="A .pt2 or .keras file, an ONNX file, tf2onnx's zip or a SavedModel.",
        ),
    ],
    out: Annotated[
        Path | None, typer.Option(metavar="BUNDLE", help="The folder to write the bundle to.")
    ] = None,
    min_rows: Annotated[
        int, typer.Option(min=1, help="The fewest rows that a table needs to be moved.")
    ] = 1000,
    table: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=FOLDER", help="Take this table from a key/vector folder."),
    ] = None,
    tables_from: Annotated[
        Path | None,
        typer.Option(
            metavar="BUNDLE",
            help="Share the files of this bundle's tables, and take their updates and settings.",
        ),
    ] = None,
    storage: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[NAME=]TYPE",
            help="Store all tables, or the one named, as fp32, fp16, bf16, int8 or int4. "
            "By default each keeps its own type.",
        ),
    ] = None,
    checkpoint: Annotated[
        Path | None,
        typer.Option(
            help="The weights of a .pt2 file: a .pt or .safetensors file, or a folder from "
            "torch.distributed.checkpoint."
        ),
    ] = None,
    hps_config: Annotated[
        Path | None, typer.Option(help="The JSON file of a graph's HPS_TRT nodes, if it has moved.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only print what would move.")] = False,
    fuse: Annotated[
        bool, typer.Option(help="Pool, merge and fuse lookups, or keep each as a plain node.")
    ] = True,
    cache_fraction: CacheFraction = None,
    max_batch: Annotated[
        int | None,
        typer.Option(min=1, max=2**24, help="The most rows in a batch; 1024 by default."),
    ] = None,
    independent_rows: IndependentRows = None,
    table_copies: Annotated[
        bool,
        typer.Option(
            help="Keep a copy of a table that is also a weight. That is faster than looking all of "
            "it up for each request, but the table cannot be updated."
        ),
    ] = True,
    shared: Annotated[
        str,
        typer.Option(
            metavar="A,B",
            help="The inputs that are the same for all rows of a request, such as the user's. "
            "A request sends each of them once, with a first axis of 1.",
        ),
    ] = "",
    items: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE.parquet",
            help="A catalogue of items. The server looks up the inputs that are its columns.",
        ),
    ] = None,
    item_key: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The input, and the column, that has the item's id."),
    ] = None,
    data: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE.npz", help="A request to check the bundle on, instead of a made-up one."
        ),
    ] = None,
    discard_updates: DiscardUpdates = False,
) -> None:
    """Move a model's embedding tables into a bundle, and check it against the model."""
    from hotrow.pipelines.convert import ConvertOptions, convert_into, convert_model, parse_storages

    options = ConvertOptions(
        min_rows=min_rows,
        fuse=fuse,
        cache_fraction=cache_fraction,
        max_batch=max_batch,
        tables=named_paths("--table", table or []),
        tables_from=tables_from,
        hps_config=hps_config,
        independent_rows=independent_rows,
        table_copies=table_copies,
        shared=[name.strip() for name in shared.split(",") if name.strip()],
        items=items,
        item_key=item_key,
        data=data,
        checkpoint=checkpoint,
        storage=parse_storages(storage or []),
    )
    if dry_run:
        print(convert_into(model, None, out or model, options))
        print("wrote nothing (--dry-run)")
    elif out is None:
        raise HotrowError("give --out BUNDLE, or --dry-run")
    else:
        print(convert_model(model, out, options, discard_updates=discard_updates))
        print(f"wrote {out}")
