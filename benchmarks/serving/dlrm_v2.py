"""DLRM-v2's shape with its full tables in int8: loading them, scoring in process, and serving."""

import shutil
from collections.abc import Iterator
from pathlib import Path

from hotrow.benchmarks.lookup.host import table_load
from hotrow.benchmarks.measure.dlrm_v2_tables import FULL_ROWS, Tables
from hotrow.benchmarks.measure.process import release_gpu_memory
from hotrow.benchmarks.measure.report import Result
from hotrow.benchmarks.models.dlrm_v2 import TOLERANCES, Scene, in_process
from hotrow.benchmarks.serving.callers import Calls, client_rate
from hotrow.bundle.bundle import Bundle
from hotrow.serving.triton.repository.planning import ServeOverrides
from hotrow.serving.triton.server.process import Address
from hotrow.serving.triton.server.serve import ServeOptions, serving

_ROWS, _CALLERS, _PROCESSES, _DISTINCT_CALLS = 4096, 16, 8, 8


def served(scene: Scene, bundle: Bundle) -> Result:
    inputs, expected = scene.calls(_ROWS, _DISTINCT_CALLS)
    overrides = ServeOverrides(settings={"precision": "fp16"})
    with serving([bundle], ServeOptions(Address.unused(), overrides, drain_seconds=0)) as server:
        calls = Calls(
            server.address.url, bundle.manifest.model, inputs, expected, TOLERANCES["fp16"]
        )
        rate = client_rate(calls, _CALLERS, _PROCESSES)
    return Result(f"DLRM-v2, fp16, served to {_CALLERS} x {_ROWS:,} pairs", rate, "pairs/s")


def dlrm_v2(scratch: Path) -> Iterator[Result]:
    scene = Scene(Tables(FULL_ROWS, "int8"))
    folders = scene.tables.write(scratch)
    yield from table_load(*folders)
    bundle = scene.write_bundle(scratch / "dlrm_v2", folders)
    for folder in folders:
        shutil.rmtree(folder)
    yield from in_process(scene, bundle)
    release_gpu_memory()
    yield served(scene, bundle)
