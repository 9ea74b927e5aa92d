import json
import shutil
import subprocess
import sys

import onnx
import pytest

from hotrow import HotrowError, convert
from hotrow.bundle.bundle import Bundle
from hotrow.plugin import library_path
from hotrow.serving.engine.build import build_engine
from hotrow.serving.engine.builder import graph_for_engine
from hotrow.serving.engine.profile import Range, parse_axes
from hotrow.serving.engine.record import read_engine_record
from support.cli import hotrow, hotrow_error
from support.graphs import hps_graph, save_model, to_bundle, weights
from support.long_run import IS_LONG_RUN
from support.tables import make_case

pytest.importorskip("tensorrt_rtx_bindings")


def test_a_real_engine_holds_both_plugins_and_the_bundles_id_but_no_path(bundle):
    assert "for batches of 1 to 256" in hotrow(
        "engine", bundle, "--max-batch", 256, "--opt-batch", 32
    )
    opened, plan = Bundle.open(bundle), (bundle / "model.plan").read_bytes()
    assert all(text.encode() in plan for text in ("HPS_TRT", "HPS_DOT_TRT", opened.manifest.id))
    assert bytes(bundle) not in plan
    assert read_engine_record(opened).max_batch == 256
    (bundle / "model.plan").write_bytes(plan[:-1])
    with pytest.raises(HotrowError, match="found checksum"):
        read_engine_record(opened)


def test_a_version_1_record_is_read_and_tied_to_its_bundle(bundle, fixtures, tmp_path):
    source = save_model(
        tmp_path, "(int64[N] k) => (float[N, 4] y) { y = Gather(t, k) }", t=weights(9, 4)
    )
    other, _ = to_bundle(source, tmp_path / "other")
    for folder in (bundle, other):
        shutil.copy(fixtures / "engine_v1.json", folder / "engine.json")
        (folder / "model.plan").touch()
    assert read_engine_record(Bundle.open(bundle)).flavour == "tensorrt"
    with pytest.raises(HotrowError, match="found an engine for bundle"):
        read_engine_record(Bundle.open(other))


def test_a_failed_build_gives_the_cause_and_keeps_the_old_engine(tmp_path):
    text = "(int64[N] k) => (float[N, 4] y) { x = Gather(t, k) y = ai.onnx.ml.Binarizer(x) }"
    bundle, _ = to_bundle(save_model(tmp_path, text, t=weights(9, 4)))
    (bundle / "model.plan").write_text("old")
    with pytest.raises(HotrowError, match=r"(?s)could not build.*Binarizer"):
        build_engine(Bundle.open(bundle))
    assert (bundle / "model.plan").read_text() == "old"


SEQUENCE = """(int64[N, L] k, float[N, 2] x, int32[N] j) => (float[N, 3] y) {
    e = Gather(t, k) m = ReduceMean<axes = [1], keepdims = 0>(e) f = Gather(t, j)
    c = Concat<axis = 1>(m, x, f) y = MatMul(c, w) }"""


@pytest.fixture
def sequence(tmp_path):
    return to_bundle(save_model(tmp_path, SEQUENCE, t=weights(9, 4), w=weights(10, 3)))[0]


@pytest.mark.parametrize(("precision", "axis"), [("fp16", "L"), ("bf16", "k:1")])
def test_precision_axes_and_a_timing_cache(sequence, tmp_path, precision, axis):
    options = ["--precision", precision, "--axis", f"{axis}=2,5,50", "--min-batch", 4]
    for _ in range(2):
        printed = hotrow("engine", sequence, *options, "--timing-cache", tmp_path / "timings")
    assert "k: [4, 2] to [1024, 50], tuned for [1024, 5]" in printed
    assert (tmp_path / "timings").stat().st_size > 0
    opened = Bundle.open(sequence)
    record = read_engine_record(opened)
    assert (record.precision, record.shapes["x"].max) == (precision, [1024, 2])
    graph = onnx.load_from_string(graph_for_engine(opened, precision)).graph
    (weight,) = (tensor for tensor in graph.initializer if len(tensor.dims) == 2)
    assert (
        weight.data_type
        == {"fp16": onnx.TensorProto.FLOAT16, "bf16": onnx.TensorProto.BFLOAT16}[precision]
    )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"axes": {"M": Range(1, 2, 3)}}, "found 'M', expected one of L, k:1"),
        ({"min_batch": 9, "opt_batch": 8}, r"found \[9, 8, 1024\], expected min <= opt <= max"),
        ({"timing_cache": "source.onnx"}, "found no timing cache of this TensorRT"),
        ({"timing_cache": "bundle/hps.json"}, "expected a path outside the bundle"),
    ],
)
def test_bad_engine_options(sequence, tmp_path, options, cause):
    before = (tmp_path / "source.onnx").read_bytes()
    if "timing_cache" in options:
        options = {"timing_cache": tmp_path / options["timing_cache"]}
    with pytest.raises(HotrowError, match=cause):
        build_engine(Bundle.open(sequence), **options)
    assert (tmp_path / "source.onnx").read_bytes() == before


@pytest.mark.parametrize("option", ["L", "L=1,2", "L=3,2,1", "L=1,2,9999999999"])
def test_bad_axes(option):
    with pytest.raises(HotrowError, match="--axis"):
        parse_axes([option])


def test_other_devices_need_no_rebuild(sequence):
    config = json.loads((sequence / "hps.json").read_text())
    build_engine(Bundle.open(sequence))
    config["models"][0]["deployed_device_list"] = [2, 3]
    (sequence / "hps.json").write_text(json.dumps(config))
    assert read_engine_record(Bundle.open(sequence)).max_batch == 1024


def test_a_version_2_record_is_read(bundle, fixtures):
    shutil.copy(fixtures / "engine_v2.json", bundle / "engine.json")
    (bundle / "model.plan").touch()
    record = read_engine_record(Bundle.open(bundle))
    assert (record.precision, record.gpu.compute_capability) == ("fp16", "9.0")


@pytest.mark.parametrize("name", ["dlrm_embeddingbag_loop.onnx", "ncf_opset7.onnx"])
def test_real_models_build(real_data, tmp_path, name):
    bundle, _ = to_bundle(real_data / "onnx" / name, tmp_path / "b")
    assert build_engine(Bundle.open(bundle), precision="fp16").precision == "fp16"
    assert b"HPS_TRT" in (bundle / "model.plan").read_bytes()


HPS_RECIPE = """
import ctypes, sys
import tensorrt_rtx_bindings as trt
library, source, plan = sys.argv[1:]
LOAD
logger = trt.Logger(trt.Logger.ERROR)
builder = trt.Builder(logger)
network = builder.create_network()
parser = trt.OnnxParser(network, logger)
assert parser.parse(open(source, "rb").read()), parser.get_error(0)
rows = network.get_layer(0).get_output(0)
print(rows.dtype.name, list(rows.shape))
profile, config = builder.create_optimization_profile(), builder.create_builder_config()
profile.set_shape("keys", (1, 3), (64, 3), (1024, 3))
config.add_optimization_profile(profile)
open(plan, "wb").write(builder.build_serialized_network(network, config))
"""


@pytest.mark.parametrize(
    ("ending", "load"),
    [
        ("\0", "ctypes.CDLL(library, mode=ctypes.RTLD_GLOBAL)"),
        ("", "trt.get_plugin_registry().load_library(library)"),
    ],
)
def test_hps_own_recipe_with_only_the_library_changed(tmp_path, ending, load):
    config = make_case(tmp_path).config
    shutil.rmtree(tmp_path / "table")  # HPS would load it to build. We must not.
    source = hps_graph(tmp_path, config, ending=ending)
    script = HPS_RECIPE.replace("LOAD", load)
    done = subprocess.run(
        [sys.executable, "-c", script, library_path(), source, tmp_path / "plan"],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "FLOAT [-1, 3, 16]" in done.stdout
    assert bytes(config) + b"\0" in (tmp_path / "plan").read_bytes()


def test_float64_is_refused_since_tensorrt_would_misread_it(tmp_path):
    text = """(int64[N] k, double[N, 4] d) => (float[N, 4] y) {
        rows = Gather(t, k) f = Cast<to = 1>(d) y = Add(rows, f) }"""
    bundle = to_bundle(save_model(tmp_path, text, t=weights(9, 4)), min_rows=1)[0]
    assert "tensor d: found float64" in hotrow_error("engine", bundle)


def test_a_k_that_comes_with_the_request_gets_a_range(tmp_path):
    text = """(int64[N] u, int64[1] k, int64[1] shift) => (float[N, K] y, int64[N, K] best) {
        rows = Gather(t, u) scores = MatMul(rows, w) y, at = TopK(scores, k)
        best = Add(at, shift) }"""
    bundle, _ = to_bundle(save_model(tmp_path, text, t=weights(9, 4), w=weights(4, 50)))
    assert "the value of k: [1] to [50], tuned for [10]" in hotrow("engine", bundle)
    assert list(read_engine_record(Bundle.open(bundle)).values) == ["k"]
    with pytest.raises(HotrowError, match="largest value of 51, but the model picks from 50"):
        build_engine(Bundle.open(bundle), axes={"k": Range(1, 5, 51)})
    with pytest.raises(HotrowError, match="--axis shift: this input's value decides no size"):
        build_engine(Bundle.open(bundle), axes={"k": Range(2, 5, 7), "shift": Range(1, 2, 3)})


def test_a_softmax_of_a_vector(tmp_path):
    text = "(int64[N] k) => (float[N] y) { scores = Gather(t, k) y = Softmax(scores) }"
    bundle, _ = to_bundle(save_model(tmp_path, text, t=weights(9)))
    assert build_engine(Bundle.open(bundle)).shapes["k"].max == [1024]


@pytest.mark.parametrize("has_end", [True, False] if IS_LONG_RUN else [True])
def test_ids_that_offsets_cut_into_bags_get_ranges_that_fit_the_batch(tmp_path, has_end):
    torch = pytest.importorskip("torch")

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.bags = torch.nn.EmbeddingBag(1000, 4, mode="sum", include_last_offset=has_end)

        def forward(self, ids, offsets, dense):
            return torch.cat([self.bags(ids, offsets), dense], 1) @ torch.ones(6, 1)

    example = torch.arange(9), torch.tensor([0, 2, 5] + [9] * has_end), torch.ones(3, 2)
    convert(Model().eval(), example, tmp_path / "bundle")
    shapes = build_engine(Bundle.open(tmp_path / "bundle"), 100).shapes
    ranges = {name: (each.min[0], each.max[0]) for name, each in shapes.items()}
    assert ranges == {"ids": (0, 6400), "offsets": (1 + has_end, 100 + has_end), "dense": (1, 100)}
