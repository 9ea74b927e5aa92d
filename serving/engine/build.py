"""Builds a bundle's engine in a child process, because TensorRT aborts on some graphs."""

import os
import subprocess
import sys
from collections.abc import Collection, Mapping
from pathlib import Path

from hotrow.bundle.bundle import Bundle
from hotrow.bundle.file_names import ENGINE, NEXT_ENGINE, PLAN
from hotrow.bundle.integrity import sha256_of
from hotrow.common.atomic import replacing_file
from hotrow.common.errors import HotrowError
from hotrow.common.progress import progress
from hotrow.graph_surgery.analysis.batching import with_batching_verdict
from hotrow.graph_surgery.ir.protos import read_bundle_graph
from hotrow.graph_surgery.passes.precision import Precision
from hotrow.serving.engine.builder import BuildRequest, BuildResult
from hotrow.serving.engine.library import installed_flavour
from hotrow.serving.engine.origin import note_built_here
from hotrow.serving.engine.profile import Range, Shapes, plan_shapes, plan_values
from hotrow.serving.engine.record import EngineRecord, finish_interrupted_build
from hotrow.serving.system.environment import BUNDLES_VARIABLE, prepended
from hotrow.serving.system.gpus import find_driver


def build_engine(
    bundle: Bundle,
    max_batch: int | None = None,
    opt_batch: int | None = None,
    *,
    min_batch: int = 1,
    axes: Mapping[str, Range] | None = None,
    precision: Precision = "fp32",
    timing_cache: Path | None = None,
) -> EngineRecord:
    """The engine takes `min_batch` to `max_batch` rows and is tuned for `opt_batch`."""
    bundle = with_batching_verdict(bundle)
    if hashed := [spec.name for spec in bundle.manifest.encoded_inputs if spec.sources]:
        raise HotrowError(
            f"input {hashed[0]} is hashed into keys, and TensorRT takes no strings and has no such "
            "hash; use --runtime torch"
        )
    for spec in (*bundle.manifest.inputs, *bundle.manifest.outputs):
        if spec.dtype == "float64":  # TensorRT would silently read the bytes as float32.
            raise HotrowError(
                f"tensor {spec.name}: found float64, which TensorRT lacks; export it as float32"
            )
    max_batch = max_batch or bundle.config.max_batch_size
    opt_batch = opt_batch or max_batch
    batch = Range(min_batch, opt_batch, max_batch).checked("--min-batch, --opt-batch, --max-batch")
    model = read_bundle_graph(bundle)
    values = plan_values(bundle.manifest, model, axes or {})
    free_axes = {name: sizes for name, sizes in (axes or {}).items() if name not in values}
    shapes = plan_shapes(bundle.manifest, model, batch, free_axes)
    if timing_cache and timing_cache.resolve().is_relative_to(bundle.folder.resolve()):
        raise HotrowError(
            f"--timing-cache: found {timing_cache}, expected a path outside the bundle"
        )
    chosen = values.keys() & set(axes or ())
    return _build(bundle, precision, max_batch, shapes, values, chosen, timing_cache)


def build_engine_like(bundle: Bundle, record: EngineRecord) -> EngineRecord:
    """Build an engine for other weights of the graph, with the same precision and ranges."""
    if record.format_version == 1:  # It did not record its ranges.
        return build_engine(bundle, record.max_batch)
    bundle = with_batching_verdict(bundle)
    return _build(bundle, record.precision, record.max_batch, record.shapes, record.values)


def _build(
    bundle: Bundle,
    precision: Precision,
    max_batch: int,
    shapes: dict[str, Shapes],
    values: dict[str, Shapes],
    chosen_values: Collection[str] = (),
    timing_cache: Path | None = None,
) -> EngineRecord:
    """`chosen_values` names the inputs whose range of values the user has set."""
    folder = bundle.draft or bundle.folder
    flavour = installed_flavour()
    driver = find_driver() if flavour == "tensorrt" else None
    if flavour == "tensorrt" and not (driver and driver.gpus):
        raise HotrowError("TensorRT needs a GPU to time its kernels on, and there is none")
    finish_interrupted_build(folder)
    with replacing_file(folder / PLAN) as draft, progress(f"build with {flavour}"):
        request = BuildRequest(
            bundle=str(bundle.folder),
            weights_folder=str(bundle.weights_folder),
            plan=str(draft),
            flavour=flavour,
            precision=precision,
            shapes=shapes,
            values=values,
            timing_cache=str(timing_cache) if timing_cache else None,
        )
        child = subprocess.run(
            [sys.executable, "-m", "hotrow.serving.engine.builder"],
            input=request.model_dump_json(),
            env=os.environ | prepended(BUNDLES_VARIABLE, bundle.folder),
            capture_output=True,
            text=True,
            errors="replace",
        )
        if child.returncode != 0:
            cause = child.stderr.strip() or f"it ended with status {child.returncode}"
            raise HotrowError(f"{flavour} could not build {folder / PLAN}: {cause}")
        result = BuildResult.parse(child.stdout.splitlines()[-1], "the builder's reply")
        if unused := sorted(set(chosen_values) - set(result.size_inputs)):
            raise HotrowError(f"--axis {unused[0]}: this input's value decides no size")
        record = EngineRecord(
            format_version=2,
            bundle_id=bundle.id_with_weights,
            flavour=flavour,
            version=result.version,
            max_batch=max_batch,
            checksum=sha256_of(draft),
            precision=precision,
            shapes=shapes,
            values={name: values[name] for name in result.size_inputs},
            gpu=driver.gpus[0] if driver else None,
        )
        note_built_here(record)
        record.write(folder / NEXT_ENGINE)
    (folder / NEXT_ENGINE).replace(folder / ENGINE)
    return record
