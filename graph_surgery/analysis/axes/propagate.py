"""Runs the axis analysis: an abstract interpretation of the graph, one node at a time.

The invariant is that a PER_ROW tensor, computed for a batch, holds for each row exactly what it
would hold if that row ran alone. It is true of the inputs, and each operator's rule preserves it
or gives up. The inputs' declared shapes are trusted, and axes of one name are taken to have one
size. The shapes that an exporter declares for other tensors are often wrong, and are ignored.
"""

from collections.abc import Collection
from dataclasses import replace

import onnx_graphsurgeon as gs

from hotrow.graph_surgery.analysis.axes.facts import Content, Facts, RowAxis, UnprovedError
from hotrow.graph_surgery.analysis.axes.rules import (
    elementwise,
    indexing,
    layers,
    lookups,
    positions,
    reductions,
    reshaping,
    shape_values,
)
from hotrow.graph_surgery.analysis.axes.rules.call import MOST_TRACKED_VALUES, Call, Rule
from hotrow.graph_surgery.analysis.axes.sizes import ROWS, Size
from hotrow.graph_surgery.ir.nodes import DOMAIN, LOOKUP, ML_DOMAIN, reads

_RULES: dict[str, Rule] = {
    **elementwise.RULES,
    **indexing.RULES,
    **layers.RULES,
    **lookups.RULES,
    **positions.RULES,
    **reductions.RULES,
    **reshaping.RULES,
}
_KNOWN_DOMAINS = (None, "", "ai.onnx", ML_DOMAIN, DOMAIN)
# The inputs that may hold the number of rows, because the operator's rule reads them as sizes.
_SIZE_INPUTS = {
    "ConstantOfShape": (0,),
    "Expand": (1,),
    "Range": (0, 1, 2),
    "Reshape": (1,),
    "Slice": (1, 2),
    "Tile": (1,),
}


def _describe(node: gs.Node) -> str:
    return f"{node.op} (node {node.name or node.outputs[0].name!r})"


def _input_facts(tensor: gs.Variable, row_axis: int | None) -> Facts:
    shape = []
    for axis, size in enumerate(tensor.shape):
        if isinstance(size, int) and size > 0:
            shape.append(Size.of(size))
        elif isinstance(size, str) and size.isidentifier():
            shape.append(Size.named(size))
        else:
            shape.append(Size.named(f"{tensor.name}:{axis}"))
    if row_axis is not None:
        shape[row_axis] = ROWS
    facts = Facts.of(shape, None if row_axis is None else RowAxis(row_axis))
    return replace(facts, inputs=frozenset([tensor.name]))


def _constant_facts(tensor: gs.Constant) -> Facts:
    shape = [Size.of(size) for size in tensor.shape]
    if len(shape) <= 2 and all(size <= MOST_TRACKED_VALUES for size in tensor.shape):
        values = shape_values.values_of_constant(tensor.values)
        if values is not None:
            return Facts.of_values(values)
    return Facts.of(shape)


def _apply_rule(call: Call) -> list[Facts]:
    op, output_count = call.node.op, len(call.node.outputs)
    contents = {facts.content for facts in call.given_inputs}
    if op in ("Shape", "Size"):
        return [shape_values.read_shape(call)]
    if op != LOOKUP and contents.intersection(positions.POSITIONAL):
        return [positions.apply_to_positions(call)]
    found = _RULES[op](call)
    results = [found] * output_count if isinstance(found, Facts) else found[:output_count]
    evaluated = shape_values.evaluate(call, results)
    if evaluated is not None:
        return evaluated
    for position, facts in enumerate(call.inputs):
        is_size = position in _SIZE_INPUTS.get(op, ())
        if facts is not None and facts.content is Content.ROW_COUNT and not is_size:
            raise UnprovedError("computes with the number of rows")
    return results


class AxisAnalysis:
    """The facts about every tensor of a graph. Index it with a tensor."""

    def __init__(self, graph: gs.Graph, row_inputs: Collection[str], axis: int = 0) -> None:
        """That `axis` of each of `row_inputs` indexes rows. All rows share the other inputs.

        The graph's nodes must be in topological order.
        """
        self._opset = graph.opset
        self._facts = {
            t.name: _input_facts(t, axis if t.name in row_inputs else None) for t in graph.inputs
        }
        self._visit_nodes(graph)

    def __getitem__(self, tensor: gs.Tensor) -> Facts:
        if tensor.name not in self._facts:
            if isinstance(tensor, gs.Constant):
                self._facts[tensor.name] = _constant_facts(tensor)
            else:
                return Facts(Content.MIXED, cause=f"no operator makes tensor {tensor.name!r}")
        return self._facts[tensor.name]

    def assume(self, tensor: gs.Tensor, facts: Facts) -> None:
        """Record the facts about a tensor that a pass has renamed."""
        self._facts[tensor.name] = facts

    def _visit_nodes(self, graph: gs.Graph) -> None:
        for node in graph.nodes:
            read = [self[tensor] for tensor in reads(node)]
            inputs = frozenset().union(*(facts.inputs for facts in read))
            for tensor, facts in zip(node.outputs, self._visit(node, read), strict=True):
                if facts.content is Content.MIXED and not facts.cause:
                    cause = f"{_describe(node)} uses the position of a row in its batch"
                    facts = replace(facts, cause=cause)
                self._facts[tensor.name] = replace(facts, inputs=inputs)

    def _visit(self, node: gs.Node, read: list[Facts]) -> list[Facts]:
        output_count = len(node.outputs)
        for facts in read:
            if facts.content is Content.MIXED and not (node.op == "Shape" and facts.shape):
                return [Facts(Content.MIXED, cause=facts.cause)] * output_count
        has_rule = node.op in _RULES or node.op in ("If", "Shape", "Size")
        if not has_rule or node.domain not in _KNOWN_DOMAINS:
            cause = f"{_describe(node)} is not known to keep rows apart"
            return [Facts(Content.MIXED, cause=cause)] * output_count
        call = Call(node, [self[t] if t.name else None for t in node.inputs], self._opset)
        try:
            results = self._visit_branches(call) if node.op == "If" else _apply_rule(call)
            if len(results) == output_count:
                return results
            reason = "has outputs that the analysis does not know"
        except UnprovedError as error:
            reason = str(error)
        except (IndexError, KeyError, TypeError, ValueError):
            reason = "has inputs or attributes that do not fit together"
        if node.op not in ("Dropout", "If") and all(f.content is Content.SHARED for f in read):
            return [Facts(Content.SHARED)] * output_count
        return [Facts(Content.MIXED, cause=f"{_describe(node)} {reason}")] * output_count

    def _visit_branches(self, call: Call) -> list[Facts]:
        if call.input(0).content is not Content.SHARED:
            raise UnprovedError("chooses one branch for all the rows of a batch")
        branches = [call.attribute("else_branch"), call.attribute("then_branch")]
        (condition,) = call.sizes(0)
        if condition.number is not None:
            branches = [branches[condition.number]]
        outcomes = []
        for branch in branches:
            self._visit_nodes(branch)
            outcomes.append([self[tensor] for tensor in branch.outputs])
        return [_either(first, last) for first, last in zip(outcomes[0], outcomes[-1], strict=True)]


def _either(first: Facts, second: Facts) -> Facts:
    """Return what is true of a tensor whichever branch of an If made it."""
    if first is second or first.content is Content.MIXED:
        return first
    if second.content is Content.MIXED:
        return second
    are_data = {first.content, second.content} <= {Content.SHARED, Content.PER_ROW}
    if not are_data or (first.shape, first.rows) != (second.shape, second.rows):
        raise UnprovedError("has branches whose results differ in shape")
    return Facts.of(first.dims, first.rows)
