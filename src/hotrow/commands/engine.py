"""`hotrow engine`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from hotrow.bundle.trust import granted
from hotrow.commands.options import BundleArgument, TrustStores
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
    precision: Annotated[
        Literal["fp32", "fp16", "bf16", "fp8"],
        typer.Option(help="Of the matrix products and looked-up rows. The first fp8 needs --data."),
    ] = "fp32",
    data: Annotated[
        Path | None, typer.Option(help="A click log or .npz file on which to calibrate fp8.")
    ] = None,
    max_error: Annotated[
        float | None,
        typer.Option(
            help="How much error fp8 may add, as a fraction of the outputs' standard deviation; "
            "by default 0.05. Layers that would exceed it stay in fp16."
        ),
    ] = None,
    timing_cache: Annotated[
        Path | None, typer.Option(help="A file of kernel timings to reuse and add to.")
    ] = None,
    trust_stores: TrustStores = False,
) -> None:
    """Build a bundle's engine with TensorRT or TensorRT-RTX, or compile it for PyTorch."""
    from hotrow.bundle.bundle import Bundle
    from hotrow.bundle.file_names import PLAN
    from hotrow.graph_surgery.analysis.batching import with_batching_verdict
    from hotrow.pipelines.engine import build_bundle_engine, calibrate_bundle, compile_for_torch
    from hotrow.serving.engine.profile import parse_axes

    if runtime == "torch" and (max_batch or opt_batch or min_batch != 1 or axis or timing_cache):
        raise HotrowError("the torch runtime takes any size, so only --precision goes with it")
    if data and precision != "fp8":
        raise HotrowError("--data calibrates fp8, so it needs --precision fp8")
    if max_error is not None and not data:
        raise HotrowError("--max-error applies to a calibration, so it needs --data")
    opened = with_batching_verdict(Bundle.open(bundle, granted(stores=trust_stores)))
    if precision == "fp8":
        print(calibrate_bundle(opened, data, max_error))
    if runtime == "torch":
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
