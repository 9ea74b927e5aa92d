"""The plugin in a real TensorRT's registry."""

import gc
import inspect
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import hotrow
from hotrow.bundle.bundle import Bundle
from hotrow.serving.engine.library import import_tensorrt
from support import plugin_round_trip
from support.graphs import save_model, to_bundle, weights
from support.waiting import eventually

pytest.importorskip("tensorrt_rtx_bindings")

LIBRARY = hotrow.plugin.library_path()
STEPS = {
    "import": "import MODULE as trt",
    "python": "import hotrow.plugin.lookup.table",
    "ctypes": "import hotrow; ctypes.CDLL(hotrow.plugin.library_path(), ctypes.RTLD_GLOBAL)",
    "dlopen": f"ctypes.CDLL({LIBRARY!r}, ctypes.RTLD_LOCAL)",
    "load": f"assert (handle := trt.get_plugin_registry().load_library({LIBRARY!r})) is not None",
    "unload": "trt.get_plugin_registry().deregister_library(handle)",
    "builder": "builder = trt.Builder(logger := trt.Logger(trt.Logger.INTERNAL_ERROR)); "
    f"assert builder.get_plugin_registry().load_library({LIBRARY!r}) is not None",
}
DOCUMENTED = ["import ctypes", "import dlopen", "import load", "preload named import"]
ALL_AT_ONCE = "preload named import ctypes dlopen load unload"
LEAN_RUNTIMES = Path(sys.prefix, "tensorrt-lean")


def lean_library(major):
    if not (found := list(LEAN_RUNTIMES.glob(f"*/*_libs/libnvinfer_lean.so.{major}"))):
        pytest.skip("needs TensorRT's lean runtimes, which `make test` installs")
    return found[0]


def tensorrt_library():
    return f"{pytest.importorskip('tensorrt_rtx_libs').__path__[0]}/libtensorrt_rtx.so.1"


@pytest.fixture
def check_loading(fixtures, bundle, tmp_path):
    """After these steps, each plugin must come back from serialisation as it went in."""
    given = json.loads((fixtures / "plugin_data_v2.json").read_text())
    interaction = json.loads((fixtures / "plugin_data_v1.json").read_text())["HPS_DOT_TRT"]
    given["HPS_DOT_TRT"] = interaction | {"format_version": 2, "output_type": 1}
    (tmp_path / "given.json").write_text(json.dumps(given))
    expected = {
        name: {key: [value] if isinstance(value, int) else value for key, value in fields.items()}
        for name, fields in given.items()
    }

    def check(steps, module, library, registered=True, **variables):
        environment = os.environ | variables | {"HOTROW_BUNDLES": str(bundle)}
        if "preload" in steps:
            environment["LD_PRELOAD"] = LIBRARY
        if "named" in steps:
            environment["HOTROW_TENSORRT_LIBRARY"] = str(library)
        lines = [STEPS.get(step, "").replace("MODULE", module) for step in steps.split()]
        script = "\n".join(["import ctypes", *lines, inspect.getsource(plugin_round_trip)])
        command = [sys.executable, "-c", script, tmp_path / "given.json"]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")
        assert json.loads(done.stdout) == (expected if registered else dict.fromkeys(expected))

    return check


@pytest.mark.parametrize("steps", [*DOCUMENTED, ALL_AT_ONCE])
@pytest.mark.parametrize("major", [10, 11])
def test_each_way_of_loading_into_a_lean_runtime(check_loading, major, steps):
    library = lean_library(major)
    check_loading(steps, "tensorrt_lean_bindings", library, PYTHONPATH=str(library.parents[1]))


@pytest.mark.parametrize(
    ("steps", "registered"),
    [
        ("import", False),
        ("preload import", False),
        ("import ctypes", True),
        ("python import ctypes", True),
        ("import dlopen", True),
        ("import load", True),
        ("dlopen import load", True),
        ("import builder", True),
        ("preload named import", True),
        ("named dlopen import", True),
        ("preload import load", True),
        ("import load ctypes dlopen", True),
        (ALL_AT_ONCE, True),
    ],
)
def test_each_way_of_loading_alone_and_together(check_loading, steps, registered):
    check_loading(steps, "tensorrt_rtx_bindings", tensorrt_library(), registered)


@pytest.mark.parametrize(("name", "opens"), [("tritonserver", True), ("other", False)])
def test_only_inside_tritonserver_does_it_open_tensorrt(tmp_path, name, opens):
    program = shutil.copy(shutil.which("cat"), tmp_path / name)
    environment = {"LD_PRELOAD": LIBRARY, "LD_LIBRARY_PATH": str(Path(tensorrt_library()).parent)}
    done = subprocess.run([program, "/proc/self/maps"], env=environment, capture_output=True)
    assert (b"libtensorrt_rtx" in done.stdout, done.stderr) == (opens, b"")


@pytest.fixture
def deserialise(fixtures, bundle, monkeypatch):
    """Hands the plugin its stored data, as TensorRT does when it loads an engine."""
    tensorrt = import_tensorrt("tensorrt-rtx")
    stored = json.loads((fixtures / "plugin_data_v1.json").read_text())
    stored |= json.loads((fixtures / "plugin_data_v2.json").read_text())
    monkeypatch.setenv("HOTROW_BUNDLES", f"/nowhere:{bundle.parent}")

    def create(name="HPS_TRT", **changes):
        phase = tensorrt.TensorRTPhase.RUNTIME
        return plugin_round_trip.create(tensorrt, name, stored[name] | changes, phase)

    assert stored["HPS_TRT"]["bundle_id"] == Bundle.open(bundle).manifest.id
    return create


@pytest.mark.parametrize("name", ["HPS_TRT", "HPS_DOT_TRT", "HPS_TRT 1", "HPS_TRT 2"])
def test_each_version_of_plugin_data_finds_its_moved_bundle(deserialise, name):
    assert deserialise(name) is not None


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format_version": 3}, "version 3, expected at most 2"),
        ({"bundle_id": "other"}, "no bundle with id other in HOTROW_BUNDLES"),
        ({"model_name": "other"}, "no model named 'other'"),
        ({"table_id": 2}, "found table_id 2"),
        ({"table_id": None}, "attribute table_id is missing"),
        ({"table_id": "1"}, "table_id: expected integers"),
        ({"table_id": [0, 1]}, "table_id: found 2 values, expected 1"),
        ({"output_type": 7}, "output_type: found 7, expected 1 (float) or 10"),
        ({"name": "HPS_TRT 2", "combiner": [1]}, "combiner: found 1 values, expected 2"),
        ({"name": "HPS_TRT 2", "combiner": [0, 9]}, "combiner: found 9, expected 0 to 3"),
        ({"name": "HPS_TRT 2", "has_offsets": [1, 0]}, "expected them only with a combiner"),
        ({"emb_vec_size": 5}, "expected the node's emb_vec_size of 5"),
    ],
)
def test_bad_plugin_data_fails_with_a_logged_cause(deserialise, caplog, change, cause):
    assert deserialise(**change) is None
    eventually(lambda: cause in caplog.text)


def test_two_versions_load_together_each_with_its_own_tables_and_free_them(
    deserialise, tmp_path, bundle
):
    def mapped_bytes():
        maps = Path("/proc/self/maps").read_text().splitlines()
        spans = [line.split()[0].split("-") for line in maps if "memfd:" in line]
        return sum(int(end, 16) - int(start, 16) for start, end in spans)

    versions = []
    for width in (4, 8):
        text = f"(int64[N] k) => (float[N, {width}] y) {{ y = Gather(t, k) }}"
        built, _ = to_bundle(save_model(tmp_path, text, t=weights(9, width)), tmp_path / "a" / "b")
        moved = shutil.move(built, bundle.with_name(f"version{width}"))
        identity = Bundle.open(moved).manifest.id
        versions.append({"bundle_id": identity, "model_name": "m", "emb_vec_size": width})
    gc.collect()
    before = mapped_bytes()
    plugins = [deserialise(**version) for version in versions]
    assert None not in plugins
    assert mapped_bytes() > before
    del plugins
    assert mapped_bytes() == before


@pytest.mark.parametrize("major", [10, 11])
def test_the_version_is_the_librarys_and_not_that_of_the_bindings(tmp_path, major):
    library = lean_library(major)
    (tmp_path / f"libnvinfer.so.{major}").symlink_to(library)
    script = f"""
import ctypes, types
from hotrow.serving.engine.library import loaded_version
ctypes.CDLL("libnvinfer.so.{major}")
print(loaded_version(types.SimpleNamespace(__version__="{major}.0.0.0")))"""
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    printed = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert printed.strip() == library.parents[1].name
