"""`hotrow doctor`."""

import logging
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hotrow.common.errors import HotrowError

if TYPE_CHECKING:
    from hotrow.serving.doctor.machine import Machine


def _print_self_test(machine: "Machine") -> int:
    """Return the number of parts that failed."""
    from hotrow.serving.doctor.self_test import self_test

    logging.disable(logging.INFO)  # The servers' own notes would bury the report.
    print()
    counts: Counter[str] = Counter()
    for outcome in self_test(machine):
        print(outcome, flush=True)
        counts[outcome.verdict] += 1
    print(f"{counts['passed']} passed, {counts['failed']} failed, {counts['not run']} not run")
    return counts["failed"]


def doctor(
    bundle: Annotated[
        Path | None, typer.Argument(metavar="[BUNDLE]", help="Check this bundle too.")
    ] = None,
    self_test: Annotated[
        bool,
        typer.Option(
            "--self-test",
            help="Also build, run, serve and update sample models on every GPU, and check their "
            "scores.",
        ),
    ] = False,
) -> None:
    """Check that the driver, CUDA, TensorRT, Triton and a bundle are compatible."""
    from hotrow.bundle.bundle import Bundle
    from hotrow.serving.doctor.diagnosis import diagnose
    from hotrow.serving.doctor.machine import Machine

    opened = Bundle.open(bundle) if bundle else None
    machine = Machine.examine()
    diagnoses = list(diagnose(machine, opened))
    print(*diagnoses, sep="\n", flush=True)
    problems = sum(diagnosis.verdict == "problem" for diagnosis in diagnoses)
    if self_test:
        problems += _print_self_test(machine)
    if problems:
        raise HotrowError(f"found {problems} problem(s)")
