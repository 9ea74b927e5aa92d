"""`hotrow engine`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from hotrow.commands.options import BundleArgument, Precision
from hotrow.common.errors import HotrowError


def engine(
    bundle: BundleArgument,
    runtime: Annotated[
        Literal["tensorrt", "torch"],
        typer.Option(help="With torch, compile the graph with AOTInductor, into the user's cache."),
    ] = "tensorrt",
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
            help="The sizes of another free axis, by its name or as INPUT:POSITION, or the "
            "values of an input such as a top-k's k.",
        ),
    ] = None,
    precision: Precision = "fp32",
    timing_cache: Annotated[
        Path | None, typer.Option(help="A file of kernel timings to reuse and add to.")
    ] = None,
) -> None:
    """Build a bundle's engine with TensorRT or TensorRT-RTX, or compile it for PyTorch."""
    from hotrow.bundle.bundle import Bundle
    from hotrow.bundle.file_names import PLAN
    from hotrow.graph_surgery.analysis.batching import with_batching_verdict
    from hotrow.pipelines.engine import build_bundle_engine, compile_for_torch
    from hotrow.serving.engine.profile import parse_axes

    opened = with_batching_verdict(Bundle.open(bundle))
    if runtime == "torch":
        if max_batch or opt_batch or min_batch != 1 or axis or timing_cache:
            raise HotrowError("the torch runtime takes any size, so only --precision goes with it")
        folder, place = compile_for_torch(opened, precision)
        print(f"compiled {bundle} in {precision}, for {place}, into {folder}")
        return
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
    for name, values in record.values.items():
        print(f"  the value of {name}: {values}")
