"""Times the user's bundle on the user's rows. A call takes NumPy arrays and returns them."""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from hotrow.benchmarks.measure.report import Result
from hotrow.benchmarks.measure.timing import time_calls
from hotrow.bundle.bundle import Bundle
from hotrow.bundle.shared_rows import conform_rows, request_of
from hotrow.bundle.signature import Arrays, count_rows, join_batches
from hotrow.common.errors import HotrowError
from hotrow.common.metrics import auc
from hotrow.features.encoding.encoder import encoding_of
from hotrow.graph_surgery.analysis.sample_inputs import draw_inputs
from hotrow.plugin.lookup.table import open_tables
from hotrow.serving.runtimes.base import Precision, Runtime
from hotrow.serving.runtimes.choice import open_runtime, why_torch_has_no_gpu
from hotrow.serving.scoring.inputs import read_inputs
from hotrow.serving.scoring.requests import predicting_rows
from hotrow.serving.tuning.workload import draw_rows
from hotrow.serving.verify.checks import GPU_TOLERANCE
from hotrow.serving.verify.comparison import compare

_CALLS = 200
_CANDIDATES = (100, 500)
_MOST_ROWS = 2_000_000
_TOLERANCES: dict[Precision, float] = {"fp32": GPU_TOLERANCE, "fp16": 2e-2}


def _read(bundle: Bundle, data: Path | None) -> tuple[Arrays, np.ndarray | None]:
    if data is None:
        if bundle.manifest.shared and bundle.manifest.can_split:
            return draw_rows(bundle, _CALLS * max(_CANDIDATES)), None
        return draw_inputs(bundle), None
    batches, labels, rows, manifest = [], [], 0, bundle.manifest
    conform = functools.partial(conform_rows, manifest) if manifest.can_split else manifest.conform
    for inputs, batch_labels in read_inputs(data, encoding_of(bundle)):
        batches.append(conform(inputs))
        if batch_labels is not None:
            labels.append(batch_labels)
        rows += count_rows(batches[-1])
        if rows >= _MOST_ROWS:
            break
    if rows == 0:
        raise HotrowError(f"{data}: found no rows to score")
    return join_batches(batches), np.concatenate(labels) if labels else None


def _time(
    runtime: Runtime, inputs: Arrays, batch: int | None, shared: Sequence[str]
) -> tuple[float, float]:
    """Calls walk through the rows in order, and start again at the end.

    A call takes its shared inputs from its first row.
    """
    feed = dict(inputs)

    def prepare(number: int) -> None:
        if batch:
            rows = np.arange(number * batch, (number + 1) * batch)
            for name, array in inputs.items():
                feed[name] = array.take(rows[:1] if name in shared else rows, 0, mode="wrap")

    timing = time_calls(lambda _: runtime.predict(feed), _CALLS, prepare=prepare)
    return timing.p50, timing.p99


def _hits_and_keys(bundle: Bundle, device: int) -> np.ndarray:
    counters = [table.cache(device).counters() for table in open_tables(bundle)]
    return np.array([sum(c.hits for c in counters), sum(c.hits + c.misses for c in counters)])


def own_bundle(bundle: Bundle, data: Path | None) -> Iterator[Result]:
    inputs, labels = _read(bundle, data)
    name, limit = bundle.manifest.model, bundle.config.max_batch_size
    manifest, shared = bundle.manifest, bundle.manifest.shared
    sizes = _CANDIDATES if shared else sorted({min(32, limit), limit})
    batches: Sequence[int | None] = sizes if manifest.can_split else [None]
    checked = inputs
    if shared and manifest.can_split and data is None:  # Each made-up row has another user.
        checked = request_of(inputs, shared, 0, max(_CANDIDATES))
    reference = open_runtime(bundle, "onnxruntime", None, "fp32")
    expected = predicting_rows(reference, manifest)(checked)
    baselines = {batch: _time(reference, inputs, batch, shared)[0] for batch in batches}
    precisions: list[Precision] = ["fp32"] if why_torch_has_no_gpu() else ["fp32", "fp16"]
    areas = []
    for precision in precisions:
        runtime = open_runtime(bundle, "torch", None, precision)
        scores = predicting_rows(runtime, manifest)(checked)
        compare(f"torch in {precision}", scores, "onnxruntime", expected, _TOLERANCES[precision])
        if labels is not None:
            areas.append(auc(labels, next(iter(scores.values()))))
        for batch, baseline in baselines.items():
            before = None if runtime.device is None else _hits_and_keys(bundle, runtime.device)
            p50, p99 = _time(runtime, inputs, batch, shared)
            details = {"p99": p99}
            if runtime.device is not None:
                hits, keys = _hits_and_keys(bundle, runtime.device) - before
                details["hit % of stored keys"] = float(100 * hits / max(1, keys))
            work = f"{name}, torch in {precision}"
            if batch:
                work += f", {batch:,} candidates" if shared else f", batch {batch:,}"
            yield Result(work, p50, "us", baseline, "onnxruntime", as_speedup=True, details=details)
    if len(areas) == 2 and areas[0] is not None and areas[1] is not None:
        gap = abs(areas[1] - areas[0])
        yield Result(
            f"{name}, AUC in FP16 against FP32",
            gap,
            "apart",
            details={"AUC": areas[0]},
        )
