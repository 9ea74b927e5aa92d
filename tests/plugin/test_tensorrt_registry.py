"""The plugin in a real TensorRT's registry."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

import hotrow
from hotrow.hps_config.bundle import Bundle
from hotrow.serving.engine.library import import_tensorrt

pytest.importorskip("tensorrt_rtx_bindings")

IMPORT = "import tensorrt_rtx_bindings as trt"
CTYPES = "import ctypes, hotrow; ctypes.CDLL(hotrow.plugin.library_path(), ctypes.RTLD_GLOBAL)"


@pytest.mark.parametrize(
    ("steps", "registered"),
    [
        ([IMPORT], False),
        ([IMPORT, CTYPES], True),
        (["import hotrow.plugin.table", IMPORT, CTYPES], True),
    ],
)
def test_ctypes_registers_the_plugin(steps, registered):
    ask = "print(trt.get_plugin_registry().get_creator('HPS_TRT', '1', '') is not None)"
    assert (
        subprocess.check_output([sys.executable, "-c", "\n".join([*steps, ask])], text=True)
        == f"{registered}\n"
    )


def test_a_preloaded_library_opens_the_tensorrt_that_it_is_given():
    libraries = pytest.importorskip("tensorrt_rtx_libs")
    environment = {
        "LD_PRELOAD": hotrow.plugin.library_path(),
        "HOTROW_TENSORRT_LIBRARY": f"{libraries.__path__[0]}/libtensorrt_rtx.so.1",
    }
    script = f"{IMPORT}; print(*sorted(c.name for c in trt.get_plugin_registry().all_creators))"
    names = subprocess.check_output(
        [sys.executable, "-c", script], env=os.environ | environment, text=True
    )
    assert {"HPS_DOT_TRT", "HPS_TRT"} <= set(names.split())


@pytest.fixture
def deserialise(fixtures, bundle, monkeypatch):
    """Hands the plugin version 1 of its data, as TensorRT does when it loads an engine."""
    tensorrt = import_tensorrt("tensorrt-rtx")
    stored = json.loads((fixtures / "plugin_data_v1.json").read_text())
    monkeypatch.setenv("HOTROW_BUNDLES", f"/nowhere:{bundle.parent}")

    def create(name="HPS_TRT", **changes):
        values = {
            key: np.frombuffer(value.encode() + b"\0", np.int8)
            if isinstance(value, str)
            else np.array(value, np.int32, ndmin=1)
            for key, value in (stored[name] | changes).items()
            if value is not None
        }
        types = {1: tensorrt.PluginFieldType.CHAR, 4: tensorrt.PluginFieldType.INT32}
        fields = [tensorrt.PluginField(key, a, types[a.itemsize]) for key, a in values.items()]
        creator = tensorrt.get_plugin_registry().get_creator(name, "1", "")
        return creator.create_plugin(
            "layer", tensorrt.PluginFieldCollection(fields), tensorrt.TensorRTPhase.RUNTIME
        )

    assert stored["HPS_TRT"]["bundle_id"] == Bundle.open(bundle).manifest.id
    return create


@pytest.mark.parametrize("name", ["HPS_TRT", "HPS_DOT_TRT"])
def test_version_1_plugin_data_finds_its_moved_bundle(deserialise, name):
    assert deserialise(name) is not None


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format_version": 2}, "version 2, expected at most 1"),
        ({"bundle_id": "other"}, "no bundle with id other in HOTROW_BUNDLES"),
        ({"model_name": "other"}, "no model named 'other'"),
        ({"table_id": 2}, "found table_id 2"),
        ({"table_id": None}, "attribute table_id is missing"),
        ({"table_id": "1"}, "table_id: expected integers"),
        ({"emb_vec_size": 5}, "expected the node's emb_vec_size of 5"),
    ],
)
def test_bad_plugin_data_fails_with_a_logged_cause(deserialise, capfd, change, cause):
    assert deserialise(**change) is None
    assert cause in capfd.readouterr().err
