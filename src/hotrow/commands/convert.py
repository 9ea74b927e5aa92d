"""`hotrow convert`."""

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hotrow.commands.options import named_paths
from hotrow.common.errors import HotrowError

if TYPE_CHECKING:
    from hotrow.graph_surgery.convert import Conversion


def describe(conversion: "Conversion") -> None:
    for table in conversion.moved:
        remarks = "".join(f"; {remark}" for remark in conversion.remarks[table.name])
        print(f"moved {table.name}: {table.rows:,} rows x {table.width}{remarks}")
    for name, reason in conversion.left.items():
        print(f"left {name}: {reason}")
    if conversion.pooled:
        print(f"pooled {conversion.pooled} lookup(s) with their sum or mean")
    if conversion.fused_interactions:
        print(f"fused {conversion.fused_interactions} dot interaction(s) with their lookups")
    if conversion.merged:
        print(f"merged {conversion.merged} lookups, so that those that can share a launch do")
    if not conversion.is_batched:
        print("requests run as they come: the first axes are not one batch of independent rows")


def convert(
    model: Annotated[
        Path,
        typer.Argument(
            metavar="MODEL", help="An ONNX file, tf2onnx's zip, a SavedModel or a .keras file."
        ),
    ],
    out: Annotated[
        Path | None, typer.Option(metavar="BUNDLE", help="The bundle's folder, to write.")
    ] = None,
    min_rows: Annotated[int, typer.Option(min=1, help="The smallest table to move out.")] = 1000,
    table: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=FOLDER", help="Take this table from a key/vector folder."),
    ] = None,
    hps_config: Annotated[
        Path | None, typer.Option(help="For a graph with HPS_TRT nodes: the JSON, if it has moved.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only print what would move.")] = False,
    fuse: Annotated[
        bool, typer.Option(help="Pool, merge and fuse lookups. Without, each is HPS's plain node.")
    ] = True,
    cache_fraction: Annotated[
        float | None,
        typer.Option(
            min=0, max=1, help="The share of each table that a GPU caches; 0.2 by default."
        ),
    ] = None,
    max_batch: Annotated[
        int | None,
        typer.Option(min=1, max=2**24, help="The most rows in a batch; 1024 by default."),
    ] = None,
) -> None:
    """Move a model's embedding tables out of its graph, into a bundle."""
    from hotrow.bundle.bundle import writing_bundle
    from hotrow.common.atomic import check_outside
    from hotrow.common.progress import progress
    from hotrow.graph_surgery import convert as surgery

    if out is None and not dry_run:
        raise HotrowError("expected --out BUNDLE, or --dry-run")
    tables = named_paths("--table", table or [])
    inputs = [model, *tables.values(), *([hps_config] if hps_config else [])]
    if out is not None:
        check_outside(out, model)
    target = contextlib.nullcontext() if out is None or dry_run else writing_bundle(out, inputs)
    with target as draft, progress("convert"):
        conversion = surgery.convert(
            model,
            draft,
            name=surgery.model_name_for(out or model),
            min_rows=min_rows,
            fuse=fuse,
            cache_fraction=cache_fraction,
            max_batch=max_batch,
            tables=tables,
            hps_config=hps_config,
        )
    describe(conversion)
    print("wrote nothing (--dry-run)" if dry_run else f"wrote {out}")
