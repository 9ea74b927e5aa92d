"""Calibrating a bundle for FP8, and scoring with it."""

import json
import re

import numpy as np
import onnx
import pytest
import torch

import hotrow
from hotrow.bundle.bundle import Bundle
from hotrow.bundle.calibration import Calibration
from hotrow.common.metrics import auc
from hotrow.pipelines.engine import calibrate_bundle
from hotrow.pipelines.verify import VerifyOptions, verify_bundle
from hotrow.plugin.lookup.table import open_tables
from hotrow.serving.engine.builder import graph_for_engine
from hotrow.serving.runtimes.calibrating import Emulation, calibrate, relative_error
from hotrow.serving.runtimes.compiling.program import lower_bundle
from hotrow.serving.runtimes.lowering.evaluator import Evaluator
from hotrow.serving.runtimes.lowering.lookups import EagerKernels
from hotrow.serving.runtimes.lowering.products import PRODUCT
from hotrow.serving.runtimes.lowering.tensors import saturated
from hotrow.serving.runtimes.torch import CompiledRuntime, open_torch_runtime
from support.cli import hotrow as cli
from support.cli import hotrow_error
from support.cross_networks import CROSS_LAYERS, JOINS, cross_inputs, cross_network
from support.graphs import run_original, save_model, to_bundle, weights


def calibrated(folder, inputs, max_error=1.0):
    bundle = Bundle.open(folder)
    calibrate(bundle, inputs, max_error).write(folder / "fp8.json")
    return bundle


def assert_is_fp8(model, bundle, source, inputs):
    """Its error is as large as the emulation's, and mostly the very same error."""
    found, exact = [model.predict(inputs)], [run_original(source, inputs)]
    emulated = Emulation(bundle).scores(Calibration.of(bundle).ranges, [inputs])
    error = relative_error(emulated, exact)
    assert 0.01 < error < 0.2
    assert relative_error(found, exact) == pytest.approx(error, rel=0.2)
    assert relative_error(found, emulated) < 0.6 * error


@pytest.mark.parametrize("cross", CROSS_LAYERS)
def test_a_cross_network_stays_in_fp8_from_its_first_layer_to_its_last(tmp_path, cross, device):
    source, folder = cross_network(tmp_path, cross=cross)
    bundle = calibrated(folder, cross_inputs(300))
    operators = [node.op for node in lower_bundle(bundle, "fp8", device).graph.nodes]
    assert operators.count(PRODUCT) == (5 if cross == "low rank" else 3)
    assert operators.count("QuantizeLinear") == (2 if cross == "columns" else 1)
    assert "DequantizeLinear" not in operators
    model = hotrow.load(folder, "torch", device=device, precision="fp8")
    assert_is_fp8(model, bundle, source, cross_inputs(500, seed=1))


@pytest.mark.parametrize("seed", range(4))
def test_layers_of_any_size_and_scale_work_in_fp8(tmp_path, seed, device):
    """Two layers share an input, one is normalised, and the last has a residual connection."""
    random = np.random.default_rng(seed)
    depth, size = map(int, random.integers(32, 70, size=2))
    scale = np.float32(10.0 ** random.integers(-2, 3))
    text = """(int64[N] k) => (float[N, S] y) { x = Gather(t, k)
        p = Gemm<alpha = 0.5, transB = 1>(x, wp, b) q = MatMul(x, wq)
        n = BatchNormalization(p, gain, b, b, variance) h = Relu(n) g = MatMul(h, wg)
        r = Add(g, h) y = Add(r, q) }"""
    constants = {"t": weights(200, depth) * scale, "wg": weights(size, size) / 6}
    constants |= {
        "wp": weights(size, depth) / 6 / scale,
        "wq": weights(depth, size, seed=1) / 6 / scale,
    }
    constants |= {"b": weights(size) / 4, "gain": weights(size, seed=1)}
    source = save_model(tmp_path, text, variance=np.full(size, 0.5, np.float32), **constants)
    inputs = {"k": np.arange(200)}
    bundle = calibrated(to_bundle(source, min_rows=100)[0], inputs)
    assert len(Calibration.of(bundle).ranges) == 3
    model = hotrow.load(bundle.folder, "torch", device=device, precision="fp8")
    assert_is_fp8(model, bundle, source, inputs)


def test_a_layer_that_loses_too_much_stays_in_fp16(tmp_path):
    """The second layer takes differences of large values, which FP8 rounds away."""
    text = """(int64[N] k) => (float[N, 32] y) { x = Gather(t, k)
        h = Gemm(x, w, offset) y = MatMul(h, differences) }"""
    differences = np.eye(32, dtype=np.float32) - np.roll(np.eye(32, dtype=np.float32), 1, 0)
    constants = {"t": weights(200, 32), "w": weights(32, 32) / 6, "differences": differences}
    source = save_model(tmp_path, text, offset=np.full(32, 30, np.float32), **constants)
    inputs = {"k": np.arange(200)}
    bundle = calibrated(to_bundle(source, min_rows=100)[0], inputs, max_error=0.05)
    calibration = Calibration.of(bundle)
    assert {layer.name: layer.is_fp8 for layer in calibration.layers} == {"h": True, "y": False}
    assert "y stays in fp16" in str(calibration)
    assert_is_fp8(hotrow.load(bundle.folder, "torch", precision="fp8"), bundle, source, inputs)


def test_values_past_the_calibrated_range_saturate(tmp_path, device):
    _, folder = cross_network(tmp_path)
    calibrated(folder, cross_inputs(300))
    inputs = cross_inputs(50)
    inputs["d"] *= 1000
    scores = hotrow.load(folder, "torch", device=device, precision="fp8").predict(inputs)["y"]
    assert np.isfinite(scores).all()


def test_a_new_calibration_needs_no_new_code(tmp_path):
    _, folder = cross_network(tmp_path)
    fingerprints, ranges = set(), []
    for spread in (50, 1):
        inputs = cross_inputs(300)
        bundle = calibrated(folder, inputs | {"d": inputs["d"] * spread})
        fingerprints.add(lower_bundle(bundle, "fp8", None).fingerprint())
        ranges.append(max(Calibration.of(bundle).ranges.values()))
    assert len(fingerprints) == 1
    assert ranges[0] > 10 * ranges[1]


class Fp8Kernels(EagerKernels):
    """Writes FP8 rows where a placement says, as the GPU's kernel does for compiled code."""

    fuses, wrote_fp8 = True, False

    def look_up_side_by_side(self, node, calls, placement):
        if placement.fp8_scale is None:
            return None
        self.wrote_fp8, joined = True, torch.full((calls[0].rows, placement.width), torch.nan)
        for start, rows in zip(placement.starts, self.look_up(node, calls), strict=True):
            joined[:, start : start + rows.shape[1]] = rows.float() / placement.fp8_scale
        return saturated(joined, torch.float8_e4m3fn)


@pytest.mark.parametrize(
    ("join", "cross", "writes_fp8"),
    [*((join, "low rank", True) for join in JOINS), ("concat", "columns", True), (None, "", False)],
)
def test_lookups_write_fp8_if_nothing_needs_their_rows_in_fp16(tmp_path, join, cross, writes_fp8):
    read_twice = """all = Concat<axis = 1>(ea, eb, ec, ed) mixed = MatMul(all, w1)
        negated = Neg(all) x0 = Sub(mixed, negated)"""
    _, folder = cross_network(tmp_path, join or read_twice, cross or "low rank")
    inputs = cross_inputs(300)
    bundle = calibrated(folder, inputs)
    lowered = lower_bundle(bundle, "fp8", None, for_executor=False)
    lowered.on_gpu = True
    arguments = [torch.tensor(inputs[tensor.name]) for tensor in lowered.graph.inputs]
    placing, plain = (kind(open_tables(bundle), None) for kind in (Fp8Kernels, EagerKernels))
    found, expected = (
        Evaluator(lowered, kernels, torch.device("cpu")).outputs(
            arguments, [*lowered.weights.values()]
        )
        for kernels in (placing, plain)
    )
    assert torch.equal(found[0], expected[0])
    assert placing.wrote_fp8 == writes_fp8


@pytest.mark.usefixtures("compiling")
@pytest.mark.slow
def test_compiled_code_works_in_fp8(tmp_path, device, caplog):
    source, folder = cross_network(tmp_path, "torchrec")
    bundle = calibrated(folder, cross_inputs(300))
    model = open_torch_runtime(bundle, device, "fp8")
    assert isinstance(model, CompiledRuntime)
    for rows in (500, 500) if device is None else (500, 500, 3000, 32768):
        assert_is_fp8(model, bundle, source, cross_inputs(rows, seed=1))
    one = {name: array[:1] for name, array in cross_inputs(500).items()}
    assert model.predict(one)["y"] == pytest.approx(run_original(source, one)["y"], abs=0.5)
    assert "ONNX Runtime" not in caplog.text


def test_an_engine_is_built_from_the_calibrated_graph(tmp_path):
    pytest.importorskip("tensorrt_rtx_bindings")
    _, folder = cross_network(tmp_path)
    np.savez(tmp_path / "rows.npz", **cross_inputs(300))
    options = ["--data", tmp_path / "rows.npz", "--max-error", 1, "--max-batch", 64]
    printed = cli("engine", folder, "--precision", "fp8", *options)
    assert "calibrated on 300 rows: 5 of 5 layers work in fp8" in printed
    assert json.loads((folder / "engine.json").read_text())["precision"] == "fp8"
    nodes = onnx.load_from_string(graph_for_engine(Bundle.open(folder), "fp8")).graph.node
    makers = {node.output[0]: node.op_type for node in nodes}
    feeds = [[makers.get(name) for name in n.input] for n in nodes if n.op_type == "MatMul"]
    assert feeds.count(["DequantizeLinear"] * 2) == 5


def test_verify_gives_each_precisions_auc_and_notices_other_rows(tmp_path):
    source, folder = cross_network(tmp_path)
    inputs = cross_inputs(600)
    scores = run_original(source, inputs)["y"][:, 0]
    labels = scores + weights(600) > 0
    np.savez(tmp_path / "rows.npz", labels=labels, **inputs)
    bundle = Bundle.open(folder)
    calibrate_bundle(bundle, tmp_path / "rows.npz", 1.0)

    def verify(name):
        options = VerifyOptions(data=tmp_path / name, precision="fp8")
        return "\n".join(map(str, verify_bundle(bundle, options)))

    found = re.findall(r"in (\w+): the AUC of y is (\S+), against (\S+) ", verify("rows.npz"))
    assert [precision for precision, *_ in found] == ["fp16", "bf16", "fp8"]
    narrow = hotrow.load(folder, "torch", precision="fp8").predict(inputs)["y"]
    expected = [auc(labels, narrow), auc(labels, scores)]
    assert [*map(float, found[-1][1:])] == pytest.approx(expected, abs=2e-4)

    np.savez(tmp_path / "larger.npz", **inputs | {"d": inputs["d"] * 8})
    with pytest.raises(hotrow.HotrowError, match="calibrate on these rows"):
        verify("larger.npz")


def test_fp8_needs_a_calibration_of_the_same_model(tmp_path):
    (_, folder), (_, other) = (cross_network(tmp_path / str(n), seed=n) for n in range(2))
    with pytest.raises(hotrow.HotrowError, match=r"needs a calibration.*--data"):
        hotrow.load(other, "torch", precision="fp8")
    calibrated(folder, cross_inputs(300))
    assert hotrow.load(folder, "torch").precision == "fp32"
    (folder / "fp8.json").rename(other / "fp8.json")
    with pytest.raises(hotrow.HotrowError, match="calibration of another model"):
        hotrow.load(other, "torch", precision="fp8")


def test_a_gpu_without_fp8_is_refused(tmp_path, monkeypatch):
    bundle = calibrated(cross_network(tmp_path)[1], cross_inputs(300))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "NVIDIA A100")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    with pytest.raises(
        hotrow.HotrowError, match=r"A100, with compute capability 8\.0, expected 8\.9"
    ):
        lower_bundle(bundle, "fp8", 0)


def test_bad_calibration_options_are_refused(tmp_path):
    _, folder = cross_network(tmp_path)
    few, odd, rows = (tmp_path / f"{name}.npz" for name in ("few", "odd", "rows"))
    np.savez(few, **cross_inputs(5))
    np.savez(odd, labels=np.full(300, 5), **cross_inputs(300))
    np.savez(rows, **cross_inputs(300))
    assert "needs --precision fp8" in hotrow_error("engine", folder, "--data", rows)
    assert "needs --data" in hotrow_error("engine", folder, "--precision", "fp8", "--max-error", 1)
    for data, max_error, cause in [
        (None, None, "needs a calibration"),
        (few, None, "found 5 rows"),
        (odd, None, "only the numbers 0 and 1"),
        (rows, np.nan, "above 0"),
    ]:
        with pytest.raises(hotrow.HotrowError, match=cause):
            calibrate_bundle(Bundle.open(folder), data, max_error)
    assert not (folder / "fp8.json").exists()


def test_a_ranking_models_layers_are_found_again_once_its_requests_are_stacked(tmp_path):
    text = """(int64[N] user, int64[N] item) => (float[N, 32] y) {
        u = Gather(t, user) e = Gather(t, item) h = Gemm<transB = 1>(u, wu, b) x = Mul(h, e)
        y = Gemm(x, wx, b) }"""
    constants = {"t": weights(200, 32), "wu": weights(32, 32) / 6, "wx": weights(32, 32, seed=1)}
    source = save_model(tmp_path, text, b=weights(32), **constants)
    folder, _ = to_bundle(source, min_rows=100, shared=["user"])
    bundle = calibrated(folder, {"user": np.arange(200) // 20, "item": np.arange(200)})
    lowered = lower_bundle(bundle, "fp8", None)
    assert lowered.plan.is_stacked
    assert [node.op for node in lowered.graph.nodes].count(PRODUCT) == 2
