"""`hotrow engine`."""

from typing import Annotated

import typer

from hotrow.commands.options import BundleArgument


def engine(
    bundle: BundleArgument,
    max_batch: Annotated[
        int | None,
        typer.Option(min=1, help="The most rows; by default the bundle's max_batch_size."),
    ] = None,
    opt_batch: Annotated[
        int | None, typer.Option(min=1, help="The rows to tune for; by default the most.")
    ] = None,
) -> None:
    """Build model.plan with TensorRT, or else TensorRT-RTX."""
    from hotrow.hps_config.bundle import PLAN, Bundle
    from hotrow.serving.engine.build import build_engine

    opened = Bundle.open(bundle)
    record = build_engine(opened, max_batch, opt_batch)
    batches = f", for batches of 1 to {record.max_batch:,}" if opened.manifest.is_batched else ""
    print(f"wrote {bundle / PLAN} with {record.flavour} {record.version}{batches}")
