"""A real tritonserver, on loopback. With a GPU, these run on it."""

import json
import re
import signal
import socket
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np
import pytest
import tritonclient.grpc as triton_grpc
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException

import hotrow
from hotrow.bundle.bundle import Bundle
from hotrow.client import UnavailableError
from hotrow.graph_surgery.analysis.sample_inputs import draw_inputs
from hotrow.plugin import _native
from hotrow.plugin.lookup.memory_plan import plan_memory
from hotrow.serving.triton.installation import ensure_triton
from hotrow.serving.triton.server.process import Address
from hotrow.serving.triton.server.serve import ServeOptions, serving
from support.cli import hotrow_error
from support.graphs import assert_close, save_model, to_bundle
from support.serving import (
    SMALL_TABLE,
    compile_preload,
    group_of,
    scrape,
    serve_command,
    triton_of,
)
from support.tables import segments
from support.waiting import eventually, frozen


@pytest.fixture(scope="module", autouse=True)
def installed():
    ensure_triton()


def post(server, path, body):
    with urllib.request.urlopen(f"http://{server.address.url}/v2/{path}", body) as reply:
        return json.load(reply)


def test_plain_json_works_too(server):
    body = {"inputs": [{"name": "k", "datatype": "INT64", "shape": [1, 2], "data": [4, 0]}]}
    reply = post(server, "models/m/versions/1/infer", json.dumps(body).encode())
    np.testing.assert_allclose(reply["outputs"][0]["data"], SMALL_TABLE[[4, 0]].ravel())


def test_plain_tritonclient_works_too(server):
    keys = np.array([[1, 2]])
    with triton.InferenceServerClient(server.address.url) as plain:
        assert {entry["name"] for entry in plain.get_model_repository_index()} == {"fixture", "m"}
        reply = plain.infer(
            "m", [triton.InferInput("k", [1, 2], "INT64").set_data_from_numpy(keys)]
        )
        np.testing.assert_array_equal(reply.as_numpy("y"), SMALL_TABLE[keys])
        with pytest.raises(InferenceServerException, match="unexpected shape"):
            plain.infer("m", [triton.InferInput("k", [2, 1], "INT64").set_data_from_numpy(keys.T)])


def test_requests_add_nothing_to_the_log(server):
    before = server.triton.log.read_text()
    with hotrow.Client(server.address.url, "m") as client:
        for _ in range(3):
            client.predict({"k": [[0, 1]]})
    assert server.triton.log.read_text() == before


@pytest.mark.parametrize("protocol", [triton, triton_grpc], ids=["HTTP", "gRPC"])
def test_the_ports_offer_no_way_to_load_or_unload(server, protocol):
    port = server.address.http_port if protocol is triton else server.address.grpc_port
    with protocol.InferenceServerClient(f"{server.address.host}:{port}") as plain:
        for order in (
            lambda: plain.load_model("m"),
            lambda: plain.unload_model("m"),
            lambda: plain.unload_model("m", unload_dependents=True),
        ):
            with pytest.raises(InferenceServerException, match="not allowed here"):
                order()


def test_a_triton_without_the_gate_is_stopped(monkeypatch):
    monkeypatch.setattr(
        "hotrow.serving.triton.server.launch.preloaded_libraries",
        lambda: [Path(hotrow.plugin.library_path())],
    )
    monkeypatch.setattr("hotrow.serving.triton.server.process._GATE_SECONDS", 0.2)
    with (
        pytest.raises(hotrow.HotrowError, match="no answer from libhotrow_gate"),
        serving([], ServeOptions(Address.unused())),
    ):
        pass


@pytest.mark.parametrize("join_calls", [False, True], ids=["in Triton", "in the client"])
def test_a_bad_request_fails_alone_in_a_batch(server, no_gpu, join_calls):
    def call(key):
        try:
            return client.predict({"k": [[key, key]]})["y"][0, 0].tolist()
        except hotrow.HotrowError as error:
            return "out of data bounds" in str(error)

    keys = [0, 1, 99, 3] * 30
    client = hotrow.Client(server.address.url, "m", join_calls=join_calls)
    with client, ThreadPoolExecutor(8) as pool:
        assert list(pool.map(call, keys)) == [k == 99 or SMALL_TABLE[k].tolist() for k in keys]


def test_no_key_can_fail_a_lookup(server, fixtures):
    bundle = fixtures / "bundle_v1"
    extremes = np.array([0, -1, 2**63 - 1, -(2**63), 2**32, -(2**31)])
    inputs = {name: array[:6] for name, array in draw_inputs(Bundle.open(bundle)).items()}
    inputs["categorical_features"][:, ::2] = extremes[:, None]
    with hotrow.Client(server.address.url, "fixture") as client:
        assert_close(client.predict(inputs), hotrow.load(bundle, "onnxruntime").predict(inputs))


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
    leader = server.triton.process.pid
    assert "libhps_plugin.so" in Path(f"/proc/{leader}/maps").read_text()
    attached = {inode for member in group_of(leader) for inode in segments(member.name)}
    assert len(attached) == 3
    assert attached <= segments()


def test_tritons_threads_share_a_few_malloc_arenas(server):
    """Each arena but the main one is a nameless mapping that starts at a multiple of 64 MiB."""
    maps = Path(f"/proc/{server.triton.process.pid}/maps").read_text()
    starts = re.findall(r"^(\w+)-\w+ rw-p 0+ 00:00 0 *$", maps, re.MULTILINE)
    assert 0 < sum(int(start, 16) % (64 << 20) == 0 for start in starts) <= 10


def test_tables_appear_on_the_metrics_port(server, fixtures):
    rows = {
        sample.labels["table"]: sample.value
        for sample in scrape(server.address)
        if sample.name == "hotrow_table_rows" and sample.labels["model"] == "fixture"
    }
    assert rows == {t.name: t.rows for t in Bundle.open(fixtures / "bundle_v1").manifest.tables}


def test_the_python_backends_overload_is_refused_at_once_and_a_retry_gets_through(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("HOTROW_COMPILE", "0")
    # A tensor with only a batch axis keeps its rank, so nothing is batched; the bound still holds.
    text = "(int64[N] k) => (float[N, 4] y) { y = Gather(t, k) }"
    bundle, _ = to_bundle(save_model(tmp_path, text, t=SMALL_TABLE))
    keys = np.arange(3000) % 5

    def call(client):
        try:
            assert_close(client.predict({"k": keys}), {"y": SMALL_TABLE[keys]})
        except UnavailableError as error:
            return str(error)

    with serve_command(tmp_path, bundle, "--max-queue=2", "--runtime=torch") as (process, address):
        leader = triton_of(process)
        (stub,) = (int(p.name) for p in group_of(leader) if int(p.name) != leader)
        impatient = hotrow.Client(address.url, retries=0)
        patient = hotrow.Client(address.url, retries=20)
        assert impatient.predict({"k": keys[:0]})["y"].shape == (0, 4)
        with impatient, patient, ThreadPoolExecutor(13) as pool:
            # Shorter than the second after which Triton takes a stub for dead.
            with frozen(stub):
                calls = [pool.submit(call, impatient) for _ in range(12)]
                eventually(lambda: any(each.done() for each in calls))
                retried = pool.submit(call, patient)
            wait([*calls, retried])
            counted = [
                s.value for s in scrape(address) if s.name == "hotrow_requests_refused_total"
            ]
    refusals = list(filter(None, (each.result() for each in calls)))
    assert 0 < len(refusals) < len(calls)
    assert all("holds 2 requests; try again (HTTP 503)" in refusal for refusal in refusals)
    assert counted[0] >= len(refusals)
    assert retried.result() is None


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_a_stop_answers_the_waiting_requests_and_leaves_no_process(bundle, tmp_path, stop):
    inputs = {name: array[:1] for name, array in draw_inputs(Bundle.open(bundle)).items()}
    options = ("--runtime=onnxruntime", "--queue-delay-us=1500000", "--drain-seconds=10")

    def waiting():
        return sum(s.value for s in scrape(address) if s.name == "hotrow_requests_waiting")

    with serve_command(tmp_path, bundle, *options) as (process, address):
        leader = triton_of(process)
        clients = [hotrow.Client(url, retries=0) for url in (address.url, address.grpc_url)]
        with clients[0], clients[1], ThreadPoolExecutor() as pool:
            calls = [pool.submit(client.predict, inputs) for client in clients]
            eventually(lambda: waiting() == 2)
            process.send_signal(stop)
        for call in calls:
            assert_close(call.result(), hotrow.load(bundle, "onnxruntime").predict(inputs))
        assert process.wait() == (-stop if stop == signal.SIGKILL else 0)
    eventually(lambda: not group_of(leader))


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
def test_instances_on_the_gpu_agree_with_the_cpu_and_count_every_key(bundle, tmp_path, compiling):
    opened = Bundle.open(bundle)
    inputs = draw_inputs(opened)
    expected = hotrow.load(bundle, "onnxruntime").predict(inputs)

    def looked_up():
        names = [f"hotrow_cache_{name}_total" for name in ("hits", "misses", "absent")]
        samples = [s for s in scrape(address) if s.labels.get("table") == "embedding"]
        return sum(sample.value for sample in samples if sample.name in names)

    options = ("--gpus=0", "--instances=2", "--runtime=torch", "--save-hot-keys")
    with serve_command(tmp_path, bundle, *options, "--drain-seconds=10") as (_, address):
        with hotrow.Client(address.url) as client, ThreadPoolExecutor(4) as pool:
            for found in pool.map(client.predict, [inputs] * 20):
                assert_close(found, expected, 1e-4)
        eventually(lambda: looked_up() == 20 * inputs["categorical_features"].size, 10)
    assert len(_native.read_hot_keys(str(bundle / "tables" / "embedding"))) > 0


@pytest.mark.gpu
def test_one_instance_saves_a_hot_key_for_each_cached_row(bundle, tmp_path, compiling):
    opened = Bundle.open(bundle)
    options = ("--gpus=0", "--runtime=torch", "--cache-fraction=0.2", "--save-hot-keys")
    with (
        serve_command(tmp_path, bundle, *options, "--drain-seconds=10") as (_, address),
        hotrow.Client(address.url) as client,
    ):
        client.predict(draw_inputs(opened))
    _, embedding = plan_memory(bundle / "hps.json", 2**30)
    saved = _native.read_hot_keys(str(bundle / "tables" / "embedding"))
    assert len(saved) == embedding.cache.capacity > 0


def test_counters_from_inside_tritons_own_process_appear_too(tmp_path, monkeypatch):
    library = compile_preload("counting_cache", tmp_path, hotrow.plugin.library_path())
    monkeypatch.setenv("LD_PRELOAD", library)
    labels = {"model": "engine", "table": "items", "gpu": "3"}
    counts = {"hits": 100, "misses": 80, "absent": 60, "admissions": 40, "evictions": 20}
    expected = {f"hotrow_cache_{name}_total": count for name, count in counts.items()}
    with serving([], ServeOptions(Address.unused())) as running:
        eventually(
            lambda: (
                {s.name: s.value for s in scrape(running.address) if s.labels == labels} == expected
            )
        )
    assert running.triton.process.returncode == 0
