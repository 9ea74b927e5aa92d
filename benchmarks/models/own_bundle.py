"""Times the user's bundle on the user's rows. A call takes NumPy arrays and returns them."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from hotrow.benchmarks.measure.report import Result
from hotrow.benchmarks.measure.timing import time_calls
from hotrow.bundle.bundle import Bundle
from hotrow.bundle.signature import Arrays, join_batches
from hotrow.common.errors import HotrowError
from hotrow.common.metrics import auc
from hotrow.features.encoding.encoder import encoding_of
from hotrow.graph_surgery.analysis.sample_inputs import draw_inputs
from hotrow.plugin.lookup.table import open_tables
from hotrow.serving.runtimes.base import Precision, Runtime
from hotrow.serving.runtimes.choice import open_runtime, why_torch_has_no_gpu
from hotrow.serving.scoring.inputs import read_inputs
from hotrow.serving.verify.checks import GPU_TOLERANCE
from hotrow.serving.verify.comparison import compare

_CALLS = 200
_MOST_ROWS = 2_000_000
_TOLERANCES: dict[Precision, float] = {"fp32": GPU_TOLERANCE, "fp16": 2e-2}


def _read(bundle: Bundle, data: Path | None) -> tuple[Arrays, np.ndarray | None]:
    if data is None:
        return draw_inputs(bundle), None
    batches, labels, rows = [], [], 0
    for inputs, batch_labels in read_inputs(data, encoding_of(bundle)):
        batches.append(bundle.manifest.conform(inputs))
        if batch_labels is not None:
            labels.append(batch_labels)
        rows += len(next(iter(inputs.values())))
        if rows >= _MOST_ROWS:
            break
    if rows == 0:
        raise HotrowError(f"{data}: found no rows to score")
    return join_batches(batches), np.concatenate(labels) if labels else None


def _time(runtime: Runtime, inputs: Arrays, batch: int | None) -> tuple[float, float]:
    """Calls walk through the rows in order, and start again at the end."""
    feed = dict(inputs)

    def prepare(number: int) -> None:
        if batch:
            rows = np.arange(number * batch, (number + 1) * batch)
            feed.update({name: array.take(rows, 0, mode="wrap") for name, array in inputs.items()})

    timing = time_calls(lambda _: runtime.predict(feed), _CALLS, prepare=prepare)
    return timing.p50, timing.p99


def _hits_and_keys(bundle: Bundle, device: int) -> np.ndarray:
    counters = [table.cache(device).counters() for table in open_tables(bundle)]
    return np.array([sum(c.hits for c in counters), sum(c.hits + c.misses for c in counters)])


def own_bundle(bundle: Bundle, data: Path | None) -> Iterator[Result]:
    inputs, labels = _read(bundle, data)
    name, limit = bundle.manifest.model, bundle.config.max_batch_size
    batches = sorted({min(32, limit), limit}) if bundle.manifest.is_batched else [None]
    reference = open_runtime(bundle, "onnxruntime", None, "fp32")
    expected = reference.predict(inputs)
    baselines = {batch: _time(reference, inputs, batch)[0] for batch in batches}
    precisions: list[Precision] = ["fp32"] if why_torch_has_no_gpu() else ["fp32", "fp16"]
    areas = []
    for precision in precisions:
        runtime = open_runtime(bundle, "torch", None, precision)
        scores = runtime.predict(inputs)
        compare(f"torch in {precision}", scores, "onnxruntime", expected, _TOLERANCES[precision])
        if labels is not None:
            areas.append(auc(labels, next(iter(scores.values()))))
        for batch, baseline in baselines.items():
            before = None if runtime.device is None else _hits_and_keys(bundle, runtime.device)
            p50, p99 = _time(runtime, inputs, batch)
            details = {"p99": p99}
            if runtime.device is not None:
                hits, keys = _hits_and_keys(bundle, runtime.device) - before
                details["hit % of stored keys"] = float(100 * hits / max(1, keys))
            work = f"{name}, torch in {precision}" + (f", batch {batch:,}" if batch else "")
            yield Result(work, p50, "us", baseline, "onnxruntime", as_speedup=True, details=details)
    if len(areas) == 2 and areas[0] is not None and areas[1] is not None:
        gap = abs(areas[1] - areas[0])
        yield Result(
            f"{name}, AUC in FP16 against FP32",
            gap,
            "apart",
            details={"AUC": areas[0]},
        )
