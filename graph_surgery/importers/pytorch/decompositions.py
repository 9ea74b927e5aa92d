"""Rewrites the operators that PyTorch's ONNX exporter lacks, or exports in a form hard to fuse."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import onnx
import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import statically_known_true

from hotrow.graph_surgery.ir.nodes import DOMAIN

OPSET = 18
_MODES = ("sum", "mean", "max")
# Each is a function of (rows, offsets, weights), where the rows are already scaled by the weights.
# passes/embedding_bag.py replaces such a loop and its Gather with a pooled lookup.
_POOLINGS = {
    "SumBags": "bag = ReduceSum<keepdims = 0>(part, zero)",
    "MeanBags": """
        total = ReduceSum<keepdims = 0>(part, zero)  size = Sub(end, start)  some = Max(size, one)
        divisor = Cast<to = 1>(some)  bag = Div(total, divisor)""",
    "WeightedMeanBags": """
        total = ReduceSum<keepdims = 0>(part, zero)  shares = Slice(weights, start, end)
        share = ReduceSum(shares)  is_filled = Cast<to = 9>(share)
        mean = Div(total, share)  bag = Where(is_filled, mean, total)""",
    "MaxBags": """
        total = ReduceSum<keepdims = 0>(part, zero)  is_filled = Less(start, end)
        largest = ReduceMax<keepdims = 0>(part, zero)  bag = Where(is_filled, largest, total)""",
}


def pooling_functions() -> list[onnx.FunctionProto]:
    """Define the operators that `pool_bags` writes. An empty bag gives zeros."""
    return [
        onnx.parser.parse_function(f"""
            <domain: "{DOMAIN}", opset_import: ["" : {OPSET}]>
            {name} (rows, offsets, weights) => (bags) {{
                zero = Constant<value_ints = [0]>()  one = Constant<value_int = 1>()
                ends = Size(offsets)  count = Sub(ends, one)  yes = Cast<to = 9>(one)
                bags = Loop(count, yes) <
                    body = pool (int64 trip, bool going) => (bool still_going, float[?] bag) {{
                        still_going = Identity(going)
                        at = Unsqueeze(trip, zero)  after = Add(at, one)
                        start = Gather(offsets, at)  end = Gather(offsets, after)
                        part = Slice(rows, start, end)
                        {pooling}
                    }}>
            }}""")
        for name, pooling in _POOLINGS.items()
    ]


def _gather(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    return torch.onnx.ops.symbolic(
        "Gather", (x, indices), {"axis": axis}, dtype=x.dtype, shape=shape, version=OPSET
    )


def pool_bags(
    table: Tensor, keys: Tensor, offsets: Tensor, weights: Tensor | None, mode: str
) -> Tensor:
    """Pool in FP32. This only writes nodes into a trace, and computes nothing."""
    rows, operator = _gather(table, keys).float(), f"{mode.title()}Bags"
    if weights is not None:
        weights = weights.float()
        rows = rows * weights.unsqueeze(1)
        operator = "WeightedMeanBags" if mode == "mean" else operator
    return torch.onnx.ops.symbolic(
        f"{DOMAIN}::{operator}",
        (rows, offsets.long()) if weights is None else (rows, offsets.long(), weights),
        dtype=torch.float32,
        shape=(offsets.shape[0] - 1, table.shape[1]),
        version=1,
    )


def _embedding_bag(
    table: Tensor,
    keys: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Any:
    has_padding, weights = padding_idx is not None and padding_idx >= 0, per_sample_weights
    if table.dtype == torch.float64 or (has_padding and _MODES[mode] == "max"):
        return NotImplemented
    if not include_last_offset:
        offsets = torch.cat([offsets, offsets.new_full((1,), keys.shape[0])])
    if has_padding:
        is_member = keys.ne(padding_idx or 0).float()
        weights = is_member if weights is None else weights * is_member
    bags = pool_bags(table, keys, offsets, weights, _MODES[mode])
    # Only the backward pass reads the other results.
    return bags.to(table.dtype), *(offsets.new_empty(0) for _ in range(3))


def _index(x: Tensor, indices: Sequence[Tensor | None]) -> Any:
    """Write `table[ids]` and a DLRM's `products[:, i, j]` as one Gather."""
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    given = [index for index in indices if index is not None]
    first, last = axes[0], axes[-1]
    sizes = x.shape[first : last + 1]
    if len(sizes) != len(given) or any(i.dtype not in (torch.int32, torch.int64) for i in given):
        return NotImplemented
    if len(given) == 1:
        return _gather(x, given[0], first)
    if not all(isinstance(size, int) for size in sizes):
        return NotImplemented
    pairs = [(index.long(), size) for index, size in zip(given, sizes, strict=True)]
    flat = sum(i % size * math.prod(sizes[at + 1 :]) for at, (i, size) in enumerate(pairs))
    # An index that is out of range must still fail, and not reach into the next row.
    is_valid = functools.reduce(torch.logical_and, ((i >= -n) & (i < n) for i, n in pairs))
    return _gather(x.flatten(first, last), torch.where(is_valid, flat, math.prod(sizes)), first)


def offsets_of(lengths: Tensor) -> Tensor:
    """The analysis recognises exactly this form, and batches the feature across requests."""
    # The exporter's optimiser folds this arange into a constant, as it would not fold zeros.
    return torch.cat([torch.arange(1), lengths.long().cumsum(0)])


def _complete_cumsum(lengths: Tensor) -> Any:
    return offsets_of(lengths).to(lengths.dtype) if lengths.ndim == 1 else NotImplemented


def _padded(values: Tensor, offsets: Tensor, max_sequence_length: int, fill: float = 0) -> Tensor:
    at = offsets[:-1, None] + torch.arange(max_sequence_length)
    with_fill = torch.cat([values, values.new_full((1, *values.shape[1:]), fill)])
    return _gather(with_fill, torch.where(at < offsets[1:, None], at, -1))


def _padded_dense(
    values: Tensor, offsets: Sequence[Tensor], max_lengths: Sequence[int], padding_value: float = 0
) -> Any:
    if len(offsets) != 1:
        return NotImplemented
    return _padded(values, offsets[0], max_lengths[0], padding_value)


def _offsets_range(offsets: Tensor, range_size: int) -> Tensor:
    """Give each value its position in its bag."""
    starts = offsets.new_zeros(range_size + 1).scatter_add(0, offsets, torch.ones_like(offsets))
    return torch.arange(range_size) - _gather(offsets, starts.cumsum(0)[:-1] - 1)


def _permute_columns(
    x: Tensor, offsets: Tensor, order: Tensor, new_offsets: Tensor, _: Tensor
) -> Tensor:
    """Reorder the groups of columns that start at `offsets`, as KeyedTensor.regroup does."""
    shifts = _gather(offsets, order) - new_offsets[:-1]
    columns = torch.arange(x.shape[1])
    groups = (columns[:, None] >= new_offsets[1:]).sum(1)
    return _gather(x, columns + _gather(shifts, groups), 1)


def _segment_sums(batch_size: int, csr_seg: Tensor, values: Tensor) -> Tensor:
    totals = _gather(offsets_of(values), csr_seg.long() * batch_size)
    return (totals[1:] - totals[:-1]).to(values.dtype)


_DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "aten.embedding_bag.default": _embedding_bag,
    "aten.embedding_bag.padding_idx": _embedding_bag,
    "aten._embedding_bag.default": _embedding_bag,
    "aten._embedding_bag_forward_only.default": _embedding_bag,
    "aten.index.Tensor": _index,
    "fbgemm.asynchronous_complete_cumsum.default": _complete_cumsum,
    "fbgemm.jagged_1d_to_dense.default": _padded,
    "fbgemm.jagged_2d_to_dense.default": _padded,
    "fbgemm.jagged_2d_to_dense_forward.default": _padded,
    "fbgemm.jagged_to_padded_dense.default": _padded_dense,
    "fbgemm.jagged_to_padded_dense_forward.default": _padded_dense,
    "fbgemm.offsets_range.default": _offsets_range,
    "fbgemm.permute_pooled_embs.default": _permute_columns,
    "fbgemm.permute_pooled_embs_auto_grad.default": _permute_columns,
    "fbgemm.segment_sum_csr.default": _segment_sums,
}


def _nodes_of(program: ExportedProgram) -> list[torch.fx.Node]:
    modules = [each for each in program.graph_module.modules() if hasattr(each, "graph")]
    return [node for module in modules for node in cast(torch.fx.GraphModule, module).graph.nodes]


def fix_squeezed_axes(program: ExportedProgram) -> None:
    """Make each squeeze name the axes that it removed in the trace.

    ONNX fails on an axis that PyTorch would leave alone, and both would drop a batch of one row.
    """
    aten = torch.ops.aten
    for node in _nodes_of(program):
        if node.target in (aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims):
            x: Any = node.args[0]
            shape = x.meta["val"].shape
            named: Any = node.args[1] if len(node.args) > 1 else range(len(shape))
            named = [named] if isinstance(named, int) else named
            axes = [at for at in named if shape and isinstance(shape[at], int) and shape[at] == 1]
            if len(shape) - len(axes) == node.meta["val"].ndim:
                node.target = aten.squeeze.dims if axes else aten.alias.default
                node.args = (x, axes) if axes else (x,)
                node.graph.owning_module.recompile()  # type: ignore[union-attr]


def _pick_in_each_row(x: Tensor, positions: Tensor) -> Tensor:
    shape, at = (x.shape[0], *x.shape[2:]), positions.long().unsqueeze(1)
    return torch.onnx.ops.symbolic(
        "GatherND", (x, at), {"batch_dims": 1}, dtype=x.dtype, shape=shape, version=OPSET
    )


def _is_pick_in_each_row(node: Any) -> bool:
    """Match `x[torch.arange(len(x)), positions]`, which mixes no rows although it indexes them."""
    if node.target is not torch.ops.aten.index.Tensor or len(node.args[1]) != 2:
        return False
    x, (rows, positions) = node.args
    if rows is None or positions is None or rows.target is not torch.ops.aten.arange.default:
        return False
    return positions.meta["val"].dtype != torch.bool and all(
        each.meta["val"].ndim == 1
        and statically_known_true(each.meta["val"].shape[0] == x.meta["val"].shape[0])
        for each in (rows, positions)
    )


def _operator_named(name: str) -> Any:
    """FBGEMM's operators exist only once it has been imported."""
    namespace, operator, overload = name.split(".")
    return getattr(getattr(getattr(torch.ops, namespace), operator, None), overload, None)


def decompose(program: ExportedProgram) -> ExportedProgram:
    """This changes `program` too, which can then no longer run."""
    if not any(str(node.target) in _DECOMPOSITIONS for node in _nodes_of(program)):
        return program
    for node in filter(_is_pick_in_each_row, _nodes_of(program)):
        x, (_, positions) = cast(Any, node.args)
        node.target, node.args = _pick_in_each_row, (x, positions)
    table = {op: rule for name, rule in _DECOMPOSITIONS.items() if (op := _operator_named(name))}
    return cast(ExportedProgram, program.run_decompositions(table))
