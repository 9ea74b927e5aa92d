"""Training: Adam for the dense layers, and Adagrad on just the rows that a batch touches."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import keras
import numpy as np
import tensorflow as tf

from hotrow.common.errors import HotrowError
from hotrow.common.metrics import log_loss
from hotrow.common.progress import Report, progress
from hotrow.features.encoding import DENSE_INPUT, KEY_INPUT, Encoding
from hotrow.training.dataset import Examples, Vocabulary
from hotrow.training.dlrm import Dlrm
from hotrow.training.settings import Settings

# Adagrad's starting sum of squares, against gradients summed over a batch. A rare id thereby moves
# in proportion to its evidence, rather than by a full step on first sight.
_INITIAL_SQUARES = 1.0
_VALIDATION_PERCENT = 10


@dataclass(frozen=True)
class Trained:
    model: Dlrm
    epochs: int
    validation_log_loss: float


def _make_step(model: Dlrm, settings: Settings) -> Callable[..., None]:
    optimiser = keras.optimizers.Adam(settings.dense_learning_rate)
    optimiser.build(model.dense_weights)
    tables = list(model.tables.values())
    squares = [tf.Variable(tf.fill(table.shape, _INITIAL_SQUARES)) for table in tables]

    def step(rows: tf.Tensor, numbers: tf.Tensor, labels: tf.Tensor) -> None:
        distinct, position = tf.unique(tf.reshape(rows, [-1]))
        touched = model.gather(distinct)
        with tf.GradientTape() as tape:
            tape.watch(touched)
            looked_up = [tf.gather(part, tf.reshape(position, tf.shape(rows))) for part in touched]
            logits = model.logits(looked_up, numbers, training=True)[:, 0]
            loss = tf.reduce_sum(tf.nn.sigmoid_cross_entropy_with_logits(labels, logits))
            loss += settings.table_l2 * tf.add_n([tf.nn.l2_loss(part) for part in touched])
        dense_gradients, row_gradients = tape.gradient(loss, (model.dense_weights, touched))
        optimiser.apply(dense_gradients, model.dense_weights)
        has_row = tf.cast(distinct < len(model.vocabulary), tf.float32)[:, None]
        for table, total, sparse in zip(tables, squares, row_gradients, strict=True):
            gradient = tf.convert_to_tensor(sparse) * has_row
            total.scatter_add(tf.IndexedSlices(gradient**2, distinct))
            change = (
                settings.table_learning_rate * gradient * tf.math.rsqrt(tf.gather(total, distinct))
            )
            table.scatter_sub(tf.IndexedSlices(change, distinct))

    compiled: Callable[..., None] = tf.function(step, reduce_retracing=True, autograph=False)
    return compiled


def _train(
    examples: Examples, encoding: Encoding, settings: Settings, epochs: int, report: Report
) -> Iterator[Dlrm]:
    """Yield the same, new model after each epoch."""
    model = Dlrm(settings, encoding, Vocabulary(examples, settings.min_count))
    model.start_at_click_rate(float(examples.labels.mean()))
    step = _make_step(model, settings)
    rows = model.vocabulary.rows_of(examples.inputs[KEY_INPUT])
    numbers = examples.inputs[DENSE_INPUT]
    random = np.random.default_rng(settings.seed)
    for epoch in range(epochs):
        order = random.permutation(len(examples))
        for first in range(0, len(examples), settings.batch_size):
            batch = order[first : first + settings.batch_size]
            step(rows[batch], numbers[batch], examples.labels[batch])
            report(epoch + first / len(examples), epochs)
        yield model


def fit(examples: Examples, encoding: Encoding, settings: Settings) -> Trained:
    """Choose the number of epochs on held-out rows, then train afresh on all of `examples`.

    The held-out rows are the latest, so they are also the most like the traffic to come.
    """
    cut = len(examples) - len(examples) * _VALIDATION_PERCENT // 100
    train, validation = examples[:cut], examples[cut:]
    best_loss, best_epoch = math.inf, 0
    with progress("choose the epochs") as report:
        models = _train(train, encoding, settings, settings.max_epochs, report)
        for epoch, model in enumerate(models, start=1):
            loss = log_loss(validation.labels, model.predict(validation.inputs))
            if loss < best_loss:
                best_loss, best_epoch = loss, epoch
            elif epoch - best_epoch >= settings.patience:
                break
    if best_epoch == 0:
        raise HotrowError("training diverged: the validation loss is not a number")
    with progress("train") as report:
        *_, model = _train(examples, encoding, settings, best_epoch, report)
    return Trained(model, best_epoch, best_loss)
