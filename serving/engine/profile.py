"""The range of shapes that an engine takes."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import onnx

from hotrow.bundle.signature import DYNAMIC, Signature
from hotrow.common.document import Document
from hotrow.common.errors import HotrowError

_LARGEST_SIZE = 2**31 - 1


class Range(NamedTuple):
    min: int
    opt: int
    max: int

    def checked(self, option: str) -> Self:
        if not 0 <= self.min <= self.opt <= self.max <= _LARGEST_SIZE:
            raise HotrowError(f"{option}: found {list(self)}, expected min <= opt <= max < 2^31")
        return self


_OTHER_AXES = Range(1, 64, 256)


class Shapes(Document):
    """Of one input: the smallest, the one to tune for, and the largest."""

    min: list[int]
    opt: list[int]
    max: list[int]

    def __str__(self) -> str:
        return f"{self.min} to {self.max}, tuned for {self.opt}"

    def holds(self, shape: Sequence[int]) -> bool:
        return all(low <= n <= high for low, n, high in zip(self.min, shape, self.max, strict=True))


def parse_axes(options: Sequence[str]) -> dict[str, Range]:
    axes = {}
    for option in options:
        if not (match := re.fullmatch(r"(.+)=([0-9]{1,10}),([0-9]{1,10}),([0-9]{1,10})", option)):
            raise HotrowError(f"--axis: found {option!r}, expected NAME=MIN,OPT,MAX")
        axes[match[1]] = Range(*map(int, match.groups()[1:])).checked(f"--axis {match[1]}")
    return axes


def plan_shapes(
    signature: Signature, model: onnx.ModelProto, batch: Range, axes: Mapping[str, Range]
) -> dict[str, Shapes]:
    """An axis goes by INPUT:POSITION or by its name in the graph.

    Unless `axes` sets it, an input's first axis is a batch, and so is any that shares its name.
    """
    names = {
        v.name: [dim.dim_param for dim in v.type.tensor_type.shape.dim] for v in model.graph.input
    }
    batch_names = {each[0] for each in names.values() if each} - {""}
    shapes, settable = {}, dict[str, None]()
    for spec in signature.inputs:
        ranges = []
        for position, (size, name) in enumerate(zip(spec.shape, names[spec.name], strict=True)):
            place = f"{spec.name}:{position}"
            if size != DYNAMIC:
                ranges.append(Range(size, size, size))
            elif position == 0 and signature.is_batched:
                ranges.append(batch)
            else:
                usual = batch if position == 0 or name in batch_names else _OTHER_AXES
                ranges.append(axes.get(place) or axes.get(name) or usual)
                settable |= dict.fromkeys(filter(None, (name, place)))
        if DYNAMIC in spec.shape:
            smallest, best, largest = map(list, zip(*ranges, strict=True))
            shapes[spec.name] = Shapes(min=smallest, opt=best, max=largest)
    if unknown := [name for name in axes if name not in settable]:
        expected = f"one of {', '.join(settable)}" if settable else "none, as only the batch varies"
        raise HotrowError(f"--axis: found {unknown[0]!r}, expected {expected}")
    return shapes
