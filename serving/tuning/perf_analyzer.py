"""Runs Triton's own load generator, as an independent check of a measurement."""

import csv
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from hotrow.client.transports.base import Endpoint
from hotrow.common.errors import HotrowError
from hotrow.serving.tuning.load import Point

_PROGRAM = "perf_analyzer"


def has_perf_analyzer() -> bool:
    return shutil.which(_PROGRAM) is not None


def perf_analyzer_command(
    url: str, model: str, data: Path, rows: int, concurrency: int
) -> list[str]:
    endpoint = Endpoint.parse(url)
    return [
        *(_PROGRAM, "-m", model, "-u", f"{endpoint.host}:{endpoint.port}"),
        *("-i", "grpc" if endpoint.is_grpc else "http", "--input-data", str(data)),
        *("-b", str(rows), "--concurrency-range", str(concurrency), "--percentile", "99"),
    ]


def run_perf_analyzer(command: Sequence[str], seconds: float) -> Point:
    """Return the mean of three windows of `seconds`, however much they differ."""
    with tempfile.TemporaryDirectory(prefix="hotrow-") as scratch:
        table = Path(scratch, "results.csv")
        timing = ["-p", str(round(seconds * 1000)), "--stability-percentage", "999"]
        done = subprocess.run([*command, *timing, "-f", table], capture_output=True, text=True)
        if done.returncode != 0 or not table.exists():
            last = (done.stdout + done.stderr).strip().splitlines()[-3:]
            raise HotrowError(f"{_PROGRAM} failed: {' '.join(last)}")
        (row,) = csv.DictReader(table.read_text().splitlines())
    p50, p99 = (float(row[f"{name} latency"]) / 1000 for name in ("p50", "p99"))
    return Point(int(row["Concurrency"]), float(row["Inferences/Second"]), p50, p99)
