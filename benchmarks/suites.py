"""Chooses and runs the benchmarks of each suite."""

import logging
import os
import platform
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from hotrow.benchmarks.lookup.fully_cached import fully_cached
from hotrow.benchmarks.lookup.host import host_lookup, table_load
from hotrow.benchmarks.lookup.memory import memory
from hotrow.benchmarks.lookup.power_law import power_law
from hotrow.benchmarks.lookup.updates import live_updates
from hotrow.benchmarks.measure.report import Result
from hotrow.benchmarks.measure.tables import WIDTH, write_benchmark_table
from hotrow.benchmarks.models.conversion import conversion_memory, merged_columns
from hotrow.benchmarks.models.dlrm import dlrm
from hotrow.benchmarks.models.own_bundle import own_bundle
from hotrow.bundle.bundle import Bundle
from hotrow.common.errors import HotrowError
from hotrow.serving.runtimes.choice import why_torch_has_no_gpu

logger = logging.getLogger(__name__)

_USUAL = ("lookup", "dlrm", "host", "convert", "memory", "updates")
_WITHOUT_A_GPU = ("host", "convert", "stores", "training", "soak", "client", "releases")
# The usual soak of ten minutes then makes 1,000.
_RELEASES_FOR_EACH_SECOND = 1000 / 600


def describe_hardware() -> str:
    gpu = "no GPU" if why_torch_has_no_gpu() else torch.cuda.get_device_name(0)
    cores = f"{len(os.sched_getaffinity(0))} {platform.machine()} cores"
    return f"{gpu}, {cores}, PyTorch {torch.__version__}"


def _write_large_table(scratch: Path, rows: int) -> Path:
    if (needed := rows * WIDTH * 4) > (free := shutil.disk_usage(scratch).free):
        raise HotrowError(
            f"{scratch.parent} has {free:,} bytes free, but the large table needs {needed:,}; "
            "set TMPDIR or lower --rows"
        )
    write_benchmark_table(scratch / "large_table", rows)
    return scratch / "large_table"


def run_suite(suite: str, rows: int, soak_seconds: float) -> Iterator[Result]:
    """`rows` is the size of the large table, which the power-law, load and update runs share."""
    suites = set(_USUAL) if suite == "all" else {suite}
    if (why := why_torch_has_no_gpu()) and suite not in _WITHOUT_A_GPU:
        if suite != "all":
            raise HotrowError(f"`hotrow bench {suite}` needs a GPU, but {why}")
        logger.info(f"running the host and convert benchmarks only, as {why}")
        suites &= set(_WITHOUT_A_GPU)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory(prefix="hotrow-bench-") as folder:
        scratch = Path(folder)
        if "lookup" in suites:
            yield from fully_cached(scratch)
        if "dlrm" in suites:
            yield from dlrm(scratch)
            yield from merged_columns(scratch)
        if "zoo" in suites:
            from hotrow.benchmarks.models.zoo import zoo

            yield from zoo(scratch)
        if "ranking" in suites:
            from hotrow.benchmarks.serving.ranking import ranking

            yield from ranking(scratch)
        if "pooled" in suites:
            from hotrow.benchmarks.lookup.pooled import pooled_lookups

            yield from pooled_lookups(scratch)
        if "dlrm-v2" in suites:
            from hotrow.benchmarks.serving.dlrm_v2 import dlrm_v2

            yield from dlrm_v2(scratch)
        if "backend" in suites:
            from hotrow.benchmarks.serving.backend import served_dlrm

            yield from served_dlrm(scratch)
        if "convert" in suites:
            with tempfile.TemporaryDirectory(dir=scratch) as own:
                yield from conversion_memory(Path(own), rows)
        if "host" in suites:
            yield from host_lookup(scratch)
        if "memory" in suites:
            yield from memory(scratch)
        if "training" in suites:
            from hotrow.benchmarks.training.scaling import training

            yield from training(scratch)
        if "soak" in suites:
            from hotrow.benchmarks.soak.recovery import recovery
            from hotrow.benchmarks.soak.releases import killed_releases
            from hotrow.benchmarks.soak.steady import steady

            yield from steady(scratch, soak_seconds / 2)
            yield from recovery(scratch, soak_seconds / 2)
            count = max(round(soak_seconds * _RELEASES_FOR_EACH_SECOND), 10)
            yield from killed_releases(scratch, count, "onnxruntime" if why else "torch")
        if "releases" in suites:
            from hotrow.benchmarks.serving.releases import releases

            yield from releases(scratch, on_gpu=not why)
        if "client" in suites:
            from hotrow.benchmarks.serving.client import client_transports

            yield from client_transports(scratch)
        if "stores" in suites:
            from hotrow.benchmarks.stores.reads import store_reads

            yield from store_reads(scratch)
        if suites & {"lookup", "host", "updates"}:
            large_table = _write_large_table(scratch, rows)
            if "lookup" in suites:
                yield from power_law(large_table, rows)
            if "host" in suites:
                yield from table_load(large_table)
            if "updates" in suites:
                yield from live_updates(large_table, rows)


def run_on_inputs(
    suite: str, bundle: Path | None, data: Path | None, rows: int
) -> Iterator[Result]:
    """Run one of the suites that measure the user's bundle or data."""
    from hotrow.benchmarks.serving.throughput import serving_suite, tuning_gain

    with tempfile.TemporaryDirectory(prefix="hotrow-bench-") as scratch:
        if suite == "all" and bundle:
            yield from own_bundle(Bundle.open(bundle), data)
        elif suite == "serving" and bundle and data:
            yield from serving_suite(Bundle.open(bundle), data, rows)
        elif suite == "text" and bundle:
            yield tuning_gain(Bundle.open(bundle), Path(scratch), data)
        elif suite == "quality" and data and not bundle:
            from hotrow.benchmarks.models.fp8_accuracy import fp8_accuracy
            from hotrow.benchmarks.training.quality import quality

            yield from quality(Path(scratch), data)
            yield from fp8_accuracy(Path(scratch), data)
        else:
            raise HotrowError(
                "these options do not fit the suite: serving needs --bundle and --data, text needs "
                "--bundle, quality needs --data, and --bundle needs no suite"
            )
