"""Under `tensorrt_plan`, each request sees one version and names it. The backend is a stand-in."""

import os
import signal
import weakref

import pytest

import hotrow
from hotrow.serving.triton.server import launch
from support.plan_backend import build_backends, check_rows_under_traffic, serving_plan
from support.releases import Releaser, checked_traffic, request, stamped_bundle, stamps_in
from support.serving import IN_ROCKSDB
from support.tables import merge_json
from support.waiting import eventually

# `make sanitize` runs the first of these too.
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def backends(tmp_path_factory):
    return build_backends(tmp_path_factory.mktemp("plan"))


@pytest.fixture
def releaser(tmp_path):
    return Releaser(stamped_bundle(tmp_path))


def test_rows_change_between_batches_without_a_reload(releaser, backends):
    with serving_plan(releaser, backends) as (server, client):
        check_rows_under_traffic(releaser, client, rounds=10)
        assert not server.models.needs_reload("m")


def test_rows_that_come_with_weights_wait_for_the_next_engine(releaser, backends):
    with (
        serving_plan(releaser, backends) as (server, client),
        checked_traffic(releaser, client.predict, client.predict) as await_latest,
    ):
        for parts in "abw", "w", "bw":
            served = releaser.release("ab").number
            version = releaser.release(parts, waits=False)
            if parts != "w":
                eventually(lambda: server.models.needs_reload("m"))
            assert releaser.check(client.predict(request())) == served
            server.models.reload("m")
            assert releaser.model.wait_until_served(version)
            await_latest()


def test_triton_takes_over_from_a_writer_that_ends_amid_releases(releaser, backends):
    with (
        serving_plan(releaser, backends) as (server, client),
        checked_traffic(releaser, *[client.predict] * 4) as await_latest,
    ):
        for _ in range(10):
            releaser.release("ab", waits=False)
        writers = [weakref.ref(table) for table in server.models.tables_of("m")]
        server.models.tables_of("m").clear()
        assert not any(writer() for writer in writers)
        releaser.release("ab")
        await_latest()


def test_a_triton_that_is_killed_in_a_batch_holds_no_update_back(releaser, backends):
    def predict(inputs):
        return eventually(lambda: _unless_unavailable(client, inputs))

    with serving_plan(releaser, backends) as (server, client):
        with checked_traffic(releaser, *[predict] * 4) as await_latest:
            releaser.release("ab")
            await_latest()
            os.kill(server.triton.process.pid, signal.SIGKILL)
            server.triton.process.wait()
            releaser.release("ab")
            server.triton.restart()
            await_latest()
        assert releaser.check(client.predict(request())) == 2


def _unless_unavailable(client, inputs):
    try:
        return client.predict(inputs)
    except hotrow.UnavailableError:
        return None


def test_a_request_that_a_tiered_update_overtakes_fails_and_can_be_repeated(
    tmp_path, backends, monkeypatch
):
    def predict(inputs):
        try:
            return client.predict(inputs)
        except hotrow.UnavailableError as error:
            overtaken.append(str(error))
            return predict(inputs)

    monkeypatch.setenv("HOTROW_TRUST", "stores")
    merge_json((bundle := stamped_bundle(tmp_path)) / "hps.json", **IN_ROCKSDB)
    releaser, overtaken = Releaser(bundle), []
    with (
        serving_plan(releaser, backends) as (_, client),
        checked_traffic(releaser, *[predict] * 4) as await_latest,
    ):
        with pytest.raises(hotrow.HotrowError, match="Release one table at a time"):
            releaser.release("ab")
        eventually(lambda: releaser.release("a") and releaser.release("b") and overtaken)
        await_latest()
    assert all("a tiered table was updated during the request" in each for each in overtaken)


def test_without_the_gate_tables_change_one_at_a_time(releaser, backends, monkeypatch):
    plugin, _ = launch.preloaded_libraries()
    monkeypatch.setattr(launch, "preloaded_libraries", lambda: [plugin])
    # `hotrow serve` insists on the gate.
    monkeypatch.setattr("hotrow.serving.triton.server.process.Triton._command", lambda *_, **__: [])
    with serving_plan(releaser, backends) as (_, client):
        with pytest.raises(hotrow.HotrowError, match="Release one table at a time"):
            releaser.release("ab")
        releaser.release("b")
        eventually(lambda: stamps_in(client.predict(request()))["b"] == 1)
        assert client.predict(request()).version is None
