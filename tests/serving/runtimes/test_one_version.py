"""Under `hotrow.load`, each request sees one version of the tables and weights, and names it."""

import gc
import json
import multiprocessing
import shutil

import numpy as np
import pytest

import hotrow
from hotrow.bundle.bundle import Bundle
from hotrow.bundle.delta import Delta
from hotrow.common.errors import HotrowError
from hotrow.plugin import _native
from hotrow.plugin.lookup.table import open_tables
from hotrow.serving.runtimes.versions import ModelVersions
from support.releases import (
    KEYS,
    Releaser,
    checked_traffic,
    request,
    rows_of,
    stamps_in,
)
from support.serving import IN_ROCKSDB
from support.tables import merge_json
from support.waiting import eventually


@pytest.fixture
def bundle(stamped_original, tmp_path):
    return shutil.copytree(stamped_original, tmp_path / "bundle")


def configure(bundle, **settings):
    config = json.loads((bundle / "hps.json").read_text())
    config["models"][0] |= settings
    (bundle / "hps.json").write_text(json.dumps(config))


def check_under_traffic(bundle, model):
    releaser = Releaser(bundle)
    with checked_traffic(releaser, model.predict, model.predict) as await_latest:
        for parts in "abw", "ab", "w", "a", "bw":
            releaser.release(parts)
            assert releaser.check(model.predict(request())) == releaser.latest
        releaser.roll_back(1)
        # These pile up, and an update of one table must not overtake the weights before it.
        for parts in "abw", "w", "b", "abw", "w":
            releaser.release(parts, waits=False)
        releaser.update_alone("a")
        await_latest()


def test_onnxruntime(bundle):
    check_under_traffic(bundle, hotrow.load(bundle, "onnxruntime"))


def test_torch_one_operator_at_a_time(bundle, device, monkeypatch):
    monkeypatch.setenv("HOTROW_COMPILE", "0")
    check_under_traffic(bundle, hotrow.load(bundle, "torch", device=device))


@pytest.mark.slow
def test_compiled_code(bundle, device, compiling):
    model = hotrow.load(bundle, "torch", device=device)
    assert type(model).__name__ == "CompiledRuntime"
    check_under_traffic(bundle, model)


def test_tiered_tables(bundle, device, monkeypatch):
    pytest.importorskip("rocksdict")
    monkeypatch.setenv("HOTROW_TRUST", "stores")
    monkeypatch.setenv("HOTROW_COMPILE", "0")
    merge_json(bundle / "hps.json", **IN_ROCKSDB)
    runtime = "onnxruntime" if device is None else "torch"
    check_under_traffic(bundle, hotrow.load(bundle, runtime, device=device))


def read_both(tables, between):
    first = tables[0].lookup(KEYS[:1])
    between()
    return {"stamps": np.array([first[0, 0], tables[1].lookup(KEYS[:1])[0, 0]])}


@pytest.mark.parametrize(("gpu", "runs", "version"), [(None, 1, 0), (0, 2, 1)])
def test_a_release_in_the_middle_of_a_request(bundle, gpu, runs, version):
    """The CPU keeps its version. A GPU cannot, and runs again; host lookups stand in for it."""
    releaser, opened = Releaser(bundle), Bundle.open(bundle)
    tables, calls = open_tables(opened), []

    def release_once():
        calls.append(None)
        if len(calls) == 1:
            releaser.release("ab", waits=False)
            eventually(lambda: all(table.host.version == 1 for table in tables))

    versions = ModelVersions(opened, tables, gpu, None)
    outputs = versions.run(lambda _: read_both(tables, release_once))
    assert (len(calls), outputs.version, outputs["stamps"].tolist()) == (
        runs,
        version,
        [version] * 2,
    )


def test_a_stream_of_updates_cannot_starve_a_gpu(bundle):
    releaser, opened = Releaser(bundle), Bundle.open(bundle)
    tables, calls = open_tables(opened), []

    def update():
        calls.append(None)
        delta = Delta.of(KEYS, rows_of("a", len(calls)))
        releaser.model.tables["a"].update(delta, "kafka", force=True)
        if len(calls) <= 2:
            eventually(lambda: tables[0].host.version == len(calls))

    outputs = ModelVersions(opened, tables, 0, None).run(lambda _: read_both(tables, update))
    assert (len(calls), outputs.version) == (3, 2)


def test_a_forked_child_follows_releases_and_leaves_its_parent_alone(bundle):
    releaser, model = Releaser(bundle), hotrow.load(bundle, "onnxruntime")
    releaser.release()
    ours, theirs = multiprocessing.Pipe()

    def serve():
        while theirs.recv():
            theirs.send(model.predict(request()))

    child = multiprocessing.get_context("fork").Process(target=serve, daemon=True)
    child.start()
    for _ in range(2):
        releaser.release()
        ours.send(True)
        assert ours.poll(60)
        assert releaser.check(ours.recv()) == releaser.latest
    ours.send(False)
    child.join()
    releaser.release()
    assert releaser.check(model.predict(request())) == 4


@pytest.mark.parametrize("runtime", ["onnxruntime", "torch"])
def test_a_release_that_one_table_has_no_room_for_is_served_whole_after_a_reload(bundle, runtime):
    configure(bundle, spare_rows_per_table=[1000, 10])
    releaser, model = Releaser(bundle), hotrow.load(bundle, runtime)
    with pytest.raises(HotrowError, match="has only 10 spare rows"):
        releaser.release()
    with checked_traffic(releaser, model.predict) as await_latest:
        releaser.release(force=True)
        await_latest()


def test_damaged_weights_leave_a_running_model_at_its_version(bundle, monkeypatch):
    releaser, model = Releaser(bundle, timeout=0.3), hotrow.load(bundle, "onnxruntime")
    monkeypatch.setattr(
        shutil, "copyfile", lambda source, to: to.write_bytes(source.read_bytes()[:-1])
    )
    with pytest.raises(HotrowError, match="version 1 is safe in the log, but a running server"):
        releaser.release("w")
    assert releaser.check(model.predict(request())) == 0
    monkeypatch.undo()
    releaser.model = Releaser(bundle).model
    releaser.roll_back(0)
    assert releaser.check(model.predict(request())) == 2


def follow_as_an_engine(bundle, is_reloaded):
    """As the plugin does under tensorrt_plan."""
    opened = Bundle.open(bundle)
    tables = open_tables(opened)
    hosts, path = [table.host for table in tables], str(bundle / "hps.json")
    return tables, _native.ReleaseFollower(path, hosts, opened.weights, False, is_reloaded, False)


def test_an_engine_holds_new_weights_back_and_its_successor_starts_with_them(bundle):
    configure(bundle, served_as="m")
    releaser = Releaser(bundle)
    old_tables, old = follow_as_an_engine(bundle, is_reloaded=True)
    releaser.release("a")
    version = releaser.release("aw", waits=False)
    eventually(old_tables[0].needs_reload)
    new_tables, new = follow_as_an_engine(bundle, is_reloaded=True)
    assert [table.host.version for table in old_tables] == [1, 0]
    assert [table.host.version for table in new_tables] == list(version.tables.values())
    del old, old_tables
    assert releaser.model.wait_until_served(version)
    assert _native.model_progress(new_tables[0].host).version == 2
    del new


def test_an_engine_that_nothing_reloads_takes_only_rows(bundle):
    releaser, engine = Releaser(bundle), follow_as_an_engine(bundle, is_reloaded=False)
    with pytest.raises(HotrowError, match="cannot take new weights"):
        releaser.release("w")
    releaser.release("ab")
    assert [table.host.version for table in engine[0]] == [1, 1]


def test_a_served_engine_with_tiered_tables_takes_a_release_in_parts(bundle, monkeypatch):
    pytest.importorskip("rocksdict")
    monkeypatch.setenv("HOTROW_TRUST", "stores")
    merge_json(bundle / "hps.json", **IN_ROCKSDB)
    configure(bundle, served_as="m")
    releaser, opened = Releaser(bundle), Bundle.open(bundle)
    tables = open_tables(opened)
    engine = ModelVersions(opened, tables, None, None)
    with pytest.raises(HotrowError, match="Release one table at a time, and weights alone"):
        releaser.release("aw", waits=False)
    releaser.release("a")
    releaser.release("w", waits=False)
    assert engine.run(lambda _: read_both(tables, lambda: None))["stamps"].tolist() == [1, 0]


def test_a_model_that_is_dropped_leaves_no_files_or_status(bundle, tmp_path, monkeypatch):
    (scratch := tmp_path / "tmp").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    releaser, model = Releaser(bundle), hotrow.load(bundle, "onnxruntime")
    releaser.release()
    assert stamps_in(model.predict(request()))["w"] == 1
    assert list(scratch.iterdir())
    del model
    gc.collect()
    eventually(lambda: not list(scratch.iterdir()) and not _native.read_statuses(str(bundle)))
