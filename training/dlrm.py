"""The model: a DLRM (bottom MLP, dot interaction, top MLP), blended with a linear model.

The model is a pure function of its weights, which are one flat vector, and of embedding rows that
the caller looks up. The same code is therefore used to train, to predict and to trace for export.
"""

import itertools
import math
from collections.abc import Callable, Mapping

import numpy as np
import tensorflow as tf

from hotrow.features.encoding.bags import PADDING_KEY
from hotrow.features.encoding.encoder import DENSE_INPUT, KEY_INPUT, Encoding
from hotrow.training.dataset import key_slots
from hotrow.training.settings import Settings
from hotrow.training.tables import Floats

Tensors = Mapping[str, tf.Tensor]
Lookup = Callable[[str, bool], tf.Tensor]
"""lookup(input, linear) gives [batch, slots, width]: a key input's vectors or linear weights."""

_VECTOR_SPREAD = 0.1
# The linear model gets each dense value, and also its piecewise-linear encoding, with one ramp for
# each half of a standard deviation.
_RAMP_STARTS, _RAMP_LENGTH = np.arange(-3, 3, 0.5, dtype=np.float32), 0.5
_DENSE_L2 = 30.0


class Dlrm:
    def __init__(self, settings: Settings, encoding: Encoding) -> None:
        self.settings, self.encoding = settings, encoding
        numbers = len(encoding.dense_columns)
        features = len(encoding.id_columns) + len(encoding.bag_columns)
        self._vectors = features + len(settings.frozen) + (1 if numbers else 0)
        self._pairs = np.flatnonzero(np.tri(self._vectors, k=-1))
        # With no numbers, the sum of the vectors takes the place of the bottom MLP's output.
        self._sizes = {
            "bottom": (numbers, *settings.bottom_layers, settings.width) if numbers else (),
            "top": (settings.width + len(self._pairs), *settings.top_layers, 1),
        }
        self.shapes: dict[str, tuple[int, ...]] = {}
        for mlp, sizes in self._sizes.items():
            for n, shape in enumerate(itertools.pairwise(sizes)):
                self.shapes |= {f"{mlp}{n}/kernel": shape, f"{mlp}{n}/bias": shape[1:]}
        if settings.fallback:
            self.shapes["fallback/vectors"] = (features, settings.width)
        if settings.fallback and settings.linear_term:
            self.shapes["fallback/weights"] = (features, 1)
        if settings.linear_term:
            self.shapes["linear/bias"] = (1,)
        if settings.linear_term and numbers:
            self.shapes["linear/numbers"] = (numbers, 1)
            self.shapes["linear/ramps"] = (numbers * len(_RAMP_STARTS), 1)
        for frozen in settings.frozen:
            self.shapes[f"projection/{frozen.table}"] = (frozen.width, settings.width)
            if settings.linear_term:
                self.shapes[f"linear/{frozen.table}"] = (frozen.width, 1)

    @property
    def parameters(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    def initial_weights(self, click_rate: float) -> Floats:
        random = np.random.default_rng([self.settings.seed, 1])
        weights = {name: np.zeros(shape) for name, shape in self.shapes.items()}
        last = f"top{len(self.settings.top_layers)}"
        for name, shape in self.shapes.items():
            if name.endswith("/kernel"):
                limit = math.sqrt(6 / sum(shape)) * (0.3 if name.startswith(last) else 1)
                weights[name] = random.uniform(-limit, limit, shape)
            elif name.startswith(("fallback/vectors", "projection/")):
                weights[name] = random.normal(0, _VECTOR_SPREAD, shape)
            elif name in (f"{last}/bias", "linear/bias"):
                weights[name] += math.log(click_rate / (1 - click_rate))
        return np.concatenate([array.ravel() for array in weights.values()], dtype=np.float32)

    def unpack(self, flat: tf.Tensor) -> Tensors:
        parts = tf.split(flat, [math.prod(shape) for shape in self.shapes.values()])
        return {n: tf.reshape(p, s) for (n, s), p in zip(self.shapes.items(), parts, strict=True)}

    def penalty(self, weights: Tensors) -> tf.Tensor:
        """Compute a whole epoch's L2 penalty. Tables have their own, and the MLPs use dropout."""
        names = [
            n for n in weights if n.startswith(("linear/", "projection/")) and n != "linear/bias"
        ]
        squares = sum((tf.nn.l2_loss(weights[name]) for name in names), tf.constant(0.0))
        return squares * _DENSE_L2 * self.settings.regularisation

    def with_fallbacks(self, flat: Floats, rows: Floats) -> Floats:
        """Return the weights with `rows`, one for each feature, added to the fallback rows."""
        weights = {name: part.numpy() for name, part in self.unpack(flat).items()}
        weights["fallback/vectors"] += rows[:, : self.settings.width]
        if self.settings.linear_term:
            weights["fallback/weights"] += rows[:, self.settings.width :]
        return np.concatenate([array.ravel() for array in weights.values()])

    def _features(
        self, weights: Tensors, inputs: Tensors, lookup: Lookup, linear: bool
    ) -> tf.Tensor:
        """Stack a row for each column of ids, each bag (pooled) and each frozen table (projected).

        A table gives zeros for a key that it lacks. So it holds each id's difference from its
        column's fallback, and the fallback is added here.
        """
        fallback, singles = weights.get("fallback/vectors"), len(self.encoding.id_columns)
        if linear and fallback is not None:
            # Its gradient would only duplicate the bias's. `Tables.fold_fallbacks` sets it.
            fallback = tf.stop_gradient(weights["fallback/weights"])
        features = []
        if singles:
            rows = lookup(KEY_INPUT, linear)
            features.append(rows if fallback is None else rows + fallback[:singles])
        for number, bag in enumerate(self.encoding.bag_columns, singles):
            present = tf.cast(inputs[bag.input] != PADDING_KEY, tf.float32)
            items = tf.reduce_sum(present, axis=1, keepdims=True)
            pooled = tf.reduce_sum(lookup(bag.input, linear) * tf.expand_dims(present, 2), axis=1)
            if bag.pooling == "mean":
                pooled, items = pooled / tf.maximum(items, 1), tf.minimum(items, 1)
            if fallback is not None:
                pooled += items * fallback[number]
            features.append(tf.expand_dims(pooled, 1))
        for frozen in self.settings.frozen:
            kind = "linear" if linear else "projection"
            matrix = weights[f"{kind}/{frozen.table}"] / frozen.length
            features.append(tf.expand_dims(inputs[frozen.table] @ matrix, 1))
        return tf.concat(features, axis=1) if len(features) > 1 else features[0]

    def _layer(self, weights: Tensors, name: str, below: tf.Tensor) -> tf.Tensor:
        return tf.nn.bias_add(below @ weights[f"{name}/kernel"], weights[f"{name}/bias"])

    def _deep(
        self, weights: Tensors, inputs: Tensors, lookup: Lookup, drop: Callable[..., tf.Tensor]
    ) -> tf.Tensor:
        stack = self._features(weights, inputs, lookup, False)
        if self.encoding.dense_columns:
            top = inputs[DENSE_INPUT]
            for n in range(len(self._sizes["bottom"]) - 1):
                top = tf.nn.relu(self._layer(weights, f"bottom{n}", top))
            stack = tf.concat([tf.expand_dims(top, 1), stack], axis=1)
        else:
            top = tf.reduce_sum(stack, axis=1)
        if len(self._pairs):
            products = tf.reshape(tf.matmul(stack, stack, transpose_b=True), (-1, self._vectors**2))
            top = tf.concat([top, tf.gather(products, self._pairs, axis=1)], axis=1)
        for n in range(len(self.settings.top_layers)):
            top = drop(tf.nn.relu(self._layer(weights, f"top{n}", top)), n)
        return self._layer(weights, f"top{len(self.settings.top_layers)}", top)

    def _linear(self, weights: Tensors, inputs: Tensors, lookup: Lookup) -> tf.Tensor:
        logits = (
            tf.reduce_sum(self._features(weights, inputs, lookup, True), axis=1)
            + weights["linear/bias"]
        )
        if not self.encoding.dense_columns:
            return logits
        numbers = inputs[DENSE_INPUT]
        risen = tf.clip_by_value((tf.expand_dims(numbers, 2) - _RAMP_STARTS) / _RAMP_LENGTH, 0, 1)
        # Each ramp is shifted to be zero at the mean, so that it is not confounded with the bias.
        ramps = tf.reshape(risen - (_RAMP_STARTS < 0), (-1, self.shapes["linear/ramps"][0]))
        return logits + numbers @ weights["linear/numbers"] + ramps @ weights["linear/ramps"]

    def logits(
        self,
        weights: Tensors,
        inputs: Tensors,
        lookup: Lookup,
        drop: Callable[[tf.Tensor, int], tf.Tensor] = lambda values, layer: values,
    ) -> list[tf.Tensor]:
        """Return the DLRM's logits [batch, 1], followed by the linear model's if there is one."""
        deep = self._deep(weights, inputs, lookup, drop)
        if not self.settings.linear_term:
            return [deep]
        return [deep, self._linear(weights, inputs, lookup)]

    def logits_of_rows(
        self,
        weights: Tensors,
        rows: tf.Tensor,
        values: tf.Tensor,
        numbers: tf.Tensor,
        drop: Callable[[tf.Tensor, int], tf.Tensor] = lambda values, layer: values,
    ) -> tf.Tensor:
        """Compute the logits [batch, models] from each key slot's row number and row `values`.

        The frozen vectors follow the dense columns in `numbers`.
        """
        slots, width = key_slots(self.encoding), self.settings.width
        inputs = {name: rows[:, place] for name, place in slots.items()}
        widths = {DENSE_INPUT: len(self.encoding.dense_columns)}
        widths |= {frozen.table: frozen.width for frozen in self.settings.frozen}
        inputs |= zip(widths, tf.split(numbers, [*widths.values()], axis=1), strict=True)
        vectors, linear_weights = tf.split(values, [width, self.settings.row_width - width], axis=2)

        def lookup(name: str, linear: bool) -> tf.Tensor:
            return (linear_weights if linear else vectors)[:, slots[name]]

        return tf.concat(self.logits(weights, inputs, lookup, drop), axis=1)
