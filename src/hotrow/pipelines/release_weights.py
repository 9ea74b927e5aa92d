"""Prepares new weights for a release: the graph, and each file that must change with it."""

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path

from hotrow.bundle.bundle import Bundle
from hotrow.bundle.calibration import Calibration
from hotrow.bundle.file_names import CALIBRATION, ENGINE, MANIFEST, TEXT
from hotrow.bundle.integrity import sha256_of
from hotrow.bundle.signature import Arrays
from hotrow.common.errors import HotrowError
from hotrow.common.isolation import report_stage, run_isolated
from hotrow.common.progress import progress
from hotrow.graph_surgery.importers.live import Exported
from hotrow.graph_surgery.importers.source import as_onnx, is_torch_program
from hotrow.graph_surgery.ir.interpreter import LookupFunction
from hotrow.graph_surgery.new_weights import NewWeights, weights_of_bundle, weights_of_model
from hotrow.pipelines.convert import calling_it
from hotrow.serving.engine.build import build_engine_like
from hotrow.serving.engine.record import EngineRecord, plan_path
from hotrow.serving.runtimes.calibrating import DEFAULT_MAX_ERROR, calibrate

# A calibration spends its whole budget of error, so other weights may well exceed that a little.
_FP8_MARGIN = 1.5


def check_takes_weights(bundle: Bundle) -> None:
    if (bundle.folder / TEXT).exists():
        raise HotrowError(
            f"{bundle.folder} is a text model, whose weights cannot be released; export the new "
            "one, and use `hotrow models load`"
        )


def _convert(bundle: Bundle, model: Path, checkpoint: Path | None, hps: Path | None) -> NewWeights:
    report_stage("converting the model")
    if checkpoint and not is_torch_program(model):
        raise HotrowError(f"--checkpoint goes with a PyTorch model, and {model} is none")
    tables = [table.name for table in bundle.manifest.tables]
    with as_onnx(model, checkpoint, tables) as exported, calling_it(model, exported):
        return weights_of_model(bundle, exported, hps)


def weights_from_path(
    bundle: Bundle, model: Path, checkpoint: Path | None = None, hps_config: Path | None = None
) -> NewWeights:
    """`model` is another bundle, or anything that `convert` takes."""
    if not (model / MANIFEST).is_file():
        # As in `convert`, a child process does it, because libraries abort on some models.
        work = functools.partial(_convert, bundle, model, checkpoint, hps_config)
        with progress("convert", only_if_slow=True):
            return run_isolated(work, model)
    if checkpoint or hps_config:
        raise HotrowError(f"{model} is a bundle, which takes no --checkpoint or --hps-config")
    other = Bundle.open(model)
    if sha256_of(other.graph_path) != other.graph_checksum:
        raise HotrowError(f"{other.graph_path}: changed since the bundle was written")
    return weights_of_bundle(bundle, other)


def weights_from_live_model(bundle: Bundle, export: Callable[[Path], Exported]) -> NewWeights:
    with tempfile.TemporaryDirectory(prefix="hotrow-") as scratch:
        with progress("export", only_if_slow=True):
            live = export(Path(scratch))
        with calling_it(live.subject, live.path):
            return weights_from_path(bundle, live.path)


def recalibrate(old: Bundle, new: Bundle, inputs: Arrays, rows: LookupFunction) -> Calibration:
    """The same layers stay in FP8, so that running servers need no other compiled code."""
    earlier = Calibration.of(old)
    layers = [layer.name for layer in earlier.layers if layer.is_fp8]
    calibration = calibrate(new, inputs, fp8_layers=layers, lookup_rows=rows)
    if calibration.error > _FP8_MARGIN * max(earlier.error, DEFAULT_MAX_ERROR):
        raise HotrowError(
            f"in fp8 the new weights have an error of {calibration.error:.1%} of the outputs' "
            f"standard deviation, against {earlier.error:.1%} now. Nothing was changed. Convert "
            "the model with --tables-from, and calibrate that"
        )
    calibration.write(new.weights_folder / CALIBRATION)
    return calibration


def rebuild_engine(old: Bundle, new: Bundle) -> EngineRecord | None:
    """If the bundle has an engine, build one like it beside the new weights."""
    if not (plan := plan_path(old)).exists():
        return None
    try:
        return build_engine_like(new, EngineRecord.read(plan.with_name(ENGINE)))
    except HotrowError as error:
        raise HotrowError(
            f"the bundle has an engine, and the new weights cannot get one: {error}\n"
            "Nothing was changed. With --no-engine, each `hotrow serve` builds its own"
        ) from None
