"""`hotrow verify`."""

from pathlib import Path
from typing import Annotated

import typer

from hotrow.commands.options import BundleArgument
from hotrow.common.errors import HotrowError


def verify(
    bundle: BundleArgument,
    against: Annotated[
        Path | None, typer.Option(metavar="MODEL.onnx", help="The model before conversion.")
    ] = None,
    data: Annotated[
        Path | None,
        typer.Option(help="A click log or .npz to score; by default keys drawn from the tables."),
    ] = None,
    tolerance: Annotated[
        float | None, typer.Option(min=1e-12, help="By default 1e-5 on the CPU and 1e-4 on a GPU.")
    ] = None,
) -> None:
    """Check a bundle's checksums, and that every runtime gives the same scores."""
    from hotrow.features.encoding import encoding_of
    from hotrow.hps_config.bundle import PLAN, Bundle
    from hotrow.hps_config.signature import join_batches
    from hotrow.serving.engine.record import read_engine_record
    from hotrow.serving.scoring import read_inputs
    from hotrow.serving.verify import check_parity, draw_inputs, run_source_model

    opened = Bundle.open(bundle)
    files = opened.verify_checksums()
    if (bundle / PLAN).exists():
        read_engine_record(opened)
        files += 1
    print(f"checksums: {files} files match")
    if data is None:
        inputs = draw_inputs(opened)
    elif batches := [batch for batch, _ in read_inputs(data, encoding_of(opened))]:
        inputs = join_batches(batches)
    else:
        raise HotrowError(f"{data}: found no rows, expected some to score")
    references = {str(against): run_source_model(against, opened, inputs)} if against else {}
    for finding in check_parity(opened, inputs, references, tolerance):
        print(finding)
