"""The DLRM: a bottom MLP, a dot interaction and a top MLP."""

from collections.abc import Sequence
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from hotrow.features.encoding import DENSE_INPUT, KEY_INPUT, Encoding
from hotrow.graph_surgery.export import save_with_tables, trace_tensorflow
from hotrow.hps_config.signature import Arrays
from hotrow.training.dataset import Vocabulary
from hotrow.training.settings import Settings

OUTPUT = "output_1"
_INITIAL_SPREAD = 0.02
_RAREST_CLICK = 1e-6
_PREDICT_BATCH = 4096


class Dlrm:
    """Tables are plain variables outside Keras, whose optimisers would touch every row each step.

    Each table has one more row than the vocabulary. It stays zero and stands for every other key.
    """

    def __init__(self, settings: Settings, encoding: Encoding, vocabulary: Vocabulary) -> None:
        keras.utils.set_random_seed(settings.seed)
        self.vocabulary = vocabulary
        self._slots, self._numbers = len(encoding.id_columns), len(encoding.dense_columns)
        random = np.random.default_rng(settings.seed)
        embedding = random.standard_normal((len(vocabulary) + 1, settings.width), np.float32)
        embedding[-1] = 0
        self.tables = {"embedding": tf.Variable(embedding * _INITIAL_SPREAD)}
        if settings.linear_term:
            self.tables["linear"] = tf.Variable(tf.zeros((len(vocabulary) + 1, 1)))

        vectors = self._slots + 1
        self._pairs = np.flatnonzero(np.tri(vectors, k=-1))
        dense = keras.layers.Dense
        self._bottom = [dense(n, "relu") for n in (*settings.bottom_layers, settings.width)]
        self._top = [dense(n, "relu") for n in settings.top_layers]
        self._dropout = keras.layers.Dropout(settings.dropout, seed=settings.seed)
        self._logit = dense(1)
        self._linear = (
            dense(1, use_bias=False, kernel_initializer="zeros") if settings.linear_term else None
        )
        self.logits(self.gather(tf.zeros((1, self._slots), tf.int64)), tf.zeros((1, self._numbers)))

    @property
    def dense_weights(self) -> list[keras.Variable]:
        layers = [*self._bottom, *self._top, self._logit, *([self._linear] if self._linear else [])]
        return [weight for layer in layers for weight in layer.trainable_weights]

    @property
    def dense_parameters(self) -> int:
        return sum(int(np.prod(weight.shape)) for weight in self.dense_weights)

    def start_at_click_rate(self, rate: float) -> None:
        rate = min(max(rate, _RAREST_CLICK), 1 - _RAREST_CLICK)
        self._logit.bias.assign([np.log(rate / (1 - rate))])

    def gather(self, rows: tf.Tensor) -> list[tf.Tensor]:
        return [tf.gather(table, rows) for table in self.tables.values()]

    def logits(
        self, looked_up: Sequence[tf.Tensor], numbers: tf.Tensor, training: bool = False
    ) -> tf.Tensor:
        bottom = numbers
        for layer in self._bottom:
            bottom = layer(bottom)
        stack = tf.concat([tf.expand_dims(bottom, 1), looked_up[0]], axis=1)
        products = tf.reshape(
            tf.matmul(stack, stack, transpose_b=True), (-1, (self._slots + 1) ** 2)
        )
        top = tf.concat([bottom, tf.gather(products, self._pairs, axis=1)], axis=1)
        for layer in self._top:
            top = self._dropout(layer(top), training=training)
        logits = self._logit(top)
        if self._linear:
            logits += tf.reduce_sum(looked_up[1], axis=1) + self._linear(numbers)
        return logits

    def predict(self, inputs: Arrays) -> NDArray[np.float32]:
        """Click probabilities [n, 1] for the same inputs that the exported model takes."""
        rows, numbers = self.vocabulary.rows_of(inputs[KEY_INPUT]), inputs[DENSE_INPUT]
        parts = [slice(i, i + _PREDICT_BATCH) for i in range(0, len(rows), _PREDICT_BATCH)]
        logits = [self.logits(self.gather(rows[p]), tf.constant(numbers[p])) for p in parts]
        return np.asarray(tf.sigmoid(tf.concat(logits, axis=0)))

    def export(self, path: Path) -> None:
        """Write plain ONNX, with the tables beside it as external data."""

        def score(rows: tf.Tensor, numbers: tf.Tensor, *tables: tf.Tensor) -> tf.Tensor:
            return tf.sigmoid(self.logits([tf.gather(table, rows) for table in tables], numbers))

        inputs = [
            tf.TensorSpec((None, self._slots), tf.int64, KEY_INPUT),
            tf.TensorSpec((None, self._numbers), tf.float32, DENSE_INPUT),
            *(tf.TensorSpec(table.shape, tf.float32, name) for name, table in self.tables.items()),
        ]
        tables = {name: table.numpy() for name, table in self.tables.items()}
        model = trace_tensorflow(score, inputs, OUTPUT)
        save_with_tables(model, path, tables, KEY_INPUT, self.vocabulary.keys)
