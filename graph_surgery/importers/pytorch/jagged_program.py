"""Traces a saved program again, with inputs for each feature in place of its KeyedJaggedTensors.

Such a program takes all the features' values in one tensor, and splits it at run time. Where it
does so as TorchRec's `to_dict` does, the parts become the new inputs. Whatever else reads the
joined tensors gets the parts concatenated.
"""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim, ExportedProgram
from torch.fx import Node

from hotrow.bundle.request_forms import LENGTHS, VALUES, WEIGHTS
from hotrow.graph_surgery.importers.pytorch.decompositions import offsets_of

OFFSETS = "_offsets"
FIELDS = (VALUES, WEIGHTS, LENGTHS, OFFSETS, "_strides", "_inverse_indices")
"""The tensors of a KeyedJaggedTensor, in the order in which PyTorch flattens them."""
_EXAMPLE_VALUES = 11
aten = torch.ops.aten


@dataclass(frozen=True)
class JaggedField:
    """One input of the program, which holds this field for all these features."""

    features: tuple[str, ...]
    field: str


def _source(node: Any, *targets: Any) -> Any:
    """Follow first arguments back through exactly these operators."""
    for target in targets:
        if not isinstance(node, Node) or node.target is not target:
            return None
        node = node.args[0]
    return node


def _is_along_last_axis(node: Node) -> bool:
    return list(node.args[1:2]) in ([1], [-1], [[1]], [[-1]])


def _field_of_parts(node: Node, fields: Mapping[Node, JaggedField]) -> JaggedField | None:
    """Tell which field `node` cuts into one part for each feature, if it does."""

    def lengths_in(view: Any) -> tuple[str, ...] | None:
        joined = fields.get(_source(view, aten.view.default))
        is_by_feature = joined and list(view.args[1])[:-1] == [len(joined.features)]
        return joined.features if joined and is_by_feature and joined.field == LENGTHS else None

    whole: Any = node.args[0] if node.args else None
    if node.target is aten.split_with_sizes.default and whole in fields:
        sizes: Any = node.args[1]
        for position, size in enumerate(sizes):
            total = _source(size, aten.item.default, operator.getitem, aten.unbind.int)
            features = lengths_in(_source(total, aten.sum.dim_IntList))
            if features != fields[whole].features or not _is_along_last_axis(total):
                return None
            if size.args[0].args[1] != position:
                return None
        return fields[whole]
    if node.target is not aten.unbind.int or node.args[1:] not in ((), (0,)):
        return None
    if features := lengths_in(whole):
        return JaggedField(features, LENGTHS)
    parts: Any = _source(whole, aten.cat.default) or ()
    if len(parts) == 2 and parts[0].target is aten.new_zeros.default and parts[0].args[1][1] == 1:
        sums = parts[1].args[0] if parts[1].target is aten.to.dtype else parts[1]
        features = lengths_in(_source(sums, aten.cumsum.default))
        if features and _is_along_last_axis(sums) and _is_along_last_axis(whole):
            return JaggedField(features, OFFSETS)
    return None


class _ByFeature(torch.fx.Interpreter):
    def __init__(
        self,
        module: torch.fx.GraphModule,
        fields: Mapping[Node, JaggedField],
        parts: Mapping[Node, JaggedField],
        tensors: Mapping[str, Tensor],
    ) -> None:
        super().__init__(module)
        self._fields, self._parts, self._tensors = fields, parts, tensors

    def _each(self, features: Sequence[str], field: str) -> list[Any]:
        """A tensor that nothing reads is None."""
        if field == OFFSETS:
            return [None if x is None else offsets_of(x) for x in self._each(features, LENGTHS)]
        return [self._tensors.get(feature + field) for feature in features]

    def run_node(self, n: Node) -> Any:
        if n in self._parts:
            return self._each(self._parts[n].features, self._parts[n].field)
        if n not in self._fields:
            return super().run_node(n)
        if not n.users:
            return None
        features, field = self._fields[n].features, self._fields[n].field
        if field == OFFSETS:
            return offsets_of(torch.cat(self._each(features, LENGTHS))).to(n.meta["val"].dtype)
        return torch.cat(self._each(features, field))


def _example(node: Node, shape: Sequence[Any]) -> Tensor:
    sizes = [size if isinstance(size, int) else size.node.hint for size in shape]
    return torch.zeros(sizes, dtype=node.meta["val"].dtype)


def by_feature(
    program: ExportedProgram, inputs: Sequence[str | JaggedField]
) -> tuple[ExportedProgram, list[str]]:
    """`inputs` describes the program's tensor inputs. Returns the new program, and its inputs."""
    module: Any = program.module(check_guards=False)
    placeholders = module.graph.find_nodes(op="placeholder")
    with_tensors = [node for node in placeholders if isinstance(node.meta["val"], Tensor)]
    described = dict(zip(with_tensors, inputs, strict=True))
    fields = {node: each for node, each in described.items() if isinstance(each, JaggedField)}
    parts = {n: field for n in module.graph.nodes if (field := _field_of_parts(n, fields))}
    for node in list(module.graph.nodes):
        if node in parts:
            node.args = ()
        elif "_assert" in str(node.target) or "sym_constrain" in str(node.target):
            module.graph.erase_node(node)
    module.graph.eliminate_dead_code()

    example, free = {}, {}
    for node, each in described.items():
        shape = node.meta["val"].shape
        if isinstance(each, str):
            example[each] = _example(node, shape)
            free[each] = {
                at: Dim.AUTO for at, size in enumerate(shape) if not isinstance(size, int)
            }
            continue
        if each.field not in (VALUES, WEIGHTS, LENGTHS, OFFSETS):
            raise ValueError("its KeyedJaggedTensor has a batch size for each key")
        size = _EXAMPLE_VALUES
        if each.field in (LENGTHS, OFFSETS):
            size = (len(_example(node, shape)) - (each.field == OFFSETS)) // len(each.features)
        for feature in each.features:
            name = feature + (LENGTHS if each.field == OFFSETS else each.field)
            example[name], free[name] = _example(node, [size]), {0: Dim.AUTO}

    # A feature that nothing reads gets no inputs, as in a live model.
    read = {f for node, each in fields.items() if node.users for f in each.features}
    read |= {each.features[user.args[1]] for node, each in parts.items() for user in node.users}
    has_weights = any(each.field == WEIGHTS and n.users for n, each in (fields | parts).items())
    for feature in {feature for each in fields.values() for feature in each.features}:
        unread = () if has_weights else (WEIGHTS,)
        for suffix in unread if feature in read else (VALUES, LENGTHS, WEIGHTS):
            example.pop(feature + suffix, None)

    class Wrapper(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = module

        def forward(self, tensors: Sequence[Tensor]) -> Any:
            named = dict(zip(example, tensors, strict=True))
            plain = [node for node in placeholders if node not in fields]
            arguments = [
                named[str(described[n])] if n in described else n.meta["val"] for n in plain
            ]
            return _ByFeature(module, fields, parts, named).run(
                *arguments, enable_io_processing=False
            )

    shapes = ([axes or None for name, axes in free.items() if name in example],)
    arguments = (list(example.values()),)
    return torch.export.export(Wrapper(), arguments, dynamic_shapes=shapes, strict=False), list(
        example
    )
