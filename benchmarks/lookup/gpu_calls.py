"""Wraps the lookup, and the plain gather that is its baseline, as calls that can be timed.

Both take the same route from Python to the GPU.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from hotrow.benchmarks.measure.timing import Call
from hotrow.plugin import _native


def stream_waiter() -> Callable[[], None]:
    return partial(_native.synchronize, torch.cuda.current_stream().cuda_stream)


def _addresses(batches: torch.Tensor) -> list[int]:
    return [
        batches.data_ptr() + i * batches.stride(0) * batches.itemsize for i in range(len(batches))
    ]


def lookup_call(cache: "_native.Cache", keys: torch.Tensor, out: torch.Tensor) -> Call:
    """Call i looks up `keys[i]` into `out[i % len(out)]`."""
    sources, targets, count = _addresses(keys), _addresses(out), keys.shape[1]
    stream = torch.cuda.current_stream().cuda_stream
    return lambda i: _native.lookup_async(
        cache, sources[i], True, count, targets[i % len(targets)], False, stream
    )


def gather_call(
    cache: "_native.Cache", gpu_rows: torch.Tensor, positions: torch.Tensor, out: torch.Tensor
) -> Call:
    """Gather rows by position. A position beyond `gpu_rows` reads the cache's host table."""
    sources, targets, count = _addresses(positions), _addresses(out), positions.shape[1]
    stream = torch.cuda.current_stream().cuda_stream
    rows, row_count = gpu_rows.data_ptr(), len(gpu_rows)
    return lambda i: _native.plain_gather_async(
        cache, rows, row_count, sources[i], count, targets[i % len(targets)], stream
    )


@dataclass
class HitMeter:
    cache: "_native.Cache"
    hits: int = 0
    keys: int = 0

    def read(self) -> float:
        """Return the percentage of hits since the last reading."""
        now = self.cache.counters()
        total = now.hits + now.misses + now.absent
        rate = 100 * (now.hits - self.hits) / max(1, total - self.keys)
        self.hits, self.keys = now.hits, total
        return rate
