"""The stages of `hotrow verify`: check the files, then compare the scores."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from hotrow.bundle.bundle import Bundle
from hotrow.bundle.calibration import Calibration
from hotrow.bundle.file_names import TEXT
from hotrow.graph_surgery.analysis.batching import with_batching_verdict
from hotrow.graph_surgery.passes.precision import Precision
from hotrow.pipelines.samples import read_sample
from hotrow.serving.engine.record import plan_path, read_engine_record
from hotrow.serving.triton.repository.settings import ServingSettings
from hotrow.serving.verify.checks import (
    CPU_TOLERANCE,
    GPU_TOLERANCE,
    Skipped,
    check_nothing_in_use_was_skipped,
    verify_scores,
)
from hotrow.serving.verify.narrowing import measure_rounding
from hotrow.serving.verify.references import served_model, source_model


@dataclass(frozen=True)
class VerifyOptions:
    """These mirror the command's options."""

    against: str | None = None
    url: str | None = None
    model: str | None = None
    data: Path | None = None
    precision: Precision | None = None
    tolerance: float | None = None
    trust_remote_code: bool = False


def verify_bundle(bundle: Bundle, options: VerifyOptions) -> Iterator[object]:
    """Yield a printable finding for each check as it passes, and raise at the first failure."""
    file_count, settings = bundle.verify_checksums(), ServingSettings.of(bundle)
    precisions = {settings.precision or "fp32", options.precision or "fp32"}
    engine = read_engine_record(bundle).precision if plan_path(bundle).exists() else None
    if engine:
        precisions.add(engine)
        file_count += 1
    yield f"checksums: {file_count} files match"
    if "fp8" in precisions:
        yield Calibration.of(bundle)

    skipped = []
    for finding in _compare_scores(with_batching_verdict(bundle), options, settings, precisions):
        if isinstance(finding, Skipped):
            skipped.append(finding)
        yield finding
    check_nothing_in_use_was_skipped(skipped, precisions, engine)


def _compare_scores(
    bundle: Bundle, options: VerifyOptions, settings: ServingSettings, precisions: set[Precision]
) -> Iterator[object]:
    served = None
    if options.url:
        served = (options.url, options.model or settings.name or bundle.manifest.model)
    if (bundle.folder / TEXT).exists():
        from hotrow.text.quality import verify_text

        yield from verify_text(
            bundle,
            options.against,
            options.trust_remote_code,
            options.data,
            served,
            precisions,
            options.tolerance,
        )
        return

    sample = read_sample(options.data, bundle) if options.data else None
    with contextlib.ExitStack() as stack:
        references = []
        if options.against:
            source = stack.enter_context(source_model(Path(options.against), bundle))
            inputs = sample.inputs if sample else None
            cost, explained = measure_rounding(bundle, source, inputs) or (None, 0)
            if cost:
                yield cost
            references.append((source, CPU_TOLERANCE + explained))
        if served:
            references.append((stack.enter_context(served_model(*served)), GPU_TOLERANCE))
        yield from verify_scores(bundle, sample, references, precisions, options.tolerance)
