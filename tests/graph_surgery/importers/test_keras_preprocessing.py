"""Keras's preprocessing layers and TensorFlow's sparse lookups, against TensorFlow's own scores."""

import numpy as np
import onnx
import pytest

import hotrow
from hotrow.bundle.bundle import Bundle
from hotrow.bundle.table_files import map_table
from hotrow.graph_surgery.importers.tensorflow_source import TensorFlowModel
from hotrow.plugin import _native
from hotrow.serving.engine.build import build_engine
from hotrow.serving.verify.conversion import compare_with_source
from support.graphs import assert_close, operators, to_bundle, weights

tf, keras = pytest.importorskip("tensorflow"), pytest.importorskip("keras")
layers = keras.layers
WORDS = ["tea", "Tea", "thé", "茶", "green tea with a name of more than thirty-two bytes"]
STRINGS = np.array([*WORDS, "", "[UNK]", "coffee", " tea", "x" * 100, "a\0b", "7"], object)
NUMBERS = [7, -3, 2**31 - 1, 0, 100]
INTEGERS = np.array([*NUMBERS, 1, -1, -4, 8, -(2**31), 55, 56])


def embed(ids, rows):
    return layers.Embedding(rows, 4, weights=weights(rows, 4))(ids)


def check(source, inputs, runtimes=("onnxruntime", "torch"), **options):
    """Convert the model, and compare it with TensorFlow on `inputs` and on made-up rows."""
    expected = dict(sorted(TensorFlowModel.load(source).run(inputs).items()))
    folder, conversion = to_bundle(source, **options)
    for runtime in runtimes:
        assert_close(hotrow.load(folder, runtime).predict(inputs), expected)
    compare_with_source(Bundle.open(folder), source, None, None)
    return folder, conversion


def save_keras(folder, given, outputs):
    keras.Model(given, outputs).save(folder / "m.keras")
    return folder / "m.keras"


def save_function(folder, function, **specs):
    module = tf.Module()
    module.table = tf.Variable(weights(50, 4))
    module.words = tf.lookup.StaticVocabularyTable(
        tf.lookup.KeyValueTensorInitializer(WORDS, np.arange(len(WORDS))), 7
    )
    pairs = tf.lookup.KeyValueTensorInitializer(np.array(NUMBERS), np.arange(len(NUMBERS)))
    module.numbers = tf.lookup.StaticHashTable(pairs, 0)
    traced = tf.function(lambda *given: function(module, *given), autograph=False)
    signature = traced.get_concrete_function(*(tf.TensorSpec(*s, n) for n, s in specs.items()))
    tf.saved_model.save(module, str(folder / "saved"), signatures=signature)
    return folder / "saved"


def test_a_string_vocabulary_becomes_the_tables_keys(tmp_path):
    word = keras.Input((2,), dtype="string", name="word")
    rows = embed(layers.StringLookup(vocabulary=WORDS, mask_token="")(word), len(WORDS) + 2)
    keras.Model(word, rows).export(tmp_path / "saved", verbose=False)
    folder, conversion = check(tmp_path / "saved", {"word": STRINGS.reshape(-1, 2)})
    assert conversion.is_batched
    assert "hashes word into keys" in conversion.hashing
    bundle = Bundle.open(folder)
    assert [(s.dtype, s.shape) for s in bundle.manifest.inputs] == [("string", [-1, 2])]
    keys, _ = map_table(bundle.table_folder(0), 4)
    assert set(keys) == set(map(_native.farmhash, [*WORDS, ""]))
    with pytest.raises(hotrow.HotrowError, match=r"input word is hashed.*TensorRT"):
        build_engine(bundle)
    with pytest.raises(hotrow.HotrowError, match="input word: found 7, expected UTF-8 text"):
        hotrow.load(folder, "onnxruntime").predict({"word": [["tea", 7]]})


def test_hashing_and_buckets_for_unknown_ids(tmp_path):
    """Each input is hashed in several ways, and the integers are also used as they are."""
    word = keras.Input((2,), dtype="string", name="word")
    number = keras.Input((2,), dtype="int32", name="number")
    salted = layers.Hashing(41, salt=[133, 137])
    indices = {
        "fast": layers.Hashing(50, mask_value="")(word),
        "salted": salted(word[:, 1]),
        "buckets": layers.StringLookup(vocabulary=WORDS, num_oov_indices=9)(word),
        "fast_number": layers.Hashing(47, mask_value=0)(number),
        "salted_number": salted(number),
        "number_buckets": layers.IntegerLookup(vocabulary=NUMBERS, num_oov_indices=3)(number),
    }
    outputs = {name: embed(each, 50) for name, each in indices.items()}
    outputs["huge"] = layers.Hashing(2**61 + 5)(word)
    outputs["both"] = outputs["fast"] * outputs["fast_number"]
    inputs = {"word": STRINGS.reshape(-1, 2), "number": INTEGERS.reshape(-1, 2).astype("i4")}
    source = save_keras(tmp_path, [word, number], outputs)
    folder, conversion = check(source, inputs)
    assert conversion.is_batched
    found = hotrow.load(folder, "onnxruntime").predict(inputs)["huge"]
    assert found.tolist() == layers.Hashing(2**61 + 5)(inputs["word"]).numpy().tolist()


def test_encodings_and_vocabularies_of_integers_get_an_engine(tmp_path):
    ids = keras.Input((3,), dtype="int64", name="ids")
    price = keras.Input((3,), name="price")
    small = keras.ops.mod(ids, 11)
    many = list(range(-4, 3000, 2))
    outputs = {
        "buckets": embed(layers.IntegerLookup(vocabulary=many, num_oov_indices=3)(ids), 1505),
        "multi_hot": layers.CategoryEncoding(11, "multi_hot")(small),
        "count": layers.CategoryEncoding(9, "count")(small),
        "weighted": layers.CategoryEncoding(11, "count")(small, count_weights=price),
        "one_hot": layers.CategoryEncoding(8, "one_hot")(small - 1),
        "known": layers.IntegerLookup(vocabulary=NUMBERS, mask_token=1, output_mode="count")(ids),
        "bins": layers.Discretization([0.0, 0.5], output_mode="multi_hot")(price),
    }
    inputs = {"ids": INTEGERS.reshape(-1, 3), "price": weights(4, 3)}
    folder, conversion = check(save_keras(tmp_path, [ids, price], outputs), inputs, min_rows=1000)
    assert conversion.is_batched
    assert any("a vocabulary of 1,502 ids" in reason for reason in conversion.left.values())
    pytest.importorskip("tensorrt_rtx_bindings")
    assert build_engine(Bundle.open(folder)).max_batch > 1


@pytest.mark.parametrize("id_type", ["int32", "int64"])
def test_a_vocabulary_that_gives_int32(tmp_path, id_type):
    module = tf.Module()
    module.table = tf.Variable(weights(6, 4))
    pairs = tf.lookup.KeyValueTensorInitializer(NUMBERS, range(1, 6), id_type, "int32")
    module.ids = tf.lookup.StaticHashTable(pairs, 0)
    lookup = tf.function(lambda u: tf.gather(module.table, module.ids.lookup(u)), autograph=False)
    signature = lookup.get_concrete_function(tf.TensorSpec([None], id_type, "u"))
    tf.saved_model.save(module, str(tmp_path / "saved"), signatures=signature)
    folder, _ = check(tmp_path / "saved", {"u": INTEGERS.astype(id_type)})
    assert set(map_table(Bundle.open(folder).table_folder(0), 4)[0]) == set(NUMBERS)


def test_an_id_that_keras_would_refuse_gets_no_other_ids_row(tmp_path):
    word = keras.Input((1,), dtype="string", name="word")
    rows = embed(layers.StringLookup(vocabulary=WORDS, num_oov_indices=0)(word), len(WORDS))
    folder, _ = check(save_keras(tmp_path, word, rows), {"word": STRINGS[:5, None]})
    (found,) = hotrow.load(folder, "onnxruntime").predict({"word": ["coffee"]}).values()
    assert not found.any()


def sparse(dense, mask):
    at = tf.where(mask)
    return tf.SparseTensor(at, tf.gather_nd(dense, at), tf.shape(dense, tf.int64))


def test_sparse_lookups_of_padded_ids_are_pooled(tmp_path):
    def bags(module, ids, shares):
        lookup, plain = tf.nn.safe_embedding_lookup_sparse, tf.sparse.from_dense(ids)
        weighted = plain.with_values(tf.gather_nd(shares, plain.indices))
        # Equal lookups would be made once, and rows that have two readers are not pooled.
        tables = [module.table * factor for factor in range(2, 8)]
        return {
            "mean": lookup(tables[0], plain),
            "default": lookup(tables[1], sparse(ids, ids < 40), None, "sqrtn", default_id=3),
            "weighted_sum": lookup(tables[2], plain, weighted, "sum"),
            "weighted_mean": lookup(tables[3], plain, weighted, "mean"),
            "weighted_sqrtn": lookup(tables[4], plain, weighted, "sqrtn"),
            "clipped": lookup(tables[5], plain, max_norm=9.0),
        }

    source = save_function(tmp_path, bags, ids=([None, 4], "int64"), shares=([None, 4], "float32"))
    random = np.random.default_rng(0)
    ids = random.integers(-5, 50, (40, 4)) * random.integers(2, size=(40, 4))
    ids[-1], ids[0] = 0, 45
    folder, conversion = check(source, {"ids": ids, "shares": weights(40, 4)})
    assert (conversion.is_batched, conversion.pooled) == (True, 5)
    assert not {"NonZero", "Compress", "Loop", "Unique"} & set(operators(folder))
    pytest.importorskip("tensorrt_rtx_bindings")
    assert build_engine(Bundle.open(folder)).max_batch > 1


def test_a_sparse_lookup_of_strings_in_three_axes(tmp_path):
    def bags(module, words):
        ids = module.words.lookup(tf.sparse.from_dense(words))
        return tf.nn.safe_embedding_lookup_sparse(module.table, ids)

    words = np.random.default_rng(0).choice([*STRINGS, *[""] * 20], (9, 2, 3)).astype(object)
    source = save_function(tmp_path, bags, words=([None, 2, None], "string"))
    _, conversion = check(source, {"words": words})
    assert conversion.pooled == 1


def test_a_sparse_tensor_as_an_input(tmp_path):
    def bags(module, at, ids, shape):
        return tf.nn.safe_embedding_lookup_sparse(module.table, tf.SparseTensor(at, ids, shape))

    specs = {"at": ([None, 2], "int64"), "ids": ([None], "int64"), "shape": ([2], "int64")}
    source = save_function(tmp_path, bags, **specs)
    inputs = {"at": [[0, 0], [0, 1], [2, 0], [2, 3]], "ids": [4, 49, -1, 7], "shape": [4, 5]}
    inputs = {name: np.array(values) for name, values in inputs.items()}
    found = hotrow.load(to_bundle(source)[0], "onnxruntime").predict(inputs)
    assert_close(found, TensorFlowModel.load(source).run(inputs))


def test_tables_that_are_computed_or_read_in_other_ways(tmp_path):
    def rows(module, u):
        table = module.table
        return {
            "normalised": tf.gather(tf.math.l2_normalize(table, 1), u),
            "padded": tf.gather(tf.concat([tf.zeros([1, 4]), table], 0), u),
            "gather_nd": tf.gather_nd(table, u[:, None]),
            "cond": tf.cond(tf.size(u) > 2, lambda: tf.gather(table, u), lambda: tf.zeros([1, 4])),
        }

    source = save_function(tmp_path, rows, u=([None], "int64"))
    folder, conversion = check(source, {"u": np.array([0, 49, 7, 1])}, min_rows=50)
    assert sorted(table.rows for table in conversion.moved) == [50, 50, 51]
    stored = onnx.load(folder / "model.onnx").graph.initializer
    assert max(np.prod(tensor.dims) for tensor in stored) <= 4
    assert not conversion.left


def in_a_branch(function):
    return lambda m, u: tf.cond(tf.size(u) > 1, lambda: function(m, u), lambda: np.zeros(1, int))


@pytest.mark.parametrize(
    ("function", "dtype", "cause"),
    [
        (lambda m, u: m.words.lookup(tf.strings.lower(u)), "string", r"\(StringLower\) is not"),
        (lambda m, u: m.words.lookup(tf.as_string(u * 2)), "int64", r"\(Mul\) is not supported"),
        (lambda m, u: layers.Hashing(9)(u), "float32", "found floats that are hashed as ids"),
        (in_a_branch(lambda m, u: tf.strings.to_hash_bucket_fast(u, 9)), "string", r"If\) is not"),
        (in_a_branch(lambda m, u: m.numbers.lookup(u)), "int64", "a vocabulary inside a condition"),
        (lambda m, u: u, "string", "is a string tensor, but outputs must be numbers"),
    ],
)
def test_other_work_on_strings_is_refused(tmp_path, function, dtype, cause):
    with pytest.raises(hotrow.HotrowError, match=cause):
        to_bundle(save_function(tmp_path, function, u=([None], dtype)))


def test_fingerprints_of_every_length_are_tensorflows():
    random = np.random.default_rng(0)
    texts = [random.bytes(size) for size in range(330) for _ in range(3)]
    expected = tf.fingerprint(tf.constant(texts)).numpy().view(np.int64)[:, 0]
    assert list(map(_native.farmhash, texts)) == expected.tolist()
