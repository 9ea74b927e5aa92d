"""The arguments of a pooled lookup, which reduces each bag of keys to one row."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hotrow.bundle.table_files import as_array
from hotrow.common.errors import HotrowError
from hotrow.plugin import _native


def _check_offsets(offsets: ArrayLike, key_count: int) -> NDArray[np.int64]:
    bounds = np.asarray(offsets)
    if bounds.dtype.kind not in "iu" or bounds.ndim != 1 or bounds.size == 0:
        raise HotrowError(f"offsets: found {bounds}, expected a list of bags + 1 integers")
    if bounds[0] != 0 or bounds[-1] != key_count or (bounds[1:] < bounds[:-1]).any():
        raise HotrowError(
            f"offsets: found {bounds}, expected values that run from 0 to {key_count} and never "
            "decrease"
        )
    return np.ascontiguousarray(bounds, np.int64)


def _check_weights(weights: ArrayLike, shape: tuple[int, ...]) -> NDArray[np.float32]:
    array = np.ascontiguousarray(as_array(weights, "weights"), np.float32)
    if array.shape != shape:
        raise HotrowError(f"weights: found shape {list(array.shape)}, expected {list(shape)}")
    return array


@dataclass(frozen=True)
class Bags:
    """Without `offsets`, the keys are divided into `count` bags of equal size."""

    count: int
    combiner: _native.Combiner
    offsets: NDArray[np.int64] | None
    weights: NDArray[np.float32] | None
    padding_key: int | None

    @classmethod
    def of(
        cls,
        keys: NDArray[np.int64],
        combiner: str,
        offsets: ArrayLike | None,
        weights: ArrayLike | None,
        padding_key: int | None,
    ) -> Self:
        """Check a user's arguments."""
        combiners = _native.Combiner.__members__
        if combiner not in combiners:
            raise HotrowError(f"combiner: found {combiner!r}, expected one of {list(combiners)}")
        if keys.ndim != (2 if offsets is None else 1):
            raise HotrowError(
                f"keys: found shape {list(keys.shape)}, expected [bags, size], or [n] with offsets"
            )
        if padding_key is not None and not -(2**63) <= padding_key < 2**63:
            raise HotrowError(f"padding_key: found {padding_key}, expected an int64")
        bounds = None if offsets is None else _check_offsets(offsets, keys.size)
        factors = None if weights is None else _check_weights(weights, keys.shape)
        count = len(keys) if bounds is None else len(bounds) - 1
        return cls(count, combiners[combiner], bounds, factors, padding_key)

    @classmethod
    def unchecked(
        cls, keys: int, combiner: str, offsets: NDArray[Any], weights: NDArray[Any] | None
    ) -> Self:
        """Take offsets that a model computed. They are clamped to the keys, as on a GPU."""
        if weights is not None and weights.size != keys:
            raise HotrowError(f"weights: found {weights.size}, expected {keys}, one for each key")
        bounds = np.ascontiguousarray(offsets.clip(0, keys), np.int64)
        factors = None if weights is None else np.ascontiguousarray(weights, np.float32)
        kind = _native.Combiner.__members__[combiner]
        return cls(max(len(bounds) - 1, 0), kind, bounds, factors, None)

    def pooling(self, address_of: Callable[[str, NDArray[Any]], int]) -> _native.Pooling:
        """Convert to the native struct. `address_of` says where the lookup can read an array."""
        return _native.Pooling(
            self.combiner,
            self.count,
            0 if self.offsets is None else address_of("offsets", self.offsets),
            0 if self.weights is None else address_of("weights", self.weights),
            self.padding_key,
        )
