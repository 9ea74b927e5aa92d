"""The reference DLRM in FP16, against Inductor."""

import copy
import functools
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from hotrow.benchmarks.lookup.fully_cached import ROWS
from hotrow.benchmarks.measure.report import Result
from hotrow.benchmarks.measure.tables import WIDTH, keys_of
from hotrow.benchmarks.models.inductor import Inductor, gpu_microseconds, time_checked
from hotrow.benchmarks.models.reference_dlrm import (
    FP16_TOLERANCE,
    NUMBERS,
    SLOTS,
    ReferenceDlrm,
    write_reference_bundle,
)
from hotrow.bundle.bundle import Bundle
from hotrow.bundle.signature import Arrays
from hotrow.features.encoding.encoder import DENSE_INPUT, KEY_INPUT
from hotrow.serving.runtimes.compiling.program import lower_bundle
from hotrow.serving.runtimes.torch import CompiledRuntime

_BATCHES = (32, 1024, 16_384)
_DISTINCT_CALLS = 40


def _in_fp16(model: ReferenceDlrm, table: Tensor, inputs: Mapping[str, Tensor]) -> Tensor:
    scores: Tensor = model(inputs[KEY_INPUT], inputs[DENSE_INPUT].half(), table)
    return scores.float()


def dlrm(scratch: Path) -> Iterator[Result]:
    """Both sides have FP16 rows, all of them on the GPU. Inductor is given row numbers for keys."""
    model, table = ReferenceDlrm().eval().requires_grad_(False), torch.randn(ROWS, WIDTH) * 0.1
    write_reference_bundle(model, table, scratch / "reference", max(_BATCHES))
    bundle = Bundle.open(scratch / "reference")
    runtime = CompiledRuntime(bundle, lower_bundle(bundle, "fp16", 0), 0)
    model, table = model.cuda(), table.cuda()
    half_model = functools.partial(_in_fp16, copy.deepcopy(model).half(), table.half())

    def hotrow(inputs: Arrays) -> np.ndarray:
        return runtime.predict(inputs)["output_1"]

    for batch in _BATCHES:
        rows = torch.randint(ROWS, (_DISTINCT_CALLS, batch, SLOTS))
        numbers = torch.rand(_DISTINCT_CALLS, batch, NUMBERS)
        pairs = list(zip(rows, numbers, strict=True))
        expected = [model(r.cuda(), n.cuda(), table).cpu().numpy() for r, n in pairs]
        by_row = [{KEY_INPUT: r.numpy(), DENSE_INPUT: n.numpy()} for r, n in pairs]
        by_key = [call | {KEY_INPUT: keys_of(call[KEY_INPUT])} for call in by_row]
        inductor = Inductor(half_model, by_row[0])
        theirs = time_checked(inductor, by_row, expected, FP16_TOLERANCE)
        ours = time_checked(hotrow, by_key, expected, FP16_TOLERANCE)
        work, details = f"DLRM, FP16, batch {batch:,}", {"p99": ours.p99}
        yield Result(work, ours.p50, "us", theirs.p50, "Inductor", as_speedup=True, details=details)
        on_gpu = gpu_microseconds(hotrow, by_key), gpu_microseconds(inductor, by_row)
        yield Result(f"{work}, GPU only", on_gpu[0], "us", on_gpu[1], "Inductor", as_speedup=True)
