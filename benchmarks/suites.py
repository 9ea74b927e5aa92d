"""Which benchmarks each suite runs."""

import os
import platform
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from hotrow.benchmarks.dlrm import dlrm
from hotrow.benchmarks.host import host_lookup, table_load
from hotrow.benchmarks.report import Result
from hotrow.benchmarks.scene_a import scene_a
from hotrow.benchmarks.scene_b import scene_b
from hotrow.benchmarks.tables import WIDTH, write_benchmark_table
from hotrow.common.errors import HotrowError
from hotrow.common.progress import remark
from hotrow.serving.runtimes.choice import why_torch_has_no_gpu


def describe_hardware() -> str:
    gpu = "no GPU" if why_torch_has_no_gpu() else torch.cuda.get_device_name(0)
    cores = f"{len(os.sched_getaffinity(0))} {platform.machine()} cores"
    return f"{gpu}, {cores}, PyTorch {torch.__version__}"


def _write_large_table(scratch: Path, rows: int) -> Path:
    if (needed := rows * WIDTH * 4) > (free := shutil.disk_usage(scratch).free):
        raise HotrowError(
            f"{scratch.parent}: found {free} bytes free, expected {needed} for scene B's table; "
            "set TMPDIR or lower --rows"
        )
    write_benchmark_table(scratch / "scene_b", rows)
    return scratch / "scene_b"


def run_suite(suite: str, rows: int) -> Iterator[Result]:
    """`rows` is the size of scene B's table, which the load benchmark uses too."""
    suites = {"lookup", "dlrm", "host"} if suite == "all" else {suite}
    if (why := why_torch_has_no_gpu()) and suite != "host":
        if suite != "all":
            raise HotrowError(f"`hotrow bench {suite}` needs a GPU, but {why}")
        remark(f"running the host benchmarks only, as {why}")
        suites = {"host"}
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory(prefix="hotrow-bench-") as folder:
        scratch = Path(folder)
        if "lookup" in suites:
            yield from scene_a(scratch)
        if "dlrm" in suites:
            yield from dlrm(scratch)
        if "host" in suites:
            yield from host_lookup(scratch)
        if suites & {"lookup", "host"}:
            large_table = _write_large_table(scratch, rows)
            if "lookup" in suites:
                yield from scene_b(large_table, rows)
            if "host" in suites:
                yield from table_load(large_table)
