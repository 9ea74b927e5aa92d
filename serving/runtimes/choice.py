"""`hotrow.load`: a bundle in the runtime that was asked for, or the best that works here."""

import importlib.util
import logging
import os
from typing import get_args

from hotrow.bundle.bundle import Bundle
from hotrow.bundle.trust import granted
from hotrow.common.errors import HotrowError, require
from hotrow.plugin.lookup.table import why_no_gpu
from hotrow.serving.runtimes.base import Precision, Runtime, RuntimeName
from hotrow.text.description import Description
from hotrow.text.model import TextModel

logger = logging.getLogger(__name__)


def why_torch_has_no_gpu() -> str:
    """Empty when the torch runtime can run on a GPU."""
    if why := why_no_gpu():
        return why
    if importlib.util.find_spec("torch") is None:
        return "PyTorch is not installed"
    return "" if require("torch", "torch").cuda.is_available() else "this PyTorch has no CUDA"


def open_runtime(
    bundle: Bundle, name: str, device: int | None, precision: Precision | None
) -> Runtime:
    gpu = bundle.config.deployed_device_list[0] if device is None else device
    if name == "torch":
        require("torch", "torch")
        from hotrow.serving.runtimes.torch import TorchRuntime

        why = why_torch_has_no_gpu()
        if why and device is not None:
            raise HotrowError(f"cannot use GPU {device}: {why}")
        return TorchRuntime(bundle, None if why else gpu, precision or "fp32")
    if name == "tensorrt":
        from hotrow.serving.runtimes.tensorrt import TensorRtRuntime

        return TensorRtRuntime(bundle, gpu, precision)
    if precision not in (None, "fp32"):
        raise HotrowError(f"precision: found {precision}, expected fp32 with the {name} runtime")
    if device is not None:
        raise HotrowError(f"cannot use GPU {device}: the onnxruntime runtime runs on the CPU")
    from hotrow.serving.runtimes.onnxruntime import OnnxRuntime

    return OnnxRuntime(bundle)


def load(
    bundle: str | os.PathLike[str],
    runtime: RuntimeName = "auto",
    *,
    device: int | None = None,
    precision: Precision | None = None,
    trust_engine: bool = False,
    trust_stores: bool = False,
) -> Runtime:
    """Load a bundle for scoring in this process.

    "auto" takes the first that works of tensorrt, torch on a GPU and onnxruntime, and prints which
    and why. A runtime asked for by name never falls back. `device` is a GPU's number, by default
    the first of the bundle's `deployed_device_list`. `precision` is by default the engine's under
    tensorrt, and otherwise "fp32"; "fp16" and "bf16" need torch, or an engine built in them.
    `trust_engine` runs an engine that was built elsewhere, and `trust_stores` lets the bundle use
    the Redis, RocksDB or Kafka that it names.
    """
    for option, value, kind in (
        ("runtime", runtime, RuntimeName),
        ("precision", precision or "fp32", Precision),
    ):
        if value not in get_args(kind):
            raise HotrowError(f"{option}: found {value!r}, expected one of {list(get_args(kind))}")
    opened = Bundle.open(bundle, granted(engine=trust_engine, stores=trust_stores))
    opened.check_stores_allowed()
    chosen = choose_runtime(opened, runtime, device, precision)
    description = Description.of(opened.folder)
    return TextModel(opened, description, chosen) if description else chosen


def choose_runtime(
    opened: Bundle, runtime: str, device: int | None, precision: Precision | None
) -> Runtime:
    """For the bundle's graph alone, which in a text bundle takes tokens."""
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
        logger.info(
            f"runtime: {name} ({'; '.join(f'not {r}' for r in refusals) or 'the first choice'})"
        )
        return chosen
    raise HotrowError("no runtime can load this bundle:\n  " + "\n  ".join(refusals))
