"""The graph in PyTorch: replayed as CUDA graphs on a GPU, or run step by step on the CPU."""

import re
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from hotrow.bundle.bundle import Bundle
from hotrow.bundle.file_names import GRAPH
from hotrow.bundle.signature import DYNAMIC, Arrays
from hotrow.common.errors import HotrowError
from hotrow.graph_surgery.ir.protos import import_graph, read_bundle_graph
from hotrow.graph_surgery.passes.precision import SUFFIX
from hotrow.plugin import _native
from hotrow.plugin.lookup.table import open_tables
from hotrow.serving.runtimes.base import Precision, Runtime
from hotrow.serving.runtimes.lowering.captured import CapturedProgram, Shapes
from hotrow.serving.runtimes.lowering.program import Program, check_operators
from hotrow.serving.runtimes.lowering.step import INDEX_FAULT, Values, Workspace

# Below this a batch costs no less, unless its rows are sequences.
_SMALLEST_BUCKET = 32
# Where other axes vary too, a shape is captured once it has recurred, for as long as there is room.
_SIGHTINGS_TO_CAPTURE, _MOST_CAPTURES, _MOST_SHAPES_COUNTED = 2, 64, 4096


class TorchRuntime(Runtime):
    name = "torch"

    def __init__(self, bundle: Bundle, device: int | None, precision: Precision) -> None:
        super().__init__(bundle)
        self.device, self.precision = device, precision
        graph = import_graph(read_bundle_graph(bundle))
        check_operators(graph)
        self._tables = open_tables(bundle)
        self._stream = None
        if device is not None:
            for table in self._tables:
                table.cache(device)
            self._stream, self._pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()
        self._place = torch.device("cpu") if device is None else torch.device("cuda", device)
        self._lock = threading.Lock()
        with self._running(), torch.cuda.stream(self._stream):
            self._program = Program(graph, self._tables, self._place, precision)
        signature = self._bundle.manifest
        self._has_few_shapes = all(
            DYNAMIC not in spec.shape[signature.is_batched :] for spec in signature.inputs
        )
        self._captures: dict[Shapes, CapturedProgram] = {}
        self._sightings = Counter[Shapes]()

    def captured_for(self, rows: int) -> CapturedProgram:
        """For a model whose only free axis is the batch: the graph that serves this many rows."""
        inputs = self._bundle.manifest.inputs
        return self._capture(self._padded(tuple((rows, *spec.shape[1:]) for spec in inputs)))

    def _padded(self, shapes: Shapes) -> Shapes:
        """A batch shares its graph with the others up to the next power of two."""
        if not self._bundle.manifest.is_batched:
            return shapes
        smallest = _SMALLEST_BUCKET if self._has_few_shapes else 1
        rows = min(max(smallest, 1 << (shapes[0][0] - 1).bit_length()), self._max_batch)
        return tuple((rows, *shape[1:]) for shape in shapes)

    def _capture(self, shapes: Shapes) -> CapturedProgram:
        assert self._stream is not None
        if shapes not in self._captures:
            self._captures[shapes] = CapturedProgram(
                self._program, self._bundle.manifest, shapes, self._stream, self._pool
            )
        return self._captures[shapes]

    def _is_worth_capturing(self, shapes: Shapes) -> bool:
        if self._has_few_shapes or shapes in self._captures:
            return True
        if len(self._sightings) >= _MOST_SHAPES_COUNTED:
            self._sightings.clear()
        self._sightings[shapes] += 1
        has_room = len(self._captures) < _MOST_CAPTURES
        return has_room and self._sightings[shapes] >= _SIGHTINGS_TO_CAPTURE

    @contextmanager
    def _running(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except (RuntimeError, IndexError, ValueError) as error:
            message = f"{self._bundle.folder / GRAPH}: PyTorch failed: {error}"
            # PyTorch raises a plain RuntimeError for most failures of CUDA and its libraries.
            if self.device is not None and re.search("CUDA|cuDNN", str(error)):
                raise _native.DeviceError(message) from error
            raise HotrowError(message) from error

    def _placed(self, inputs: Arrays) -> Values:
        return {name: torch.tensor(array, device=self._place) for name, array in inputs.items()}

    def _run(self, inputs: Arrays) -> Arrays:
        signature = self._bundle.manifest
        shapes = self._padded(tuple(inputs[spec.name].shape for spec in signature.inputs))
        can_be_captured = self._stream is not None and self._program.can_be_captured
        for table in self._tables:
            table.host.check_not_stale()
        with self._running():
            if can_be_captured and self._is_worth_capturing(shapes):
                outputs = self._replay(self._capture(shapes), inputs)
            else:
                outputs = self._run_step_by_step(inputs)
            # A replayed graph does not pass through the lookup's own check.
            if self.device is not None and (fault := _native.gpu_fault()):
                raise _native.DeviceError(fault)
            return {spec.name: outputs[spec.name].astype(spec.dtype) for spec in signature.outputs}

    def _replay(self, captured: CapturedProgram, inputs: Arrays) -> Arrays:
        outputs = captured.run(inputs)
        if outputs.get(INDEX_FAULT, False):
            # The bad index may be in the padding, so only a run of the exact rows can tell.
            outputs = self._run_step_by_step(inputs)
            if self._bundle.manifest.is_batched:
                captured.pad_with_first_row(len(next(iter(inputs.values()))))
        return outputs

    def _run_step_by_step(self, inputs: Arrays) -> Arrays:
        with torch.cuda.stream(self._stream):
            tensors = self._program.run(self._placed(inputs), Workspace())
            outputs = {name: out.cpu().numpy() for name, out in tensors.items()}
        if outputs.get(INDEX_FAULT, False):
            raise IndexError("an index is out of range in a table that stayed in the graph")
        return outputs

    def trace(self, inputs: Arrays) -> Arrays:
        with self._running(), torch.cuda.stream(self._stream):
            return {
                name.removesuffix(SUFFIX): (x.float() if x.is_floating_point() else x).cpu().numpy()
                for name, x in self._program.trace(self._placed(inputs)).items()
            }
