"""Engines on real hardware. Under `make test-tensorrt`, whatever is missing is a failure."""

import json
import os
import shutil
import urllib.request

import numpy as np
import pytest

import hotrow
from hotrow.bundle.bundle import Bundle
from hotrow.graph_surgery.analysis.sample_inputs import draw_inputs
from hotrow.serving.engine.build import build_engine
from hotrow.serving.triton.installation import find_triton
from hotrow.serving.verify.checks import GPU_TOLERANCE, Agreement, verify_scores
from support.graphs import assert_close, save_model, to_bundle, weights
from support.serving import serve_command

pytestmark = [
    pytest.mark.tensorrt,
    pytest.mark.skipif(
        "HOTROW_TEST_TENSORRT" not in os.environ, reason="on a GPU, run `make test-tensorrt`"
    ),
]

POOLED = """(int32[N, L] k, float[N, L, 1] w, int64[N] j) => (float[N, 3] y) {
    e = Gather(t, k) s = Mul(e, w) m = ReduceMean<axes = [1], keepdims = 0>(s) f = Gather(u, j)
    c = Concat<axis = 1>(m, f) y = MatMul(c, dense) }"""


def pooled_bundle(folder, seed=0):
    folder.mkdir()
    constants = {"t": weights(90, 8, seed=seed), "u": weights(70, 4), "dense": weights(12, 3) / 4}
    return to_bundle(save_model(folder, POOLED, **constants))[0]


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize("model", ["dlrm", "pooled"])
def test_an_engine_scores_as_onnx_runtime_does(bundle, tmp_path, model, precision):
    opened = Bundle.open(bundle if model == "dlrm" else pooled_bundle(tmp_path / "m"))
    build_engine(opened, precision=precision)
    *_, last = verify_scores(opened, None, [], [precision], None)
    assert isinstance(last, Agreement), str(last)
    assert last.stage.startswith("tensorrt runtime on GPU")


def test_two_moved_versions_run_together(tmp_path):
    folders = []
    for seed in (1, 2):
        built = pooled_bundle(tmp_path / "original", seed)
        build_engine(Bundle.open(built))
        folders.append(shutil.move(built, tmp_path / f"version{seed}"))
        shutil.rmtree(tmp_path / "original")
    inputs = draw_inputs(Bundle.open(folders[0]))
    engines = [hotrow.load(folder, "tensorrt") for folder in folders]
    found = [engine.predict(inputs) for engine in engines]
    assert not np.allclose(found[0]["y"], found[1]["y"])
    for scores, folder in zip(found, folders, strict=True):
        assert_close(scores, hotrow.load(folder, "onnxruntime").predict(inputs), GPU_TOLERANCE)


def test_triton_serves_the_plan(bundle, tmp_path):
    assert find_triton().has_tensorrt_backend, "run this in NVIDIA's Triton image"
    opened = Bundle.open(bundle)
    build_engine(opened)
    inputs = draw_inputs(opened)
    with (
        serve_command(tmp_path, bundle, "--runtime", "tensorrt") as (_, address),
        hotrow.Client(address.url) as client,
    ):
        expected = hotrow.load(bundle, "onnxruntime").predict(inputs)
        assert_close(client.predict(inputs), expected, GPU_TOLERANCE)
        config = f"http://{address.url}/v2/models/{opened.manifest.model}/config"
        assert json.load(urllib.request.urlopen(config))["platform"] == "tensorrt_plan"


def test_an_engine_takes_k_with_each_request(tmp_path):
    text = """(int64[N] u, int64[1] k) => (float[N, K] y, int64[N, K] best) {
        rows = Gather(t, u) scores = MatMul(rows, w) y, best = TopK(scores, k) }"""
    bundle, _ = to_bundle(save_model(tmp_path, text, t=weights(9, 4), w=weights(4, 50)))
    build_engine(Bundle.open(bundle))
    engine, reference = hotrow.load(bundle, "tensorrt"), hotrow.load(bundle, "onnxruntime")
    for k in (1, 50, 7):
        request = {"u": np.arange(9), "k": np.array([k])}
        assert_close(engine.predict(request), reference.predict(request), GPU_TOLERANCE)
    with pytest.raises(hotrow.HotrowError, match="input k: found 0, expected 1 to 50"):
        engine.predict(request | {"k": [0]})
