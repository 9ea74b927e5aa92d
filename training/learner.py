"""One step of training: Adam for the dense weights, and Adagrad for the rows of the batch."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from hotrow.training.cluster import Cluster
from hotrow.training.dataset import key_slots
from hotrow.training.dlrm import Dlrm
from hotrow.training.frozen import FrozenTable
from hotrow.training.records import Records
from hotrow.training.tables import Floats, Integers, Tables
from hotrow.training.vocabulary import ABSENT_ROW, Vocabulary

_BETA1, _BETA2, _EPSILON = 0.9, 0.999, 1e-8
_PREDICT_ROWS = 4096


class Learner:
    """Synchronous data-parallel training. Each replica computes the gradients of its shard.

    Dense gradients are all-reduced and row gradients are all-gathered. Every worker therefore keeps
    an identical copy of the tables, and a step sends only the rows of its batch.
    """

    def __init__(
        self,
        model: Dlrm,
        vocabulary: Vocabulary,
        tables: Tables,
        weights: Floats,
        cluster: Cluster,
        epoch_rows: int,
        *,
        frozen: Sequence[FrozenTable] = (),
        rows_only: bool = False,
    ) -> None:
        self.model, self.vocabulary, self.tables, self.frozen = model, vocabulary, tables, frozen
        self.batch_size = model.settings.batch_for(epoch_rows)
        self._cluster, self._epoch_rows, self._rows_only = cluster, epoch_rows, rows_only
        self._shard_rows = math.ceil(self.batch_size / cluster.replicas)
        with cluster.strategy.scope():
            self._weights = tf.Variable(weights)
            self._moments = [tf.Variable(np.zeros_like(weights)) for _ in range(2)]
        self._step = tf.function(self._step_on_all, autograph=False)
        self._logits = tf.function(self._forward, autograph=False, reduce_retracing=True)

    @property
    def weights(self) -> Floats:
        return np.array(self._weights.numpy())

    def state(self) -> dict[str, NDArray[Any]]:
        """Return all that training changes, by its name in a checkpoint. Tables are not copied."""
        dense = np.stack([variable.numpy() for variable in (self._weights, *self._moments)])
        return {
            "dense": dense,
            "values": self.tables.values,
            "squares": self.tables.squares,
            "owners": self.tables.row_spaces,
            "strictness": self.tables.penalty_factors,
        }

    def set_dense(self, dense: Floats) -> None:
        for variable, values in zip((self._weights, *self._moments), dense, strict=True):
            variable.assign(values)

    def fold_fallbacks(self) -> None:
        """Move the fallback rows from the tables into the dense weights. Scores stay the same."""
        encoding = self.model.encoding
        bags = [key_slots(encoding)[bag.input].start for bag in encoding.bag_columns]
        rows = self.tables.fold_fallbacks()[[*range(len(encoding.id_columns)), *bags]]
        self._weights.assign(self.model.with_fallbacks(self.weights, rows))

    def _gradients(self, shard: tuple[tf.Tensor, ...], step: tf.Tensor) -> list[tf.Tensor]:
        rows, values, numbers, labels, real = shard
        settings, replica = self.model.settings, tf.distribute.get_replica_context()

        def drop(hidden: tf.Tensor, layer: int) -> tf.Tensor:
            # The mask is drawn for the whole batch, so it does not depend on the number of devices.
            shape = (self._cluster.replicas, *hidden.shape)
            seed = tf.stack([tf.constant(settings.seed << 8 | layer, tf.int64), step])
            draws = tf.random.stateless_uniform(shape, seed, alg="philox")
            kept = draws[replica.replica_id_in_sync_group] >= settings.dropout
            return hidden * tf.cast(kept, tf.float32) / (1 - settings.dropout)

        flat = tf.identity(self._weights)
        with tf.GradientTape() as tape:
            tape.watch([flat, values])
            weights = self.model.unpack(flat)
            logits = self.model.logits_of_rows(weights, rows, values, numbers, drop)
            # Each model has its own loss. That decorrelates their errors, which helps the blend.
            losses = real * (tf.nn.softplus(logits) - labels * logits)
            penalty = self.model.penalty(weights) * tf.reduce_sum(real) / self._epoch_rows
            total = tf.reduce_sum(losses) + penalty
        dense, by_row = tape.gradient(total, [flat, values])
        # The gradient and the losses share a tensor, because each all-reduce costs a round trip.
        return [tf.concat([dense, tf.reduce_sum(losses, axis=0)], 0), by_row]

    def _step_on_all(self, shards: Any, step: tf.Tensor, rate_factor: tf.Tensor) -> tuple[Any, Any]:
        strategy = self._cluster.strategy
        sums, by_row = strategy.run(self._gradients, (shards, step))
        gradient, losses = tf.split(strategy.reduce("sum", sums, None), [self.model.parameters, -1])
        if not self._rows_only:
            first, second = self._moments
            mean = first * _BETA1 + gradient * (1 - _BETA1)
            square = second * _BETA2 + gradient * gradient * (1 - _BETA2)
            steps = tf.cast(step + 1, tf.float32)
            bias_correction = tf.sqrt(1 - _BETA2**steps) / (1 - _BETA1**steps)
            rate = self.model.settings.dense_learning_rate * rate_factor * bias_correction
            self._weights.assign_sub(rate * mean / (tf.sqrt(square) + _EPSILON))
            first.assign(mean)
            second.assign(square)
        return strategy.gather(by_row, axis=0), losses

    def prepare(self, records: Records) -> tuple[Integers, Floats, Floats]:
        """Turn records into row numbers, dense values and labels. `learn` takes slices of these."""
        numbers = self.model.encoding.standardise(records["numbers"])
        numbers = np.hstack([numbers, *(table.look_up(records["keys"]) for table in self.frozen)])
        rows = self.vocabulary.rows_of(records["keys"])
        np.copyto(rows, self.tables.fallback_rows, where=rows == ABSENT_ROW)
        return rows, numbers, records["label"][:, None].copy()

    def learn(
        self, rows: Integers, numbers: Floats, labels: Floats, step: int, rate_factor: float
    ) -> Floats:
        """Do one step, and return each model's summed loss. `rate_factor` scales the rates."""
        batch: list[NDArray[Any]] = [rows, numbers, labels, np.ones_like(labels)]
        # A short batch is padded with rows of weight zero, so that every step has the same shapes.
        padding = self._shard_rows * self._cluster.replicas - len(rows)
        if padding:
            batch = [np.pad(array, ((0, padding), (0, 0))) for array in batch]

        def shard_of(replica: Any) -> tuple[tf.Tensor, ...]:
            first = replica.replica_id_in_sync_group * self._shard_rows
            own, *rest = (array[first : first + self._shard_rows] for array in batch)
            return tuple(map(tf.constant, (own, self.tables.values.take(own, axis=0), *rest)))

        shards = self._cluster.strategy.experimental_distribute_values_from_function(shard_of)
        by_row, losses = self._step(shards, np.array(step), np.array(rate_factor, np.float32))
        self.tables.update(rows, by_row.numpy()[: len(rows)], rate_factor)
        return np.asarray(losses)

    def _forward(self, flat: tf.Tensor, *batch: tf.Tensor) -> tf.Tensor:
        return self.model.logits_of_rows(self.model.unpack(flat), *batch)

    def logits(self, records: Records) -> Floats:
        """Compute the logits [rows, models] on this worker alone."""
        rows, numbers, _ = self.prepare(records)
        flat = tf.constant(self.weights)
        parts = [slice(n, n + _PREDICT_ROWS) for n in range(0, len(rows), _PREDICT_ROWS)]
        values = self.tables.values
        return np.concatenate(
            [self._logits(flat, rows[p], values[rows[p]], numbers[p]) for p in parts]
        )
