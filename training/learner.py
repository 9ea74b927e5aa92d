"""One step of training: Adam for the dense weights, and Adagrad for the rows of the batch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from hotrow.training.cluster import Cluster
from hotrow.training.dataset import key_slots
from hotrow.training.dlrm import Dlrm
from hotrow.training.frozen import FrozenTable
from hotrow.training.spool import Records
from hotrow.training.tables import Floats, Integers, Tables
from hotrow.training.vocabulary import ABSENT_ROW, Vocabulary

_MOMENTUM, _MEMORY, _EPSILON = 0.9, 0.999, 1e-8
_PREDICT_ROWS = 4096


class Learner:
    """Each device works out the gradients of its share of a batch, and all then get all of them.

    So every worker keeps the same copy of the tables, and a step sends only its batch's rows.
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
        self._share = -(-self.batch_size // cluster.replicas)
        with cluster.strategy.scope():
            self._weights = tf.Variable(weights)
            self._moments = [tf.Variable(np.zeros_like(weights)) for _ in range(2)]
        self._step = tf.function(self._step_on_all, autograph=False)
        self._logits = tf.function(self._forward, autograph=False, reduce_retracing=True)

    @property
    def weights(self) -> Floats:
        return np.array(self._weights.numpy())

    def state(self) -> dict[str, NDArray[Any]]:
        """All that training changes. The tables' arrays are not copies."""
        dense = np.stack([variable.numpy() for variable in (self._weights, *self._moments)])
        names = ("values", "squares", "owners", "strictness")
        return {"dense": dense} | {name: getattr(self.tables, name) for name in names}

    def set_dense(self, dense: Floats) -> None:
        for variable, values in zip((self._weights, *self._moments), dense, strict=True):
            variable.assign(values)

    def fold_fallbacks(self) -> None:
        """Move the fallback rows from the tables into the dense weights. Scores stay the same."""
        encoding = self.model.encoding
        bags = [key_slots(encoding)[bag.input].start for bag in encoding.bag_columns]
        rows = self.tables.fold_fallbacks()[[*range(len(encoding.id_columns)), *bags]]
        self._weights.assign(self.model.with_fallbacks(self.weights, rows))

    def _gradients(self, share: tuple[tf.Tensor, ...], step: tf.Tensor) -> list[tf.Tensor]:
        rows, values, numbers, labels, real = share
        settings, replica = self.model.settings, tf.distribute.get_replica_context()

        def drop(hidden: tf.Tensor, layer: int) -> tf.Tensor:
            # Drawn for the whole batch, so that the number of devices does not change the model.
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
            # Each model learns alone. Their errors then differ, which is what a blend gains from.
            losses = real * (tf.nn.softplus(logits) - labels * logits)
            penalty = self.model.penalty(weights) * tf.reduce_sum(real) / self._epoch_rows
            total = tf.reduce_sum(losses) + penalty
        dense, by_row = tape.gradient(total, [flat, values])
        # In one tensor, since each exchange between workers costs a round trip.
        return [tf.concat([dense, tf.reduce_sum(losses, axis=0)], 0), by_row]

    def _step_on_all(self, shares: Any, step: tf.Tensor, pace: tf.Tensor) -> tuple[Any, Any]:
        strategy = self._cluster.strategy
        sums, by_row = strategy.run(self._gradients, (shares, step))
        gradient, losses = tf.split(strategy.reduce("sum", sums, None), [self.model.parameters, -1])
        if not self._rows_only:
            first, second = self._moments
            mean = first * _MOMENTUM + gradient * (1 - _MOMENTUM)
            square = second * _MEMORY + gradient * gradient * (1 - _MEMORY)
            steps = tf.cast(step + 1, tf.float32)
            unbias = tf.sqrt(1 - _MEMORY**steps) / (1 - _MOMENTUM**steps)
            rate = self.model.settings.dense_learning_rate * pace * unbias
            self._weights.assign_sub(rate * mean / (tf.sqrt(square) + _EPSILON))
            first.assign(mean)
            second.assign(square)
        return strategy.gather(by_row, axis=0), losses

    def prepare(self, records: Records) -> tuple[Integers, Floats, Floats]:
        """The row numbers, numbers and labels that `learn` takes a slice of."""
        numbers = self.model.encoding.standardise(records["numbers"])
        numbers = np.hstack([numbers, *(table.look_up(records["keys"]) for table in self.frozen)])
        rows = self.vocabulary.rows_of(records["keys"])
        np.copyto(rows, self.tables.fallback_rows, where=rows == ABSENT_ROW)
        return rows, numbers, records["label"][:, None].copy()

    def learn(
        self, rows: Integers, numbers: Floats, labels: Floats, step: int, pace: float
    ) -> Floats:
        """Returns each model's summed loss. `pace` scales the learning rates."""
        batch: list[NDArray[Any]] = [rows, numbers, labels, np.ones_like(labels)]
        # Padded with rows of no weight, so that every step has the same shapes.
        if short := self._share * self._cluster.replicas - len(rows):
            batch = [np.pad(array, ((0, short), (0, 0))) for array in batch]

        def share_of(replica: Any) -> tuple[tf.Tensor, ...]:
            first = replica.replica_id_in_sync_group * self._share
            own, *rest = (array[first : first + self._share] for array in batch)
            return tuple(map(tf.constant, (own, self.tables.values.take(own, axis=0), *rest)))

        shares = self._cluster.strategy.experimental_distribute_values_from_function(share_of)
        by_row, losses = self._step(shares, np.array(step), np.array(pace, np.float32))
        self.tables.update(rows, by_row.numpy()[: len(rows)], pace)
        return np.asarray(losses)

    def _forward(self, flat: tf.Tensor, *batch: tf.Tensor) -> tf.Tensor:
        return self.model.logits_of_rows(self.model.unpack(flat), *batch)

    def logits(self, records: Records) -> Floats:
        """[rows, models], on this worker alone."""
        (rows, numbers, _), flat = self.prepare(records), tf.constant(self.weights)
        parts = [slice(n, n + _PREDICT_ROWS) for n in range(0, len(rows), _PREDICT_ROWS)]
        values = self.tables.values
        return np.concatenate(
            [self._logits(flat, rows[p], values[rows[p]], numbers[p]) for p in parts]
        )
