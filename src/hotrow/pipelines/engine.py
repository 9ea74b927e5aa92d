"""The stages of `hotrow engine`."""

from collections.abc import Mapping
from pathlib import Path

from hotrow.bundle.bundle import Bundle
from hotrow.bundle.calibration import Calibration
from hotrow.bundle.file_names import CALIBRATION
from hotrow.common.errors import HotrowError, require
from hotrow.graph_surgery.passes.fp8 import check_gpu_has_fp8
from hotrow.graph_surgery.passes.precision import Precision
from hotrow.serving.engine.build import build_engine
from hotrow.serving.engine.library import installed_flavour
from hotrow.serving.engine.profile import Range
from hotrow.serving.engine.record import EngineRecord
from hotrow.serving.runtimes.calibrating import DEFAULT_MAX_ERROR, MOST_ROWS, calibrate
from hotrow.serving.runtimes.choice import why_torch_has_no_gpu
from hotrow.serving.system.gpus import find_driver
from hotrow.text.description import Description


def calibrate_bundle(bundle: Bundle, data: Path | None, max_error: float | None) -> Calibration:
    """Calibrate FP8 on `data` and store the result. Without data, return the stored one."""
    from hotrow.pipelines.samples import read_sample  # This loads the readers of logs.

    if Description.of(bundle.folder):
        raise HotrowError(f"{bundle.folder}: found a text model, which has no fp8; use fp16")
    if data is None:
        return Calibration.of(bundle)
    if max_error is not None and not max_error > 0:
        raise HotrowError(f"--max-error: found {max_error}, expected a number above 0")
    bundle.check_stores_allowed()
    inputs = read_sample(data, bundle, MOST_ROWS).inputs
    calibration = calibrate(bundle, inputs, max_error or DEFAULT_MAX_ERROR)
    calibration.write(bundle.weights_folder / CALIBRATION)
    return calibration


def build_bundle_engine(
    bundle: Bundle,
    max_batch: int | None = None,
    opt_batch: int | None = None,
    *,
    min_batch: int = 1,
    axes: Mapping[str, Range] | None = None,
    precision: Precision = "fp32",
    timing_cache: Path | None = None,
) -> EngineRecord:
    """Build the engine of any bundle. A text bundle supplies the ranges of its token axes."""
    # TensorRT-RTX builds for any GPU, and TensorRT for the first one here.
    if precision == "fp8" and installed_flavour() == "tensorrt" and (driver := find_driver()):
        for gpu in driver.gpus[:1]:
            check_gpu_has_fp8(gpu.name, [*map(int, gpu.compute_capability.split("."))])
    text = Description.of(bundle.folder)
    text_axes = {name: Range(*sizes) for name, sizes in text.axes.items()} if text else {}
    return build_engine(
        bundle,
        max_batch,
        opt_batch,
        min_batch=min_batch,
        axes=text_axes | dict(axes or {}),
        precision=precision,
        timing_cache=timing_cache,
    )


def compile_for_torch(bundle: Bundle, precision: Precision) -> tuple[Path, str]:
    """Compile for the device that the torch runtime would use. Returns the folder and device."""
    require("torch", "torch")
    from hotrow.serving.runtimes.compiling.code import NotCompiledError, compiled_code
    from hotrow.serving.runtimes.compiling.program import lower_bundle

    gpu = None if why_torch_has_no_gpu() else bundle.config.deployed_device_list[0]
    try:
        code = compiled_code(lower_bundle(bundle, precision, gpu), gpu)
    except NotCompiledError as error:
        raise HotrowError(f"{bundle.folder}: cannot compile it: {error}") from None
    return code.library.parent, "the CPU" if gpu is None else f"GPU {gpu}"
