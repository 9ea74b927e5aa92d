"""The torch runtime: compiled code where the graph allows it, and else one operator at a time."""

import logging
import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from numpy.typing import ArrayLike

from hotrow.bundle.bundle import Bundle
from hotrow.bundle.signature import Arrays
from hotrow.common.errors import HotrowError
from hotrow.graph_surgery.passes.precision import SUFFIX
from hotrow.plugin import _native
from hotrow.plugin.lookup.table import one_version, open_tables
from hotrow.serving.runtimes.base import Precision, Runtime
from hotrow.serving.runtimes.compiling.code import NotCompiledError
from hotrow.serving.runtimes.compiling.program import compiled_program, lower_bundle
from hotrow.serving.runtimes.lowering.evaluator import Evaluator
from hotrow.serving.runtimes.lowering.graph import LoweredGraph
from hotrow.serving.runtimes.lowering.lookups import EagerKernels
from hotrow.serving.runtimes.lowering.sequences import TensorSequence
from hotrow.serving.runtimes.native import NativeRuntime

logger = logging.getLogger(__name__)


class EagerRuntime(Runtime):
    name = "torch"

    def __init__(self, bundle: Bundle, precision: Precision, device: int | None) -> None:
        super().__init__(bundle)
        self.device, self.precision = device, precision
        self._lowered = lowered = lower_bundle(bundle, precision, device, for_executor=False)
        tables = open_tables(bundle)
        if device is not None:
            for table in tables:
                table.cache(device)
        self._kernels = EagerKernels(tables, device)
        self._place = torch.device("cpu") if device is None else torch.device("cuda", device)
        self._stream = None if device is None else torch.cuda.Stream(device)
        self._lock = threading.Lock()
        with self._running():
            self._weights = [weight.to(self._place) for weight in lowered.weights.values()]

    def predict(self, inputs: Mapping[str, ArrayLike]) -> Arrays:
        with one_version():
            return super().predict(inputs)

    @contextmanager
    def _running(self) -> Iterator[Evaluator]:
        try:
            with self._lock, torch.cuda.stream(self._stream):
                yield Evaluator(self._lowered, self._kernels, self._place)
        except (RuntimeError, IndexError, ValueError) as error:
            message = f"{self._lowered.path}: PyTorch failed: {error}"
            # PyTorch raises a plain RuntimeError for most failures of CUDA and its libraries.
            if self.device is not None and re.search("CUDA|cuDNN", str(error)):
                raise _native.DeviceError(message) from error
            raise HotrowError(message) from error

    def _placed(self, inputs: Arrays) -> list[torch.Tensor]:
        declared = self._lowered.graph.inputs
        return [torch.tensor(inputs[tensor.name], device=self._place) for tensor in declared]

    def _run(self, inputs: Arrays) -> Arrays:
        with self._running() as evaluator:
            outputs = evaluator.outputs(self._placed(inputs), self._weights)
            for message, flag in evaluator.faults.flags.items():
                if flag:
                    raise HotrowError(message)
            named = zip(self._lowered.graph.outputs, outputs, strict=True)
            return {tensor.name: output.cpu().numpy().copy() for tensor, output in named}

    def trace(self, inputs: Arrays) -> Arrays:
        arrays = {}
        with self._running() as evaluator:
            for name, value in evaluator.all_values(self._placed(inputs), self._weights).items():
                if name not in self._lowered.weights and not isinstance(value, TensorSequence):
                    tensor = evaluator.on_device(value).cpu()
                    tensor = tensor.float() if tensor.is_floating_point() else tensor
                    arrays[name.removesuffix(SUFFIX)] = tensor.numpy()
        return arrays


class CompiledRuntime(NativeRuntime):
    name = "torch"

    def __init__(self, bundle: Bundle, lowered: LoweredGraph, device: int | None) -> None:
        super().__init__(bundle, compiled_program(bundle, lowered, device), device)
        self.precision = lowered.precision

    def trace(self, inputs: Arrays) -> Arrays:
        """Compiled code keeps no intermediate tensors, so these come from the same operators."""
        return EagerRuntime(self._bundle, self.precision, self.device).trace(inputs)


def open_torch_runtime(
    bundle: Bundle, device: int | None, precision: Precision, *, compiles: bool = True
) -> Runtime:
    if compiles:
        try:
            return CompiledRuntime(bundle, lower_bundle(bundle, precision, device), device)
        except NotCompiledError as reason:
            logger.info("%s runs uncompiled: %s", bundle.folder, reason)
    return EagerRuntime(bundle, precision, device)
