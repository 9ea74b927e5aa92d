"""What a rule is given, and the helpers that all rules share."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_graphsurgeon as gs

from hotrow.graph_surgery.analysis.axes.facts import Content, Facts, RowAxis, UnprovedError
from hotrow.graph_surgery.analysis.axes.sizes import ONE, ROWS, Size

MOST_TRACKED_VALUES = 64


@dataclass(frozen=True)
class Call:
    """A node with the facts about its inputs. An omitted optional input is None."""

    node: gs.Node
    inputs: Sequence[Facts | None]
    opset: int

    def attribute(self, name: str, default: Any = None) -> Any:
        return self.node.attrs.get(name, default)

    def has_input(self, position: int) -> bool:
        return position < len(self.inputs) and self.inputs[position] is not None

    def input(self, position: int) -> Facts:
        facts = self.inputs[position]
        if facts is None:
            raise UnprovedError("lacks an input")
        return facts

    @property
    def given_inputs(self) -> list[Facts]:
        return [facts for facts in self.inputs if facts is not None]

    def unknown_size(self, label: object, minimum: float = 0) -> Size:
        """Name a size that this node computes, and that does not depend on the number of rows."""
        return Size.named(f"{self.node.outputs[0].name}#{label}", minimum)

    def sizes(self, position: int) -> list[Size]:
        """Read an input that holds sizes, such as the target shape of a Reshape."""
        facts = self.input(position)
        if facts.values is not None:
            return list(facts.values.flat)
        count = facts.dims[0].number if facts.rank else 1
        if facts.content is not Content.SHARED or count is None or count > MOST_TRACKED_VALUES:
            raise UnprovedError("takes a size from the data")
        return [self.unknown_size(f"{position}.{i}", -math.inf) for i in range(count)]

    def integers(self, attribute: str, position: int) -> list[int] | None:
        """Read a setting that is an attribute in early opsets and an input in later ones."""
        if self.has_input(position):
            return as_integers(self.sizes(position))
        given = self.attribute(attribute)
        return None if given is None else [int(number) for number in given]


Rule = Callable[[Call], Facts | list[Facts]]
"""Gives the facts about each output. A single result stands for all of them."""


def as_integers(sizes: Iterable[Size]) -> list[int]:
    numbers = []
    for size in sizes:
        if size.number is None:
            raise UnprovedError("has a setting that is known only at run time")
        numbers.append(size.number)
    return numbers


def positive_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise UnprovedError(f"names axis {axis} of a tensor of rank {rank}")
    return axis % rank


def check_off_row_axis(facts: Facts, axes: Iterable[int], action: str) -> None:
    if facts.rows is not None and facts.rows.index in axes:
        raise UnprovedError(f"{action} the row axis")


def check_shared(inputs: Iterable[Facts | None]) -> None:
    if any(facts is not None and facts.content is not Content.SHARED for facts in inputs):
        raise UnprovedError("takes a parameter that depends on the rows")


def shifted(rows: RowAxis | None, by: int) -> RowAxis | None:
    return None if rows is None else rows.moved_to(rows.index + by)


def common_row_axis(candidates: Iterable[RowAxis | None]) -> RowAxis | None:
    distinct = {rows for rows in candidates if rows is not None}
    if len(distinct) > 1:
        raise UnprovedError("pairs each row with other rows")
    return distinct.pop() if distinct else None


def repeated_for_rows(shape: Sequence[Size]) -> Facts:
    """Describe a tensor of this shape that holds the same values for every row."""
    for index, size in enumerate(shape):
        if size.depends_on_rows:
            inner = size.divided_by(ROWS)
            if inner is None or inner.depends_on_rows:
                raise UnprovedError("makes an axis that is not a multiple of the number of rows")
            return Facts.of(list(shape), RowAxis(index, ONE, inner))
    return Facts.of(list(shape))


def broadcast_size(sizes: Iterable[Size]) -> Size:
    """Return the size of an axis after broadcasting, which ONNX defines as NumPy does."""
    distinct = set(sizes) - {ONE}
    if len(distinct) <= 1:
        return distinct.pop() if distinct else ONE
    if any(size.depends_on_rows for size in distinct):
        raise UnprovedError("lines the rows up with an axis of another meaning")
    for size in distinct:
        if size.number is not None:
            return size
    return Size.named(f"broadcast({', '.join(sorted(map(str, distinct)))})")


def broadcast(operands: Sequence[Facts]) -> Facts:
    rank = max(facts.rank for facts in operands)
    shapes = [(ONE,) * (rank - facts.rank) + facts.dims for facts in operands]
    rows = common_row_axis(shifted(facts.rows, rank - facts.rank) for facts in operands)
    return Facts.of([broadcast_size(sizes) for sizes in zip(*shapes, strict=True)], rows)
