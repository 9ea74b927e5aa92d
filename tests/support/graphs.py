import numpy as np
import onnx
import onnx_graphsurgeon as gs
import onnxruntime
from onnx import numpy_helper

import hotrow
from hotrow.bundle.bundle import writing_bundle
from hotrow.graph_surgery.convert import convert
from hotrow.graph_surgery.ir.protos import graphs_in


def save_model(folder, text, opset=17, **constants):
    """`text` is a graph in ONNX's own text form."""
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["" : {opset}, "ai.onnx.ml" : 2]> g {text}'
    )
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()
    )
    onnx.save(model, folder / "source.onnx")
    return folder / "source.onnx"


def to_bundle(source, folder=None, **options):
    folder = folder or source.with_name("bundle")
    options.setdefault("cache_fraction", 0.2)  # A GPU then has both hits and misses.
    with writing_bundle(folder) as draft:
        conversion = convert(source, draft, name="m", **options)
    return folder, conversion


def run_original(source, inputs):
    session = onnxruntime.InferenceSession(source, providers=["CPUExecutionProvider"])
    return dict(
        zip([o.name for o in session.get_outputs()], session.run(None, inputs), strict=True)
    )


def operators(bundle):
    graphs = graphs_in(onnx.load(bundle / "model.onnx").graph)
    return [node.op_type for graph in graphs for node in graph.node]


def weights(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def assert_close(found, expected, tolerance=1e-5):
    assert list(found) == list(expected)
    for name in expected:
        assert (found[name].dtype, found[name].shape) == (
            expected[name].dtype,
            expected[name].shape,
        )
        np.testing.assert_allclose(found[name], expected[name], rtol=tolerance, atol=tolerance)


def assert_scores_as(source, bundle, inputs, device=None):
    """In both runtimes that can run here, and twice, since a shape that recurs is captured."""
    expected = run_original(source, inputs)
    for runtime in hotrow.load(bundle, "onnxruntime"), hotrow.load(bundle, "torch", device=device):
        for _ in range(2):
            assert_close(runtime.predict(inputs), expected)


def hps_graph(folder, config, domain=None, ending="\0", **changes):
    """HPS's own recipe: a node put in by hand with GraphSurgeon, for int32 keys."""
    keys = gs.Variable("keys", np.int32, ["batch", 3])
    rows, y = gs.Variable("rows", np.float32), gs.Variable("y", np.float32, ["batch", 3, 2])
    attributes = {
        "ps_config_file": f"{config}{ending}",
        "model_name": f"m{ending}",
        "table_id": 0,
        "emb_vec_size": 16,
    }
    nodes = [
        gs.Node("HPS_TRT", "hps", attributes | changes, [keys], [rows], domain),
        gs.Node("MatMul", "dense", {}, [rows, gs.Constant("w", weights(16, 2))], [y]),
    ]
    model = gs.export_onnx(gs.Graph(nodes, [keys], [y], opset=13), ir_version=8)
    onnx.save(model, folder / "hps.onnx")
    return folder / "hps.onnx"
