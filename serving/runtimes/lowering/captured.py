"""A program at one batch size, as a CUDA graph."""

import threading

import torch

from hotrow.hps_config.signature import Arrays, Signature
from hotrow.serving.runtimes.lowering.operators import torch_dtype
from hotrow.serving.runtimes.lowering.program import Program
from hotrow.serving.runtimes.lowering.step import Values, Workspace

# PyTorch allows one capture at a time in a process.
_capture_lock = threading.Lock()
_ALIGNMENT = 256


class CapturedProgram:
    """Serves any batch of up to `rows` rows; lookups skip the rest. One caller at a time."""

    def __init__(
        self, program: Program, signature: Signature, rows: int, stream: torch.cuda.Stream
    ) -> None:
        self._stream = stream
        # The row count and all inputs lie in one buffer, so that one copy takes them to the GPU.
        layout, end = {}, _ALIGNMENT
        for spec in signature.inputs:
            dtype, shape = torch_dtype(spec.dtype), torch.Size([rows, *spec.shape[1:]])
            size = shape.numel() * dtype.itemsize
            layout[spec.name] = (slice(end, end + size), dtype, shape)
            end += size + -size % _ALIGNMENT

        def views(buffer: torch.Tensor) -> Values:
            return {
                name: buffer[at].view(dtype).view(shape)
                for name, (at, dtype, shape) in layout.items()
            }

        with _capture_lock, torch.cuda.stream(stream):
            self._on_host = torch.zeros(end, dtype=torch.uint8, pin_memory=True)
            self._on_gpu = self._on_host.to(stream.device)
            self._host_inputs = {name: view.numpy() for name, view in views(self._on_host).items()}
            self._host_live_rows = self._on_host[:4].view(torch.int32).numpy()
            self.inputs = views(self._on_gpu)
            self.live_rows = self._on_gpu[:4].view(torch.int32)
            self._workspace = Workspace(live_rows=self.live_rows)
            # A first run fills the workspace and lets cuBLAS choose kernels.
            program.run(self.inputs, self._workspace)
            self.graph = torch.cuda.CUDAGraph()
            # Other threads may be scoring meanwhile.
            with torch.cuda.graph(self.graph, stream=stream, capture_error_mode="thread_local"):
                self.outputs = program.run(self.inputs, self._workspace)
        self._host_outputs = {
            name: torch.empty(out.shape, dtype=out.dtype, pin_memory=True)
            for name, out in self.outputs.items()
        }

    def run(self, inputs: Arrays) -> Arrays:
        """The outputs are views, good until the next call."""
        rows = self._host_live_rows[0] = len(next(iter(inputs.values())))
        for name, array in inputs.items():
            self._host_inputs[name][:rows] = array
        with torch.cuda.stream(self._stream):
            self._on_gpu.copy_(self._on_host, non_blocking=True)
            self.graph.replay()
            for name, out in self.outputs.items():
                self._host_outputs[name].copy_(out, non_blocking=True)
        self._stream.synchronize()
        return {name: out.numpy()[:rows] for name, out in self._host_outputs.items()}
