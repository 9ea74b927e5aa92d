"""What a bundle from a stranger cannot do, and what an --out folder of the user's is safe from."""

import dataclasses
import json
import socket
import subprocess
import sys

import numpy as np
import onnx
import pytest
from google.protobuf import text_format
from hypothesis import given
from hypothesis import strategies as st
from tritonclient.grpc import model_config_pb2

import hotrow
from hotrow import HotrowError
from hotrow.bundle.bundle import Bundle, writing_bundle
from hotrow.bundle.signature import Signature, TensorSpec
from hotrow.serving.engine.origin import note_built_here
from hotrow.serving.engine.record import read_engine_record
from hotrow.serving.runtimes import tensorrt
from hotrow.serving.triton.repository.model_config import model_config
from hotrow.serving.triton.repository.planning import Capabilities, ServeOverrides, deploy_bundle
from support.cli import hotrow as cli
from support.cli import hotrow_error
from support.tables import merge_json

ROWS = {"categorical_features": np.ones((1, 26), int), "numerical_features": np.ones((1, 13))}


@pytest.mark.parametrize("name", ["tables/embedding/key", "tables", "model.onnx", "notes"])
def test_a_link_out_of_the_bundle_needs_trust(bundle, tmp_path, monkeypatch, name):
    (bundle / "notes").touch()
    (bundle / name).rename(tmp_path / "private")
    (bundle / name).symlink_to(tmp_path / "private")
    with pytest.raises(HotrowError, match=f"{name}: found a link to .*HOTROW_TRUST=links"):
        hotrow.load(bundle)
    monkeypatch.setenv("HOTROW_TRUST", "links")
    assert hotrow.load(bundle).predict(ROWS)


def test_links_to_a_bundle_and_within_one_need_none(bundle, tmp_path):
    (bundle / "model.onnx").rename(bundle / "graph")
    (bundle / "model.onnx").symlink_to("graph")
    (tmp_path / "current").symlink_to(bundle)
    assert hotrow.load(tmp_path / "current").predict(ROWS)


def test_an_update_writes_nothing_outside(bundle, tmp_path):
    (tmp_path / "private").write_text("mine")
    (bundle / "tables" / "embedding" / ".updates.log.draft").symlink_to(tmp_path / "private")
    hotrow.write_delta(tmp_path / "delta", [], np.empty((0, 1)), [1])
    assert "found a link" in hotrow_error("update", bundle, "--delta", tmp_path / "delta")
    cli("update", bundle / "hps.json", "--table=embedding", "--delta", tmp_path / "delta")
    assert (tmp_path / "private").read_text() == "mine"


@pytest.mark.parametrize("runtime", ["onnxruntime", "torch"])
def test_the_graph_reads_no_other_file(bundle, tmp_path, monkeypatch, runtime):
    monkeypatch.chdir(tmp_path)
    model = onnx.load(bundle / "model.onnx")
    (tmp_path / "private").write_bytes((tensor := model.graph.initializer[0]).raw_data)
    onnx.external_data_helper.set_external_data(tensor, "private")
    tensor.ClearField("raw_data")
    (bundle / "model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(HotrowError, match="found external data, which a bundle may not have"):
        hotrow.load(bundle, runtime)


@pytest.mark.parametrize("command", ["score", "verify", "serve"])
def test_no_store_is_contacted_unasked(bundle, tmp_path, command):
    np.savez(tmp_path / "rows.npz", **ROWS)
    arguments = [tmp_path / "rows.npz", "--out", tmp_path / "o.csv", "--bundle"]
    with socket.create_server(("127.0.0.1", 0)) as store:
        address = f"127.0.0.1:{store.getsockname()[1]}"
        merge_json(
            bundle / "hps.json",
            volatile_db={"type": "redis_cluster", "address": address},
            update_source={"type": "kafka_message_queue", "brokers": address},
        )
        said = hotrow_error(command, *arguments * (command == "score"), bundle)
        assert "volatile_db and update_source" in said and "--trust-stores" in said
        store.setblocking(False)
        with pytest.raises(BlockingIOError):
            store.accept()


def test_a_store_is_used_when_asked(bundle, tmp_path):
    pytest.importorskip("rocksdict")
    expected = hotrow.load(bundle).predict(ROWS)
    merge_json(
        bundle / "hps.json", persistent_db={"type": "rocks_db", "path": str(tmp_path / "db")}
    )
    with pytest.raises(HotrowError, match="outside store in persistent_db"):
        hotrow.load(bundle)
    assert not (tmp_path / "db").exists()
    np.testing.assert_equal(hotrow.load(bundle, trust_stores=True).predict(ROWS), expected)
    assert (tmp_path / "db").exists()


@pytest.fixture
def with_engine(bundle, fixtures, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    (bundle / "model.plan").touch()
    record = json.loads((fixtures / "engine_v1.json").read_text()) | {"flavour": "tensorrt"}
    (bundle / "engine.json").write_text(json.dumps(record))
    return bundle


def test_an_engine_from_elsewhere_is_served_only_with_trust(with_engine, tmp_path, no_gpu):
    serve = ["serve", with_engine, "--write-only", "--gpus=0", "--repository", tmp_path / "r"]
    plan = tmp_path / "r" / "models" / "fixture" / "1" / "model.plan"
    assert "--trust-engine" in cli(*serve) and not plan.exists()
    assert "was not built here" in hotrow_error(*serve, "--runtime=tensorrt")
    assert "tensorrt_plan on GPUs" in cli(*serve, "--trust-engine") and plan.exists()
    note_built_here(read_engine_record(Bundle.open(with_engine)))
    assert "tensorrt_plan on GPUs" in cli(*serve)


def test_an_engine_from_elsewhere_never_reaches_tensorrt_untrusted(with_engine, monkeypatch):
    monkeypatch.setattr(tensorrt, "why_no_gpu", str)
    monkeypatch.setattr(tensorrt, "import_tensorrt", lambda _: 1 / 0)
    with pytest.raises(HotrowError, match="was not built here"):
        hotrow.load(with_engine, "tensorrt")
    with pytest.raises(ZeroDivisionError):
        hotrow.load(with_engine, "tensorrt", trust_engine=True)


def test_a_misspelt_trust_is_an_error(bundle, monkeypatch):
    monkeypatch.setenv("HOTROW_TRUST", "engine,link")
    with pytest.raises(HotrowError, match="HOTROW_TRUST: found 'link'"):
        hotrow.load(bundle)


@given(st.text() | st.text("\"'\\\n\r\t\0#{}$ ux0"))
def test_any_name_stays_text_in_a_model_configuration(fixtures, name):
    bundle = Bundle.open(fixtures / "bundle_v1")
    deployment = deploy_bundle(bundle, ServeOverrides("onnxruntime"), Capabilities())
    signature = Signature(inputs=[TensorSpec(name=name, dtype="int64", shape=[-1, 2])], outputs=[])
    text = model_config(dataclasses.replace(deployment, signature=signature), 1, fixtures)
    parsed = text_format.Parse(text, model_config_pb2.ModelConfig())
    assert [tensor.name for tensor in parsed.input] == [name]


@pytest.mark.parametrize(
    "own", ["notes", "tables/notes", "tables/embedding/notes", "manifest.json"]
)
def test_a_bundle_that_holds_something_of_the_users_is_not_replaced(bundle, tmp_path, own):
    (bundle / own).write_text("{}")
    before = sorted(bundle.rglob("*"))
    with pytest.raises(HotrowError, match="will not replace"), writing_bundle(bundle):
        pass
    assert sorted(bundle.rglob("*")) == before


def test_onnxruntime_keeps_no_telemetry(fixtures, tmp_path, monkeypatch):
    """It would queue its reports in the user's cache folder."""
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    script = "import hotrow, sys; hotrow.load(sys.argv[1], 'onnxruntime')"
    subprocess.run([sys.executable, "-c", script, fixtures / "bundle_v1"], check=True)
    assert not (tmp_path / "Microsoft").exists()
