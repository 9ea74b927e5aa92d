"""The runtime that executes a bundle's TensorRT engine, in which the lookup is a plugin."""

import os
import threading
from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hotrow.bundle.bundle import Bundle
from hotrow.bundle.outputs import Outputs
from hotrow.bundle.signature import Arrays, count_rows
from hotrow.common.errors import HotrowError
from hotrow.plugin import _native
from hotrow.plugin.lookup.staging import THREAD_STREAM, Staging, using_device
from hotrow.plugin.lookup.table import open_tables, why_no_gpu
from hotrow.serving.engine.compatibility import why_not_in_version, why_not_on_gpus
from hotrow.serving.engine.library import import_tensorrt, loaded_version, start_logger
from hotrow.serving.engine.origin import read_trusted_engine
from hotrow.serving.engine.record import plan_path
from hotrow.serving.runtimes.base import Precision, Runtime
from hotrow.serving.runtimes.versions import ModelVersions
from hotrow.serving.system.environment import BUNDLES_VARIABLE, prepended


def _output_allocator(tensorrt: ModuleType, device: int) -> Any:
    """Make the allocator of outputs whose shapes depend on the data, as that of a NonZero does.

    TensorRT asks it for memory, and tells it the shape, while the engine runs.
    """

    class Allocator(tensorrt.IOutputAllocator):  # type: ignore[misc, name-defined]
        def __init__(self) -> None:
            tensorrt.IOutputAllocator.__init__(self)
            self.buffers: dict[str, _native.DeviceBuffer] = {}
            self.shapes: dict[str, tuple[int, ...]] = {}

        def reallocate_output(self, name: str, _memory: int, size: int, _alignment: int) -> int:
            if name not in self.buffers or self.buffers[name].bytes < size:
                # TensorRT takes a null address for a failure, even if the output is empty.
                self.buffers[name] = _native.DeviceBuffer(device, max(size, 1))
            return self.buffers[name].address

        def notify_shape(self, name: str, shape: Iterable[int]) -> None:
            self.shapes[name] = tuple(shape)

        def download(self, name: str, dtype: str) -> NDArray[Any]:
            out = np.empty(self.shapes.pop(name), dtype)
            if out.size:
                self.buffers[name].download(out.ctypes.data, out.nbytes, THREAD_STREAM)
            return out

    return Allocator()


class TensorRtRuntime(Runtime):
    name = "tensorrt"
    device: int

    def __init__(self, bundle: Bundle, device: int, precision: Precision | None) -> None:
        super().__init__(bundle)
        if why := why_no_gpu():
            raise HotrowError(why)
        bundle.check_stores_allowed()
        record = read_trusted_engine(bundle)
        if precision not in (None, record.precision):
            raise HotrowError(
                f"{plan_path(bundle)}: found an engine in {record.precision}, expected "
                f"{precision}; run `hotrow engine --precision {precision}`"
            )
        self.device, self.precision, self._shapes = device, record.precision, record.shapes
        self._max_batch, self._values = record.max_batch, record.values
        tensorrt = import_tensorrt(record.flavour)
        # TensorRT-RTX loads some engines from its other versions, so that is left to it.
        version = loaded_version(tensorrt) if record.flavour == "tensorrt" else None
        if why := why_not_on_gpus(record, [device]) or why_not_in_version(
            record, version, "this Python"
        ):
            raise HotrowError(f"{plan_path(bundle)}: {why}")
        # The plugin attaches to these. It cannot itself start a table's store or download a table.
        self._tables = open_tables(bundle)
        for table in self._tables:
            table.cache(device)
        # The engine holds the bundle's id, and the plugin finds the bundle through this variable.
        os.environ.update(prepended(BUNDLES_VARIABLE, bundle.folder))
        self._logger = start_logger(tensorrt)
        with using_device(device):
            try:
                self._runtime = tensorrt.Runtime(self._logger)
            except TypeError:  # The bindings raise this when TensorRT returns no runtime.
                self._check(None, f"start on GPU {device}")
            plan = plan_path(bundle).read_bytes()
            self._engine = self._check(
                self._runtime.deserialize_cuda_engine(plan), "load the engine"
            )
            self._context = self._check(self._engine.create_execution_context(), "make a context")
        self._staging = Staging(device)
        self._allocator = _output_allocator(tensorrt, device)
        self._lock = threading.Lock()
        self._versions = ModelVersions(bundle, self._tables, device, None)

    def predict(self, inputs: Mapping[str, ArrayLike]) -> Outputs:
        predict = super().predict
        return self._versions.run(lambda _: predict(inputs))

    def _check(self, result: Any, action: str) -> Any:
        if result is None or result is False:
            causes = "; ".join(self._logger.errors)
            self._logger.errors.clear()
            raise HotrowError(f"{plan_path(self._bundle)}: TensorRT could not {action}: {causes}")
        return result

    def _run(self, inputs: Arrays) -> Arrays:
        manifest = self._bundle.manifest
        if not (manifest.can_split and self._shapes):
            return self._execute(inputs)
        own = {name: array for name, array in inputs.items() if name not in manifest.shared}
        rows, fewest = count_rows(own), self._shapes[next(iter(own))].min[0]
        if rows < fewest:  # Pad the batch to the engine's smallest, by repeating its rows.
            inputs = inputs | {
                name: np.resize(a, (fewest, *a.shape[1:])) for name, a in own.items()
            }
        return {name: out[:rows] for name, out in self._execute(inputs).items()}

    def _execute(self, inputs: Arrays) -> Arrays:
        for name, shapes in self._shapes.items():
            if not shapes.holds(inputs[name].shape):
                raise HotrowError(
                    f"input {name}: found shape {list(inputs[name].shape)}, expected {shapes.min} "
                    f"to {shapes.max}; widen that with `hotrow engine --axis`"
                )
        for name, values in self._values.items():
            if not values.holds([inputs[name].item()]):
                raise HotrowError(
                    f"input {name}: found {inputs[name].item()}, expected {values.min[0]} to "
                    f"{values.max[0]}; widen that with `hotrow engine --axis`"
                )
        context, outputs = self._context, {}
        with self._lock, using_device(self.device):
            for name, array in inputs.items():
                self._check(context.set_input_shape(name, array.shape), f"take the shape of {name}")
                if name in self._values:  # TensorRT reads a size on the host.
                    context.set_tensor_address(name, array.ctypes.data)
                else:
                    context.set_tensor_address(name, self._staging.upload(name, array))
            specs = self._bundle.manifest.outputs
            sizes = {spec.name: tuple(context.get_tensor_shape(spec.name)) for spec in specs}
            for spec in specs:
                if -1 in sizes[spec.name]:
                    context.set_output_allocator(spec.name, self._allocator)
                else:
                    out = outputs[spec.name] = np.empty(sizes[spec.name], spec.dtype)
                    address = self._staging.reserve(spec.name, out.nbytes)
                    context.set_tensor_address(spec.name, address)
            self._check(context.execute_async_v3(THREAD_STREAM), "run the engine")
            for spec in specs:
                if spec.name in outputs:
                    self._staging.download(spec.name, outputs[spec.name])
                else:
                    outputs[spec.name] = self._allocator.download(spec.name, spec.dtype)
        return {spec.name: outputs[spec.name] for spec in specs}
