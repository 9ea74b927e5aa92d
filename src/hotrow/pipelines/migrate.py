"""The stages of `hotrow migrate`: choose the models, then convert each and rebuild its engine."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from hotrow.bundle.bundle import Bundle, writing_bundle
from hotrow.bundle.file_names import SERVING
from hotrow.common.errors import HotrowError
from hotrow.graph_surgery.passes.precision import Precision
from hotrow.pipelines.convert import ConvertOptions, ConvertReport, convert_into
from hotrow.serving.engine.build import build_engine
from hotrow.serving.engine.record import EngineRecord
from hotrow.serving.triton.repository.migration import HpsTritonModel


@dataclass(frozen=True)
class Migration:
    folder: Path
    report: ConvertReport
    engine: EngineRecord | None
    uses_stores: bool


def choose_plans(
    repository: Path, models: Sequence[HpsTritonModel], names: Sequence[str]
) -> list[HpsTritonModel]:
    """Return the TensorRT models with these names, or all of them if no name is given."""
    plans = {model.name: model for model in models if model.kind == "tensorrt"}
    for name in names:
        if name not in plans:
            raise HotrowError(f"{repository}: found no TensorRT plan named {name}")
    if not plans:
        raise HotrowError(f"{repository}: found no TensorRT plan to migrate")
    return [model for name, model in plans.items() if not names or name in names]


def migrate_model(
    model: HpsTritonModel,
    graph: Path,
    out: Path,
    *,
    hps_config: Path | None,
    precision: Precision,
    builds_engine: bool,
    independent_rows: bool | None,
    discard_updates: bool,
) -> Migration:
    settings, folder = model.settings(precision), out / model.name
    options = ConvertOptions(
        max_batch=settings.max_batch or None,
        hps_config=hps_config,
        independent_rows=independent_rows,
    )
    kept = [graph, model.folder.parent]
    with writing_bundle(folder, kept, discard_updates=discard_updates) as draft:
        report = convert_into(graph, draft, folder, options)
        model.copy_gpus_to(draft)
        settings.write(draft / SERVING)
        bundle = Bundle.open(draft)
        model.check_interface(bundle)
        engine = build_engine(bundle, precision=precision) if builds_engine else None
    return Migration(folder, report, engine, bool(bundle.stores))
