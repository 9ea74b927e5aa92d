"""Live Keras models, through hotrow.convert. Each starts TensorFlow again, in a child process."""

import numpy as np
import pytest

import hotrow
from hotrow.bundle.bundle import Bundle
from hotrow.serving.engine.build import build_engine

pytestmark = pytest.mark.slow
IDS = np.arange(35).reshape(7, 5)


@pytest.fixture(scope="module")
def keras():
    pytest.importorskip("tf2onnx")
    return pytest.importorskip("keras")


def assert_scores(bundle, request, expected):
    for runtime in ("onnxruntime", "torch"):
        found = hotrow.load(bundle, runtime).predict(request)
        assert set(found) == set(expected)
        for name in expected:
            np.testing.assert_allclose(found[name], expected[name], 1e-5, 1e-5)


def test_a_functional_model_with_a_gru_and_a_custom_layer_needs_no_example(keras, tmp_path):
    class Doubling(keras.Layer):
        def call(self, x):
            return 2 * x

    history = keras.Input((5,), dtype="int64", name="history")
    state = keras.layers.GRU(4)(keras.layers.Embedding(1000, 4, "normal", name="items")(history))
    model = keras.Model(history, keras.layers.Dense(1, name="click")(Doubling()(state)), name="net")
    report = hotrow.convert(model, out=tmp_path / "b")
    assert report.agreement.reference == "net" and "items" in report.conversion.moved[0].name
    assert_scores(tmp_path / "b", {"history": IDS}, {"click": model(IDS)})
    pytest.importorskip("tensorrt_rtx_bindings")
    assert build_engine(Bundle.open(tmp_path / "b"), precision="fp16").precision == "fp16"


def test_a_subclassed_model_takes_its_inputs_from_the_example(keras, tmp_path):
    class Towers(keras.Model):
        def __init__(self):
            super().__init__()
            self.items = keras.layers.Embedding(1000, 4, "normal")

        def call(self, inputs):
            return {"score": keras.ops.sum(self.items(inputs["seen"]), 1) * inputs["price"]}

    model, request = Towers(), {"seen": IDS, "price": np.linspace(1, 9, 7)[:, None]}
    example = {"seen": IDS[:2, :3], "price": request["price"][:2]}
    with pytest.raises(hotrow.HotrowError, match="needs example_inputs"):
        hotrow.convert(model, out=tmp_path / "b")
    with pytest.raises(hotrow.HotrowError, match="has no weights yet"):
        hotrow.convert(model, example, out=tmp_path / "b")
    expected = model(request)
    hotrow.convert(model, example, out=tmp_path / "b", free_axes={"seen": [1]})
    assert_scores(tmp_path / "b", request, expected)
