"""The reference DLRM in FP16, against PyTorch's CUDA graph with the whole table on the GPU."""

import copy
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from hotrow.benchmarks.lookup.fully_cached import ROWS
from hotrow.benchmarks.lookup.gpu_calls import stream_waiter
from hotrow.benchmarks.measure.report import Result
from hotrow.benchmarks.measure.tables import WIDTH, keys_of
from hotrow.benchmarks.measure.timing import Timing, time_calls
from hotrow.benchmarks.models.reference_dlrm import (
    NUMBERS,
    SLOTS,
    ReferenceDlrm,
    write_reference_bundle,
)
from hotrow.bundle.bundle import Bundle
from hotrow.bundle.file_names import CONFIG
from hotrow.common.errors import HotrowError
from hotrow.features.encoding.encoder import DENSE_INPUT, KEY_INPUT
from hotrow.hps_config.config import HpsConfig
from hotrow.serving.runtimes.torch import open_torch_runtime

_BATCHES = (32, 1024, 4096, 16_384)
_CALLS = 300
_FP16_TOLERANCE = 5e-3


def _time_graph(
    graph: torch.cuda.CUDAGraph, feeds: list[tuple[Tensor, Tensor]], out: Tensor, expected: Tensor
) -> Timing:
    """Each feed is a graph's input and its values for every call, copied in outside the timing."""
    wait, answers = stream_waiter(), torch.empty_like(expected)

    def prepare(number: int) -> None:
        if number:
            answers[number - 1] = out
        for target, values in feeds:
            target.copy_(values[number])
        wait()

    timing = time_calls(lambda _: graph.replay(), _CALLS, wait, prepare)
    answers[-1] = out
    if not (error := float((answers - expected).abs().max())) <= _FP16_TOLERANCE:
        raise HotrowError(
            f"a benchmark's scores were off by {error:.2g}, so its time means nothing"
        )
    return timing


def _time_pytorch(
    model: ReferenceDlrm, table: Tensor, rows: Tensor, numbers: Tensor, expected: Tensor
) -> Timing:
    inputs = (rows[0].clone(), numbers[0].half())
    model(*inputs, table)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = model(*inputs, table)
    return _time_graph(graph, [(inputs[0], rows), (inputs[1], numbers)], out, expected)


def _time_hotrow(runtime: TorchRuntime, rows: Tensor, numbers: Tensor, expected: Tensor) -> Timing:
    captured = runtime.captured_for(rows.shape[1])
    torch.cuda.synchronize()
    captured.live_rows.fill_(rows.shape[1])
    feeds = [(captured.inputs[KEY_INPUT], keys_of(rows)), (captured.inputs[DENSE_INPUT], numbers)]
    return _time_graph(captured.graph, feeds, captured.outputs["output_1"], expected)


def _store_rows_as_fp16(bundle: Path) -> None:
    config = HpsConfig.read(bundle / CONFIG)
    model = config.models[0].model_copy(update={"embedding_storage_per_table": ["fp16"]})
    config.model_copy(update={"models": [model]}).write(bundle / CONFIG)


def dlrm(scratch: Path) -> Iterator[Result]:
    model, table = ReferenceDlrm().eval().requires_grad_(False), torch.randn(ROWS, WIDTH) * 0.1
    bundle = scratch / "reference"
    write_reference_bundle(model, table, bundle, max(_BATCHES))
    from_fp32_rows = open_torch_runtime(Bundle.open(bundle), 0, "fp16")
    _store_rows_as_fp16(bundle)
    runtime = open_torch_runtime(Bundle.open(bundle), 0, "fp16")
    model, table = model.cuda(), table.cuda()
    half_model, half_table = copy.deepcopy(model).half(), table.half()
    for batch in _BATCHES:
        rows = torch.randint(ROWS, (_CALLS, batch, SLOTS), device="cuda")
        numbers = torch.rand(_CALLS, batch, NUMBERS, device="cuda")
        expected = torch.stack([model(*call, table) for call in zip(rows, numbers, strict=True)])
        theirs = _time_pytorch(half_model, half_table, rows, numbers, expected)
        ours = _time_hotrow(runtime, rows, numbers, expected)
        yield Result(
            f"DLRM, FP16, batch {batch:,}",
            ours.p50,
            "us",
            theirs.p50,
            "PyTorch graph",
            as_speedup=True,
            details={
                "p99": ours.p99,
                "with FP32 rows": _time_hotrow(from_fp32_rows, rows, numbers, expected).p50,
            },
        )
