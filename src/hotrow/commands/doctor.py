"""`hotrow doctor`."""

from pathlib import Path
from typing import Annotated

import typer

from hotrow.common.errors import HotrowError


def doctor(
    bundle: Annotated[
        Path | None, typer.Argument(metavar="[BUNDLE]", help="Check this bundle too.")
    ] = None,
) -> None:
    """Check that the driver, CUDA, TensorRT, Triton and a bundle are compatible."""
    from hotrow.bundle.bundle import Bundle
    from hotrow.serving.doctor.diagnosis import diagnose
    from hotrow.serving.doctor.machine import Machine

    opened = Bundle.open(bundle) if bundle else None
    diagnoses = list(diagnose(Machine.examine(), opened))
    print(*diagnoses, sep="\n")
    if problems := sum(diagnosis.verdict == "problem" for diagnosis in diagnoses):
        raise HotrowError(f"found {problems} problem(s)")
