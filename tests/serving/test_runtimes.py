import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import hotrow
from hotrow.bundle.bundle import Bundle
from hotrow.common.metrics import auc
from hotrow.graph_surgery.analysis.sample_inputs import draw_inputs
from hotrow.plugin.lookup.memory_plan import plan_memory
from hotrow.plugin.lookup.table import open_tables
from hotrow.serving.runtimes.torch import CompiledRuntime, open_torch_runtime
from support.graphs import assert_close, save_model, to_bundle, weights
from support.logs import criteo_test_rows


def first(inputs, rows):
    return {name: np.resize(array, (rows, *array.shape[1:])) for name, array in inputs.items()}


@pytest.mark.parametrize("compiles", ["0", "1"], ids=["eager", "compiled"])
def test_torch_matches_onnxruntime_at_any_batch_size_from_any_thread(
    bundle, device, compiles, monkeypatch
):
    monkeypatch.setenv("HOTROW_COMPILE", compiles)
    opened = Bundle.open(bundle)
    runtime = open_torch_runtime(opened, device, "fp32")
    assert isinstance(runtime, CompiledRuntime) == (compiles == "1")
    reference = hotrow.load(bundle, "onnxruntime")
    batches = [first(draw_inputs(opened), rows) for rows in (0, 1, 32, 33, 1024, 2500, 5)]
    with ThreadPoolExecutor(4) as pool:
        for inputs, found in zip(batches, pool.map(runtime.predict, batches), strict=True):
            assert found["output_1"].shape == (len(inputs["numerical_features"]), 1)
            assert_close(found, reference.predict(inputs))


def test_auto_says_what_it_took_and_why(bundle, caplog, no_gpu):
    assert hotrow.load(bundle).name == "onnxruntime"
    said = caplog.text
    assert all(part in said for part in ("runtime: onnxruntime", "not tensorrt: ", "not torch: "))


@pytest.mark.parametrize(
    "choice",
    [
        {"runtime": "tensorrt"},
        {"runtime": "tvm"},
        {"device": 0},
        {"runtime": "onnxruntime", "precision": "fp16"},
    ],
)
def test_what_was_asked_for_never_falls_back(bundle, choice, no_gpu):
    with pytest.raises(hotrow.HotrowError, match=r"driver|CUDA|expected"):
        hotrow.load(bundle, **choice)


@pytest.mark.gpu
@pytest.mark.parametrize("length", ["2", "L"], ids=["fixed", "free"])
def test_a_converted_models_counters_leave_out_the_padding(tmp_path, length, compiling):
    text = f"""(int64[N, {length}] k) => (float[N, {length}, 8] y) {{
        a = Gather(t, k) b = Gather(u, k) y = Add(a, b) }}"""
    t, u, keys = weights(50, 8), weights(60, 8), np.arange(-5, 5).reshape(5, 2)
    bundle, _ = to_bundle(save_model(tmp_path, text, t=t, u=u))
    runtime = hotrow.load(bundle, "torch", device=0)
    for _ in range(3):  # Launched directly, captured, and replayed.
        assert_close(runtime.predict({"k": keys}), {"y": t[keys] + u[keys]})
    for table in open_tables(Bundle.open(bundle)):
        counters = table.cache(0).counters()
        assert (counters.hits + counters.misses, counters.absent) == (30, 0)


@pytest.mark.gpu
def test_real_rows_on_the_gpu_with_a_fifth_of_the_table_cached(criteo_demo, real_data, tmp_path):
    bundle = shutil.copytree(criteo_demo / "dlrm", tmp_path / "dlrm")
    config = json.loads((bundle / "hps.json").read_text())
    config["models"][0]["gpucacheper"] = 0.2
    (bundle / "hps.json").write_text(json.dumps(config))
    inputs, labels = criteo_test_rows(bundle, real_data)
    expected = hotrow.load(bundle, "onnxruntime").predict(inputs)
    runtime = hotrow.load(bundle, "torch", device=0)
    found = runtime.predict(inputs)
    assert_close(found, expected, 1e-4)
    plans = plan_memory(bundle / "hps.json", 2**30)
    for table, plan in zip(open_tables(Bundle.open(bundle)), plans, strict=True):
        counters = table.cache(0).counters()
        assert table.cache(0).plan.capacity == plan.cache.capacity
        assert counters.hits + counters.misses + counters.absent == 2000 * 26
        assert min(counters.hits, counters.absent) > 0
        assert (counters.misses > 0) == (plan.cache.capacity < table.host.row_count)

    halves = hotrow.load(bundle, "torch", precision="fp16").predict(inputs)["output_1"]
    test_auc = json.loads((bundle / "metrics.json").read_text())["test_auc"]
    gap = np.abs(found["output_1"] - expected["output_1"]).max()
    print(f"within {gap:.1e} of the CPU; AUC {test_auc:.5f}, in FP16 {auc(labels, halves):.5f}")
    assert auc(labels, halves) == pytest.approx(test_auc, abs=0.001)
