"""Small recommenders as Keras users write them. Key 0 pads a history."""

import keras
import numpy as np
import tensorflow as tf
import tf2onnx
from keras import layers, ops

from support.recommenders import FIELDS, HISTORY, ITEMS, WIDTH, rows_for


def given(*names):
    return [
        keras.Input(a.shape[1:], dtype=a.dtype.name, name=n) for n, a in rows_for(names, 1).items()
    ]


def table(rows, width, name, **options):
    return layers.Embedding(rows, width, embeddings_initializer="he_normal", name=name, **options)


def mlp(x, activation="relu"):
    hidden = layers.Dropout(0.1)(layers.BatchNormalization()(layers.Dense(16, activation)(x)))
    return layers.Dense(1)(hidden)


def deepfm():
    (fields,) = inputs = given("fields")
    keys = fields + np.cumsum([0, *FIELDS[:-1]])
    rows = table(sum(FIELDS), WIDTH, "embedding")(keys)
    pairs = ops.square(ops.sum(rows, 1)) - ops.sum(ops.square(rows), 1)
    linear = ops.sum(table(sum(FIELDS), 1, "linear")(keys), 1)
    logit = linear + 0.5 * ops.sum(pairs, 1, keepdims=True) + mlp(layers.Flatten()(rows))
    return keras.Model(inputs, ops.sigmoid(logit))


def columns_of(fields):
    return [table(rows, WIDTH, f"column{i}")(fields[:, i]) for i, rows in enumerate(FIELDS)]


def dcn():
    fields, dense = inputs = given("fields", "dense")
    x = first = layers.Concatenate()([*columns_of(fields), dense])
    for _ in range(2):
        x = first * layers.Dense(first.shape[-1])(x) + x
    return keras.Model(inputs, ops.sigmoid(mlp(x)))


def wide(activation="relu"):
    fields, history, weights = inputs = given("fields", "history", "weights")
    linear = ops.sum(table(ITEMS, 1, "wide")(history) * ops.expand_dims(weights, -1), 1)
    seen = layers.GlobalAveragePooling1D()(table(ITEMS, WIDTH, "seen")(history))
    deep = mlp(layers.Concatenate()([*columns_of(fields), seen]), activation)
    return keras.Model(inputs, ops.sigmoid(linear + deep))


def towers(activation="tanh"):
    item, history = inputs = given("item", "history")
    items = table(ITEMS, WIDTH, "items", mask_zero=True)
    taste = layers.GlobalAveragePooling1D()(items(history))
    user = layers.LayerNormalization()(layers.Dense(16, activation)(taste))
    candidate = layers.Dense(16, "swish")(items(item))
    return keras.Model(inputs, layers.Dot(1, normalize=True)([user, candidate]))


def din():
    item, history = inputs = given("item", "history")
    items = table(ITEMS, WIDTH, "items")
    target, past = items(item), items(history)
    query = layers.RepeatVector(HISTORY)(target)
    hidden = layers.Dense(8)(layers.Concatenate()([query, past, query - past, query * past]))
    scores = ops.squeeze(layers.Dense(1)(layers.PReLU()(hidden)), -1)
    shares = ops.softmax(ops.where(ops.equal(history, 0), -1e9, scores))
    interest = ops.einsum("bl,bld->bd", shares, past)
    return keras.Model(inputs, ops.sigmoid(mlp(layers.Concatenate()([target, interest]))))


def build(name, **options):
    keras.utils.set_random_seed(0)
    return {model.__name__: model for model in (deepfm, dcn, wide, towers, din)}[name](**options)


def lookup(rows=None, **vocabulary):
    keys = indices = keras.Input((3,), dtype="int64", name="k")
    if vocabulary:
        encode = layers.IntegerLookup(**vocabulary)
        indices, rows = encode(keys), encode.vocabulary_size()
    return keras.Model(keys, table(rows, 4, "items")(indices))


def to_onnx(model, path, **options):
    specs = [tf.TensorSpec(given.shape, given.dtype, given.name) for given in model.inputs]
    tf2onnx.convert.from_keras(model, specs, opset=17, output_path=str(path), **options)
    return path
