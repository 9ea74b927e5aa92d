"""Releases under real Tritons that share a volume, and what their clients see of them."""

import contextlib
import itertools

import numpy as np
import pytest

import hotrow
from hotrow.client.session import _PooledConnection
from hotrow.client.transports.base import Endpoint
from hotrow.serving.scoring.servers import Servers
from support.releases import KEYS, Releaser, checked_traffic, request, stamped_bundle, stamps_in
from support.serving import serve_command

MAX_BATCH = 64


@pytest.fixture(scope="module")
def replicas(tmp_path_factory):
    folder = tmp_path_factory.mktemp("replicas")
    bundle = stamped_bundle(folder, max_batch=MAX_BATCH)
    releaser = Releaser(bundle)
    with serve_command(folder, bundle, "--runtime=onnxruntime") as (_, first):
        releaser.release()  # The second starts with a release that the first took as it ran.
        with serve_command(folder, bundle, "--runtime=onnxruntime") as (_, second):
            yield releaser, first, second


def test_two_servers_reach_each_version_and_no_reply_mixes_two(replicas):
    releaser, first, second = replicas
    clients = [hotrow.Client(url, retries=0) for url in (first.url, first.grpc_url, second.url)]
    with checked_traffic(releaser, *(client.predict for client in clients)) as await_latest:
        for parts in "abw", "ab", "w", "b", "abw":
            releaser.release(parts)
            assert {releaser.check(each.predict(request())) for each in clients} == {
                releaser.latest
            }
        releaser.roll_back(1)
        for parts in "abw", "w", "ab":
            releaser.release(parts, waits=False)
        releaser.update_alone("a")
        await_latest()


@pytest.fixture
def release_after_first_part(replicas, monkeypatch):
    """Makes a release after the first part of each of the next `times` attempts at a split call."""
    releaser, send = replicas[0], _PooledConnection._send

    def arrange(times):
        attempts = itertools.count()

        def send_and_release(self, inputs):
            reply = send(self, inputs)
            if inputs["k"][0, 0] == 0 and next(attempts) < times:
                releaser.release("ab")
            return reply

        monkeypatch.setattr(_PooledConnection, "_send", send_and_release)

    return arrange


def test_a_split_call_is_sent_again_until_one_version_answers(replicas, release_after_first_part):
    releaser, first, _ = replicas
    before = releaser.latest
    release_after_first_part(times=2)
    with hotrow.Client(first.url, concurrency=1) as client:
        assert releaser.check(client.predict(request(KEYS)), KEYS) == before + 2


def test_a_split_call_that_no_version_outlasts_fails_unless_allowed(
    replicas, release_after_first_part
):
    _, first, _ = replicas
    release_after_first_part(times=3)
    with pytest.raises(hotrow.UnavailableError, match="at most 64 rows, or pass allow_updates"):
        hotrow.Client(first.url, concurrency=1, retries=0).predict(request(KEYS))
    outputs = hotrow.Client(first.url, concurrency=1, allow_updates=True).predict(request(KEYS))
    assert (outputs.version, len(np.unique(outputs["y"][:, 0, 0]))) == (None, 2)


def test_a_ranking_names_its_version(replicas):
    releaser, first, _ = replicas
    ranking = hotrow.Client(first.url).rank({}, request(), score=lambda out: out["y"][:, 0, 1])
    assert ranking.version == releaser.latest


def test_scoring_a_file_stops_when_a_reply_names_another_version(replicas):
    releaser, first, _ = replicas
    endpoints = [Endpoint.parse(first.url)]
    with (
        contextlib.closing(Servers(endpoints, None, 1, 60)) as strict,
        contextlib.closing(Servers(endpoints, None, 1, 60, allow_updates=True)) as lenient,
    ):
        for servers in strict, lenient:
            servers.predict(request())
        releaser.release("w")
        assert stamps_in(lenient.predict(request()))["w"] == releaser.latest
        with pytest.raises(hotrow.HotrowError, match="updated during the run"):
            strict.predict(request())
