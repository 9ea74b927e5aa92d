"""Through Triton: scoring a file of raw rows, and tuning."""

import itertools
import logging
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow.csv as arrow_csv

from hotrow.benchmarks.measure.report import Result
from hotrow.benchmarks.serving.memory import instance_memory, reload_memory
from hotrow.bundle.bundle import Bundle
from hotrow.bundle.file_names import TEXT
from hotrow.common.errors import HotrowError
from hotrow.serving.runtimes.choice import open_runtime
from hotrow.serving.triton.repository.planning import ServeOverrides
from hotrow.serving.triton.server.process import Address
from hotrow.serving.triton.server.serve import ServeOptions, serving
from hotrow.serving.tuning.search import Budget
from hotrow.serving.tuning.tune import Goal, tune
from hotrow.serving.tuning.workload import workload
from hotrow.serving.verify.checks import GPU_TOLERANCE
from hotrow.serving.verify.comparison import compare
from hotrow.text.triton.ensemble import text_ensemble_of

logger = logging.getLogger(__name__)

_SCORED_BYTES = 8 << 30
_MAX_BATCH = 4096
_SETTINGS = {"max_batch": _MAX_BATCH, "precision": "fp32", "dynamic_batching": True}


class _Rows:
    def __init__(self, bundle: Bundle, data: Path) -> None:
        self.inputs = workload(bundle, data)
        self.expected = open_runtime(bundle, "onnxruntime", None, "fp32").predict(self.inputs)


def scoring_rate(address: Address, data: Path, rows: _Rows, scratch: Path) -> Result:
    """The whole command, start-up included, on copies of `data`, which must have no header."""
    log, out, text = scratch / f"log{data.suffix}", scratch / "scores.csv", data.read_bytes()
    with log.open("wb") as file:
        file.writelines(itertools.repeat(text, -(-_SCORED_BYTES // len(text))))
    command = [sys.executable, "-m", "hotrow", "score", log, "--url", address.url, "--out", out]
    started = time.monotonic()
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    seconds = time.monotonic() - started
    if done.returncode != 0:
        raise HotrowError(f"`hotrow score` failed: {done.stderr.strip()}")
    logger.info(done.stdout)
    expected = next(iter(rows.expected.values()))[:, 0]
    scores = arrow_csv.read_csv(out)["score"].to_numpy().reshape(-1, text.count(b"\n"))
    found = scores[:, : len(expected)]
    wanted = np.broadcast_to(expected, found.shape)
    compare("`hotrow score`", {"score": found}, "onnxruntime", {"score": wanted}, GPU_TOLERANCE)
    details = {"rows": scores.size, "seconds": seconds}
    return Result("score, file to file", scores.size / seconds, "rows/s", details=details)


def tuning_gain(bundle: Bundle, scratch: Path, data: Path | None = None) -> Result:
    p99_ms = 50 if (bundle.folder / TEXT).exists() else 10
    goal = Goal(Budget(p99_ms, seconds=0.5), rows=1, tolerance=0.005)
    overrides = ServeOverrides(ensemble_of=text_ensemble_of)
    inputs = workload(bundle, data, text_ensemble_of(bundle))
    outcome = tune(bundle, overrides, inputs, goal, scratch / "rows.json")
    best = outcome.winner.best
    assert best is not None
    details = {"p99 ms": best.p99_ms, "callers": best.concurrency}
    if outcome.baseline.best:
        details["default p99 ms"] = outcome.baseline.best.p99_ms
    if outcome.by_perf_analyzer:
        details["by perf_analyzer"] = outcome.by_perf_analyzer.rows_per_second
    work, baseline = f"tuned, single rows, p99 within {p99_ms} ms", outcome.baseline.rate
    return Result(work, best.rows_per_second, "rows/s", baseline, "defaults", details=details)


def _rates(bundle: Bundle, data: Path, scratch: Path) -> Iterator[Result]:
    rows, options = (
        _Rows(bundle, data),
        ServeOptions(Address.unused(), ServeOverrides(settings=_SETTINGS)),
    )
    with serving([bundle], options) as server:
        yield scoring_rate(server.address, data, rows, scratch)
    yield tuning_gain(bundle, scratch)


def serving_suite(bundle: Bundle, data: Path, table_rows: int) -> Iterator[Result]:
    """`bundle` was trained on rows like those of `data`, which is text with no header."""
    with tempfile.TemporaryDirectory(prefix="hotrow-bench-") as scratch:
        yield from _rates(bundle, data, Path(scratch))
        yield instance_memory(bundle, table_rows, Path(scratch))
    yield reload_memory(bundle)
