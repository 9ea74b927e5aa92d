"""Releases against `hotrow serve`, while every reply is checked."""

import contextlib
import dataclasses

import numpy as np
import pytest

import hotrow
from hotrow.bundle.bundle import Bundle
from hotrow.bundle.integrity import sha256_of
from hotrow.plugin.lookup.table import why_no_gpu
from hotrow.serving.engine.build import build_engine
from hotrow.serving.engine.record import read_engine_record
from hotrow.serving.triton.repository.layout import Repository
from hotrow.serving.triton.repository.planning import Capabilities, ServeOverrides, deploy_bundle
from hotrow.serving.triton.server.lifecycle import Models
from support.cli import hotrow as cli
from support.cli import hotrow_error
from support.daily_model import (
    REQUEST,
    STUBS,
    dense,
    first_bundle,
    save,
    scores,
    tables,
    write_deltas,
)
from support.serving import serve_command, traffic
from support.tables import segments
from support.waiting import eventually


def test_rows_of_two_tables_and_weights_change_together_under_traffic(tmp_path, monkeypatch):
    if not why_no_gpu():  # There, only a compiled model is in the backend that names versions.
        monkeypatch.setenv("HOTROW_COMPILE", "1")
    live, deeper = first_bundle(tmp_path / "first"), tmp_path / "deeper"
    # The days of each version's rows and weights. Version 6 is a rollback to 1.
    days = [(0, 0), (1, 1), (2, 2), (3, 3), (4, 3), (4, 5), (1, 1)]
    expected = [scores(tables(rows), dense(layers)) for rows, layers in days]

    def call():
        outputs = client.predict(REQUEST)
        np.testing.assert_allclose(outputs["y"], expected[outputs.version], atol=1e-5)
        return outputs.version

    def assert_serves(version):
        assert call() == version
        eventually(lambda: version in seen)

    with (
        serve_command(tmp_path, live) as (process, address),
        hotrow.Client(address.url, "m", retries=0) as client,
    ):
        with traffic(call) as seen:
            assert_serves(0)
            deltas, model = (
                write_deltas(tmp_path / "day", tables(1)),
                save(tmp_path, STUBS, dense(1)),
            )
            assert "served after" in cli("update", live, "--delta", deltas, "--weights", model)
            assert_serves(1)
            for day in (2, 3):
                assert_serves(hotrow.update(live, delta=tables(day), weights=dense(day)).version)
            assert_serves(hotrow.update(live, delta=tables(4)).version)
            with pytest.raises(hotrow.HotrowError, match="past --max-change"):
                hotrow.update(live, weights=dense(5), data=REQUEST, max_change=1e-3)
            assert_serves(hotrow.update(live, weights=dense(5)).version)
            assert_serves(hotrow.update(live, rollback=1).version)
        assert set(seen) == set(range(7))

        # A new graph takes over the tables that are in memory, with their updates.
        source = save(tmp_path, STUBS, dense(1), "Relu")
        assert "it has Relu" in hotrow_error("update", live, "--weights", source)
        hotrow.convert(source, out=deeper, tables_from=live)
        before = segments(process.pid)
        printed = cli("models", "load", deeper, "--url", address.url)
        # Triton's version number shows that no release has reloaded the model.
        assert "m: version 2 serves" in printed and "warning" not in printed
        assert segments(process.pid) == before
        for day in (1, 2):
            relu = scores(tables(day), dense(1), lambda h: h.clip(0))
            np.testing.assert_allclose(client.predict(REQUEST)["y"], relu, atol=1e-5)
            hotrow.update(deeper, delta=tables(day + 1))


class _TritonWithoutGpu:
    """Accepts every model, which leaves what `Models` puts into the repository to be checked."""

    def load(self, name):
        pass

    def index(self):
        return []


@pytest.mark.slow
def test_new_weights_come_with_an_engine_that_the_server_swaps_in(tmp_path):
    pytest.importorskip("tensorrt_rtx_bindings")
    live = first_bundle(tmp_path / "first")
    first = build_engine(Bundle.open(live), 64, precision="fp16")
    planned = deploy_bundle(Bundle.open(live), ServeOverrides("onnxruntime"), Capabilities())
    repository = Repository.create(tmp_path / "repository")
    models = Models(repository, _TritonWithoutGpu())
    models.place(dataclasses.replace(planned, executor="tensorrt_plan", engine=first))

    def swap():
        assert "has other weights than its engine" in models.needs_reload("m")
        plan = repository.models / "m" / str(models.reload("m")) / "model.plan"
        assert not models.needs_reload("m")
        record = read_engine_record(Bundle.open(live))
        assert (record.precision, record.shapes) == (first.precision, first.shapes)
        assert sha256_of(plan) == record.checksum
        return record.checksum

    with contextlib.closing(models):
        assert "built an engine in fp16" in str(hotrow.update(live, weights=dense(1)))
        second = read_engine_record(Bundle.open(live)).checksum
        assert swap() == second != first.checksum
        hotrow.update(live, rollback=0)
        assert swap() == first.checksum
        # Without an engine in the release, the old one is never used, and the server builds one.
        hotrow.update(live, weights=dense(2), engine=False)
        with pytest.raises(hotrow.HotrowError, match="an engine with other weights"):
            read_engine_record(Bundle.open(live))
        assert swap() not in (first.checksum, second)
