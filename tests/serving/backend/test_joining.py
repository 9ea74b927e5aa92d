"""Requests of differing sizes share batches in a real Triton."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import hotrow
from hotrow.bundle.bundle import Bundle
from hotrow.serving.triton.installation import ensure_triton
from hotrow.serving.triton.repository.planning import ServeOverrides, deploy_bundle
from hotrow.serving.triton.server.process import Address
from hotrow.serving.triton.server.serve import ServeOptions, serving
from support.graphs import assert_close
from support.rankers import CASES
from support.waiting import eventually

# A batch waits this long for more requests, so that they are sure to meet.
OVERRIDES = ServeOverrides("onnxruntime").with_settings(instances=1, queue_delay_us=100_000)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    ensure_triton()
    bundle = Bundle.open(CASES["attention"].convert(tmp_path_factory.mktemp("first"))[1])
    with serving([bundle], ServeOptions(Address.unused(), OVERRIDES, drain_seconds=0)) as server:
        yield server


@pytest.mark.parametrize(
    "name",
    [
        "histories of any length",
        "one user broadcast",
        "users by candidates",
        "rows with histories of any length",
        "candidates that interact",
        "an operator that cannot be stacked",
    ],
)
def test_requests_share_batches_unless_their_candidates_interact(server, tmp_path, name):
    case, random = CASES[name], np.random.default_rng(0)
    source, bundle, _ = case.convert(tmp_path)
    model = name.replace(" ", "_")
    overrides = OVERRIDES.with_settings(name=model)
    server.models.load(deploy_bundle(Bundle.open(bundle), overrides, server.capabilities))
    requests = [case.request(random, rows) for rows in random.integers(1, 60, 16)]
    with hotrow.Client(server.address.url, model) as client, ThreadPoolExecutor(16) as pool:
        for request, found in zip(requests, pool.map(client.predict, requests), strict=True):
            assert_close(found, case.expected(source, request), 2e-5)
        # Triton counts a batch only after it has sent the replies.
        eventually(lambda: client.statistics().batches >= (1 if case.joins else 16))
        batches = client.statistics().batches
    explained = server.models.deployments[model].explain()
    assert ("not joined: Gather" in explained or "runs alone: Softmax" in explained) != case.joins
    assert batches <= 8 if case.joins else batches == 16
