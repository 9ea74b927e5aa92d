"""`hotrow verify`."""

import contextlib
from pathlib import Path
from typing import Annotated, Literal

import typer

from hotrow.bundle.trust import granted
from hotrow.commands.options import BundleArgument, TrustEngine, TrustRemoteCode, TrustStores
from hotrow.common.errors import HotrowError


def verify(
    bundle: BundleArgument,
    against: Annotated[
        str | None, typer.Option(metavar="MODEL", help="The model before conversion or export.")
    ] = None,
    url: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="A running Triton to compare with.")
    ] = None,
    model: Annotated[
        str | None, typer.Option(help="With --url: the model's name there, if not the bundle's.")
    ] = None,
    data: Annotated[
        Path | None,
        typer.Option(help="A click log or .npz to score; by default keys drawn from the tables."),
    ] = None,
    precision: Annotated[
        Literal["fp32", "fp16", "bf16"] | None,
        typer.Option(help="A precision that must pass, beside those that the bundle uses."),
    ] = None,
    tolerance: Annotated[
        float | None,
        typer.Option(min=1e-12, help="By default 1e-5; 1e-4 on a GPU; 0.01 in fp16; 0.08 in bf16."),
    ] = None,
    trust_remote_code: TrustRemoteCode = False,
    trust_engine: TrustEngine = False,
    trust_stores: TrustStores = False,
) -> None:
    """Check a bundle's checksums, and that every runtime gives the same scores."""
    from hotrow.bundle.bundle import PLAN, TEXT, Bundle
    from hotrow.bundle.signature import join_batches
    from hotrow.features.encoding.encoder import encoding_of
    from hotrow.serving.engine.record import read_engine_record
    from hotrow.serving.scoring import read_inputs
    from hotrow.serving.settings import ServingSettings
    from hotrow.serving.verify.checks import CPU_TOLERANCE, GPU_TOLERANCE, verify_scores
    from hotrow.serving.verify.references import served_model, source_model

    if model and not url:
        raise HotrowError("found --model, expected it only with --url")
    opened = Bundle.open(bundle, granted(engine=trust_engine, stores=trust_stores))
    files, settings = opened.verify_checksums(), ServingSettings.of(opened)
    in_use = {settings.precision or "fp32", precision or "fp32"}
    if (bundle / PLAN).exists():
        in_use.add(read_engine_record(opened).precision)
        files += 1
    print(f"checksums: {files} files match")
    served = (url, model or settings.name or opened.manifest.model) if url else None
    if (bundle / TEXT).exists():
        from hotrow.text.quality import verify_text

        for loss in verify_text(
            opened, against, trust_remote_code, data, served, in_use, tolerance
        ):
            print(loss)
        return
    inputs = None
    if data is not None:
        if not (batches := [batch for batch, _ in read_inputs(data, encoding_of(opened))]):
            raise HotrowError(f"{data}: found no rows, expected some to score")
        inputs = join_batches(batches)
    with contextlib.ExitStack() as stack:
        references = []
        if against:
            references.append(
                (stack.enter_context(source_model(Path(against), opened)), CPU_TOLERANCE)
            )
        if served:
            references.append((stack.enter_context(served_model(*served)), GPU_TOLERANCE))
        for finding in verify_scores(opened, inputs, references, in_use, tolerance):
            print(finding)
