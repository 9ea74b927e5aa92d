"""`hotrow engine`."""

from pathlib import Path
from typing import Annotated

import typer

from hotrow.commands.options import BundleArgument, Precision


def engine(
    bundle: BundleArgument,
    max_batch: Annotated[
        int | None,
        typer.Option(min=1, help="The largest batch; by default the bundle's max_batch_size."),
    ] = None,
    opt_batch: Annotated[
        int | None, typer.Option(min=1, help="The batch size to tune for; by default the largest.")
    ] = None,
    min_batch: Annotated[int, typer.Option(min=1, help="The smallest batch.")] = 1,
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
    """Build a bundle's engine with TensorRT or, if that is not installed, TensorRT-RTX."""
    from hotrow.bundle.bundle import Bundle
    from hotrow.bundle.file_names import PLAN
    from hotrow.graph_surgery.analysis.batching import with_batching_verdict
    from hotrow.pipelines.engine import build_bundle_engine
    from hotrow.serving.engine.profile import parse_axes

    opened = with_batching_verdict(Bundle.open(bundle))
    record = build_bundle_engine(
        opened,
        max_batch,
        opt_batch,
        min_batch=min_batch,
        axes=parse_axes(axis or []),
        precision=precision,
        timing_cache=timing_cache,
    )
    batches = ""
    if opened.manifest.is_batched:
        batches = f", for batches of {min_batch:,} to {record.max_batch:,}"
    print(
        f"wrote {bundle / PLAN} with {record.flavour} {record.version}"
        f"{batches}, in {precision}, for {record.target}"
    )
    for name, shapes in record.shapes.items():
        print(f"  {name}: {shapes}")
