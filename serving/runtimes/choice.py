"""Opens a bundle in the runtime that was asked for, or in the best one that works here."""

import importlib.util
import logging

from hotrow.bundle.bundle import Bundle
from hotrow.common.errors import HotrowError, require
from hotrow.graph_surgery.analysis.batching import with_batching_verdict
from hotrow.plugin.lookup.table import why_no_gpu
from hotrow.serving.runtimes.base import Precision, Runtime
from hotrow.serving.runtimes.encoding import EncodingRuntime, without_encoder

logger = logging.getLogger(__name__)


def why_torch_has_no_gpu() -> str:
    """Return why the torch runtime cannot use a GPU, or "" if it can."""
    if why := why_no_gpu():
        return why
    if importlib.util.find_spec("torch") is None:
        return "PyTorch is not installed"
    return "" if require("torch", "torch").cuda.is_available() else "this PyTorch has no CUDA"


def open_runtime(
    bundle: Bundle,
    name: str,
    device: int | None,
    precision: Precision | None,
    *,
    compiles: bool = True,
) -> Runtime:
    """Open exactly this runtime. Each is imported only when it is needed.

    Without `compiles`, the torch runtime starts at once and runs slowly, which suits a quick check.
    """
    bundle = with_batching_verdict(bundle)
    if bundle.manifest.encoded_inputs:
        inner = open_runtime(without_encoder(bundle), name, device, precision, compiles=compiles)
        return EncodingRuntime(bundle, inner)
    gpu = bundle.config.deployed_device_list[0] if device is None else device
    if name == "torch":
        require("torch", "torch")
        from hotrow.serving.runtimes.torch import open_torch_runtime

        why = why_torch_has_no_gpu()
        if why and device is not None:
            raise HotrowError(f"cannot use GPU {device}: {why}")
        return open_torch_runtime(
            bundle, None if why else gpu, precision or "fp32", compiles=compiles
        )
    if name == "tensorrt":
        from hotrow.serving.runtimes.tensorrt import TensorRtRuntime

        return TensorRtRuntime(bundle, gpu, precision)
    if precision not in (None, "fp32"):
        raise HotrowError(f"precision: found {precision}, expected fp32 with the {name} runtime")
    if device is not None:
        raise HotrowError(f"cannot use GPU {device}: the onnxruntime runtime runs on the CPU")
    from hotrow.serving.runtimes.onnxruntime import OnnxRuntime

    return OnnxRuntime(bundle)


def choose_runtime(
    opened: Bundle, runtime: str, device: int | None, precision: Precision | None
) -> Runtime:
    """Open the named runtime, or resolve "auto". For a text bundle the result takes tokens."""
    if runtime != "auto":
        return open_runtime(opened, runtime, device, precision)
    refusals: list[str] = []
    for name in ("tensorrt", "torch", "onnxruntime"):
        try:
            if name == "torch" and (why := why_torch_has_no_gpu()):
                raise HotrowError(why)
            chosen = open_runtime(opened, name, device, precision)
        except HotrowError as error:
            refusals.append(f"{name}: {error}")
            continue
        reasons = "; ".join(f"not {refusal}" for refusal in refusals)
        logger.info("runtime: %s (%s)", name, reasons or "the first choice")
        return chosen
    raise HotrowError("no runtime can load this bundle:\n  " + "\n  ".join(refusals))
