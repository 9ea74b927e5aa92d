"""A server's memory: with one instance and with four, and over fifty reloads."""

import os
import shutil
import subprocess
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from hotrow.benchmarks.measure.process import memory_bytes
from hotrow.benchmarks.measure.report import Result
from hotrow.benchmarks.measure.tables import keys_of
from hotrow.bundle.bundle import Bundle
from hotrow.bundle.file_names import MANIFEST
from hotrow.bundle.table_files import KEY_FILE, VECTOR_FILE
from hotrow.client import Client
from hotrow.graph_surgery.analysis.sample_inputs import draw_inputs
from hotrow.serving.runtimes.choice import open_runtime
from hotrow.serving.triton.repository.planning import ServeOverrides, deploy_bundle
from hotrow.serving.triton.server.process import Address
from hotrow.serving.triton.server.serve import ServeOptions, Server, serving
from hotrow.serving.verify.checks import GPU_TOLERANCE
from hotrow.serving.verify.comparison import compare

_RELOADS, _SETTLING_RELOADS = 50, 3
_GB = 1e9


def host_bytes(server: Server) -> int:
    """Of this process and Triton's. A page that several share counts once, by its parts."""
    triton = Path("/proc", str(server.triton.process.pid))
    stubs = [pid for task in triton.glob("task/*/children") for pid in task.read_text().split()]
    return sum(
        memory_bytes(process / "smaps_rollup", "Pss") + memory_bytes(process / "status", "VmPTE")
        for process in (Path("/proc/self"), triton, *(Path("/proc", pid) for pid in stubs))
    )


def gpu_bytes() -> int:
    """Of every process on the first GPU, so nothing else should be using it."""
    query = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return int(subprocess.check_output(query)) << 20 if shutil.which(query[0]) else 0


def _cache_bytes(address: Address) -> float:
    with urllib.request.urlopen(f"http://{address.host}:{address.metrics_port}/metrics") as reply:
        lines = reply.read().decode().splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith("hotrow_cache_bytes"))


def _enlarged(bundle: Bundle, rows: int, folder: Path) -> Bundle:
    """The same scores from a first table of `rows` rows. The new ones are holes in its file."""
    first, *others = bundle.manifest.tables
    table = shutil.copytree(bundle.folder, folder) / bundle.table_folder(0).relative_to(
        bundle.folder
    )
    with (table / KEY_FILE).open("ab") as keys:
        keys_of(np.arange(rows - first.rows)).tofile(keys)
    os.truncate(table / VECTOR_FILE, rows * first.width * 4)
    tables = [first.model_copy(update={"rows": rows}), *others]
    bundle.manifest.model_copy(update={"tables": tables}).write(folder / MANIFEST)
    return Bundle.open(folder)


class _Checker:
    def __init__(self, bundle: Bundle) -> None:
        self._inputs = draw_inputs(bundle)
        self._expected = open_runtime(bundle, "onnxruntime", None, "fp32").predict(self._inputs)

    def __call__(self, client: Client) -> None:
        found = client.predict(self._inputs)
        compare("Triton", found, "onnxruntime", self._expected, GPU_TOLERANCE)


def instance_memory(bundle: Bundle, rows: int, scratch: Path) -> Result:
    large, check = _enlarged(bundle, rows, scratch / "large"), _Checker(bundle)
    overrides = ServeOverrides(
        settings={"instances": 1, "cache_fraction": 0.1, "precision": "fp32"}
    )
    host, details = {}, {}
    with serving([large], ServeOptions(Address.unused(), overrides, drain_seconds=0)) as server:
        for count in (1, 4):
            if count > 1:
                more = overrides.with_settings(instances=count)
                server.models.load(deploy_bundle(large, more, server.capabilities))
            with Client(server.address.url) as client, ThreadPoolExecutor(8) as pool:
                list(pool.map(check, [client] * 64))
            host[count] = host_bytes(server)
            details[f"host GB with {count}"] = host[count] / _GB
            details[f"GPU GB with {count}"] = gpu_bytes() / _GB
            details[f"cache GB with {count}"] = _cache_bytes(server.address) / _GB
    table_bytes = rows * bundle.manifest.tables[0].width * 4
    work, growth = "host memory, from 1 instance to 4", (host[4] - host[1]) / _GB
    return Result(work, growth, "GB", table_bytes / _GB, "GB of table", details=details)


def reload_memory(bundle: Bundle) -> Result:
    """Under traffic that is never retried, so that one failed request ends the benchmark."""
    check, stopping, used = _Checker(bundle), threading.Event(), []

    def keep_calling(client: Client) -> int:
        requests = 0
        while not stopping.wait(0.01):
            check(client)
            requests += 1
        return requests

    with (
        serving([bundle], ServeOptions(Address.unused(), drain_seconds=0)) as server,
        Client(server.address.url, retries=0) as client,
        ThreadPoolExecutor(1) as pool,
    ):
        (deployment,) = server.models.deployments.values()
        traffic = pool.submit(keep_calling, client)
        try:
            for reloads in (_SETTLING_RELOADS, _RELOADS):
                for _ in range(reloads):
                    server.models.load(deployment)
                used.append((host_bytes(server) / 1e6, gpu_bytes() / 1e6))
        finally:
            stopping.set()
    (host_before, gpu_before), (host, gpu) = used
    details = {"requests": traffic.result(), "GPU MB before": gpu_before, "GPU MB after": gpu}
    work = f"host memory after {_RELOADS} reloads"
    return Result(work, host, "MB", host_before, "MB before", details=details)
