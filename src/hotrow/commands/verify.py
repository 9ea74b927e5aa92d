"""`hotrow verify`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from hotrow.bundle.trust import granted
from hotrow.commands.options import BundleArgument, TrustEngine, TrustRemoteCode, TrustStores
from hotrow.common.errors import HotrowError


def verify(
    bundle: BundleArgument,
    against: Annotated[
        str | None, typer.Option(metavar="MODEL", help="The source model, to compare with.")
    ] = None,
    url: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="A running Triton to compare with.")
    ] = None,
    model: Annotated[
        str | None, typer.Option(help="The model's name at --url, if it is not the bundle's.")
    ] = None,
    data: Annotated[
        Path | None,
        typer.Option(
            help="A click log or .npz file to score, instead of made-up inputs. With labels, it "
            "gives each narrow precision's AUC."
        ),
    ] = None,
    precision: Annotated[
        Literal["fp32", "fp16", "bf16", "fp8"] | None,
        typer.Option(help="A precision that must pass, in addition to those that the bundle uses."),
    ] = None,
    tolerance: Annotated[
        float | None,
        typer.Option(
            min=1e-12,
            help="The largest difference allowed. By default it is 1e-5 on the CPU, 1e-4 on a GPU, "
            "0.01 in fp16 and 0.08 in bf16. In fp8, it follows from the rounding.",
        ),
    ] = None,
    trust_remote_code: TrustRemoteCode = False,
    trust_engine: TrustEngine = False,
    trust_stores: TrustStores = False,
) -> None:
    """Check a bundle's checksums, and that every runtime gives the same scores."""
    from hotrow.bundle.bundle import Bundle
    from hotrow.pipelines.verify import VerifyOptions, verify_bundle

    if model and not url:
        raise HotrowError("--model names a model on a server, so it needs --url")
    opened = Bundle.open(bundle, granted(engine=trust_engine, stores=trust_stores))
    options = VerifyOptions(against, url, model, data, precision, tolerance, trust_remote_code)
    for finding in verify_bundle(opened, options):
        print(finding)
