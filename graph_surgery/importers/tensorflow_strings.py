"""Takes the strings out of a TensorFlow graph, which then reads their 64-bit hashes instead.

A model uses a string id only to hash it into a bucket, to find it in a vocabulary or to compare it.
All three can be done on its hash, which the server computes before the graph runs.
"""

from typing import Any

import numpy as np

from hotrow.bundle.encoded_inputs import Source
from hotrow.common.errors import HotrowError
from hotrow.graph_surgery.importers.tensorflow_graph import FrozenGraph
from hotrow.plugin import _native

_Function = tuple[str, tuple[int, ...] | None]
"""The name of one of the server's functions, and its salt."""
_FARMHASH: _Function = ("farmhash", None)
_COPY: _Function = ("copy", None)
# These only move elements. Each has the attribute with their type, and the inputs that hold them.
_MOVING = {
    **dict.fromkeys(("Identity", "Reshape", "Squeeze", "ExpandDims", "Transpose"), ("T", slice(1))),
    **dict.fromkeys(("Slice", "StridedSlice", "SplitV", "Unpack", "Tile"), ("T", slice(1))),
    **dict.fromkeys(("BroadcastTo", "EnsureShape"), ("T", slice(1))),
    **dict.fromkeys(("GatherV2", "GatherNd"), ("Tparams", slice(1))),
    **dict.fromkeys(("Select", "SelectV2", "Split", "Fill"), ("T", slice(1, None))),
    "ConcatV2": ("T", slice(-1)),
    "Pack": ("T", slice(None)),
}
_SAME_ON_HASHES = ("Equal", "NotEqual", "Shape", "Size")
_PLAIN_DECIMAL = {"width": -1, "fill": b""}
_MOST_BUCKETS = 2**62


def fingerprints(strings: Any) -> Any:
    values = np.asarray(strings, object)
    return np.fromiter(map(_native.farmhash, values.flat), np.int64).reshape(values.shape)


def _unsupported(op: Any) -> HotrowError:
    return HotrowError(
        f"{op.name} ({op.type}) is not supported on strings, or on ids that are then hashed; an id "
        "must come from an input of strings or integers, and can be rearranged, compared, hashed "
        "and found in a vocabulary"
    )


class _Hashes:
    """Adds, for any tensor of ids, the tensor of their hashes."""

    def __init__(self, frozen: FrozenGraph) -> None:
        self._frozen, self._tf = frozen, frozen.tf
        self._known: dict[tuple[str, _Function], Any] = {}
        self.of_inputs: dict[str, dict[_Function, Any]] = {}
        """A stand-in for each hash of each input, until it is known how many there are."""

    def of(self, tensor: Any, function: _Function = _FARMHASH) -> Any:
        if (tensor.name, function) not in self._known:
            self._known[tensor.name, function] = self._add(tensor, function)
        return self._known[tensor.name, function]

    def _add(self, tensor: Any, function: _Function) -> Any:
        tf, op = self._tf, tensor.op
        if tensor.name in self._frozen.inputs:
            stand_in = tf.compat.v1.placeholder(tf.int64, tensor.shape)
            self.of_inputs.setdefault(tensor.name, {})[function] = stand_in
            return stand_in
        if op.type == "Const" and function == _FARMHASH:
            values = np.asarray(self._frozen.constant(tensor))
            return tf.constant(
                fingerprints(values.astype(str) if tensor.dtype.is_integer else values)
            )
        if op.type in ("AsString", "Cast") and self._keeps_integers(op):
            return self.of(op.inputs[0], function)
        if op.type == "Cast" and op.inputs[0].dtype.is_floating:
            raise HotrowError(
                f"{op.name}: found floats that are hashed as ids; declare their input as "
                'integers, as in keras.Input(..., dtype="int64")'
            )
        if op.type == "IdentityN":
            return self.of(op.inputs[tensor.value_index], function)
        if op.type == "ZerosLike" and tensor.dtype == tf.string and function == _FARMHASH:
            return tf.zeros_like(self.of(op.inputs[0])) + _native.farmhash("")
        if op.type not in _MOVING:
            raise _unsupported(op)
        attribute, elements = _MOVING[op.type]
        inputs = list(op.inputs)
        inputs[elements] = [self.of(each, function) for each in inputs[elements]]
        return self._frozen.copy(op, inputs, **{attribute: tf.int64}).outputs[tensor.value_index]

    def _keeps_integers(self, op: Any) -> bool:
        """Tell whether `op` leaves an integer's value, or writes it in plain digits."""
        given, made = op.inputs[0].dtype, op.outputs[0].dtype
        if not given.is_integer:
            return False
        if op.type == "Cast":
            return bool(np.can_cast(given.as_numpy_dtype, made.as_numpy_dtype))
        return all(op.get_attr(name) == value for name, value in _PLAIN_DECIMAL.items())


def _bucket(op: Any, hashes: _Hashes, tf: Any) -> Any:
    """TensorFlow takes the hash as unsigned, in which a negative one is 2^64 higher."""
    function, buckets = _FARMHASH, op.get_attr("num_buckets")
    if op.type == "StringToHashBucketStrong":
        function = "siphash", tuple(word % 2**64 for word in op.get_attr("key"))
    if buckets > _MOST_BUCKETS:
        raise HotrowError(f"{op.name}: found {buckets} buckets, expected at most 2^62")
    signed = hashes.of(op.inputs[0], function)
    return (signed % buckets + tf.cast(signed < 0, tf.int64) * (2**64 % buckets)) % buckets


def _replace_readers(frozen: FrozenGraph, hashes: _Hashes) -> None:
    """Replace each operator that makes numbers from strings."""
    tf = frozen.tf
    for op in frozen.operators():
        has_strings = any(tensor.dtype == tf.string for tensor in op.inputs)
        if not has_strings or op.type in _MOVING or op.type == "ZerosLike":
            continue
        if op.type in ("StringToHashBucketFast", "StringToHashBucketStrong"):
            frozen.replace(op.outputs[0], _bucket(op, hashes, tf))
        elif op.type in _SAME_ON_HASHES:
            copy = frozen.copy(op, [hashes.of(tensor) for tensor in op.inputs], T=tf.int64)
            frozen.replace(op.outputs[0], copy.outputs[0])
        elif op.type == "LookupTableFindV2" and op.outputs[0].dtype != tf.string:
            table, ids, default = op.inputs
            copy = frozen.copy(op, [table, hashes.of(ids), default], Tin=tf.int64)
            frozen.replace(op.outputs[0], copy.outputs[0])
        elif op.type == "IdentityN":
            for given, made in zip(op.inputs, op.outputs, strict=True):
                frozen.replace(made, given)
        else:
            raise _unsupported(op)


def _is_still_read(frozen: FrozenGraph, tensor: Any) -> bool:
    name = tensor.op.name
    return any(name in node.input for node in frozen.definition().node)


def replace_strings(frozen: FrozenGraph, names: list[str]) -> dict[str, list[Source]]:
    """Return the sources of each input that now holds hashes. `names` are the inputs' own."""
    tf, sources = frozen.tf, {}
    with frozen:
        hashes = _Hashes(frozen)
        _replace_readers(frozen, hashes)
        for position, name in enumerate(names):
            given = frozen.graph.get_tensor_by_name(frozen.inputs[position])
            if given.dtype == tf.string and given.name not in hashes.of_inputs:
                hashes.of(given)
            if not (columns := hashes.of_inputs.get(given.name)):
                continue
            if given.dtype != tf.string and _is_still_read(frozen, given):
                columns[_COPY] = tf.compat.v1.placeholder(tf.int64, given.shape)
                frozen.replace(given, tf.cast(columns[_COPY], given.dtype))
            several = len(columns) > 1
            keys = tf.compat.v1.placeholder(tf.int64, given.shape + [len(columns)] * several)
            for column, stand_in in enumerate(columns.values()):
                axis = given.shape.rank
                frozen.replace(stand_in, tf.gather(keys, column, axis=axis) if several else keys)
            frozen.inputs[position] = keys.name
            sources[name] = [
                Source.model_validate(
                    {"input": name, "function": function, "salt": salt and list(salt)}
                )
                for function, salt in columns
            ]
    return sources
