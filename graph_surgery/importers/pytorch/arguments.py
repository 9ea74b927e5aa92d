"""Takes the tensors out of a module's arguments and results, and puts others in their place."""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hotrow.bundle.request_forms import is_jagged, is_keyed_jagged, split_jagged
from hotrow.common.errors import HotrowError
from hotrow.graph_surgery.importers.pytorch.names import (
    Place,
    input_names,
    output_names,
    unlike_inputs,
)


def _map_leaves(value: Any, place: Place, change: Callable[[Place, Any], Any]) -> Any:
    """Rebuild nested dicts, sequences and dataclasses. A jagged tensor is one leaf."""

    def inner(key: str | int, item: Any) -> Any:
        return _map_leaves(item, (*place, key), change)

    if isinstance(value, Tensor | np.ndarray) or is_jagged(value):
        return change(place, value)
    if isinstance(value, Mapping):
        return {key: inner(key, item) for key, item in value.items()}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*map(inner, value._fields, value))
    if isinstance(value, list | tuple):
        return type(value)(inner(at, item) for at, item in enumerate(value))
    if dataclasses.is_dataclass(value):
        value = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(value, field.name, inner(field.name, getattr(value, field.name)))
    elif hasattr(value, "length_per_key"):  # It is TorchRec's KeyedTensor.
        return _map_leaves(value.to_dict(), place, change)
    return value


def _leaves(value: Any) -> dict[Place, Any]:
    found: dict[Place, Any] = {}
    _map_leaves(value, (), found.setdefault)
    return found


def _named_tensors(leaves: Mapping[str, Any]) -> dict[str, Tensor]:
    pairs = []
    for name, leaf in leaves.items():
        features = split_jagged(name, leaf) if is_jagged(leaf) else {name: {"": leaf}}
        pairs += [(f + suffix, t) for f, parts in features.items() for suffix, t in parts.items()]
    tensors: dict[str, Tensor] = {}
    for name, tensor in pairs:
        if name in tensors:
            raise HotrowError(f"two tensors would both be named {name}; rename one")
        tensors[name] = torch.as_tensor(tensor)
    return tensors


def _bind(model: nn.Module, example: Any) -> inspect.BoundArguments:
    """A tuple is the arguments. A dict is the keywords if it fits them, and else one argument."""
    signature = inspect.signature(model.forward)
    attempts: list[tuple[Any, Any]] = [((example,), {})]
    if type(example) in (tuple, list):
        attempts.insert(0, (example, {}))
    elif isinstance(example, Mapping):
        attempts.insert(0, ((), example))
    errors = []
    for arguments, keywords in attempts:
        try:
            return signature.bind(*arguments, **keywords)
        except TypeError as error:
            errors.append(error)
    raise HotrowError(
        f"example_inputs do not fit {type(model).__name__}.forward"
        f"({', '.join(signature.parameters)}): {errors[0]}"
    )


class Arguments:
    """A call of a module, whose tensors are known by the names that the bundle will give them."""

    def __init__(self, model: nn.Module, example: Any) -> None:
        self._bound = _bind(model, example)
        leaves = _leaves(self._bound.arguments)
        self._names = dict(zip(leaves, input_names(list(leaves)), strict=True))
        self.tensors = _named_tensors({self._names[place]: leaves[place] for place in leaves})
        if not self.tensors:
            raise HotrowError("example_inputs hold no tensor; give the arguments of one call")
        self._jagged = {
            place: {f: list(parts) for f, parts in split_jagged(self._names[place], leaf).items()}
            for place, leaf in leaves.items()
            if is_jagged(leaf)
        }

    def call(self, model: nn.Module, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Call the model with these tensors in the example's places, and name its results."""

        def replace(place: Place, leaf: Any) -> Any:
            if place not in self._jagged:
                return tensors[self._names[place]]
            from hotrow.graph_surgery.importers.pytorch import torchrec_models

            features = {
                feature: torchrec_models.jagged_tensor({s: tensors[feature + s] for s in suffixes})
                for feature, suffixes in self._jagged[place].items()
            }
            if is_keyed_jagged(leaf):
                return torchrec_models.keyed_jagged_tensor(features)
            return features[self._names[place]]

        arguments = _map_leaves(self._bound.arguments, (), replace)
        bound = inspect.BoundArguments(self._bound.signature, arguments)
        leaves = _leaves(model(*bound.args, **bound.kwargs))
        if not leaves:
            raise HotrowError(f"{type(model).__name__} returns no tensor")
        results = _named_tensors(
            dict(zip(output_names(list(leaves)), leaves.values(), strict=True))
        )
        return {unlike_inputs(name, tensors): tensor for name, tensor in results.items()}
