"""Plans an engine's optimisation profile, which is the range of input shapes that it accepts."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import onnx

from hotrow.bundle.request_forms import VALUES, WEIGHTS, jagged_features
from hotrow.bundle.signature import DYNAMIC, Signature
from hotrow.common.document import Document
from hotrow.common.errors import HotrowError
from hotrow.graph_surgery.analysis.jagged import find_jagged_inputs
from hotrow.graph_surgery.ir.nodes import REARRANGING, all_nodes, skip
from hotrow.graph_surgery.ir.protos import import_graph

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
_IDS_PER_ROW = 64
_SIZE_VALUES = Range(1, 10, 256)


class Shapes(Document):
    """The smallest shape of one input, the shape to tune for, and the largest."""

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
        match = re.fullmatch(r"(.+)=([0-9]{1,10}),([0-9]{1,10}),([0-9]{1,10})", option)
        if not match:
            raise HotrowError(f"--axis: found {option!r}, expected NAME=MIN,OPT,MAX")
        axes[match[1]] = Range(*map(int, match.groups()[1:])).checked(f"--axis {match[1]}")
    return axes


def _shortest_top_k_axis(model: onnx.ModelProto, name: str) -> int:
    """The fewest candidates that a TopK whose k comes from this input is known to have."""
    graph, sizes = import_graph(onnx.shape_inference.infer_shapes(model)), [_LARGEST_SIZE]
    for _, node in all_nodes(graph, "TopK"):
        scores, k = node.inputs[0], skip(node.inputs[-1], "Cast", *REARRANGING)
        if k.name == name and scores.shape:
            sizes.append(scores.shape[node.attrs.get("axis", -1)])
    return min(size for size in sizes if isinstance(size, int))


def plan_values(
    signature: Signature, model: onnx.ModelProto, axes: Mapping[str, Range]
) -> dict[str, Shapes]:
    """Plan the range of each input that is one integer, in case it is a size, such as a k."""
    values = {}
    for spec in signature.inputs:
        if spec.dtype in ("int32", "int64") and spec.shape in ([], [1]):
            most = _shortest_top_k_axis(model, spec.name)
            low, usual, high = axes.get(spec.name) or (min(each, most) for each in _SIZE_VALUES)
            if high > most:
                raise HotrowError(
                    f"--axis {spec.name}: found a largest value of {high}, but the model picks "
                    f"from {most} candidates"
                )
            values[spec.name] = Shapes(min=[low], opt=[usual], max=[high])
    return values


def _jagged_ranges(model: onnx.ModelProto, batch: Range) -> dict[str, Range]:
    """The range of the first axis of each input that does not have one entry for each row."""
    found = find_jagged_inputs(import_graph(model))
    features = jagged_features([value.name for value in model.graph.input])
    values = [feature + part for feature in features for part in (VALUES, WEIGHTS)]
    values += [name for each in found for name in each.values]
    ids = Range(0, *(min(rows * _IDS_PER_ROW, _LARGEST_SIZE) for rows in batch[1:]))
    # TensorRT runs the graph's shape checks on the profile's own shapes, so these must be exact.
    with_end = Range(*(rows + 1 for rows in batch))
    offsets = [each.bounds for each in found if each.kind == "offsets"]
    return dict.fromkeys(values, ids) | dict.fromkeys(offsets, with_end)


def plan_shapes(
    signature: Signature, model: onnx.ModelProto, batch: Range, axes: Mapping[str, Range]
) -> dict[str, Shapes]:
    """Plan the shapes of each input that has a free axis.

    `axes` names an axis as INPUT:POSITION, or by its name in the graph. An axis that it does not
    name gets the range `batch` if it is some input's first axis, and otherwise a default range.
    """
    names = {
        v.name: [dim.dim_param for dim in v.type.tensor_type.shape.dim] for v in model.graph.input
    }
    batch_names = {each[0] for each in names.values() if each} - {""}
    jagged = _jagged_ranges(model, batch)
    shapes = {}
    settable: list[str] = []
    for spec in signature.inputs:
        ranges = []
        for position, (size, name) in enumerate(zip(spec.shape, names[spec.name], strict=True)):
            place = f"{spec.name}:{position}"
            if size != DYNAMIC:
                ranges.append(Range(size, size, size))
            elif position == 0 and signature.is_batched and spec.name not in jagged:
                ranges.append(batch)
            else:
                default = batch if position == 0 or name in batch_names else _OTHER_AXES
                if position == 0 and spec.name in jagged:
                    default = jagged[spec.name]
                ranges.append(axes.get(place) or axes.get(name) or default)
                settable += [label for label in (name, place) if label and label not in settable]
        if DYNAMIC in spec.shape:
            shapes[spec.name] = Shapes(
                min=[each.min for each in ranges],
                opt=[each.opt for each in ranges],
                max=[each.max for each in ranges],
            )
    if unknown := [name for name in axes if name not in settable]:
        if not settable:
            raise HotrowError(f"--axis {unknown[0]}: the model's only free axis is the batch")
        raise HotrowError(f"--axis: found {unknown[0]!r}, expected one of {', '.join(settable)}")
    return shapes
