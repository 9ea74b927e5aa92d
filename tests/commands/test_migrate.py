import json
import urllib.request

import numpy as np
import pytest
import tritonclient.http as triton

from hotrow import write_table
from support.cli import hotrow, hotrow_error
from support.graphs import hps_graph, weights
from support.serving import serve_command
from support.tables import make_case

PLAN = """
name: "ranker" platform: "tensorrt_plan" default_model_filename: "dlrm_with_hps.trt"
max_batch_size: 128
input [{ name: "keys" data_type: TYPE_INT32 dims: [3] }]
output [{ name: "y" data_type: TYPE_FP32 dims: [3, 2] }]
instance_group [{ count: 2 kind: KIND_GPU gpus: [0] }]
dynamic_batching { preferred_batch_size: [32, 64] max_queue_delay_microseconds: 150 }
response_cache { enable: true }
"""
UNBATCHED = """
platform: "tensorrt_plan" max_batch_size: 0
input [{ name: "keys" data_type: TYPE_INT32 dims: [-1, 3] }]
output [{ name: "y" data_type: TYPE_FP32 dims: [-1, 3, 2] }]
"""


@pytest.fixture
def case(tmp_path):
    """An old repository in `old`, with two plans of one graph and a model of HPS's backend."""
    case = make_case(tmp_path, keys=np.arange(-300, 300), max_batch_size=512)
    for name, config in ("ranker", PLAN), ("flat", UNBATCHED), ("tables", 'backend: "hps"'):
        (tmp_path / "old" / name / "7").mkdir(parents=True)
        (tmp_path / "old" / name / "config.pbtxt").write_text(config)
    hps_graph(tmp_path / "old" / "ranker" / "7", case.config)
    return case


def test_old_callers_see_the_same_model_and_the_old_server_can_be_compared(case, tmp_path):
    pytest.importorskip("tensorrt_rtx_bindings")
    old, new, graph = tmp_path / "old", tmp_path / "new", hps_graph(tmp_path, case.config)
    said = hotrow("migrate", old, "--out", new, "--onnx", f"flat={graph}")
    assert "not carried over from ranker: response_cache" in said
    assert "left tables: serve its tables with" in said
    limits = [
        json.loads((new / n / "engine.json").read_text())["max_batch"] for n in ("ranker", "flat")
    ]
    assert limits == [128, 512]

    with serve_command(tmp_path, new / "ranker", new / "flat") as (_, address):
        keys, client = np.int32([[-300, 299, 5000]]), triton.InferenceServerClient(address.url)
        given = triton.InferInput("keys", keys.shape, "INT32").set_data_from_numpy(keys)
        for name in ("ranker", "flat"):
            found = client.infer(name, [given], model_version="7").as_numpy("y")
            np.testing.assert_allclose(found, case.expected(keys) @ weights(16, 2), 1e-5, 1e-5)
        client.close()
        ranker, flat = (
            json.load(urllib.request.urlopen(f"http://{address.url}/v2/models/{name}/config"))
            for name in ("ranker", "flat")
        )
        assert (ranker["max_batch_size"], flat["max_batch_size"]) == (128, 0)
        settings = {name: value["string_value"] for name, value in ranker["parameters"].items()}
        kept = ("dynamic_batching", "preferred_batch_sizes", "queue_delay_us", "workers")
        assert [settings[name] for name in kept] == ["1", "[32, 64]", "150", "2"]

        compare = ("verify", new / "ranker", "--url", address.url)
        assert f"of ranker at {address.url}" in hotrow(*compare)
        write_table(tmp_path / "table", case.keys, case.rows + 1)
        hotrow("migrate", old, "--out", tmp_path / "other", "--model", "ranker", "--no-engine")
        said = hotrow_error("verify", tmp_path / "other" / "ranker", *compare[2:])
        assert f"bundle differs from ranker at {address.url}" in said


@pytest.mark.parametrize(
    ("before", "after", "cause"),
    [
        ("TYPE_INT32", "TYPE_INT64", "found keys int64 [-1, 3], expected one of the graph's: keys"),
        ("max_batch_size", "max_batch", 'config.pbtxt: 3:1 : Message type "inference.ModelConfig"'),
        ("tensorrt_plan", "ensemble", "found no TensorRT plan named ranker"),
    ],
)
def test_a_repository_that_does_not_fit(case, tmp_path, before, after, cause):
    (tmp_path / "old" / "ranker" / "config.pbtxt").write_text(PLAN.replace(before, after))
    options = ["--out", tmp_path / "new", "--model", "ranker", "--no-engine"]
    assert cause in hotrow_error("migrate", tmp_path / "old", *options)
    assert not (tmp_path / "new" / "ranker").exists()


def test_a_plan_without_its_graph(case, tmp_path):
    assert "give --onnx flat=FILE" in hotrow_error(
        "migrate", tmp_path / "old", "--out", tmp_path / "n"
    )
