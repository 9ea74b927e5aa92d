"""HPS's own recipe, from a Keras model through graph surgery by hand to a client."""

import json
import subprocess
import sys

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import pytest

import hotrow
from support.cli import hotrow as cli
from support.graphs import weights
from support.manual import DOCS, blocks
from support.serving import serve_command

pytest.importorskip("tensorrt_rtx_bindings")

ROWS, WIDTH, SLOTS = 300, 8, 3
# The manual says `tensorrt`, which is the name under which this makes TensorRT-RTX importable.
PRELUDE = "import sys, tensorrt_rtx_bindings; sys.modules['tensorrt'] = tensorrt_rtx_bindings\n"


def export_from_keras(folder):
    keras, tf = pytest.importorskip("keras"), pytest.importorskip("tensorflow")
    keras.utils.set_random_seed(0)
    keys = keras.Input((SLOTS,), dtype="int32", name="keys")
    embedding = keras.layers.Embedding(ROWS, WIDTH)
    model = keras.Model(keys, keras.layers.Dense(1)(keras.layers.Flatten()(embedding(keys))))
    embedding.set_weights([weights(ROWS, WIDTH)])
    signature = [tf.TensorSpec((None, SLOTS), tf.int32, name="keys")]
    exported, _ = pytest.importorskip("tf2onnx").convert.from_keras(model, signature, opset=15)
    hotrow.write_table(folder / "table", np.arange(ROWS), embedding.get_weights()[0])
    return model, exported


def insert_node_by_hand(exported, folder):
    model = {
        "model": "dlrm",
        "sparse_files": [str(folder / "table")],
        "embedding_vecsize_per_table": [WIDTH],
        "maxnum_catfeature_query_per_table_per_sample": [SLOTS],
        "default_value_for_each_table": [1.0],
        "deployed_device_list": [0],
        "max_batch_size": 1024,
    }
    (folder / "hps.json").write_text(json.dumps({"supportlonglong": False, "models": [model]}))
    graph = gs.import_onnx(exported)
    (gather,) = (node for node in graph.nodes if node.op == "Gather")
    attributes = {
        "ps_config_file": f"{folder / 'hps.json'}\0",
        "model_name": "dlrm\0",
        "table_id": 0,
        "emb_vec_size": WIDTH,
    }
    rows = gather.outputs.pop()
    rows.dtype = np.float32
    graph.nodes.append(gs.Node("HPS_TRT", "hps", attributes, [graph.inputs[0]], [rows]))
    onnx.save(gs.export_onnx(graph.cleanup().toposort()), folder / "dlrm_with_hps.onnx")


def test_the_recipe_builds_as_the_manual_gives_it_and_its_graph_is_served(tmp_path):
    model, exported = export_from_keras(tmp_path)
    insert_node_by_hand(exported, tmp_path)
    (script,) = (code for code in blocks(DOCS / "convert.md", "python") if "OnnxParser" in code)
    subprocess.run([sys.executable, "-c", PRELUDE + script], cwd=tmp_path, check=True)
    assert bytes(tmp_path / "hps.json") in (tmp_path / "model.plan").read_bytes()

    cli("convert", tmp_path / "dlrm_with_hps.onnx", "--out", tmp_path / "bundle")
    keys = np.random.default_rng(0).integers(ROWS, size=(20, SLOTS), dtype=np.int32)
    with (
        serve_command(tmp_path, tmp_path / "bundle") as (_, address),
        hotrow.Client(address.url, "dlrm") as client,
    ):
        (scores,) = client.predict({"keys": keys}).values()
    np.testing.assert_allclose(scores, model(keys), atol=1e-4)
