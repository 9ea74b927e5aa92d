"""Rewrites a sparse lookup of padded ids, as in safe_embedding_lookup_sparse, as a masked sum.

Such a model lists the entries of a dense tensor that are not padding, filters that list, and sums
their rows by segment. The list's length depends on the data, which no engine or batching proof can
follow. Here each tensor with one element for each entry is given a dense equivalent and a mask. The
segment sum then becomes a sum over the last axis, which later passes turn into a pooled lookup.
Any operator without a rule keeps reading the original tensors.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from hotrow.graph_surgery.importers.tensorflow_graph import FrozenGraph, skip_identities

_ELEMENTWISE = (
    *("AddV2", "Cast", "Equal", "FloorMod", "Greater", "GreaterEqual", "Identity", "Less"),
    *("LogicalAnd", "LookupTableFindV2", "Maximum", "Minimum", "Mul", "NotEqual", "OnesLike"),
    *("Pow", "RealDiv", "Select", "SelectV2", "Sqrt", "Square", "Sub", "ZerosLike"),
)
_SPARSE_SEGMENTS = ("SparseSegmentSum", "SparseSegmentMean", "SparseSegmentSqrtN")


@dataclass(eq=False)
class _Entries:
    """The places where `mask` is true, in order. A bag is one line along its last axis."""

    mask: Any
    parent: "_Entries | None" = None
    is_filled: bool = False
    """Whether every bag has an entry. Only then does a segment sum have a row for each."""
    derived: dict[str, "_Entries"] = field(default_factory=dict)
    """Keeps the entries made from these, so that ids and weights filtered alike share theirs."""


@dataclass(frozen=True)
class _List:
    """A tensor whose first axis runs over some entries."""

    kind: Literal["indices", "bags", "values", "kept", "repeats", "shape"]
    """Each entry's index, bag or value, or its position among the parent's entries. For the
    distinct entries, "repeats" maps the parent's to them. "shape" is the shape of values."""
    entries: _Entries
    dense: Any = None
    """For values, their dense equivalent. For reshaped indices, the new shape."""


class _Rewriter:
    def __init__(self, frozen: FrozenGraph) -> None:
        self._frozen, self._tf = frozen, frozen.tf
        self._lists: dict[str, _List] = {}
        self._rules: dict[str, Callable[[Any], _List | None]] = {
            **dict.fromkeys(_ELEMENTWISE, self._elementwise),
            **dict.fromkeys(("SegmentSum", *_SPARSE_SEGMENTS), self._segments),
            "Fill": self._fill,
            "GatherNd": self._gather_nd,
            "GatherV2": self._gather,
            "Reshape": self._reshape,
            "Shape": self._shape,
            "SparseFillEmptyRows": self._fill_empty_bags,
            "SparseReshape": self._flatten,
            "StridedSlice": self._first_column,
            "Sum": self._sum,
            "Unique": self._unique,
            "Where": self._where,
        }

    def visit(self, op: Any) -> None:
        reads_a_list = any(tensor.name in self._lists for tensor in op.inputs)
        rule = self._rules.get(op.type)
        if rule and (reads_a_list or op.type == "Where") and (made := rule(op)):
            self._lists[op.outputs[0].name] = made

    def _as(self, tensor: Any, kind: str) -> _List | None:
        found = self._lists.get(tensor.name)
        return found if found and found.kind == kind else None

    def _where(self, op: Any) -> _List | None:
        tf, (condition,) = self._tf, op.inputs
        if condition.dtype != tf.bool:
            return None
        if (flags := self._as(condition, "values")) is None:
            rank = condition.shape.rank or 0
            is_dense = rank >= 2 and condition.name not in self._lists
            return _List("indices", _Entries(condition)) if is_dense else None
        if condition.shape.rank != 1:
            return None
        parent = flags.entries
        kept = _Entries(parent.mask & flags.dense, parent)
        return _List("kept", parent.derived.setdefault(flags.dense.name, kept))

    def _gather_nd(self, op: Any) -> _List | None:
        dense, at = op.inputs[0], self._as(op.inputs[1], "indices")
        if not at or at.entries.parent or dense.name in self._lists:
            return None
        fits = dense.shape.rank is not None and list(dense.shape) == list(at.entries.mask.shape)
        return _List("values", at.entries, dense) if fits else None

    def _is_shape_of(self, shape: Any, mask: Any) -> bool:
        while (shape := skip_identities(shape)).op.type == "Cast":
            shape = shape.op.inputs[0]
        if shape.op.type == "Shape" and shape.op.inputs[0].shape.rank is not None:
            return list(shape.op.inputs[0].shape) == list(mask.shape)
        value = self._frozen.constant(shape)
        return value is not None and list(value) == list(mask.shape)

    def _flatten(self, op: Any) -> _List | None:
        """Match the reshape to [product of the leading sizes, last size], which keeps the bags."""
        at, shape, wanted = self._as(op.inputs[0], "indices"), op.inputs[1], op.inputs[2]
        while wanted.op.type == "Cast":
            wanted = wanted.op.inputs[0]
        if not at or wanted.op.type != "Pack" or len(wanted.op.inputs) != 2:
            return None
        entries, last = at.entries, wanted.op.inputs[1].op
        if last.type != "GatherV2" or last.inputs[0] is not shape:
            return None
        is_last_axis = self._frozen.constant(last.inputs[1]) == entries.mask.shape.rank - 1
        if not is_last_axis or not self._is_shape_of(shape, entries.mask):
            return None
        # The entries and their order stay, so their values need no change.
        return _List("indices", entries, op.outputs[1])

    def _gather(self, op: Any) -> _List | None:
        source, at = self._lists.get(op.inputs[0].name), self._lists.get(op.inputs[1].name)
        if not at or self._frozen.constant(op.inputs[2]) != 0 or op.get_attr("batch_dims"):
            return None
        if source is None:
            return self._rows(op.inputs[0], at) if at.kind == "values" else None
        if at.kind == "kept" and source.entries is at.entries.parent:
            is_listed = op.inputs[1].shape.rank == 1 and source.kind in ("indices", "values")
            return _List(source.kind, at.entries, source.dense) if is_listed else None
        if at.kind == "repeats" and source.kind == "values" and source.entries is at.entries:
            assert at.entries.parent
            return _List("values", at.entries.parent, source.dense)
        return None

    def _rows(self, table: Any, ids: _List) -> _List | None:
        """Padding may be an id that the table lacks, so it reads the first row instead."""
        tf, mask = self._tf, ids.entries.mask
        if ids.dense.shape.rank != mask.shape.rank:
            return None
        return _List(
            "values", ids.entries, tf.gather(table, ids.dense * tf.cast(mask, ids.dense.dtype))
        )

    def _elementwise(self, op: Any) -> _List | None:
        lists = [self._lists[t.name] for t in op.inputs if t.name in self._lists]
        if op.type in ("Cast", "Identity") and lists[0].kind != "values":
            return lists[0]
        entries, rank = lists[0].entries, op.outputs[0].shape.rank
        inputs = []
        for tensor in op.inputs:
            values = self._as(tensor, "values")
            if values and values.entries is entries and tensor.shape.rank == rank:
                inputs.append(values.dense)
            elif tensor.shape.rank == 0 or tensor.dtype == self._tf.resource:
                inputs.append(tensor)
            else:
                return None
        return _List("values", entries, self._frozen.copy(op, inputs).outputs[0])

    def _shape(self, op: Any) -> _List | None:
        values = self._as(op.inputs[0], "values")
        return values and _List("shape", values.entries, values.dense)

    def _fill(self, op: Any) -> _List | None:
        tf, like = self._tf, self._as(op.inputs[0], "shape")
        return like and _List("values", like.entries, tf.fill(tf.shape(like.dense), op.inputs[1]))

    def _reshape(self, op: Any) -> _List | None:
        """Match a list of positions that loses its second axis, and values that gain axes of 1."""
        given, shape = self._lists.get(op.inputs[0].name), op.outputs[0].shape
        if not given or not shape.rank or any(size != 1 for size in shape[1:]):
            return None
        if given.kind == "kept":
            return given
        if given.kind != "values" or op.inputs[0].shape.rank != 1:
            return None
        dense = given.dense
        for _ in shape[1:]:
            dense = self._tf.expand_dims(dense, -1)
        return _List("values", given.entries, dense)

    def _sum(self, op: Any) -> _List | None:
        """This is the norm of each row, for max_norm."""
        values, axes = self._as(op.inputs[0], "values"), self._frozen.constant(op.inputs[1])
        if not values or axes is None or op.inputs[0].shape.rank != 2:
            return None
        if axes.ravel().tolist() not in ([1], [-1]):
            return None
        total = self._tf.reduce_sum(values.dense, -1, keepdims=op.get_attr("keep_dims"))
        return _List("values", values.entries, total)

    def _fill_empty_bags(self, op: Any) -> _List | None:
        """Each bag gets one more place, which holds the default and is used if it has no entry."""
        tf = self._tf
        at, values = self._as(op.inputs[0], "indices"), self._as(op.inputs[1], "values")
        if not at or not values or at.entries is not values.entries:
            return None
        mask, shape = at.entries.mask, op.inputs[2]
        is_reshaped = at.dense is not None and skip_identities(shape) is at.dense
        if not is_reshaped and not (mask.shape.rank == 2 and self._is_shape_of(shape, mask)):
            return None
        flags = tf.cast(mask, tf.int32)
        is_empty = tf.equal(tf.reduce_sum(flags, -1, keepdims=True), 0)
        longer = tf.concat([flags, tf.cast(is_empty, tf.int32)], -1) > 0
        filled = at.entries.derived.setdefault("filled", _Entries(longer, at.entries, True))
        default = tf.cast(is_empty, values.dense.dtype) * op.inputs[3]
        dense = tf.concat([values.dense, default], -1)
        self._lists[op.outputs[1].name] = _List("values", filled, dense)
        self._frozen.replace(op.outputs[2], tf.reshape(is_empty, [-1]))
        return _List("indices", filled)

    def _first_column(self, op: Any) -> _List | None:
        """Match `indices[:, 0]`."""
        at = self._as(op.inputs[0], "indices")
        begin, strides = map(self._frozen.constant, (op.inputs[1], op.inputs[3]))
        masks = [op.get_attr(f"{name}_mask") for name in ("begin", "end", "shrink_axis")]
        if not at or begin is None or strides is None or masks != [1, 1, 2]:
            return None
        return _List("bags", at.entries) if [*begin, *strides] == [0, 0, 1, 1] else None

    def _unique(self, op: Any) -> _List | None:
        """Reading each distinct id once is an optimisation, which the dense form leaves out."""
        if not (ids := self._as(op.inputs[0], "values")):
            return None
        distinct = _Entries(ids.entries.mask, ids.entries)
        self._lists[op.outputs[1].name] = _List("repeats", distinct)
        return _List("values", distinct, ids.dense)

    def _segments(self, op: Any) -> None:
        tf, rows = self._tf, self._as(op.inputs[0], "values")
        bags = self._as(op.inputs[-1], "bags")
        if op.type in _SPARSE_SEGMENTS:
            at = self._lists.get(op.inputs[1].name)
            if at and at.kind == "values" and op.inputs[0].name not in self._lists:
                rows = self._rows(op.inputs[0], at)
            elif rows and at and at.kind == "repeats" and rows.entries is at.entries:
                rows = _List("values", at.entries.parent or at.entries, rows.dense)
            else:
                return
        if not rows or not bags or rows.entries is not bags.entries or not bags.entries.is_filled:
            return
        axis, row_shape = bags.entries.mask.shape.rank - 1, op.outputs[0].shape[1:]
        if not row_shape.is_fully_defined():
            return
        weights = tf.cast(bags.entries.mask, rows.dense.dtype)
        for _ in row_shape:
            weights = tf.expand_dims(weights, -1)
        total = tf.reduce_sum(rows.dense * weights, axis)
        if op.type in ("SparseSegmentMean", "SparseSegmentSqrtN"):
            count = tf.reduce_sum(weights, axis)
            total /= count if op.type == "SparseSegmentMean" else tf.sqrt(count)
        self._frozen.replace(
            op.outputs[0], tf.reshape(total, [-1, *row_shape]) if axis > 1 else total
        )


def replace_sparse_lookups(frozen: FrozenGraph) -> None:
    if not frozen.operators("SparseFillEmptyRows"):
        return
    with frozen:
        rewriter = _Rewriter(frozen)
        for op in frozen.operators():
            rewriter.visit(op)
