import contextlib
import os
import shutil
import subprocess
import threading
import urllib.request
from pathlib import Path

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from hotrow.bundle.bundle import writing_bundle
from hotrow.graph_surgery.convert import convert
from hotrow.serving.triton.installation import ensure_triton
from hotrow.serving.triton.server.process import Address
from support.cli import COMMAND
from support.graphs import save_model, to_bundle, weights

SMALL_TABLE = weights(5, 4)
IN_ROCKSDB = {
    "volatile_db": {"num_partitions": 1, "overflow_margin": 10},
    "persistent_db": {"type": "rocks_db", "path": "../rocksdb"},
}


def lookup_bundle(folder, table, scale=1, name="m"):
    """A model whose answer for keys k [N, 2] is table[k] * scale."""
    folder.mkdir(exist_ok=True)
    text = "(int64[N, 2] k) => (float[N, 2, 4] y) { rows = Gather(t, k) y = Mul(rows, scale) }"
    source = save_model(folder, text, t=table, scale=np.float32(scale))
    with writing_bundle(folder / "bundle") as draft:
        convert(source, draft, name=name)
    return folder / "bundle"


def picky_bundle(folder):
    """A model "m" that gives SMALL_TABLE[k], and fails on the CPU for a key outside that."""
    text = """(int64[N, 2] k) => (float[N, 2, 4] y) {
        a = Gather(t, k) b = Gather(small, k) y = Add(a, b) }"""
    source = save_model(folder, text, t=np.zeros((9, 4), np.float32), small=SMALL_TABLE)
    return to_bundle(source, min_rows=9)[0]


def port_flags(address):
    return [f"--{n}-port={getattr(address, f'{n}_port')}" for n in ("http", "grpc", "metrics")]


@contextlib.contextmanager
def serve_command(scratch, *arguments):
    ensure_triton()
    address = Address.unused()
    with subprocess.Popen(
        [*COMMAND, "serve", "--drain-seconds=1", *port_flags(address), *map(str, arguments)],
        stdout=subprocess.PIPE,
        env=os.environ | {"TMPDIR": str(scratch)},
    ) as process:
        try:
            assert process.stdout.readline().startswith(b"ready")
            yield process, address
        finally:
            process.terminate()


def triton_of(serve_process):
    children = Path(f"/proc/{serve_process.pid}/task/{serve_process.pid}/children").read_text()
    return int(children.split()[0])


def group_of(leader):
    members = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            state, _, group = stat.read_text().rpartition(")")[2].split()[:3]
            members += [stat.parent] if int(group) == leader and state != "Z" else []
    return members


def answers(url):
    try:
        with urllib.request.urlopen(url, timeout=5) as reply:
            return reply.status == 200
    except OSError:
        return False


def scrape(address):
    with urllib.request.urlopen(f"http://{address.host}:{address.metrics_port}/metrics") as reply:
        families = text_string_to_metric_families(reply.read().decode())
    return [sample for family in families for sample in family.samples]


@contextlib.contextmanager
def traffic(call, threads=2):
    """Yields the growing list of what `call` returns. No call may fail."""
    results, failures, stop = [], [], threading.Event()

    def work():
        while not stop.wait(0.005):
            try:
                results.append(call())
            except Exception as error:
                failures.append(error)

    workers = [threading.Thread(target=work) for _ in range(threads)]
    for worker in workers:
        worker.start()
    try:
        yield results
    finally:
        stop.set()
        for worker in workers:
            worker.join()
    assert not failures, failures[:3]


def compile_preload(name, folder, *libraries, area="serving"):
    """A library from tests/AREA/native, for LD_PRELOAD."""
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    tests, library = Path(__file__).parents[1], folder / f"{name}.so"
    flags = ["-std=c++17", "-shared", "-fPIC", f"-I{tests.parent / 'plugin'}", "-o", library]
    source = tests / area / "native" / f"{name}.cpp"
    subprocess.run(["g++", *flags, source, *libraries, "-ldl"], check=True)
    return str(library)
