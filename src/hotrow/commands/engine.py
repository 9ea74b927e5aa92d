"""`hotrow engine`."""

from pathlib import Path
from typing import Annotated

import typer

from hotrow.commands.options import BundleArgument, Precision


def engine(
    bundle: BundleArgument,
    max_batch: Annotated[
        int | None,
        typer.Option(min=1, help="The most rows; by default the bundle's max_batch_size."),
    ] = None,
    opt_batch: Annotated[
        int | None, typer.Option(min=1, help="The rows to tune for; by default the most.")
    ] = None,
    min_batch: Annotated[int, typer.Option(min=1, help="The fewest rows.")] = 1,
    axis: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=MIN,OPT,MAX",
            help="The sizes of another free axis, by its name or as INPUT:POSITION.",
        ),
    ] = None,
    precision: Precision = "fp32",
    timing_cache: Annotated[
        Path | None, typer.Option(help="A file of kernel timings to reuse and add to.")
    ] = None,
) -> None:
    """Build model.plan with TensorRT, or else TensorRT-RTX."""
    from hotrow.bundle.bundle import PLAN, Bundle
    from hotrow.serving.engine.build import build_engine
    from hotrow.serving.engine.profile import parse_axes

    opened = Bundle.open(bundle)
    record = build_engine(
        opened,
        max_batch,
        opt_batch,
        min_batch=min_batch,
        axes=parse_axes(axis or []),
        precision=precision,
        timing_cache=timing_cache,
    )
    batches = f", for batches of {min_batch:,} to {record.max_batch:,}"
    print(
        f"wrote {bundle / PLAN} with {record.flavour} {record.version}"
        f"{batches if opened.manifest.is_batched else ''}, in {precision}, for {record.target}"
    )
    for name, shapes in record.shapes.items():
        print(f"  {name}: {shapes}")
