"""HPS's Keras layers. They call back into Python, so they run eagerly or in a tf.function."""

import os
from typing import Any

import keras
import tensorflow as tf

from hotrow.common.errors import HotrowError
from hotrow.plugin.layers.shared import check_width, shared_hps

_COMBINERS = ("mean", "sqrtn", "sum")
_default_config = ""


def Init(*, ps_config_file: str | os.PathLike[str], global_batch_size: int | None = None) -> str:
    """Load a configuration for the layers that have none. `global_batch_size` has no effect."""
    global _default_config
    shared_hps(os.fspath(ps_config_file))
    _default_config = os.fspath(ps_config_file)
    return "OK"


class _TableLayer(keras.layers.Layer):  # type: ignore[misc]
    def __init__(
        self,
        model_name: str,
        table_id: int,
        emb_vec_size: int,
        emb_vec_dtype: Any,
        ps_config_file: str | os.PathLike[str] = "",
        global_batch_size: int = 1,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.model_name, self.table_id, self.emb_vec_size = model_name, table_id, emb_vec_size
        self.emb_vec_dtype = tf.as_dtype(emb_vec_dtype)
        self.ps_config_file = os.fspath(ps_config_file)
        if self.emb_vec_dtype not in (tf.float32, tf.float16):
            raise HotrowError(f"emb_vec_dtype: found {emb_vec_dtype}, expected float32 or float16")
        self.supports_jit = False  # XLA cannot call back into Python.

    def get_config(self) -> dict[str, Any]:
        names = ("model_name", "table_id", "emb_vec_size", "ps_config_file")
        own = {name: getattr(self, name) for name in names}
        return {**super().get_config(), **own, "emb_vec_dtype": self.emb_vec_dtype.name}

    def _look_up(self, keys: Any) -> Any:
        config = self.ps_config_file or _default_config
        if not config:
            raise HotrowError(
                "the layer needs a ps_config_file; pass one to it, or call Init first"
            )
        hps = shared_hps(config)
        dtype = self.emb_vec_dtype.as_numpy_dtype
        rows = hps.lookup(keys, self.model_name, self.table_id, dtype=dtype)
        return check_width(rows, self.emb_vec_size, self.model_name, self.table_id)

    def _rows(self, ids: Any) -> Any:
        ids = tf.convert_to_tensor(ids)
        rows = tf.numpy_function(self._look_up, [ids], self.emb_vec_dtype)
        return tf.ensure_shape(rows, ids.shape.concatenate([self.emb_vec_size]))


@keras.saving.register_keras_serializable("hotrow")
class LookupLayer(_TableLayer):
    """Integer ids [...] give rows [..., emb_vec_size], clipped to the L2 norm `max_norm`."""

    def call(self, ids: Any, max_norm: float | None = None) -> Any:
        rows = self._rows(ids)
        return rows if max_norm is None else tf.clip_by_norm(rows, max_norm, axes=[-1])


@keras.saving.register_keras_serializable("hotrow")
class SparseLookupLayer(_TableLayer):
    """Pools each row of a SparseTensor of ids, like `tf.nn.embedding_lookup_sparse`."""

    def call(
        self,
        sp_ids: Any,
        sp_weights: Any = None,
        name: str | None = None,
        combiner: str | None = None,
        max_norm: float | None = None,
    ) -> Any:
        if (combiner := combiner or "mean") not in _COMBINERS:
            raise ValueError(f"combiner: found {combiner!r}, expected one of {_COMBINERS}")
        if not isinstance(sp_ids, tf.SparseTensor):
            raise TypeError(f"sp_ids: found {type(sp_ids).__name__}, expected a SparseTensor")
        keys, places = tf.unique(sp_ids.values)
        pooled = tf.nn.embedding_lookup_sparse(
            self._rows(keys), sp_ids.with_values(places), sp_weights, combiner, max_norm, name
        )
        # TensorFlow leaves out the rows after the last one that has an id, so pad with zeros.
        missing = tf.cast(sp_ids.dense_shape[0], tf.int32) - tf.shape(pooled)[0]
        return tf.ensure_shape(tf.pad(pooled, [[0, missing], [0, 0]]), [None, self.emb_vec_size])
