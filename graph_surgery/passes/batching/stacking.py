"""Keeps track of the leading axis that `vectorising.py` adds to a graph's tensors."""

import enum

import onnx_graphsurgeon as gs

from hotrow.graph_surgery.analysis.axes.propagate import AxisAnalysis
from hotrow.graph_surgery.ir.builder import Builder


class Level(enum.IntEnum):
    """What a tensor's new leading axis counts."""

    NONE = 0
    """It has none, because it is the same for all requests. Weights and sizes are examples."""
    REQUEST = 1
    GROUP = 2


class NotVectorisedError(Exception):
    """A node has no form that handles several requests at once."""


class Stacking:
    """The `analysis` describes the graph as it was, so its ranks lack the leading axis."""

    def __init__(
        self, builder: Builder, analysis: AxisAnalysis, request_of_group: gs.Tensor
    ) -> None:
        self.builder, self.analysis, self._request_of_group = builder, analysis, request_of_group
        self.levels: dict[str, Level] = {}
        self._counted_by = {Level.GROUP: request_of_group}
        self._for_groups: dict[str, gs.Tensor] = {}

    def mark(self, tensor: gs.Tensor, level: Level) -> None:
        self.levels[tensor.name] = level
        self._counted_by.setdefault(level, tensor)
        if tensor.shape is not None:
            tensor.shape = [None, *tensor.shape]

    def level_of(self, tensor: gs.Tensor) -> Level:
        return self.levels.get(tensor.name, Level.NONE)

    def count(self, level: Level) -> gs.Tensor:
        """Return a vector that holds the size of the leading axis."""
        return self.builder.sizes(self._counted_by[level], [0])

    def rank_of(self, tensor: gs.Tensor) -> int:
        if (shape := self.analysis[tensor].shape) is None:
            raise NotVectorisedError(f"the rank of {tensor.name} is not known")
        return len(shape)

    def numbers_in(self, tensor: gs.Tensor) -> list[int]:
        """Read a setting, such as a list of axes, that an operator takes as an input."""
        values = self.analysis[tensor].values
        if values is None or any(value.number is None for value in values.flat):
            raise NotVectorisedError(f"{tensor.name} is known only at run time")
        return [value.number for value in values.flat]

    def at_level(self, tensor: gs.Tensor, level: Level) -> gs.Tensor:
        """Give each group its request's entry. A tensor without a leading axis stays as it is."""
        if (self.level_of(tensor), level) != (Level.REQUEST, Level.GROUP):
            return tensor
        if tensor.name not in self._for_groups:
            picked = self.builder.add("Gather", tensor, self._request_of_group, axis=0)
            self._for_groups[tensor.name] = picked
        return self._for_groups[tensor.name]

    def stacked(self, tensor: gs.Tensor, level: Level) -> gs.Tensor:
        """Return the tensor with a leading axis, which a constant gets by being repeated."""
        if self.level_of(tensor):
            return self.at_level(tensor, level)
        shape = self.builder.vector(self.count(level), *[1] * self.rank_of(tensor))
        return self.builder.add("Expand", tensor, shape)

    def aligned(self, tensor: gs.Tensor, level: Level, rank: int) -> gs.Tensor:
        """Return an operand that broadcasts as it did against one of `rank` axes."""
        if not self.level_of(tensor):
            return tensor
        missing = range(1, 1 + rank - self.rank_of(tensor))
        return self.builder.with_axes("Unsqueeze", self.at_level(tensor, level), missing)
