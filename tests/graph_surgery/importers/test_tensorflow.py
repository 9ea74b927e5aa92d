"""TensorFlow operators that tf2onnx lacks or converts wrongly."""

import numpy as np
import pytest

import hotrow
from hotrow.bundle.bundle import Bundle
from hotrow.serving.verify.checks import CPU_TOLERANCE, verify_scores
from hotrow.serving.verify.conversion import compare_with_source
from hotrow.serving.verify.references import source_model
from support.graphs import to_bundle, weights

tf, keras = pytest.importorskip("tensorflow"), pytest.importorskip("keras")
IDS = np.array([3, 0, -3, -49, -(2**40) - 1, -(2**63), 2**63 - 1])


def save(folder, index_of, dtype=tf.int64):
    module = tf.Module()
    module.table = tf.Variable(weights(50, 4))
    lookup = tf.function(lambda u: tf.gather(module.table, index_of(u)), autograph=False)
    signature = lookup.get_concrete_function(tf.TensorSpec([None], dtype, "u"))
    tf.saved_model.save(module, str(folder / "saved"), signatures=signature)
    return folder / "saved", lookup


def assert_scores(bundle, inputs, expected, runtimes=("onnxruntime", "torch")):
    for runtime in runtimes:
        (found,) = hotrow.load(bundle, runtime).predict({"u": inputs}).values()
        np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("index_of", "ids"),
    [
        (lambda u: u % 49 + 1, IDS),
        (lambda u: (u // 7) % 25 - (u // -3) % -25, IDS),
        (lambda u: tf.cast(u % 7.0 + (u // 2.0) % 5.0, tf.int32), np.float32([-8.5, -7, 0, 9.5])),
    ],
    ids=["modulo", "division", "floats"],
)
def test_floor_arithmetic(tmp_path, index_of, ids):
    source, lookup = save(tmp_path, index_of, ids.dtype)
    bundle, conversion = to_bundle(source)
    assert conversion.is_batched
    assert_scores(bundle, ids, lookup(ids))
    compare_with_source(Bundle.open(bundle), source, None, None)


def test_a_bundle_that_truncates_fails_both_checks(tmp_path):
    source, _ = save(tmp_path, lambda u: u % 49 + 1)
    (tmp_path / "wrong").mkdir()
    wrong, _ = save(tmp_path / "wrong", lambda u: tf.abs(u) % 49 + 1)
    bundle = Bundle.open(to_bundle(wrong)[0])
    with pytest.raises(hotrow.HotrowError, match="differs from this one for ids u = -1"):
        compare_with_source(bundle, source, None, None)
    with source_model(source, bundle) as reference, pytest.raises(hotrow.HotrowError, match="diff"):
        list(verify_scores(bundle, None, [(reference, CPU_TOLERANCE)], [], None))


def test_discretization(tmp_path):
    values = keras.Input((1,), name="u")
    buckets = keras.layers.Discretization([0.25, 0.5, 0.75])(values)
    model = keras.Model(values, keras.layers.Embedding(4, 4, weights=weights(4, 4))(buckets))
    model.save(tmp_path / "m.keras")
    inputs = np.float32([[-1], [0.25], [0.3], [0.5], [0.9]])
    assert_scores(to_bundle(tmp_path / "m.keras")[0], inputs, model(inputs))


def test_a_recurrent_layer(tmp_path):
    ids = keras.Input((5,), dtype="int64", name="u")
    rows = keras.layers.Embedding(50, 4, weights=weights(50, 4))(ids)
    model = keras.Model(ids, keras.layers.GRU(3)(rows))
    model.save(tmp_path / "m.keras")
    inputs = np.arange(15).reshape(3, 5)
    assert_scores(to_bundle(tmp_path / "m.keras")[0], inputs, model(inputs), ["onnxruntime"])
