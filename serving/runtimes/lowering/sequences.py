"""ONNX's sequences of tensors. They compile if their lengths and positions are constant."""

from dataclasses import dataclass

import torch
from torch import Tensor

from hotrow.serving.runtimes.lowering.shaping import unbound
from hotrow.serving.runtimes.lowering.tensors import Attributes, Operator


@dataclass(frozen=True)
class TensorSequence:
    tensors: tuple[Tensor, ...]

    def to(self, device: torch.device) -> "TensorSequence":
        """A loop moves all that it carries to the device, where these tensors already are."""
        return self


def _position(sequence: TensorSequence, given: list[int], extra: int = 0) -> int:
    (position,), length = given, len(sequence.tensors)
    if not -length <= position < length + extra:
        raise IndexError(f"position {position} is out of range for a sequence of {length} tensors")
    return position + length if position < 0 else position


def _insert(
    _: Attributes, sequence: TensorSequence, tensor: Tensor, position: list[int] | None = None
) -> list[TensorSequence]:
    at = _position(sequence, position or [len(sequence.tensors)], extra=1)
    return [TensorSequence((*sequence.tensors[:at], tensor, *sequence.tensors[at:]))]


def _erase(
    _: Attributes, sequence: TensorSequence, position: list[int] | None = None
) -> list[TensorSequence]:
    at = _position(sequence, position or [-1])
    return [TensorSequence(sequence.tensors[:at] + sequence.tensors[at + 1 :])]


def _split(
    attributes: Attributes, x: Tensor, sizes: list[int] | None = None
) -> list[TensorSequence]:
    """One size is that of every part. If it was the only entry of a list, it is the whole axis."""
    axis = attributes.get("axis", 0)
    if sizes is None and not attributes.get("keepdims", 1):
        return [TensorSequence(tuple(unbound(x, axis)))]
    sizes = sizes or [1]
    return [TensorSequence(torch.split(x, sizes[0] if len(sizes) == 1 else sizes, axis))]


def _concat(attributes: Attributes, sequence: TensorSequence) -> Tensor:
    join = torch.stack if attributes.get("new_axis") else torch.cat
    return join(sequence.tensors, attributes["axis"])


SEQUENCES: dict[str, Operator] = {
    "ConcatFromSequence": _concat,
    "SequenceAt": lambda _, sequence, position: sequence.tensors[_position(sequence, position)],
    "SequenceConstruct": lambda _, *tensors: [TensorSequence(tensors)],
    "SequenceEmpty": lambda _: [TensorSequence(())],
    "SequenceErase": _erase,
    "SequenceInsert": _insert,
    "SequenceLength": lambda a, sequence: torch.full((), len(sequence.tensors), device=a["device"]),
    "SplitToSequence": _split,
}
