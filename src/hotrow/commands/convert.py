"""`hotrow convert`."""

from pathlib import Path
from typing import Annotated

import typer

from hotrow.commands.options import BundleOut, CacheFraction, Fuse, MaxBatch


def convert(
    model: Annotated[Path, typer.Argument(metavar="MODEL.onnx")],
    out: BundleOut,
    min_rows: Annotated[int, typer.Option(min=1, help="The smallest table to move out.")] = 1000,
    fuse: Fuse = True,
    cache_fraction: CacheFraction = 0.2,
    max_batch: MaxBatch = 1024,
) -> None:
    """Move an ONNX model's embedding tables out of its graph, into a bundle."""
    from hotrow.common.progress import progress
    from hotrow.graph_surgery import convert as surgery
    from hotrow.hps_config.bundle import writing_bundle

    with writing_bundle(out, elsewhere=[model]) as draft, progress("convert"):
        conversion = surgery.convert(
            model,
            draft,
            name=surgery.model_name_for(out),
            min_rows=min_rows,
            fuse=fuse,
            cache_fraction=cache_fraction,
            max_batch=max_batch,
        )
    for table in conversion.moved:
        print(f"moved {table.name}: {table.rows:,} rows x {table.width}")
    for name, reason in conversion.left.items():
        print(f"left {name}: {reason}")
    if conversion.fused_interactions:
        print(f"fused {conversion.fused_interactions} dot interaction(s) with their lookups")
    print(f"wrote {out}")
