"""Decides whether two graphs differ only in their weights, and pairs those up.

Exporters number their tensors and order their nodes differently from run to run, so neither is
compared. Both graphs are walked back from their outputs instead, in step.
"""

from typing import Any

import numpy as np
import onnx_graphsurgeon as gs
from numpy.typing import NDArray

from hotrow.common.errors import HotrowError
from hotrow.graph_surgery.ir.lookup_nodes import lookups_of
from hotrow.graph_surgery.ir.nodes import LOOKUP

# These say where a bundle keeps its tables, and not what a node computes.
_IGNORED_ATTRIBUTES = ("model_name", "ps_config_file")
_QUANTISED_TYPES = ("int8", "uint8", "int4", "uint4")
_QUANTISED_OPERATORS = ("Dequantize", "QLinear", "QGemm", "Integer", "NBits", "QAttention")


class DifferentGraphError(HotrowError):
    def __init__(self, message: str, matched: int = 0) -> None:
        super().__init__(message)
        self.matched = matched
        """How many tensors agreed before the difference was found."""


def is_weight(constant: gs.Constant) -> bool:
    """Other constants are sizes, axes, indices and vocabularies, which are part of the graph."""
    if "float" in str(constant.dtype) or str(constant.dtype) in _QUANTISED_TYPES:
        return True
    # A quantised layer's bias is int32.
    return all(any(word in node.op for word in _QUANTISED_OPERATORS) for node in constant.outputs)


def same_bits(first: NDArray[Any], second: NDArray[Any]) -> bool:
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    return (
        bool((first == second).all())
        if first.dtype == object
        else (first.tobytes() == second.tobytes())
    )


def _describe(tensor: gs.Tensor) -> str:
    if not tensor.name:
        return "nothing"
    if isinstance(tensor, gs.Constant):
        return f"the constant {tensor.name}, {tensor.dtype} {list(tensor.shape)}"
    return f"{tensor.inputs[0].op} ({tensor.name})" if tensor.inputs else f"the input {tensor.name}"


def _describe_input(tensor: gs.Tensor) -> str:
    sizes = [size if isinstance(size, int) and size > 0 else -1 for size in tensor.shape or ()]
    return f"{tensor.name} {tensor.dtype} {sizes}"


def _recipe(tensor: gs.Tensor) -> tuple[dict[str, Any], list[gs.Tensor]]:
    """The settings and operands that compute a tensor. A lookup's neighbours do not matter."""
    node = tensor.inputs[0]
    position = next(at for at, output in enumerate(node.outputs) if output is tensor)
    if node.op == LOOKUP:
        lookup = lookups_of(node)[position]
        names = ("table_id", "width", "negative_offset", "combiner")
        settings = {name: getattr(lookup, name) for name in names}
        return settings | {"has_offsets": lookup.offsets is not None}, lookup.inputs
    settings = {k: v for k, v in node.attrs.items() if k not in _IGNORED_ATTRIBUTES}
    return settings | {"output": f"{position} of {len(node.outputs)}"}, list(node.inputs)


class _Walk:
    def __init__(self) -> None:
        self.weights: dict[str, gs.Constant] = {}
        self._pending: list[tuple[gs.Tensor, gs.Tensor]] = []
        self._seen: set[tuple[str, str]] = set()

    def run(self, old: gs.Graph, new: gs.Graph) -> None:
        for side, describe in ("inputs", _describe_input), ("outputs", lambda t: t.name):
            found, expected = (sorted(map(describe, getattr(each, side))) for each in (new, old))
            if found != expected:
                raise self._different(f"its {side} are {found}", f"{expected}")
        self._seen |= {(tensor.name, tensor.name) for tensor in old.inputs}
        outputs = {tensor.name: tensor for tensor in new.outputs}
        self._pending += [(tensor, outputs[tensor.name]) for tensor in old.outputs]
        while self._pending:
            pair = self._pending.pop()
            if (names := (pair[0].name, pair[1].name)) not in self._seen and any(names):
                self._seen.add(names)
                self._compare(*pair)

    def _different(self, found: str, expected: str) -> DifferentGraphError:
        return DifferentGraphError(f"{found}, where the bundle has {expected}", len(self._seen))

    def _compare(self, old: gs.Tensor, new: gs.Tensor) -> None:
        if isinstance(old, gs.Constant) and isinstance(new, gs.Constant):
            if (old.dtype, tuple(old.shape)) == (new.dtype, tuple(new.shape)):
                return self._compare_constants(old, new)
        elif old.inputs and new.inputs and old.inputs[0].op == new.inputs[0].op:
            return self._compare_nodes(old, new)
        raise self._different(f"it has {_describe(new)}", _describe(old))

    def _compare_constants(self, old: gs.Constant, new: gs.Constant) -> None:
        if not is_weight(old):
            if not same_bits(old.values, new.values):
                found, expected = (np.array2string(t.values, threshold=8) for t in (new, old))
                raise self._different(f"its constant {new.name} is {found}", expected)
        elif not same_bits((other := self.weights.setdefault(old.name, new)).values, new.values):
            raise self._different(
                f"its weights {other.name} and {new.name} differ",
                f"{old.name} for both; exporters merge weights that are equal",
            )

    def _compare_nodes(self, old: gs.Tensor, new: gs.Tensor) -> None:
        (expected, old_inputs), (found, new_inputs) = _recipe(old), _recipe(new)
        for name in expected | found:
            if not self._attributes_agree(expected.get(name), found.get(name)):
                raise self._different(
                    f"its {_describe(new)} has {name} = {found.get(name)!s:.60}",
                    f"{expected.get(name)!s:.60}",
                )
        if len(old_inputs) != len(new_inputs):
            raise self._different(
                f"its {_describe(new)} has {len(new_inputs)} inputs", str(len(old_inputs))
            )
        self._pending += zip(old_inputs, new_inputs, strict=True)

    def _attributes_agree(self, old: Any, new: Any) -> bool:
        if isinstance(old, gs.Graph) and isinstance(new, gs.Graph):
            if (len(old.inputs), len(old.outputs)) != (len(new.inputs), len(new.outputs)):
                return False
            self._seen |= {(a.name, b.name) for a, b in zip(old.inputs, new.inputs, strict=True)}
            self._pending += zip(old.outputs, new.outputs, strict=True)
            return True
        if isinstance(old, gs.Constant) and isinstance(new, gs.Constant):
            return same_bits(old.values, new.values)
        return type(old) is type(new) and bool(old == new or repr(old) == repr(new))


def pair_weights(old: gs.Graph, new: gs.Graph) -> dict[str, gs.Constant]:
    """Map the name of each weight of `old` to its counterpart, or raise `DifferentGraphError`."""
    if old.opset != new.opset:
        raise DifferentGraphError(f"its opset is {new.opset}, where the bundle has {old.opset}")
    walk = _Walk()
    walk.run(old, new)
    return walk.weights
