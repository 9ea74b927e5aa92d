"""Computes once, for a single row, every tensor that is the same in all rows of a request.

The axis analysis proves that a per-row tensor holds for each row what it would hold if that row
ran alone. If its values come only from shared inputs, all its rows are therefore equal to what the
same nodes give for a batch of one. This pass copies those nodes, and redefines each such tensor as
the copy's result repeated. `broadcasting.py` then removes the repeats that nothing needs.
"""

from collections.abc import Collection

import onnx_graphsurgeon as gs

from hotrow.graph_surgery.analysis.axes.facts import Content, Facts
from hotrow.graph_surgery.analysis.axes.propagate import AxisAnalysis
from hotrow.graph_surgery.analysis.axes.sizes import ONE
from hotrow.graph_surgery.ir.builder import Builder, integers
from hotrow.graph_surgery.ir.nodes import INT64


def _can_repeat(facts: Facts) -> bool:
    if facts.content is not Content.PER_ROW or facts.rows is None:
        return facts.content is not Content.MIXED
    return facts.rows.outer.number is not None or facts.rows.inner.number is not None


class Hoisting:
    def __init__(self, builder: Builder, analysis: AxisAnalysis, row_count: gs.Tensor) -> None:
        """`row_count` is a vector that holds the number of rows in the request."""
        self._builder, self._analysis, self.row_count = builder, analysis, row_count
        self._once: dict[str, gs.Tensor] = {}
        self.repeated: dict[str, gs.Tensor] = {}
        """For each tensor that is now a repeat, the one row of it that is computed."""

    def run(self, nodes: list[gs.Node], shared: Collection[gs.Variable]) -> None:
        """The `shared` inputs get a first axis of 1. `nodes` are in topological order."""
        graph = self._builder.graph
        replaced = [(t, self._analysis[t], t.name) for t in shared]
        for tensor, facts, name in replaced:
            single = gs.Variable(name, tensor.dtype, [1, *tensor.shape[1:]])
            graph.inputs = [single if each is tensor else each for each in graph.inputs]
            tensor.name = f"{name}/repeated"
            self._analysis.assume(tensor, facts)
            self._redefine(tensor, single)
        # An input that already has one row is the same for any number of candidates.
        self._once |= {t.name: t for t in graph.inputs if t.shape and t.shape[0] == 1}
        for node in nodes:
            self._visit(node)

    def _visit(self, node: gs.Node) -> None:
        outputs = [tensor for tensor in node.outputs if tensor.name]
        if any(node.subgraphs()) or not all(_can_repeat(self._analysis[t]) for t in outputs):
            return
        variables = [t for t in node.inputs if t.name and not isinstance(t, gs.Constant)]
        if node.op in ("Shape", "Size") and self._analysis[outputs[0]].values is not None:
            self._redefine(outputs[0], self._sizes_for_one_row(node))
        elif all(tensor.name in self._once for tensor in variables):
            inputs = [self._once.get(tensor.name, tensor) for tensor in node.inputs]
            singles = [self._single_like(t) if t.name else t for t in node.outputs]
            name = f"{singles[0].name}/{node.op}"
            copy = gs.Node(node.op, name, dict(node.attrs), inputs, singles, node.domain)
            self._builder.graph.nodes.append(copy)
            for tensor, single in zip(list(node.outputs), singles, strict=True):
                if tensor.name:
                    self._redefine(tensor, single)

    def _single_like(self, tensor: gs.Variable) -> gs.Variable:
        shape = self._analysis[tensor].shape
        sizes = None if shape is None else [size.for_one_row().number for size in shape]
        return gs.Variable(f"{tensor.name}/once", tensor.dtype, sizes)

    def _redefine(self, tensor: gs.Variable, single: gs.Tensor) -> None:
        facts = self._analysis[tensor]
        self._once[tensor.name] = single
        if facts.content is Content.SHARED:
            self._builder.redefine(tensor, single)
        elif facts.content is Content.PER_ROW:
            self.repeated[tensor.name] = single
            self._builder.redefine(tensor, self._repeat(single, facts))

    def _sizes_for_one_row(self, node: gs.Node) -> gs.Tensor:
        """Also makes the node independent of a repeat, which would be computed for it alone."""
        builder, data, output = self._builder, node.inputs[0], node.outputs[0]
        values = self._analysis[output].values
        assert values is not None
        factors = [self.row_count if size.depends_on_rows else 1 for size in values.flat]
        factor = builder.vector(*factors)
        if node.op == "Size":
            factor = builder.with_axes("Squeeze", factor, [0])
        numbers = [size.for_one_row().number for size in values.flat]
        if None not in numbers:
            single = builder.constant(integers(*numbers).reshape(values.shape))
        elif data.name in self._once:
            single = builder.add(node.op, self._once[data.name], dtype=INT64, **node.attrs)
        else:
            whole = builder.add(node.op, data, dtype=INT64, **node.attrs)
            return builder.add("Div", whole, factor)
        builder.redefine(output, builder.add("Mul", single, factor))
        return single

    def _repeat(self, single: gs.Tensor, facts: Facts) -> gs.Tensor:
        assert facts.rows is not None
        builder, rows = self._builder, facts.rows
        counts = [self.row_count if axis == rows.index else 1 for axis in range(facts.rank)]
        if rows.outer == ONE:
            op = "Expand" if rows.inner == ONE else "Tile"
            return builder.add(op, single, builder.vector(*counts))
        # The rows lie in the middle of a merged axis, which is split to repeat them.
        before = [builder.sizes(single, [axis]) for axis in range(rows.index)]
        after = [builder.sizes(single, [axis]) for axis in range(rows.index + 1, facts.rank)]
        outer, inner = rows.outer.number or -1, rows.inner.number or -1
        split = builder.reshape(single, *before, outer, 1, inner, *after)
        counts[rows.index : rows.index + 1] = [1, self.row_count, 1]
        expanded = builder.add("Expand", split, builder.vector(*counts))
        return builder.reshape(expanded, *before, -1, *after)
