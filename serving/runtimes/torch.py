"""The torch runtime: compiled code where the graph allows it, and else one operator at a time."""

import logging
import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from numpy.typing import ArrayLike

from hotrow.bundle.bundle import Bundle
from hotrow.bundle.outputs import Outputs
from hotrow.bundle.signature import Arrays
from hotrow.common.errors import HotrowError
from hotrow.graph_surgery.passes.precision import SUFFIX
from hotrow.plugin import _native
from hotrow.plugin.lookup.table import open_tables
from hotrow.serving.runtimes.base import Precision, Runtime
from hotrow.serving.runtimes.compiling.code import NotCompiledError
from hotrow.serving.runtimes.compiling.program import compiled_program, lower_bundle
from hotrow.serving.runtimes.lowering.evaluator import Evaluator
from hotrow.serving.runtimes.lowering.graph import LoweredGraph
from hotrow.serving.runtimes.lowering.lookups import EagerKernels
from hotrow.serving.runtimes.lowering.sequences import TensorSequence
from hotrow.serving.runtimes.native import NativeRuntime
from hotrow.serving.runtimes.program import Program
from hotrow.serving.runtimes.versions import ModelVersions

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Dense:
    lowered: LoweredGraph
    weights: list[torch.Tensor]
    """On the runtime's device."""


@contextmanager
def _translating_errors(path: Path, device: int | None) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, IndexError, ValueError) as error:
        message = f"{path}: PyTorch failed: {error}"
        # PyTorch raises a plain RuntimeError for most failures of CUDA and its libraries.
        if device is not None and re.search("CUDA|cuDNN", str(error)):
            raise _native.DeviceError(message) from error
        raise HotrowError(message) from error


def _place_of(device: int | None) -> torch.device:
    return torch.device("cpu") if device is None else torch.device("cuda", device)


def _load_dense(
    bundle: Bundle, precision: Precision, device: int | None, stream: torch.cuda.Stream | None
) -> _Dense:
    lowered = lower_bundle(bundle, precision, device, for_executor=False)
    with _translating_errors(lowered.path, device), torch.cuda.stream(stream):
        return _Dense(lowered, [each.to(_place_of(device)) for each in lowered.weights.values()])


class EagerRuntime(Runtime):
    name = "torch"

    def __init__(self, bundle: Bundle, precision: Precision, device: int | None) -> None:
        super().__init__(bundle)
        self.device, self.precision = device, precision
        tables = open_tables(bundle)
        if device is not None:
            for table in tables:
                table.cache(device)
        self._kernels, self._place = EagerKernels(tables, device), _place_of(device)
        self._stream = None if device is None else torch.cuda.Stream(device)
        self._lock = threading.Lock()
        load = partial(_load_dense, precision=precision, device=device, stream=self._stream)
        self._versions = ModelVersions(bundle, tables, device, load(bundle), load)

    def predict(self, inputs: Mapping[str, ArrayLike]) -> Outputs:
        in_batches = partial(self._bundle.manifest.run_in_batches, inputs, self._max_batch)
        return self._versions.run(lambda dense: in_batches(partial(self._evaluate, dense)))

    def trace(self, inputs: Arrays) -> Arrays:
        return self._versions.run(lambda dense: self._trace(dense, inputs))

    def _run(self, inputs: Arrays) -> Arrays:
        return self.predict(inputs)

    @contextmanager
    def _running(self, dense: _Dense) -> Iterator[Evaluator]:
        errors = _translating_errors(dense.lowered.path, self.device)
        with errors, self._lock, torch.cuda.stream(self._stream):
            yield Evaluator(dense.lowered, self._kernels, self._place)

    def _placed(self, dense: _Dense, inputs: Arrays) -> list[torch.Tensor]:
        declared = dense.lowered.graph.inputs
        return [torch.tensor(inputs[tensor.name], device=self._place) for tensor in declared]

    def _evaluate(self, dense: _Dense, inputs: Arrays) -> Arrays:
        with self._running(dense) as evaluator:
            outputs = evaluator.outputs(self._placed(dense, inputs), dense.weights)
            for message, flag in evaluator.faults.flags.items():
                if flag:
                    raise HotrowError(message)
            named = zip(dense.lowered.graph.outputs, outputs, strict=True)
            return {tensor.name: output.cpu().numpy().copy() for tensor, output in named}

    def _trace(self, dense: _Dense, inputs: Arrays) -> Arrays:
        arrays = {}
        with self._running(dense) as evaluator:
            values = evaluator.all_values(self._placed(dense, inputs), dense.weights)
            for name, value in values.items():
                if name not in dense.lowered.weights and not isinstance(value, TensorSequence):
                    tensor = evaluator.on_device(value).cpu()
                    tensor = tensor.float() if tensor.is_floating_point() else tensor
                    arrays[name.removesuffix(SUFFIX)] = tensor.numpy()
        return arrays


class CompiledRuntime(NativeRuntime):
    name = "torch"

    def __init__(self, bundle: Bundle, lowered: LoweredGraph, device: int | None) -> None:
        self.precision = precision = lowered.precision

        def make_program(released: Bundle) -> Program:
            return compiled_program(released, lower_bundle(released, precision, device), device)

        super().__init__(bundle, compiled_program(bundle, lowered, device), make_program, device)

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
