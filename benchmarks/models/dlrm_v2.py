"""A model with the shape of MLPerf's DLRM-v2 and random weights, from NumPy to NumPy."""

import io
import itertools
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from hotrow.benchmarks.measure.dlrm_v2_tables import BAGS, Tables, row_chunks, values_of
from hotrow.benchmarks.measure.process import release_gpu_memory
from hotrow.benchmarks.measure.report import Result
from hotrow.benchmarks.measure.tables import WIDTH
from hotrow.benchmarks.models.inductor import Inductor, gpu_microseconds, time_checked
from hotrow.benchmarks.models.reference_dlrm import NUMBERS, mlp
from hotrow.bundle.bundle import Bundle, writing_bundle
from hotrow.bundle.file_names import CALIBRATION
from hotrow.bundle.signature import Arrays
from hotrow.common.errors import HotrowError
from hotrow.graph_surgery.convert import convert
from hotrow.graph_surgery.importers.export import OPSET, save_with_stubs
from hotrow.serving.runtimes.base import Precision
from hotrow.serving.runtimes.calibrating import calibrate
from hotrow.serving.runtimes.compiling.program import lower_bundle
from hotrow.serving.runtimes.torch import CompiledRuntime

LARGE_BATCH, SMALL_BATCH = 32_768, 512
TOLERANCES: dict[Precision, float] = {"fp16": 5e-3, "fp8": 0.03}
_KEYS = [f"keys_{number:02}" for number in range(len(BAGS))]
_TABLES = [f"table_{number:02}" for number in range(len(BAGS))]
_JOINED, _RANK, _CROSS_LAYERS = (len(BAGS) + 1) * WIDTH, 512, 3
_DISTINCT_CALLS, _THREADS, _SECONDS, _CALIBRATION_ROWS = 24, 8, 2.0, 256

Predict = Callable[[Arrays], NDArray[np.float32]]


class DlrmV2(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bottom = mlp(NUMBERS, 512, 256, WIDTH)
        self.down = nn.ModuleList(nn.Linear(_JOINED, _RANK, False) for _ in range(_CROSS_LAYERS))
        self.up = nn.ModuleList(nn.Linear(_RANK, _JOINED) for _ in range(_CROSS_LAYERS))
        self.top, self.logit = mlp(_JOINED, 1024, 1024, 512, 256), nn.Linear(256, 1)
        self.eval().requires_grad_(False)

    def from_bags(self, dense: Tensor, bags: Sequence[Tensor]) -> Tensor:
        first = crossed = torch.cat([self.bottom(dense), *bags], 1)
        for down, up in zip(self.down, self.up, strict=True):
            crossed = first * up(down(crossed)) + crossed
        return torch.sigmoid(self.logit(self.top(crossed)))

    def forward(self, dense: Tensor, keys: Sequence[Tensor], tables: Sequence[Tensor]) -> Tensor:
        pairs = zip(keys, tables, strict=True)
        return self.from_bags(dense, [functional.embedding(k, table).sum(1) for k, table in pairs])


class Scene:
    """The model and its tables, and calls whose scores PyTorch has computed in FP32."""

    def __init__(self, tables: Tables) -> None:
        self.tables, self.model = tables, DlrmV2().cuda()

    def calls(
        self, batch: int, count: int = _DISTINCT_CALLS
    ) -> tuple[list[Arrays], list[NDArray[np.float32]]]:
        calls, expected = [], []
        for _ in range(count):
            keys, dense = self.tables.draw(batch), torch.rand(batch, NUMBERS, device="cuda")
            expected.append(self.model.from_bags(dense, [self.tables.pooled(keys)]).cpu().numpy())
            named = zip(["dense", *_KEYS], [dense, *keys], strict=True)
            calls.append({name: tensor.cpu().numpy() for name, tensor in named})
        return calls, expected

    def write_bundle(self, folder: Path, table_folders: list[Path]) -> Bundle:
        """The model is exported with stubs for its tables, as any model too large to export is."""
        traced, stub = io.BytesIO(), np.zeros((1, WIDTH), np.float32)
        keys = [torch.zeros(2, size, dtype=torch.int32, device="cuda") for size in BAGS]
        stubs = [torch.zeros(1, WIDTH, device="cuda") for _ in BAGS]
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                self.model,
                (torch.zeros(2, NUMBERS, device="cuda"), keys, stubs),
                traced,  # type: ignore[arg-type]
                input_names=["dense", *_KEYS, *_TABLES],
                output_names=["score"],
                dynamic_axes={name: {0: "batch"} for name in ("dense", *_KEYS, "score")},
                opset_version=OPSET,
                dynamo=False,
            )
        source, declared = folder.with_suffix(".onnx"), dict.fromkeys(_TABLES, (np.arange(1), stub))
        save_with_stubs(onnx.load_from_string(traced.getvalue()), source, declared)
        tables = dict(zip(_TABLES, table_folders, strict=True))
        with writing_bundle(folder) as draft:
            convert(
                source,
                draft,
                name="dlrm_v2",
                tables=tables,
                cache_fraction=1.0,
                max_batch=LARGE_BATCH,
            )
        bundle, (rows, *_) = Bundle.open(folder), self.calls(_CALIBRATION_ROWS, 1)[0]
        # Random weights lose far more to FP8 than trained ones, so no limit is put on the loss.
        calibrate(bundle, rows, max_error=1.0).write(folder / CALIBRATION)
        return bundle

    def inductor(self, example: Arrays, tables: list[Tensor]) -> Inductor:
        model = DlrmV2().cuda()
        model.load_state_dict(self.model.state_dict())
        model.half()

        def score(inputs: Mapping[str, Tensor]) -> Tensor:
            # Offsets into the largest tables need more than 32 bits.
            keys = [inputs[name].long() for name in _KEYS]
            scores: Tensor = model(inputs["dense"].half(), keys, tables)
            return scores.float()

        return Inductor(score, example)

    def tables_in_fp16(self) -> list[Tensor]:
        tables = [
            torch.empty(n, WIDTH, dtype=torch.float16, device="cuda") for n in self.tables.rows
        ]
        for table in tables:
            for place, rows in row_chunks(len(table)):
                table[place] = values_of(rows, self.tables.storage)
        return tables


def pairs_per_second(
    predict: Predict, calls: list[Arrays], expected: list[NDArray[np.float32]], bound: float
) -> float:
    """Several threads call at once, so that one's copies overlap another's kernels."""

    def keep_calling(first: int) -> int:
        for done, number in enumerate(itertools.count(first)):
            error = np.abs(
                predict(calls[number % len(calls)]) - expected[number % len(calls)]
            ).max()
            if not error <= bound:
                raise HotrowError(f"a benchmark's scores are off by {error:.2g}")
            if time.monotonic() > end:
                return done + 1
        raise AssertionError("the count never ends")

    with ThreadPoolExecutor(_THREADS) as pool:
        for seconds in (_SECONDS / 4, _SECONDS):  # The first round captures the graphs.
            start = time.monotonic()
            end = start + seconds
            done = sum(pool.map(keep_calling, range(0, len(calls), len(calls) // _THREADS)))
    return done * len(expected[0]) / (time.monotonic() - start)


def _score(runtime: CompiledRuntime, inputs: Arrays) -> NDArray[np.float32]:
    return runtime.predict(inputs)["score"]


def in_process(scene: Scene, bundle: Bundle) -> Iterator[Result]:
    """Inductor has FP16 tables, which leave no room for ours, so it goes first.

    Its rate is that of its kernels alone, as if all of its copies were hidden.
    """
    large, small = scene.calls(LARGE_BATCH), scene.calls(SMALL_BATCH)
    release_gpu_memory()
    tables = scene.tables_in_fp16()
    their_latency = time_checked(scene.inductor(small[0][0], tables), *small, TOLERANCES["fp16"])
    their_time = gpu_microseconds(scene.inductor(large[0][0], tables), large[0])
    del tables
    torch.compiler.reset()
    release_gpu_memory()
    runtimes = [CompiledRuntime(bundle, lower_bundle(bundle, each, 0), 0) for each in TOLERANCES]
    # Small batches go first on both sides, since a large one's load lowers the GPU's clock.
    for runtime in runtimes:
        latency = time_checked(partial(_score, runtime), *small, TOLERANCES[runtime.precision])
        work = f"DLRM-v2, {runtime.precision}, batch {SMALL_BATCH}"
        yield Result(work, latency.p50, "us", their_latency.p50, "Inductor")
    for runtime in runtimes:
        rate = pairs_per_second(partial(_score, runtime), *large, TOLERANCES[runtime.precision])
        work = f"DLRM-v2, {runtime.precision}, batch {LARGE_BATCH:,}"
        yield Result(work, rate, "pairs/s", LARGE_BATCH / their_time * 1e6, "Inductor")
