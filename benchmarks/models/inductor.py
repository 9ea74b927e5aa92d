"""The baseline for whole models: `torch.compile` as a CUDA graph, with every table on the GPU."""

import re
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from hotrow.benchmarks.measure.timing import Timing, time_calls
from hotrow.bundle.signature import Arrays
from hotrow.common.errors import HotrowError

Call = TypeVar("Call")

_ALIGNMENT = 256
_CALLS, _PROFILED_CALLS = 600, 31


class Inductor:
    """Takes NumPy arrays of one shape and returns one, with a single copy in each direction."""

    def __init__(self, model: Callable[[Mapping[str, Tensor]], Tensor], example: Arrays) -> None:
        places, size = {}, 0
        for name, array in example.items():
            places[name] = slice(size, size + array.nbytes)
            size += array.nbytes + -array.nbytes % _ALIGNMENT
        self._on_host = torch.zeros(size, dtype=torch.uint8, pin_memory=True)
        self._on_gpu = self._on_host.cuda()

        def view(buffer: Tensor, name: str) -> Tensor:
            like = torch.from_numpy(example[name])
            return buffer[places[name]].view(like.dtype).view(like.shape)

        self._host_inputs = {name: view(self._on_host, name).numpy() for name in example}
        inputs = {name: view(self._on_gpu, name) for name in example}
        torch.compiler.reset()
        compiled = torch.compile(model, dynamic=False)
        self._graph = torch.cuda.CUDAGraph()
        with torch.no_grad():
            for _ in range(3):
                compiled(inputs)
            with torch.cuda.graph(self._graph):
                self._output = compiled(inputs)
        self._host_output = torch.empty_like(self._output, device="cpu", pin_memory=True)
        self._result, self._stream = self._host_output.numpy(), torch.cuda.current_stream()
        self._keep = (model, compiled)  # The graph holds the addresses of their tensors.

    def __call__(self, inputs: Arrays) -> NDArray[np.float32]:
        for name, array in inputs.items():
            self._host_inputs[name][...] = array
        self._on_gpu.copy_(self._on_host, non_blocking=True)
        self._graph.replay()
        self._host_output.copy_(self._output, non_blocking=True)
        self._stream.synchronize()
        return np.array(self._result)


def time_checked(
    predict: Callable[[Call], ArrayLike],
    calls: Sequence[Call],
    expected: Sequence[NDArray[np.float32]],
    bound: float,
) -> Timing:
    """Go round the calls, and check each answer before the next call is timed."""
    unchecked: dict[int, ArrayLike] = {}

    def call(number: int) -> None:
        unchecked[number % len(calls)] = predict(calls[number % len(calls)])

    def check(_: int) -> None:
        while unchecked:
            number, answer = unchecked.popitem()
            if not (error := np.abs(np.asarray(answer) - expected[number]).max()) <= bound:
                raise HotrowError(f"a benchmark's scores are off by {error:.2g}")

    timing = time_calls(call, _CALLS, prepare=check)
    check(_CALLS)
    return timing


def gpu_microseconds(predict: Callable[[Call], object], calls: Sequence[Call]) -> float:
    """The median time from a call's first kernel to the end of its last, without its copies."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for number in range(_PROFILED_CALLS):
            predict(calls[number % len(calls)])
    on_gpu = [e for e in profiler.events() or () if e.device_type.name == "CUDA"]
    # A cache's admission has a stream of its own, whose copies and kernels are no part of a call.
    streams = {e.device_resource_id for e in on_gpu if not re.search("^Memcpy|Admission", e.name)}
    on_gpu = [e for e in on_gpu if e.device_resource_id in streams or "HtoD" in e.name]
    spans, kernels = [], []
    for event in sorted(on_gpu, key=lambda event: event.time_range.start):
        if not (event.name.startswith("Memcpy") or "executor::" in event.name):
            kernels.append(event.time_range)
        elif kernels:
            spans.append(kernels[-1].end - kernels[0].start)
            kernels = []
    return float(statistics.median(spans))
