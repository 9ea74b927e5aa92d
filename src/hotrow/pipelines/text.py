"""The stages of `hotrow text`: export a model and check it, or open one to embed items with."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from hotrow.bundle.bundle import Bundle, writing_bundle
from hotrow.bundle.signature import Arrays
from hotrow.client import Client
from hotrow.common.errors import require
from hotrow.graph_surgery.convert import model_name_for
from hotrow.pipelines.loading import load
from hotrow.serving.runtimes.base import RuntimeName
from hotrow.text.description import Task
from hotrow.text.quality import Loss, Reference
from hotrow.text.source import SourceText


@dataclass(frozen=True)
class ExportOptions:
    """These mirror the command's options."""

    task: Task | None = None
    int8: Path | None = None
    max_new_tokens: int = 32
    max_batch: int | None = None
    tolerance: float | None = None
    trust_remote_code: bool = False
    discard_updates: bool = False


@dataclass(frozen=True)
class ExportReport:
    loss: Loss
    why_unbatched: str | None


def export_model(model: str, out: Path, options: ExportOptions) -> ExportReport:
    """Replace `out` with the model's bundle, but only once its answers match the model's."""
    for module in ("torch", "transformers", "onnxscript"):
        require(module, "text")
    from hotrow.text.export import export_text

    inputs = [path for path in (Path(model), options.int8) if path and path.exists()]
    with writing_bundle(out, inputs, discard_updates=options.discard_updates) as draft:
        conversion = export_text(
            SourceText.load(model, options.task, options.trust_remote_code),
            draft,
            name=model_name_for(out),
            max_new_tokens=options.max_new_tokens,
            max_batch=options.max_batch,
            calibration=options.int8,
        )
        bundle = Bundle.open(draft)
        loss = Reference.stored_in(bundle, options.tolerance).check_on_cpu(bundle)
    return ExportReport(loss, conversion.why_unbatched)


@contextlib.contextmanager
def open_embedder(
    bundle: Path | None,
    runtime: RuntimeName,
    url: str | None,
    model: str | None,
    trust_remote_code: bool,
) -> Iterator[Callable[[Arrays], Arrays]]:
    """Yield the `predict` of a served model, of a bundle, or else of a Hugging Face `model`."""
    if url:
        with Client(url, model) as client:
            yield client.predict
    elif bundle:
        yield load(bundle, runtime).predict
    else:
        assert model is not None
        source = SourceText.load(model, "embed", trust_remote_code)
        yield functools.partial(source.predict, description=source.describe(max_new_tokens=1))
