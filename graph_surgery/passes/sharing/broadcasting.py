"""Lets the nodes in which shared data meets the candidates read one row of it, and not a repeat."""

from collections.abc import Mapping

import numpy as np
import onnx_graphsurgeon as gs

from hotrow.graph_surgery.analysis.axes.facts import Content, RowAxis
from hotrow.graph_surgery.analysis.axes.propagate import AxisAnalysis
from hotrow.graph_surgery.analysis.axes.rules.elementwise import BROADCASTING
from hotrow.graph_surgery.analysis.axes.sizes import ONE, product
from hotrow.graph_surgery.ir.builder import Builder
from hotrow.graph_surgery.ir.nodes import constant_value, producer

# Clip and PRelu stretch only their parameters.
_STRETCHING = {*BROADCASTING, "Einsum", "MatMul"} - {"Clip", "PRelu"}
_KEEPING_ORDER = ("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")


class Broadcasting:
    def __init__(
        self,
        builder: Builder,
        analysis: AxisAnalysis,
        repeated: Mapping[str, gs.Tensor],
        row_count: gs.Tensor,
    ) -> None:
        """`repeated` gives the one row of each tensor that is a repeat."""
        self._builder, self._analysis = builder, analysis
        self._repeated, self._row_count = repeated, row_count

    def run(self, nodes: list[gs.Node]) -> None:
        # Splitting a layer looks back through other nodes, so it must see them unchanged.
        pending = [node for node in nodes if self._is_per_candidate(node.outputs[0])]
        for node in pending:
            if node.op in ("Gemm", "MatMul"):
                self._split_layer(node)
        for node in pending:
            if node.op in _STRETCHING:
                self._broadcast_operands(node)

    def _is_per_candidate(self, tensor: gs.Tensor) -> bool:
        is_per_row = self._analysis[tensor].content is Content.PER_ROW
        return is_per_row and tensor.name not in self._repeated

    def _broadcast_operands(self, node: gs.Node) -> None:
        """These operators stretch an axis of size 1 themselves."""
        rows = self._analysis[node.outputs[0]].rows
        has_repeat = any(tensor.name in self._repeated for tensor in node.inputs)
        # Some operand must keep its rows, or the result would have none.
        if rows is None or not has_repeat or not any(map(self._is_per_candidate, node.inputs)):
            return
        if rows != RowAxis(rows.index):
            if node.op == "MatMul" and all(self._analysis[t].rank == 3 for t in node.inputs):
                self._broadcast_over_heads(node, rows)
        elif node.op == "Einsum":
            self._drop_row_labels(node)
        else:
            node.inputs = [self._repeated.get(tensor.name, tensor) for tensor in node.inputs]

    def _drop_row_labels(self, node: gs.Node) -> None:
        """An Einsum does not stretch a labelled axis, so a repeat loses that axis instead."""
        left, arrow, result = node.attrs["equation"].replace(" ", "").partition("->")
        if not arrow or "..." in left:
            return
        terms = left.split(",")
        for position, tensor in enumerate(list(node.inputs)):
            if tensor.name in self._repeated and (rows := self._analysis[tensor].rows):
                terms[position] = terms[position][: rows.index] + terms[position][rows.index + 1 :]
                single = self._repeated[tensor.name]
                node.inputs[position] = self._builder.with_axes("Squeeze", single, [rows.index])
        node.attrs["equation"] = f"{','.join(terms)}->{result}"

    def _broadcast_over_heads(self, node: gs.Node, rows: RowAxis) -> None:
        """Attention is often written with the rows and the heads merged into one axis."""
        if rows.index != 0 or rows.outer != ONE:
            return
        builder = self._builder
        operands = [
            self._repeated.get(tensor.name)
            or builder.reshape(tensor, self._row_count, -1, builder.sizes(tensor, [1, 2]))
            for tensor in node.inputs
        ]
        result = builder.add("MatMul", *operands)
        merged = builder.reshape(result, -1, builder.sizes(result, [2, 3]))
        builder.redefine(node.outputs[0], merged)

    def _width_from(self, tensor: gs.Tensor, axis: int) -> int | None:
        shape = self._analysis[tensor].shape
        return None if shape is None else product(shape[axis:]).number

    def _columns_of(self, tensor: gs.Tensor, width: int) -> list[tuple[gs.Tensor, int]]:
        """Read `tensor` as a matrix of `width` columns, and list the blocks of columns in it."""
        if tensor.name not in self._repeated:
            if node := producer(tensor, *_KEEPING_ORDER):
                if len(parts := self._columns_of(node.inputs[0], width)) > 1:
                    return parts
            elif (node := producer(tensor, "Concat")) and (
                self._width_from(tensor, axis := node.attrs["axis"]) == width
            ):
                widths = [self._width_from(part, axis) for part in node.inputs]
                if all(widths) and all(map(self._has_rows_first, node.inputs)):
                    pairs = zip(node.inputs, widths, strict=True)
                    return [
                        each for part, own in pairs for each in self._columns_of(part, own or 0)
                    ]
        return [(tensor, width)]

    def _has_rows_first(self, tensor: gs.Tensor) -> bool:
        rows = self._analysis[tensor].rows
        return rows is not None and rows.index == 0 and rows.outer == ONE

    def _split_layer(self, node: gs.Node) -> None:
        """[shared, own] @ W becomes shared @ W1 + own @ W2, whose first term has a single row."""
        x, output, weight = node.inputs[0], node.outputs[0], constant_value(node.inputs[1])
        if weight is None or weight.ndim != 2 or weight.dtype.kind != "f":
            return
        if node.attrs.get("transA") or {node.attrs.get(a, 1) for a in ("alpha", "beta")} != {1}:
            return
        weight = weight.T if node.attrs.get("transB") else weight
        further = [size.number for size in self._analysis[output].dims[1:]]
        bias = [tensor for tensor in node.inputs[2:] if tensor.name]
        if (
            None in further
            or not self._has_rows_first(x)
            or any(self._analysis[b].rows for b in bias)
        ):
            return
        parts = self._columns_of(x, len(weight))
        is_shared = np.repeat([t.name in self._repeated for t, _ in parts], [w for _, w in parts])
        if is_shared.all() or not is_shared.any():
            return
        builder, size = self._builder, weight.shape[1]

        def multiply(shared: bool) -> gs.Tensor:
            blocks = [
                builder.reshape(self._repeated.get(part.name, part), -1, width)
                for part, width in parts
                if (part.name in self._repeated) == shared
            ]
            joined = builder.add("Concat", *blocks, axis=1) if len(blocks) > 1 else blocks[0]
            return builder.add("MatMul", joined, np.ascontiguousarray(weight[is_shared == shared]))

        once, own = multiply(shared=True), multiply(shared=False)
        once = builder.add("Add", once, *bias) if bias else once
        if len(further) == 1 and self._analysis[output].rows == RowAxis(0):
            builder.redefine(output, builder.add("Add", own, once))
        else:
            total = builder.add("Add", builder.reshape(own, self._row_count, -1, size), once)
            builder.redefine(output, builder.reshape(total, -1, *further))
