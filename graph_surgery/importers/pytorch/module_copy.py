"""Copies a module for tracing: on the CPU, in eval mode, and with its large weights mapped.

The caller's module is never changed.
"""

import copy
import sys
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from hotrow.common.errors import HotrowError, wrapping_errors
from hotrow.graph_surgery.importers.pytorch.tensors import StoredTensor, WeightFolder
from hotrow.graph_surgery.importers.pytorch.weights import Weight, WeightSource, load


def unwrapped(model: nn.Module) -> nn.Module:
    """Take the model out of what torch.compile and data-parallel training put around it."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    inner = getattr(model, "_orig_mod", None)
    return unwrapped(inner) if isinstance(inner, nn.Module) else model


def tensors_of(model: nn.Module) -> Iterator[tuple[str, Tensor, bool]]:
    """Yield each name of each tensor, and whether the state_dict has it."""
    for path, layer in model.named_modules(remove_duplicate=False):
        saved = layer._parameters.keys() | layer._buffers.keys() - layer._non_persistent_buffers_set
        for name, value in {**vars(layer), **layer._parameters, **layer._buffers}.items():
            if isinstance(value, Tensor):
                yield f"{path}.{name}".removeprefix("."), value, name in saved


def _weights_of(model: nn.Module, known: dict[int, Tensor]) -> dict[int, tuple[Tensor, Weight]]:
    """Key the weights by the ids of their tensors. `known` has values for some meta tensors."""
    weights: dict[int, tuple[Tensor, Weight]] = {}
    for name, tensor, is_saved in tensors_of(model):
        if nn.parameter.is_lazy(tensor):
            raise HotrowError(f"{name} has no shape yet; call the model once before converting it")
        names = [*weights[id(tensor)][1].names, name] if id(tensor) in weights else [name]
        # TorchRec wraps the bytes of 4-bit rows.
        plain = known.get(id(tensor), getattr(tensor, "elem", tensor))
        own = None if plain.is_meta else StoredTensor.of(plain)
        weights[id(tensor)] = tensor, Weight(names, tuple(plain.shape), plain.dtype, own, is_saved)
    return weights


def copy_for_tracing(model: nn.Module, source: WeightSource, files: WeightFolder) -> nn.Module:
    known, collections = {}, {}
    if "torchrec" in sys.modules:
        from hotrow.graph_surgery.importers.pytorch import torchrec_models

        torchrec_models.check_not_sharded(model, source.subject)
        known = {id(buffer): values for buffer, values in torchrec_models.known_buffers(model)}
        collections = torchrec_models.quantised_collections(model)
    weights = _weights_of(model, known)
    packed = {id(tensor) for each in collections.values() for tensor in each.buffers()}
    values = source.find([weight for _, weight in weights.values()])

    # deepcopy takes from here, by the original's id, whatever it is not to copy.
    replacements: dict[int, Any] = {}
    for key, (tensor, weight) in weights.items():
        if key not in packed:
            loaded = load(weight, values[weight.names[0]], files)
            is_parameter = isinstance(tensor, nn.Parameter)
            replacements[key] = nn.Parameter(loaded, False) if is_parameter else loaded

    def values_of(tensor: Tensor) -> StoredTensor:
        weight = weights[id(tensor)][1]
        return values[weight.names[0]] or StoredTensor.of(load(weight, None, files))

    with wrapping_errors(source.subject, "copy the model"):
        for name, each in collections.items():
            processor = copy.deepcopy(getattr(each, "feature_processor", None), replacements)
            replacements[id(each)] = torchrec_models.decode_collection(
                name, each, values_of, files, processor
            )
        return copy.deepcopy(model, replacements).eval()
