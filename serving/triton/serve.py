"""From bundles to a Triton that is ready to score them."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from hotrow.common.errors import HotrowError
from hotrow.common.progress import progress, remark
from hotrow.hps_config.bundle import Bundle
from hotrow.plugin import library_path
from hotrow.plugin.table import open_tables, why_no_gpu
from hotrow.serving.engine.record import read_engine_record
from hotrow.serving.environment import (
    BUNDLES_VARIABLE,
    SAVE_HOT_KEYS_VARIABLE,
    TABLE_OWNER_VARIABLE,
    prepended,
)
from hotrow.serving.runtimes.base import Precision, RuntimeName
from hotrow.serving.runtimes.choice import why_torch_has_no_gpu
from hotrow.serving.triton.installation import Installation, find_triton
from hotrow.serving.triton.process import Address, Server, running
from hotrow.serving.triton.repository import Deployment, write_model


@dataclass(frozen=True)
class ServeOptions:
    address: Address = field(default_factory=Address)
    runtime: RuntimeName = "auto"
    precision: Precision = "fp32"
    gpus: list[int] | None = None
    """By default each bundle's deployed_device_list, if there is a GPU."""
    save_hot_keys: bool = False
    verbose: bool = False


def _plan_batch_limit(bundle: Bundle, options: ServeOptions, triton: Installation) -> int:
    """Fails, with the reason, unless Triton's own TensorRT backend can serve the bundle."""
    if why := why_no_gpu():
        raise HotrowError(why)
    if options.precision != "fp32":
        raise HotrowError("the engine is fp32")
    record = read_engine_record(bundle)
    if record.flavour != "tensorrt":
        raise HotrowError(f"Triton cannot load an engine from {record.flavour}")
    if not triton.has_tensorrt_backend:
        raise HotrowError(f"{triton.backends} has no TensorRT backend")
    return record.max_batch


def plan_deployment(bundle: Bundle, options: ServeOptions, triton: Installation) -> Deployment:
    runtime, gpus = options.runtime, options.gpus or bundle.config.deployed_device_list
    name, reasons = bundle.manifest.model, []
    if runtime in ("auto", "tensorrt"):
        try:
            limit = _plan_batch_limit(bundle, options, triton)
        except HotrowError as error:
            reasons.append(f"not tensorrt_plan: {error}")
        else:
            remark(f"{name}: tensorrt_plan on GPUs {gpus}")
            return Deployment(bundle, "tensorrt", True, options.precision, gpus, limit)

    if runtime == "onnxruntime":
        no_gpu = "the onnxruntime runtime runs on the CPU"
    else:
        no_gpu = why_no_gpu() if runtime == "tensorrt" else why_torch_has_no_gpu()
    if no_gpu and (options.gpus or runtime == "tensorrt" or options.precision != "fp32"):
        raise HotrowError(f"the options ask for a GPU, but {no_gpu}")
    if runtime == "auto":
        runtime = "onnxruntime" if no_gpu else "torch"
        reasons += [f"not torch: {no_gpu}"] if no_gpu else []
    why = f" ({'; '.join(reasons)})" if reasons else ""
    remark(f"{name}: {runtime} runtime on {'the CPU' if no_gpu else f'GPUs {gpus}'}{why}")
    return Deployment(
        bundle,
        runtime,
        False,
        options.precision,
        [] if no_gpu else gpus,
        bundle.config.max_batch_size,
    )


def _environment(
    bundles: Sequence[Bundle], options: ServeOptions, triton: Installation
) -> dict[str, str]:
    library = Path(library_path())
    environment = {
        **os.environ,
        # By name, because LD_PRELOAD cannot hold a path with a space in it.
        **prepended("LD_PRELOAD", library.name),
        **prepended("LD_LIBRARY_PATH", library.parent, *triton.library_folders),
        # The Python backend takes its packages from the first python3 on the PATH.
        **prepended("PATH", Path(sys.executable).parent),
        **prepended(BUNDLES_VARIABLE, *(bundle.folder for bundle in bundles)),
        TABLE_OWNER_VARIABLE: str(os.getpid()),
    }
    return environment | ({SAVE_HOT_KEYS_VARIABLE: "1"} if options.save_hot_keys else {})


@contextlib.contextmanager
def serving(bundles: Sequence[Bundle], options: ServeOptions) -> Iterator[Server]:
    """Run Triton for the length of the block, which starts once /v2/health/ready says so."""
    names = [bundle.manifest.model for bundle in bundles]
    if len(set(names)) < len(names):
        raise HotrowError(f"found model names {names}, expected each bundle to have its own")
    triton = find_triton()
    options.address.check_free()
    deployments = [plan_deployment(bundle, options, triton) for bundle in bundles]
    with contextlib.ExitStack() as stack:
        # This process holds the one host copy of each table, and Triton's processes attach to it.
        tables = [open_tables(bundle) for bundle in bundles]
        stack.callback(tables.clear)
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="hotrow-")))
        for deployment in deployments:
            write_model(scratch / "models", deployment)
        command = [
            str(triton.program),
            f"--model-repository={scratch / 'models'}",
            f"--backend-directory={triton.prepare_backends(scratch)}",
            "--disable-auto-complete-config",
        ]
        log = None if options.verbose else scratch / "triton.log"
        environment = _environment(bundles, options, triton)
        server = stack.enter_context(running(command, environment, options.address, log))
        with progress("start Triton"):
            server.wait_until_ready()
        yield server
