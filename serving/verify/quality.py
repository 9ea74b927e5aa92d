"""Measures what a narrow precision costs: FP8's error, and the change in AUC."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotrow.bundle.bundle import Bundle
from hotrow.bundle.calibration import Calibration
from hotrow.bundle.shared_rows import requests_of
from hotrow.bundle.signature import Arrays
from hotrow.common.errors import HotrowError
from hotrow.common.metrics import auc
from hotrow.serving.runtimes.base import Runtime
from hotrow.serving.runtimes.calibrating import DEFAULT_MAX_ERROR, Emulation, relative_error
from hotrow.serving.verify.comparison import differences_of

# A runtime's FP16 arithmetic makes some values round the other way than in the emulation, so their
# errors are alike only in size.
_ROUNDING_MARGIN = 3
_DRIFT_MARGIN = 2


@dataclass(frozen=True)
class Sample:
    inputs: Arrays
    labels: NDArray[Any] | None = None


def fp8_difference(bundle: Bundle, baseline: Runtime, batches: Sequence[Arrays]) -> float:
    """The largest difference from the baseline that FP8's rounding explains in these batches."""
    requests = [bundle.manifest.conform(batch) for batch in batches]
    emulated = Emulation(bundle).scores(Calibration.of(bundle).ranges, requests)
    differences = [
        differences_of(found[name], wanted).ravel()
        for found, request in zip(emulated, requests, strict=True)
        for name, wanted in baseline.predict(request).items()
        if wanted.dtype.kind == "f" and found[name].shape == wanted.shape
    ]
    joined = np.concatenate([np.zeros(1), *differences])
    return _ROUNDING_MARGIN * float(joined[np.isfinite(joined)].max())


@dataclass(frozen=True)
class Cost:
    stage: str
    error: float
    aucs: dict[str, tuple[float, float]]
    """The AUC in FP32 and in this precision, of each output that has one score for each label."""

    def __str__(self) -> str:
        lines = [f"{self.stage}: the error is {self.error:.2%} of the outputs' standard deviation"]
        lines += [
            f"{self.stage}: the AUC of {name} is {narrow:.5f}, against {wide:.5f} in fp32 "
            f"({narrow - wide:+.5f})"
            for name, (wide, narrow) in self.aucs.items()
        ]
        return "\n".join(lines)


class UserRows:
    """All of the user's rows, with their scores in FP32."""

    def __init__(self, bundle: Bundle, baseline: Runtime, sample: Sample) -> None:
        self._bundle, self._labels = bundle, sample.labels
        self._requests = requests_of(bundle.manifest, sample.inputs)
        self._expected = baseline.predict_many(self._requests)

    def _aucs(self, results: Sequence[Arrays]) -> dict[str, float]:
        if self._labels is None:
            return {}
        floats = [name for name, array in results[0].items() if array.dtype.kind == "f"]
        scores = {name: np.concatenate([each[name].ravel() for each in results]) for name in floats}
        matching = {name: s for name, s in scores.items() if s.size == self._labels.size}
        areas = {name: auc(self._labels, each) for name, each in matching.items()}
        return {name: area for name, area in areas.items() if area is not None}

    def why_no_auc(self) -> str:
        """Explain why labels that were given are not used, or return ""."""
        if self._labels is None or self._aucs(self._expected):
            return ""
        return (
            f"it needs both classes, and an output with one score for each of the "
            f"{self._labels.size:,} labels"
        )

    def cost_of(self, runtime: Runtime) -> Cost:
        """Fails if FP8 loses much more on these rows than on those of its calibration."""
        found = runtime.predict_many(self._requests)
        error = relative_error(found, self._expected)
        if runtime.precision == "fp8":
            calibrated = Calibration.of(self._bundle).error
            if error > _DRIFT_MARGIN * max(calibrated, DEFAULT_MAX_ERROR):
                raise HotrowError(
                    f"{runtime.describe()}: found an error of {error:.1%} of the outputs' standard "
                    f"deviation, and {calibrated:.1%} in the calibration; calibrate on these rows"
                )
        wide, narrow = self._aucs(self._expected), self._aucs(found)
        return Cost(
            runtime.describe(), error, {name: (wide[name], narrow[name]) for name in narrow}
        )
