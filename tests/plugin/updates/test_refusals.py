"""Updates that would not give callers what the user meant are refused."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

from hotrow import HotrowError, write_delta
from hotrow.bundle.bundle import Bundle, write_manifest
from hotrow.bundle.delta import Delta, DeltaBase, read_delta_base
from hotrow.bundle.table_files import map_table
from hotrow.pipelines.update import UpdateTarget
from hotrow.plugin.updates.live import refusing_updates
from support.tables import make_case
from support.updates import live_table

DELTA = Delta.of([1], np.ones((1, 16)))


def test_a_folder_that_is_served_in_name_only(tmp_path):
    live = live_table(make_case(tmp_path).config)
    with refusing_updates(tmp_path / "table", "update monday instead"):
        for attempt in (lambda: live.update(DELTA, "test", force=True), lambda: live.roll_back(0)):
            with pytest.raises(HotrowError, match="update monday instead"):
                attempt()
        assert live.servers() == []
    assert live.update(DELTA, "test") == 1


def test_a_refusal_ends_with_its_process(tmp_path, monkeypatch):
    live = live_table(make_case(tmp_path).config)
    monkeypatch.setenv("TMPDIR", str(tmp_path))  # As in another container.
    script = (
        "import pathlib, sys; from hotrow.plugin.updates.live import refusing_updates\n"
        "with refusing_updates(pathlib.Path(sys.argv[1]), 'why'): print(flush=True); input()"
    )
    command = [sys.executable, "-c", script, tmp_path / "table"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        server.stdout.readline()
        with pytest.raises(HotrowError, match="frozen tables of an earlier version"):
            live.update(DELTA, "test")
        server.kill()
    assert live.update(DELTA, "test") == 1


def test_a_trained_delta_applies_only_to_its_base(tmp_path):
    live = live_table(make_case(tmp_path).config)
    tuesday = DeltaBase(format_version=1, base=live.log.snapshot(), result="tuesday")
    wednesday = DeltaBase(format_version=1, base="tuesday", result="wednesday")

    def is_refused(base):
        try:
            live.update(DELTA, "test", base=base)
        except HotrowError as error:
            assert "was trained from snapshot" in str(error)
            return True
        return False

    assert is_refused(wednesday) and live.log.version == 0
    assert not is_refused(tuesday) and not is_refused(tuesday)
    edited = live.update(DELTA, "an edit by hand")
    live.compact(0)
    assert not is_refused(wednesday) and is_refused(tuesday)
    live.roll_back(edited)
    assert live.log.snapshot() == "tuesday"
    live.roll_back(0)
    assert is_refused(wednesday)
    live.update(DELTA, "test", force=True, base=wednesday)
    assert live.log.snapshot() == "wednesday"


def test_version_1_of_a_deltas_base(fixtures):
    base = read_delta_base(fixtures / "delta_v1")
    assert (base.base, base.result) == ("0123456789abcdef", "fedcba9876543210")


def test_a_table_with_a_copy_in_the_graph(bundle, tmp_path):
    opened = Bundle.open(bundle)
    width = next(table.width for table in opened.manifest.tables if table.name == "embedding")
    keys, rows = map_table(bundle / "tables" / "embedding", width)
    write_delta(tmp_path / "delta", [], np.empty((0, width)), keys[:1])
    model = onnx.load(bundle / "model.onnx")
    model.graph.initializer.append(onnx.numpy_helper.from_array(rows.T.copy(), "transposed"))
    model.graph.node.append(onnx.helper.make_node("Identity", ["transposed"], ["catalogue"]))
    model.graph.output.append(onnx.helper.make_tensor_value_info("catalogue", 1, rows.T.shape))
    onnx.save(model, bundle / "model.onnx")
    write_manifest(bundle, opened.manifest.model, opened.manifest, opened.manifest.tables)
    for source in (bundle, bundle / "hps.json"):
        with pytest.raises(HotrowError, match="the graph has a copy of its rows"):
            UpdateTarget.find(source, "embedding", 1).log_delta(tmp_path / "delta", force=True)
    assert not (bundle / "tables" / "embedding" / "updates.log").exists()
