"""Under `make sanitize`: the backend, the gate and the counters, in a real Triton under load."""

import os
from pathlib import Path

import numpy as np
import pytest

import hotrow
from hotrow.bundle.bundle import Bundle
from hotrow.serving.triton.repository.planning import ServeOverrides, deploy_bundle
from hotrow.serving.triton.server.process import Address
from hotrow.serving.triton.server.serve import ServeOptions, serving
from support.graphs import weights
from support.plan_backend import build_backends, check_rows_under_traffic, serving_plan
from support.releases import Releaser, stamped_bundle
from support.serving import lookup_bundle, scrape, traffic
from support.waiting import eventually

TABLE, KEYS = weights(50, 4), np.arange(80).reshape(40, 2) % 50


@pytest.fixture
def library(monkeypatch):
    if not (paths := list(map(Path, os.environ.get("HOTROW_TEST_IN_TRITON", "").split()))):
        pytest.skip("runs under `make sanitize`")
    monkeypatch.setattr("hotrow.serving.triton.server.launch.preloaded_libraries", lambda: paths)
    monkeypatch.setattr("hotrow.serving.triton.installation._OUR_BACKEND", paths[-1].parent)
    # Triton is not instrumented, so its own atomics would pass for races.
    monkeypatch.setenv(
        "TSAN_OPTIONS", f"{os.environ['TSAN_OPTIONS']}:ignore_noninstrumented_modules=1"
    )
    return paths[-1]


@pytest.mark.parametrize("runtime", ["onnxruntime", "torch"])
def test_requests_refusals_reloads_and_counters_at_once(library, tmp_path, runtime, compiling):
    def call(client):
        try:
            np.testing.assert_array_equal(client.predict({"k": KEYS})["y"], TABLE[KEYS])
        except hotrow.UnavailableError:
            return "refused"
        return "answered"

    def counted(name):
        return sum(sample.value for sample in scrape(server.address) if sample.name == name)

    bundle = Bundle.open(lookup_bundle(tmp_path, TABLE))
    overrides = ServeOverrides(runtime).with_settings(max_queue=4, instances=2, queue_delay_us=2000)
    options = ServeOptions(Address.unused(), overrides, verbose=True, drain_seconds=10)
    with serving([bundle], options) as server:
        mapped = Path(f"/proc/{server.triton.process.pid}/maps").read_text()
        assert str(library) in mapped
        assert str(library.with_name("libtriton_hotrow.so")) in mapped
        http, grpc = (
            hotrow.Client(url, retries=0, join_calls=False)
            for url in (server.address.url, server.address.grpc_url)
        )
        with (
            http,
            grpc,
            traffic(lambda: call(http), 6) as first,
            traffic(lambda: call(grpc), 6) as second,
        ):
            server.models.load(deploy_bundle(bundle, overrides, server.capabilities))
            eventually(lambda: set(first) == set(second) == {"answered", "refused"})
            eventually(lambda: counted("hotrow_cache_hits_total") == 100)
        assert counted("hotrow_requests_refused_total") > 0
    assert server.triton.process.returncode == 0


def test_an_engines_batches_under_a_stream_of_releases(library, tmp_path):
    releaser = Releaser(stamped_bundle(tmp_path))
    with serving_plan(releaser, build_backends(tmp_path), verbose=True) as (server, client):
        check_rows_under_traffic(releaser, client, rounds=2)
    assert server.triton.process.returncode == 0
