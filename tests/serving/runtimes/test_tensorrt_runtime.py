"""The tensorrt runtime, with a stand-in for the parts of TensorRT that need a GPU.

The registry, the plugin, the logger and the allocator's base class are real. The stand-in keeps
"GPU" buffers on the host, and looks rows up in the native table, as the plugin does.
"""

import contextlib
import ctypes
import json
import types

import numpy as np
import pytest

import hotrow
from hotrow.bundle.bundle import Bundle
from hotrow.bundle.integrity import sha256_of
from hotrow.plugin import _native
from hotrow.plugin.lookup.table import Table
from hotrow.serving.engine import compatibility
from hotrow.serving.engine.library import import_tensorrt
from hotrow.serving.runtimes import tensorrt as runtime
from hotrow.serving.system.gpus import Driver, Gpu
from support import plugin_round_trip
from support.graphs import assert_close, run_original, save_model, to_bundle, weights
from support.serving import IN_ROCKSDB
from support.tables import merge_json

pytest.importorskip("tensorrt_rtx_bindings")

MODEL = """(int64[N] k) => (int64[2, M] at, float[N, 4] y) {
    y = Gather(t, k) is_large = Greater(y, limit) at = NonZero(is_large) }"""
ROW_BY_ROW = "(int64[N] k) => (float[N, 4] y) { y = Gather(t, k) }"
FAILING_ROWS = 13
TABLE = np.concatenate([np.full((1, 4), -1, np.float32), weights(99, 4)])


class HostBuffer:
    def __init__(self, _device, size):
        self._memory = np.empty(size, np.uint8)
        self.bytes, self.address = size, self._memory.ctypes.data

    def upload(self, source, size, _stream):
        assert size <= self.bytes
        ctypes.memmove(self.address, source, size)

    def download(self, target, size, _stream):
        assert size <= self.bytes
        ctypes.memmove(target, self.address, size)


class StandIn:
    """Plays the runtime, the engine and the context for MODEL or ROW_BY_ROW."""

    fewest_rows = 0

    def __init__(self, real, bundle):
        self._real, self._bundle, self._addresses, self._allocators = real, bundle, {}, {}

    def deserialize_cuda_engine(self, _plan):
        data = {"format_version": 2, "ps_config_file": "hps.json", "model_name": "m"}
        data |= {"table_id": 0, "emb_vec_size": 4, "bundle_id": self._bundle.manifest.id}
        phase = self._real.TensorRTPhase.RUNTIME
        self._plugin = plugin_round_trip.create(self._real, "HPS_TRT", data, phase)
        return self._plugin and self

    def create_execution_context(self):
        config = _native.find_table(str(self._bundle.folder / "hps.json"), "m", 0)
        self._table = _native.HostTable.open(config, None)
        return self

    def set_input_shape(self, _name, shape):
        (self._rows,) = shape
        return True

    def get_tensor_shape(self, name):
        return (2, -1) if name == "at" else (self._rows, 4)

    def set_tensor_address(self, name, address):
        self._addresses[name] = address

    def set_output_allocator(self, name, allocator):
        assert isinstance(allocator, self._real.IOutputAllocator)
        self._allocators[name] = allocator

    def execute_async_v3(self, _stream):
        keys = np.frombuffer(ctypes.string_at(self._addresses["k"], 8 * self._rows), np.int64)
        y = self._table.lookup(keys, 0, _native.Pooling()).reshape(-1, 4)
        results = {"y": y, "at": np.array(np.nonzero(y > 0))}
        for name in (spec.name for spec in self._bundle.manifest.outputs):
            out = results[name]
            if allocator := self._allocators.get(name):
                self._addresses[name] = allocator.reallocate_output(name, 0, out.nbytes, 256)
                allocator.notify_shape(name, self._real.Dims(out.shape))
            assert self._addresses[name]
            ctypes.memmove(self._addresses[name], out.ctypes.data, out.nbytes)
        return self._rows != FAILING_ROWS and self._rows >= self.fewest_rows


@pytest.fixture
def source(tmp_path, request):
    return save_model(tmp_path, getattr(request, "param", MODEL), t=TABLE, limit=np.float32(0))


@pytest.fixture
def load(source, fixtures, monkeypatch):
    folder, _ = to_bundle(source)
    (folder / "model.plan").touch()
    real, started = import_tensorrt("tensorrt-rtx"), []
    monkeypatch.setenv("HOTROW_BUNDLES", "")
    monkeypatch.setattr(runtime, "why_no_gpu", str)
    monkeypatch.setattr(runtime, "using_device", contextlib.nullcontext)
    monkeypatch.setattr(_native, "DeviceBuffer", HostBuffer, raising=False)
    monkeypatch.setattr(Table, "cache", lambda *_: None)

    def opened(version="10.16.0.72", capability="9.0", profile=None, **config):
        merge_json(folder / "hps.json", **config)
        bundle = Bundle.open(folder, ["engine", "stores"])
        record = json.loads((fixtures / "engine_v2.json").read_text())
        record |= {"bundle_id": bundle.manifest.id, "checksum": sha256_of(folder / "model.plan")}
        (folder / "engine.json").write_text(json.dumps(record | (profile or {"shapes": {}})))
        driver = Driver(13000, [Gpu(name="X", compute_capability=capability)])
        monkeypatch.setattr(compatibility, "find_driver", lambda: driver)
        module = types.ModuleType("tensorrt")
        vars(module).update(vars(real), __version__=version)
        module.init_libnvinfer_plugins = lambda logger, space: not started.append(logger)
        # An engine may hold TensorRT's own plugins, so those must be registered first.
        module.Runtime = lambda logger: StandIn(real, bundle) if logger in started else None
        monkeypatch.setattr(runtime, "import_tensorrt", lambda _: module)
        return runtime.TensorRtRuntime(bundle, 0, None)

    return opened


def test_an_output_whose_shape_depends_on_the_data_may_grow_shrink_or_be_empty(load, source):
    engine = load()
    for keys in ([0], [1, 2, 3], range(100), [0, 0], [7]):
        request = {"k": np.array(keys)}
        assert_close(engine.predict(request), run_original(source, request))


@pytest.mark.parametrize("source", [ROW_BY_ROW], ids=["row by row"], indirect=True)
def test_a_request_is_split_and_padded_to_fit_the_engine(load, monkeypatch):
    monkeypatch.setattr(StandIn, "fewest_rows", 4)
    shapes = {"k": {"min": [4], "opt": [8], "max": [16]}}
    engine = load(profile={"max_batch": 16, "shapes": shapes})
    np.testing.assert_array_equal(engine.predict({"k": np.arange(50)})["y"], TABLE[:50])
    with pytest.raises(hotrow.HotrowError, match="could not run the engine"):
        engine.predict({"k": np.arange(FAILING_ROWS)})


def test_the_store_of_a_tiered_table_runs_before_the_plugin_needs_it(load):
    pytest.importorskip("rocksdict")
    np.testing.assert_array_equal(load(**IN_ROCKSDB).predict({"k": np.arange(100)})["y"], TABLE)


@pytest.mark.parametrize(
    ("machine", "message"),
    [
        ({"version": "10.16.1.11"}, r"tensorrt 10\.16\.0.*this Python has 10\.16\.1"),
        ({"capability": "8.6"}, r"capability 9\.0\), but GPU 0 is X \(compute capability 8\.6"),
    ],
)
def test_an_engine_for_another_machine_is_refused_with_both_sides(load, machine, message):
    with pytest.raises(hotrow.HotrowError, match=message):
        load(**machine)
