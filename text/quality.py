"""Compares a text bundle's answers with its source model's, in each runtime and precision."""

import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from hotrow.bundle.bundle import Bundle
from hotrow.bundle.file_names import TEXT
from hotrow.bundle.signature import Arrays
from hotrow.common.errors import HotrowError
from hotrow.serving.runtimes.base import Precision, Runtime
from hotrow.serving.runtimes.choice import choose_runtime
from hotrow.serving.verify.checks import Skipped, try_runtime
from hotrow.serving.verify.comparison import Scorer
from hotrow.serving.verify.references import served_model
from hotrow.text.description import Description, Task
from hotrow.text.files import read_texts
from hotrow.text.model import TextModel
from hotrow.text.samples import Samples
from hotrow.text.source import SourceText

_METRICS = {
    "embed": "1 - cosine",
    "classify": "probability moved",
    "answer": "1 - overlap of the spans",
    "generate": "share of the text after the first difference",
}
_MAX_TEXTS = 2000
_EXACT_LOSS = 1e-4
# Rounding can flip a near tie, which changes a whole span or the rest of a completion.
_ROUNDED_LOSSES = {"embed": 0.001, "classify": 0.01, "answer": 0.1, "generate": 0.25}
_INT8_LOSSES = _ROUNDED_LOSSES | {"embed": 0.03, "classify": 0.03}


@dataclass(frozen=True)
class Loss:
    stage: str
    reference: str
    task: Task
    mean: float
    worst: float
    texts: int

    def __str__(self) -> str:
        return (
            f"{self.stage}: loses {self.mean:.2g} against {self.reference} over {self.texts:,} "
            f"texts, and {self.worst:.2g} on the worst ({_METRICS[self.task]})"
        )


def _losses(task: Task, found: Arrays, expected: Arrays) -> list[float]:
    """Return each text's loss: 0 if the answers are the same, and about 1 if they share nothing."""
    if task == "embed":
        a, b = (x["embedding"].astype(np.float64) for x in (found, expected))
        lengths = np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1)
        return list(np.maximum(1 - (a * b).sum(axis=1) / lengths, 0))
    if task == "classify":
        return list(np.abs(found["probabilities"] - expected["probabilities"]).max(axis=1))
    if task == "answer":
        starts, ends = (np.hstack([found[side], expected[side]]) for side in ("start", "end"))
        shared = ends.min(axis=1) - starts.max(axis=1)
        spanned = ends.max(axis=1) - starts.min(axis=1)
        return list((spanned - shared.clip(0)) / spanned.clip(1))
    return list(map(_share_after_divergence, found["completion"].flat, expected["completion"].flat))


def _share_after_divergence(a: str, b: str) -> float:
    same = len(os.path.commonprefix([a, b]))  # noqa: RUF071 (these are not paths)
    longest = max(len(a), len(b))
    return (longest - same) / max(longest, 1)


@dataclass(frozen=True)
class Reference:
    """Some texts, with the source model's answers to them."""

    name: str
    description: Description
    inputs: Arrays
    outputs: Arrays
    max_loss: float | None = None

    @classmethod
    def stored_in(cls, bundle: Bundle, max_loss: float | None = None) -> Self:
        description = Description.read(bundle.folder / TEXT)
        samples = Samples.arrays_in(bundle.folder, description)
        return cls(description.source, description, *samples, max_loss)

    def check(self, scorer: Scorer, is_rounded: bool) -> Loss:
        task = self.description.task
        losses = _losses(task, scorer.predict(self.inputs), self.outputs)
        loss = Loss(
            scorer.name, self.name, task, float(np.mean(losses)), float(np.max(losses)), len(losses)
        )
        if self.max_loss is not None:
            limit = self.max_loss
        elif self.description.is_int8:
            limit = _INT8_LOSSES[task]
        else:
            limit = _ROUNDED_LOSSES[task] if is_rounded else _EXACT_LOSS
        if not loss.mean <= limit:  # A loss of NaN fails too.
            text = next(iter(self.inputs.values()))[np.argmax(losses), 0]
            raise HotrowError(f"{loss}; expected at most {limit:g}. The worst text is {text!r:.80}")
        return loss

    def check_on_cpu(self, bundle: Bundle) -> Loss:
        return self._check_runtime(bundle, choose_runtime(bundle, "onnxruntime", None, None))

    def check_runtimes(
        self, bundle: Bundle, in_use: Collection[Precision]
    ) -> Iterator[Loss | Skipped]:
        choices: list[tuple[str, Precision | None]] = [("onnxruntime", None)]
        choices += [("torch", precision) for precision in sorted({"fp32", *in_use}, reverse=True)]
        for name, precision in [*choices, ("tensorrt", None)]:
            opened = try_runtime(bundle, name, precision)
            if isinstance(opened, Skipped):
                yield opened
            else:
                yield self._check_runtime(bundle, opened)

    def _check_runtime(self, bundle: Bundle, runtime: Runtime) -> Loss:
        scorer = Scorer(runtime.describe(), TextModel(bundle, self.description, runtime).predict)
        return self.check(scorer, is_rounded=runtime.precision != "fp32")


def verify_text(
    bundle: Bundle,
    against: str | None,
    is_trusted: bool,
    data: Path | None,
    served: tuple[str, str] | None,
    in_use: Collection[Precision],
    max_loss: float | None,
) -> Iterator[Loss | Skipped]:
    """Compare each runtime, and the `served` model, with the stored samples or with `against`."""
    reference = Reference.stored_in(bundle, max_loss)
    description = reference.description
    if data and not against:
        raise HotrowError(f"--data needs --against, such as --against {description.source}")
    if against:
        inputs = read_texts(data, description.input_names, _MAX_TEXTS) if data else reference.inputs
        outputs = SourceText.load(against, description.task, is_trusted).predict(
            inputs, description
        )
        reference = Reference(against, description, inputs, outputs, max_loss)
    yield from reference.check_runtimes(bundle, in_use)
    if served:
        with served_model(*served) as scorer:
            yield reference.check(scorer, is_rounded=True)  # The server may run in FP16.
