"""A program at one set of input shapes, as a CUDA graph."""

import threading
from types import EllipsisType
from typing import Any

import torch

from hotrow.bundle.signature import Arrays, Signature
from hotrow.serving.runtimes.lowering.program import Program
from hotrow.serving.runtimes.lowering.step import Values, Workspace, torch_dtype

# PyTorch allows one capture at a time in a process.
_capture_lock = threading.Lock()
_ALIGNMENT = 256
Shapes = tuple[tuple[int, ...], ...]
"""Of the inputs, in the signature's order."""


class CapturedProgram:
    """One caller at a time. A batched model may be given fewer rows; lookups skip the rest."""

    def __init__(
        self,
        program: Program,
        signature: Signature,
        shapes: Shapes,
        stream: torch.cuda.Stream,
        pool: Any,
    ) -> None:
        """Programs that never run at once may share a `pool` of memory."""
        self._stream, self._is_batched = stream, signature.is_batched
        # The row count and all inputs lie in one buffer, so that one copy takes them to the GPU.
        layout, end = {}, _ALIGNMENT
        for spec, sizes in zip(signature.inputs, shapes, strict=True):
            dtype, shape = torch_dtype(spec.dtype), torch.Size(sizes)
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
            self._workspace = Workspace(live_rows=self.live_rows if self._is_batched else None)
            # A first run fills the workspace and lets cuBLAS choose kernels.
            program.run(self.inputs, self._workspace)
            self.graph = torch.cuda.CUDAGraph()
            # Other threads may be scoring meanwhile.
            with torch.cuda.graph(self.graph, pool, stream, capture_error_mode="thread_local"):
                self.outputs = program.run(self.inputs, self._workspace)
        self._host_outputs = {
            name: torch.empty(out.shape, dtype=out.dtype, pin_memory=True)
            for name, out in self.outputs.items()
        }

    def pad_with_first_row(self, rows: int) -> None:
        """Overwrite whatever earlier requests have left after the first `rows` rows."""
        for array in self._host_inputs.values():
            array[rows:] = array[0]

    def run(self, inputs: Arrays) -> Arrays:
        """The outputs are views, good until the next call."""
        rows: slice | EllipsisType = ...
        if self._is_batched:
            self._host_live_rows[0] = count = len(next(iter(inputs.values())))
            rows = slice(count)
        for name, array in inputs.items():
            self._host_inputs[name][rows] = array
        with torch.cuda.stream(self._stream):
            self._on_gpu.copy_(self._on_host, non_blocking=True)
            self.graph.replay()
            for name, out in self.outputs.items():
                self._host_outputs[name].copy_(out, non_blocking=True)
        self._stream.synchronize()
        return {name: out.numpy()[rows] for name, out in self._host_outputs.items()}
