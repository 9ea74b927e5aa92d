"""Rewrites the counting behind Keras's multi-hot and one-hot encodings in ordinary operators.

tf2onnx would use scatters, whose rows the axis analysis cannot prove independent.
"""

import math
from typing import Any

import numpy as np

from hotrow.graph_surgery.importers.tensorflow_graph import FrozenGraph, skip_identities


def _one_hot(ids: Any, depth: int, dtype: Any, tf: Any) -> Any:
    """Unlike ONNX's OneHot, and like TensorFlow's, this gives zeros for a negative id."""
    classes = tf.constant(np.arange(depth), ids.dtype)
    return tf.cast(tf.equal(tf.expand_dims(ids, -1), classes), dtype)


def _fixed_depth(frozen: FrozenGraph, size: Any) -> int | None:
    """tf.math.bincount clamps the size that the data needs between minlength and maxlength."""
    bounds: dict[str, int] = {}
    while (value := frozen.constant(size)) is None:
        op = skip_identities(size).op
        if op.type not in ("Minimum", "Maximum") or op.type in bounds:
            is_fixed = len(bounds) == 2 and len(set(bounds.values())) == 1
            return bounds["Minimum"] if is_fixed else None
        if (bound := frozen.constant(op.inputs[0])) is None:
            return None
        bounds[op.type], size = int(bound), op.inputs[1]
    return None if bounds else int(value)


def _counts(ids: Any, weights: Any | None, depth: int, tf: Any) -> Any:
    """Count the ids along the last axis.

    A one-hot vector for each id would take `depth` values. So an id is split into two digits of
    base √depth, and the product of the digits' one-hot matrices holds the counts.
    """
    base = math.isqrt(depth - 1) + 1
    high = _one_hot(ids // base, base, tf.float32, tf)
    low = _one_hot(ids % base, base, tf.float32, tf)
    if weights is not None:
        low *= tf.expand_dims(tf.cast(weights, tf.float32), -1)
    square = tf.matmul(high, low, transpose_a=True)
    return tf.reshape(square, [-1] * (ids.shape.rank - 1) + [base * base])[..., :depth]


def replace_counting(frozen: FrozenGraph) -> None:
    tf = frozen.tf
    with frozen:
        for op in frozen.operators("DenseBincount"):
            ids, size, weights = op.inputs
            if not (depth := _fixed_depth(frozen, size)) or ids.shape.rank is None:
                continue
            is_weighted = weights.shape.num_elements() != 0
            counts = _counts(ids, weights if is_weighted else None, depth, tf)
            counts = counts > 0 if op.get_attr("binary_output") else counts
            frozen.replace(op.outputs[0], tf.cast(counts, op.outputs[0].dtype))
        for op in frozen.operators("OneHot"):
            depth, on, off = map(frozen.constant, op.inputs[1:])
            ids = op.inputs[0]
            if depth and (on, off) == (1, 0) and op.get_attr("axis") in (-1, ids.shape.rank):
                wide = tf.cast(ids, tf.int64)
                frozen.replace(op.outputs[0], _one_hot(wide, depth, op.outputs[0].dtype, tf))
