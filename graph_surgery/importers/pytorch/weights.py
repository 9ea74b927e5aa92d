"""Decides where each of a model's weights comes from: the model, its checkpoint, or a stub."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from hotrow.common.errors import HotrowError
from hotrow.graph_surgery.importers.pytorch.checkpoint_files import read_checkpoint
from hotrow.graph_surgery.importers.pytorch.tensors import StoredTensor, WeightFolder


@dataclass(frozen=True)
class Weight:
    names: Sequence[str]
    """Its names in the model. A tied weight has several."""
    shape: tuple[int, ...]
    dtype: torch.dtype
    own: StoredTensor | None
    """The values in the model itself. On the meta device there are none."""
    is_saved: bool
    """Whether it is part of the model's state_dict."""


def _common_prefix(path: Path, keys: Collection[str], names: Collection[str]) -> str:
    """Trainers nest the model's state under a key, and wrappers add "module." and the like."""
    counts: Counter[str] = Counter()
    for key in keys:
        starts = [0, *(at + 1 for at, letter in enumerate(key) if letter == ".")]
        counts.update(key[:start] for start in starts if key[start:] in names)
    best = [prefix for prefix, count in counts.items() if count == max(counts.values())]
    if len(best) > 1 and "" not in best:
        raise HotrowError(
            f"{path} has the model's weights under both {best[0]!r} and {best[1]!r}; "
            "save the one to serve alone"
        )
    return min(best, default="")


def _from_checkpoint(path: Path, weights: Sequence[Weight]) -> dict[str, StoredTensor]:
    """Return what the checkpoint has, by each weight's first name."""
    stored, saved = read_checkpoint(path), [weight for weight in weights if weight.is_saved]
    prefix = _common_prefix(path, stored, {name for weight in saved for name in weight.names})
    found = {}
    for weight in saved:
        for key in (prefix + name for name in weight.names if prefix + name in stored):
            if stored[key].shape != weight.shape:
                raise HotrowError(
                    f"{path}: {key}: found shape {list(stored[key].shape)}, "
                    f"expected {list(weight.shape)}"
                )
            if stored[key].dtype.is_floating_point != weight.dtype.is_floating_point:
                raise HotrowError(
                    f"{path}: {key}: found {stored[key].dtype}, expected {weight.dtype}"
                )
            found[weight.names[0]] = stored[key].to(weight.dtype)
    # A checkpoint may hold just what the model lacks. Otherwise a gap is a weight left untrained.
    with_values = [weight.names[0] for weight in saved if weight.own is not None]
    lacking = [name for name in with_values if name not in found]
    if lacking and (not found or len(lacking) < len(with_values)):
        raise HotrowError(f"{path} has no tensor {lacking[0]}, which the model has")
    return found


@dataclass(frozen=True)
class WeightSource:
    subject: object
    """The model, as errors name it."""
    checkpoint: Path | None = None
    attached: Collection[str] = ()
    """Parts of the names of tables whose rows come from table folders instead."""
    unread: Collection[str] = ()
    """The names, in a bundle, of tables that become stubs even if they have values."""

    def find(self, weights: Sequence[Weight]) -> Mapping[str, StoredTensor | None]:
        """Return the values of each weight by its first name, or None for a stub."""
        found = _from_checkpoint(self.checkpoint, weights) if self.checkpoint else {}
        values = {}
        for weight in weights:
            name = weight.names[0]
            values[name] = found.get(name, weight.own)
            spellings = (name, name.replace(".", "_"))
            if spellings[1] in self.unread:
                values[name] = None
            elif values[name] is None and not any(p in s for p in self.attached for s in spellings):
                raise HotrowError(f"{self.subject}: {name} {self._why_missing(weight)}")
        return values

    def _why_missing(self, weight: Weight) -> str:
        if not weight.is_saved:
            return "is on the meta device, and no checkpoint holds it; create it on the CPU"
        if self.checkpoint:
            return f"is on the meta device, and {self.checkpoint} has no tensor of that name"
        return (
            "is on the meta device, so it has no values; give --checkpoint (checkpoint= in Python)"
        )


def load(weight: Weight, values: StoredTensor | None, folder: WeightFolder) -> Tensor:
    return folder.zeros(weight.shape, weight.dtype) if values is None else folder.load(values)
