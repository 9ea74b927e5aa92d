"""The runtime that executes a bundle's TensorRT engine, in which the lookup is a plugin."""

import os
import threading
from typing import Any

import numpy as np

from hotrow.bundle.bundle import Bundle
from hotrow.bundle.file_names import PLAN
from hotrow.bundle.signature import Arrays, count_rows
from hotrow.common.errors import HotrowError
from hotrow.plugin.lookup.staging import THREAD_STREAM, Staging, using_device
from hotrow.plugin.lookup.table import why_no_gpu
from hotrow.serving.engine.library import error_collector, import_tensorrt
from hotrow.serving.engine.origin import read_trusted_engine
from hotrow.serving.runtimes.base import Precision, Runtime
from hotrow.serving.system.environment import BUNDLES_VARIABLE, prepended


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
                f"{bundle.folder / PLAN}: found an engine in {record.precision}, expected "
                f"{precision}; run `hotrow engine --precision {precision}`"
            )
        self.device, self.precision, self._shapes = device, record.precision, record.shapes
        self._max_batch, self._values = record.max_batch, record.values
        tensorrt = import_tensorrt(record.flavour)
        # The engine holds the bundle's id, and the plugin finds the bundle through this variable.
        os.environ.update(prepended(BUNDLES_VARIABLE, bundle.folder))
        self._logger = error_collector(tensorrt)
        with using_device(device):
            try:
                self._runtime = tensorrt.Runtime(self._logger)
            except TypeError:  # The bindings raise this when TensorRT returns no runtime.
                self._check(None, f"start on GPU {device}")
            plan = (bundle.folder / PLAN).read_bytes()
            self._engine = self._check(
                self._runtime.deserialize_cuda_engine(plan), "load the engine"
            )
            self._context = self._check(self._engine.create_execution_context(), "make a context")
        self._staging = Staging(device)
        self._lock = threading.Lock()

    def _check(self, result: Any, action: str) -> Any:
        if result is None or result is False:
            causes = "; ".join(self._logger.errors)
            self._logger.errors.clear()
            raise HotrowError(
                f"{self._bundle.folder / PLAN}: TensorRT could not {action}: {causes}"
            )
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
            for spec in self._bundle.manifest.outputs:
                out = np.empty(tuple(context.get_tensor_shape(spec.name)), spec.dtype)
                outputs[spec.name] = out
                context.set_tensor_address(spec.name, self._staging.reserve(spec.name, out.nbytes))
            self._check(context.execute_async_v3(THREAD_STREAM), "run the engine")
            for name, out in outputs.items():
                self._staging.download(name, out)
        return outputs
