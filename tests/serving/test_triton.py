"""A real tritonserver, on loopback. With a GPU, these run on it."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException

import hotrow
from hotrow.hps_config.bundle import Bundle
from hotrow.plugin import _native
from hotrow.serving.triton.installation import ensure_triton
from hotrow.serving.triton.process import Address
from hotrow.serving.triton.serve import ServeOptions, serving
from hotrow.serving.verify import draw_inputs
from hotrow.training.dataset import Dataset
from support.cli import COMMAND, hotrow_error, read_scores
from support.cli import hotrow as cli
from support.graphs import assert_close, save_model, to_bundle, weights

SMALL_TABLE = weights(5, 4)


@pytest.fixture(scope="module", autouse=True)
def installed():
    ensure_triton()


@pytest.fixture(scope="module")
def server(fixtures, tmp_path_factory):
    text = """(int64[N, 2] k) => (float[N, 2, 4] y) {
        a = Gather(t, k) b = Gather(small, k) y = Add(a, b) }"""
    source = save_model(
        tmp_path_factory.mktemp("a folder"), text, t=np.zeros((9, 4), np.float32), small=SMALL_TABLE
    )
    bundles = [Bundle.open(fixtures / "bundle_v1"), Bundle.open(to_bundle(source, min_rows=9)[0])]
    with serving(bundles, ServeOptions(Address.unused())) as running:
        yield running


def group_of(leader):
    members = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            state, _, group = stat.read_text().rpartition(")")[2].split()[:3]
            members += [stat.parent] if int(group) == leader and state != "Z" else []
    return members


def test_threads_share_a_client_and_large_calls_are_split(server, fixtures):
    bundle = fixtures / "bundle_v1"
    inputs, local = draw_inputs(Bundle.open(bundle)), hotrow.load(bundle, "onnxruntime")
    picks = [np.arange(n, 2 * n) % 777 for n in (0, 3000, *range(1, 200))]
    batches = [{name: array[rows] for name, array in inputs.items()} for rows in picks]
    with hotrow.Client(server.address.url, "fixture") as client, ThreadPoolExecutor(8) as pool:
        for batch, found in zip(batches, pool.map(client.predict, batches), strict=True):
            assert_close(found, local.predict(batch))
    with triton.InferenceServerClient(server.address.url) as plain:
        assert "dynamic_batching" in plain.get_model_config("fixture")


def test_score_through_the_server(server, fixtures, tmp_path):
    cli(
        "score",
        fixtures / "rows.tsv",
        "--url",
        server.address.url,
        "--model",
        "fixture",
        "--out",
        tmp_path / "o.csv",
    )
    np.testing.assert_allclose(
        read_scores(tmp_path / "o.csv"), read_scores(fixtures / "scores_v1.csv"), atol=1e-5
    )


def test_plain_json_works_too(server):
    body = {"inputs": [{"name": "k", "datatype": "INT64", "shape": [1, 2], "data": [4, 0]}]}
    with urllib.request.urlopen(
        f"http://{server.address.url}/v2/models/m/infer", json.dumps(body).encode()
    ) as reply:
        np.testing.assert_allclose(
            json.load(reply)["outputs"][0]["data"], SMALL_TABLE[[4, 0]].ravel()
        )


def test_a_bad_request_fails_alone(server, no_gpu):
    client = hotrow.Client(server.address.url, "m")

    def call(key):
        try:
            return client.predict({"k": [[key, key]]})["y"][0, 0].tolist()
        except hotrow.HotrowError as error:
            return "out of data bounds" in str(error)

    keys = [0, 1, 99, 3] * 30
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(call, keys)) == [k == 99 or SMALL_TABLE[k].tolist() for k in keys]


def test_a_wrong_shape_is_named_by_the_client_and_by_the_server(server):
    keys = np.zeros((1, 3), np.int64)
    with pytest.raises(
        hotrow.HotrowError, match=r"input k: found shape \[1, 3\], expected \[-1, 2\]"
    ):
        hotrow.Client(server.address.url, "m").predict({"k": keys})
    with (
        triton.InferenceServerClient(server.address.url) as plain,
        pytest.raises(InferenceServerException, match="unexpected shape"),
    ):
        plain.infer("m", [triton.InferInput("k", [1, 3], "INT64").set_data_from_numpy(keys)])


def test_the_client_names_the_models_or_the_missing_server(server):
    with pytest.raises(hotrow.HotrowError, match=r"found models \['fixture', 'm'\]"):
        hotrow.Client(server.address.url)
    with pytest.raises(hotrow.HotrowError, match="found no answer"):
        hotrow.Client(Address.unused().url)
    with pytest.raises(hotrow.HotrowError, match="expected HOST:PORT"):
        hotrow.Client("localhost")


def test_it_listens_on_loopback_with_the_plugin_preloaded_and_the_tables_shared(server):
    address = server.address
    sockets = [
        line.split()
        for name in ("tcp", "tcp6")
        for line in Path("/proc/net", name).read_text().splitlines()[1:]
    ]
    for port in (address.http_port, address.grpc_port, address.metrics_port):
        hosts = [
            s[1].split(":")[0] for s in sockets if s[1].endswith(f":{port:04X}") and s[3] == "0A"
        ]
        assert hosts
        assert all(host.endswith("0100007F") for host in hosts)
    assert "libhps_plugin.so" in Path(f"/proc/{server.process.pid}/maps").read_text()

    def segments(process):
        return {
            line.split()[4]
            for line in (process / "maps").read_text().splitlines()
            if "memfd:hotrow" in line
        }

    attached = set().union(*map(segments, group_of(server.process.pid)))
    assert len(attached) == 3
    assert attached <= segments(Path("/proc/self"))


@contextlib.contextmanager
def serve_command(bundle, scratch, *options):
    address = Address.unused()
    ports = [
        f"--{name}-port={getattr(address, f'{name}_port')}" for name in ("http", "grpc", "metrics")
    ]
    environment = os.environ | {"TMPDIR": str(scratch)}
    with subprocess.Popen(
        [*COMMAND, "serve", bundle, *ports, *options], stdout=subprocess.PIPE, env=environment
    ) as process:
        try:
            assert process.stdout.readline().startswith(b"ready")
            yield process, address
        finally:
            process.terminate()


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_no_process_is_left_behind(bundle, tmp_path, stop):
    with serve_command(bundle, tmp_path, "--runtime=onnxruntime") as (process, _):
        children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text()
        leader = int(children)
        assert len(group_of(leader)) >= 2
        process.send_signal(stop)
        assert process.wait() == (-stop if stop == signal.SIGKILL else 0)
    deadline = time.monotonic() + 60
    while group_of(leader):
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_a_tensor_with_only_a_batch_axis_keeps_its_rank(tmp_path):
    text = "(int64[N] k) => (float[N, 4] y) { y = Gather(t, k) }"
    bundle, _ = to_bundle(save_model(tmp_path, text, t=SMALL_TABLE))
    keys = np.arange(3000) % 5
    with (
        serving([Bundle.open(bundle)], ServeOptions(Address.unused())) as running,
        hotrow.Client(running.address.url) as client,
    ):
        assert_close(client.predict({"k": keys}), {"y": SMALL_TABLE[keys]})


def test_a_port_in_use_is_named(bundle):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"127.0.0.1:{port} (--http-port)" in hotrow_error(
            "serve", bundle, "--http-port", port
        )


def test_a_model_that_cannot_load_gives_its_cause(bundle):
    (bundle / "model.onnx").write_bytes(b"\xff" * 10)
    with (
        pytest.raises(hotrow.HotrowError, match="not an ONNX model"),
        serving([Bundle.open(bundle)], ServeOptions(Address.unused())),
    ):
        pass


@pytest.mark.gpu
def test_real_rows_through_triton_on_the_gpu(criteo_demo, real_data, tmp_path):
    bundle = shutil.copytree(criteo_demo / "dlrm", tmp_path / "dlrm")
    inputs = Dataset.read(real_data / "criteo" / "train_10k.tsv").test.inputs
    expected = hotrow.load(bundle, "onnxruntime").predict(inputs)
    with serve_command(bundle, tmp_path, "--gpus=0", "--runtime=torch", "--save-hot-keys") as (
        _,
        address,
    ):
        found = hotrow.Client(address.url).predict(inputs)
    print(f"Triton within {np.abs(found['output_1'] - expected['output_1']).max():.1e} of the CPU")
    assert_close(found, expected, 1e-4)
    rows = Bundle.open(bundle).manifest.tables[0].rows
    assert len(_native.read_hot_keys(str(bundle / "tables" / "embedding"))) == round(0.2 * rows)
