"""The graph in PyTorch: replayed as CUDA graphs on a GPU, or run step by step on the CPU."""

import threading

import torch

from hotrow.common.errors import HotrowError
from hotrow.graph_surgery.nodes import import_graph, read_model
from hotrow.hps_config.bundle import GRAPH, Bundle
from hotrow.hps_config.signature import DYNAMIC, Arrays
from hotrow.plugin.table import open_tables
from hotrow.serving.runtimes.base import Precision, Runtime
from hotrow.serving.runtimes.lowering.captured import CapturedProgram
from hotrow.serving.runtimes.lowering.program import Program, check_operators
from hotrow.serving.runtimes.lowering.step import Target, Workspace

# Below this a batch costs no less, so smaller buckets would only take memory.
_SMALLEST_BUCKET = 32


class TorchRuntime(Runtime):
    name = "torch"

    def __init__(self, bundle: Bundle, device: int | None, precision: Precision) -> None:
        super().__init__(bundle)
        if device is None and precision != "fp32":
            raise HotrowError(f"precision: found {precision}, expected fp32 on the CPU")
        self.device = device
        graph = import_graph(read_model(bundle.folder / GRAPH))
        check_operators(graph)
        self._tables = open_tables(bundle)
        self._stream = None
        if device is not None:
            for table in self._tables:
                table.cache(device)
            self._stream = torch.cuda.Stream(device)
        self._target = Target(
            torch.device("cpu") if device is None else torch.device("cuda", device),
            torch.float16 if precision == "fp16" else torch.float32,
        )
        with torch.cuda.stream(self._stream):
            self._program = Program(graph, self._tables, self._target)
        signature = bundle.manifest
        self._captures = signature.is_batched and all(
            DYNAMIC not in spec.shape[1:] for spec in signature.inputs
        )
        self._buckets: dict[int, CapturedProgram] = {}
        self._lock = threading.Lock()

    def captured_for(self, rows: int) -> CapturedProgram:
        """The graph for the next power of two, captured on first use."""
        assert self._stream is not None
        size = min(max(_SMALLEST_BUCKET, 1 << (rows - 1).bit_length()), self._max_batch)
        if size not in self._buckets:
            self._buckets[size] = CapturedProgram(
                self._program, self._bundle.manifest, size, self._stream
            )
        return self._buckets[size]

    def _run_eagerly(self, inputs: Arrays) -> Arrays:
        with torch.cuda.stream(self._stream):
            tensors = {n: torch.tensor(a, device=self._target.device) for n, a in inputs.items()}
            outputs = self._program.run(tensors, Workspace())
            return {name: out.cpu().numpy() for name, out in outputs.items()}

    def _run(self, inputs: Arrays) -> Arrays:
        try:
            with self._lock:
                if self._stream is not None and self._captures:
                    outputs = self.captured_for(len(next(iter(inputs.values())))).run(inputs)
                else:
                    outputs = self._run_eagerly(inputs)
                return {
                    s.name: outputs[s.name].astype(s.dtype) for s in self._bundle.manifest.outputs
                }
        except (RuntimeError, IndexError, ValueError) as error:
            raise HotrowError(f"{self._bundle.folder / GRAPH}: PyTorch failed: {error}") from error
