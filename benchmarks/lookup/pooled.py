"""DLRM-v2's 26 pooled lookups in one call, against FBGEMM's table-batched embedding bags."""

import importlib.util
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from hotrow.benchmarks.lookup.gpu_calls import HitMeter
from hotrow.benchmarks.measure.dlrm_v2_tables import (
    BAGS,
    FULL_ROWS,
    Tables,
    affine_of,
    packed_values_of,
    row_chunks,
)
from hotrow.benchmarks.measure.process import release_gpu_memory
from hotrow.benchmarks.measure.report import Result
from hotrow.benchmarks.measure.tables import WIDTH, open_table
from hotrow.benchmarks.measure.timing import time_calls
from hotrow.common.errors import HotrowError
from hotrow.hps_config.config import Storage
from hotrow.plugin import _native

STORAGES: tuple[Storage, ...] = ("fp16", "int8", "int4")
_LARGE_BATCH, _SMALL_BATCH = 32_768, 512
_CACHED_SHARE, _FEWEST_ROWS_TO_CACHE_PARTLY = 0.1, 1_000_000
_CALLS, _WARM_UP_CALLS, _CHECKED_ROWS = 40, 200, 512

Lookup = Callable[[Tensor, int], Callable[[], Tensor]]
"""Takes a buffer for all the keys of a batch, table after table, and returns the call to time."""


class _Hotrow:
    def __init__(self, tables: Tables, folders: list[Path], share: float) -> None:
        self._tables = [
            open_table(
                folder,
                gpucacheper=share if _is_partial(rows) else 1.0,
                init_ec=not (share < 1 and _is_partial(rows)),
            )
            for folder, rows in zip(folders, tables.rows, strict=True)
        ]
        self.caches = [table.cache(0) for table in self._tables]
        self._misses = _native.MissBuffer()

    def __call__(self, keys: Tensor, batch: int) -> Callable[[], Tensor]:
        out = torch.empty(batch, len(BAGS) * WIDTH, dtype=torch.float16, device="cuda")
        pooling = _native.Pooling(_native.Combiner.__members__["sum"], batch, 0, 0, None)
        parts = zip(
            self.caches, keys.split([batch * n for n in BAGS]), out.split(WIDTH, 1), strict=True
        )
        requests = [
            _native.LookupRequest(
                cache,
                own.data_ptr(),
                False,
                len(own),
                columns.data_ptr(),
                True,
                pooling,
                0,
                0,
                out_stride=out.shape[1],
            )
            for cache, own, columns in parts
        ]

        def call() -> Tensor:
            stream = torch.cuda.current_stream().cuda_stream
            _native.lookup_many_async(requests, stream, self._misses)
            return out

        return call


class _Fbgemm:
    def __init__(self, tables: Tables, share: float) -> None:
        fbgemm = importlib.import_module("fbgemm_gpu.split_table_batched_embeddings_ops_inference")
        kind, places = fbgemm.SparseType(tables.storage), fbgemm.EmbeddingLocation
        large = places.MANAGED_CACHING if share < 1 else places.DEVICE
        self._bags = fbgemm.IntNBitTableBatchedEmbeddingBagsCodegen(
            [
                ("", rows, WIDTH, kind, large if _is_partial(rows) else places.DEVICE)
                for rows in tables.rows
            ],
            device=0,
            bounds_check_mode=fbgemm.BoundsCheckMode.NONE,
            cache_load_factor=share,
            uvm_host_mapped=True,
        )
        self._bags.initialize_weights()
        for values, affine in self._bags.split_embedding_weights():
            for place, rows in row_chunks(len(values)):
                values[place] = packed_values_of(rows, tables.storage)
                if affine is not None:
                    affine[place] = affine_of(rows, tables.storage).half().view(torch.uint8)

    def __call__(self, keys: Tensor, batch: int) -> Callable[[], Tensor]:
        lengths = torch.tensor([0, *BAGS]).repeat_interleave(
            torch.tensor([1, *[batch] * len(BAGS)])
        )
        offsets = lengths.cumsum(0).int().cuda()
        return lambda: self._bags(keys, offsets)


def _is_partial(rows: int) -> bool:
    """Both sides hold the smaller tables whole."""
    return rows >= _FEWEST_ROWS_TO_CACHE_PARTLY


def _as_graph(call: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """A graph takes Python's share out of the time, which would dominate a small batch."""
    graph = torch.cuda.CUDAGraph()
    call()
    with torch.cuda.graph(graph, capture_error_mode="relaxed"):
        out = call()

    def replay() -> Tensor:
        graph.replay()
        return out

    return replay


def _time(
    lookup: Lookup, tables: Tables, batch: int, is_skewed: bool, calls: int, captures: bool
) -> float:
    """Every call has new keys, and the first rows of every answer are checked."""
    keys = torch.zeros(batch * sum(BAGS), dtype=torch.int32, device="cuda")
    direct = lookup(keys, batch)
    call = _as_graph(direct) if captures else direct
    drawn: list[Tensor] = []
    answers: list[Tensor] = []

    def check_and_draw(_: int) -> None:
        while answers:
            expected = tables.pooled([each[:_CHECKED_ROWS] for each in drawn])
            if not torch.allclose(answers.pop()[:_CHECKED_ROWS].float(), expected, 2e-3, 1e-3):
                raise HotrowError(
                    "a benchmark's lookup gave a wrong sum, so its time means nothing"
                )
        drawn[:] = tables.draw(batch, is_skewed)
        torch.cat([each.flatten() for each in drawn], out=keys)
        torch.cuda.synchronize()

    timing = time_calls(
        lambda _: answers.append(call()),
        calls,
        torch.cuda.current_stream().synchronize,
        check_and_draw,
    )
    check_and_draw(calls)
    return timing.p50


def _measure(lookup: Lookup, tables: Tables, share: float) -> dict[str, float]:
    cases = [(batch, skewed) for skewed in (True, False) for batch in (_LARGE_BATCH, _SMALL_BATCH)]
    if share < 1:
        cases = cases[:2]
        keys = torch.zeros(_LARGE_BATCH * sum(BAGS), dtype=torch.int32, device="cuda")
        warm_up = lookup(keys, _LARGE_BATCH)
        for _ in range(_WARM_UP_CALLS):
            torch.cat([each.flatten() for each in tables.draw(_LARGE_BATCH)], out=keys)
            warm_up()
    return {
        f"batch {batch:,}, {'skewed' if skewed else 'uniform'}": _time(
            lookup, tables, batch, skewed, _CALLS, share == 1
        )
        for batch, skewed in cases
    }


def compare(tables: Tables, folders: list[Path], share: float) -> Iterator[Result]:
    """The two sides take turns, since the GPU cannot hold the tables twice."""
    hotrow = _Hotrow(tables, folders, share)
    ours = _measure(hotrow, tables, share)
    meter = HitMeter(hotrow.caches[BAGS.index(max(BAGS))])
    meter.read()
    _time(hotrow, tables, _LARGE_BATCH, True, 4, captures=False)
    details = {"hit % in the longest bags": meter.read()}
    del hotrow, meter
    release_gpu_memory()
    theirs = _measure(_Fbgemm(tables, share), tables, share)
    release_gpu_memory()
    cached = "all" if share == 1 else "a tenth"
    for case, time in ours.items():
        work = f"pooled, {tables.storage}, {cached} on the GPU, {case}"
        yield Result(
            work, time, "us", theirs[case], "FBGEMM", as_speedup=share < 1, details=details
        )


def pooled_lookups(scratch: Path) -> Iterator[Result]:
    if not importlib.util.find_spec("fbgemm_gpu"):
        raise HotrowError("this benchmark needs the fbgemm-gpu package that suits your PyTorch")
    for storage in STORAGES:
        tables = Tables(FULL_ROWS, storage)
        folders = tables.write(scratch)
        for share in (1.0, _CACHED_SHARE):
            yield from compare(tables, folders, share)
        for folder in folders:
            shutil.rmtree(folder)
