"""What the axis analysis knows about one tensor."""

import enum
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from hotrow.graph_surgery.analysis.axes.sizes import ONE, ROWS, ZERO, Size

Shape = tuple[Size, ...]


class Content(enum.Enum):
    """How a tensor's values depend on the rows of the batch."""

    SHARED = enum.auto()
    """They depend on no row and not on the number of rows. Weights are an example."""
    PER_ROW = enum.auto()
    """Each element belongs to one row, and is what that row would give if it ran alone."""
    ROW_COUNT = enum.auto()
    """They are sizes that depend on the number of rows, such as the result of Shape."""
    POSITIONS = enum.auto()
    """Each element is `step` times its own position on the row axis, as made by Range."""
    POSITIONS_FIRST = enum.auto()
    """They are index tuples along the last axis: a position as above, and then per-row values."""
    BOUNDS = enum.auto()
    """They are a vector of positions as above followed by the end, such as the offsets of bags."""
    MIXED = enum.auto()
    """Nothing is proved, so an element may depend on any row."""


@dataclass(frozen=True)
class RowAxis:
    """The axis that indexes rows. A Reshape may have merged it with its neighbours.

    The axis has `outer * rows * inner` positions, and position i belongs to row
    `(i // inner) % rows`. No other axis has a size that depends on the number of rows.
    """

    index: int
    outer: Size = ONE
    inner: Size = ONE

    @property
    def size(self) -> Size:
        return self.outer * ROWS * self.inner

    def moved_to(self, index: int) -> "RowAxis":
        return RowAxis(index, self.outer, self.inner)


@dataclass(frozen=True, eq=False)
class Facts:
    content: Content
    shape: Shape | None = None
    """None if the rank is unknown, which happens only to SHARED and MIXED tensors."""
    rows: RowAxis | None = None
    values: NDArray[Any] | None = None
    """The elements as an array of `Size`, for a small integer tensor such as a shape."""
    step: Size = ZERO
    """The distance between neighbouring POSITIONS or BOUNDS."""
    cause: str = ""
    """For a MIXED tensor: the first operator that could not be proved, and why."""
    inputs: frozenset[str] = frozenset()
    """The graph inputs whose values or shapes the tensor depends on."""

    @staticmethod
    def of(shape: Shape | list[Size], rows: RowAxis | None = None) -> "Facts":
        """Describe ordinary data, which is PER_ROW if it has a row axis and otherwise SHARED."""
        for index, size in enumerate(shape):
            if rows is not None and index == rows.index:
                if size != rows.size:
                    raise UnprovedError("changes the size of the row axis")
            elif size.depends_on_rows:
                raise UnprovedError("makes another axis depend on the number of rows")
        return Facts(Content.SHARED if rows is None else Content.PER_ROW, tuple(shape), rows)

    @staticmethod
    def of_values(values: NDArray[Any]) -> "Facts":
        counts_rows = any(value.depends_on_rows for value in values.flat)
        shape = tuple(Size.of(size) for size in values.shape)
        return Facts(Content.ROW_COUNT if counts_rows else Content.SHARED, shape, values=values)

    @property
    def dims(self) -> Shape:
        """The shape, for a rule that cannot do without it."""
        if self.shape is None:
            raise UnprovedError("has an input of unknown rank")
        return self.shape

    @property
    def rank(self) -> int:
        return len(self.dims)


class UnprovedError(Exception):
    """A rule cannot prove that rows stay apart. The message continues "Operator X ..."."""
