import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

from hotrow.graph_surgery.convert import convert
from hotrow.hps_config.bundle import writing_bundle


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
    with writing_bundle(folder) as draft:
        conversion = convert(source, draft, name="m", **options)
    return folder, conversion


def run_original(source, inputs):
    session = onnxruntime.InferenceSession(source, providers=["CPUExecutionProvider"])
    return dict(
        zip([o.name for o in session.get_outputs()], session.run(None, inputs), strict=True)
    )


def operators(bundle):
    return [node.op_type for node in onnx.load(bundle / "model.onnx").graph.node]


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
