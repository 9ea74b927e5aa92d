"""The arguments of a lookup, and the kernels with which a graph runs without being compiled."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import onnx_graphsurgeon as gs
import torch
from torch import Tensor

from hotrow.graph_surgery.ir.lookup_nodes import Lookup
from hotrow.plugin import _native
from hotrow.plugin.lookup.bags import Bags
from hotrow.plugin.lookup.table import Table
from hotrow.serving.runtimes.lowering.concatenation import Placement
from hotrow.serving.runtimes.lowering.products import ProductCall
from hotrow.serving.runtimes.lowering.tensors import torch_dtype


@dataclass(frozen=True)
class LookupCall:
    """All three tensors have one axis. Only the keys may have a stride."""

    lookup: Lookup
    keys: Tensor
    offsets: Tensor | None
    weights: Tensor | None
    leading_shape: tuple[int, ...]
    """The shape of the result without its last axis."""

    @classmethod
    def of(cls, lookup: Lookup, tensors: Mapping[str, Tensor]) -> Self:
        keys = tensors[lookup.keys.name]
        shape, offsets, weights = tuple(keys.shape), None, None
        if lookup.combiner != "none":
            shape = shape[:-1]
        if lookup.offsets is not None:
            offsets = tensors[lookup.offsets.name].reshape(-1).long().contiguous()
            shape = (torch.sym_max(offsets.shape[0] - 1, 0),)
        if lookup.weights is not None:
            weights = tensors[lookup.weights.name].reshape(-1).float().contiguous()
            if weights.shape[0] != keys.numel():
                raise ValueError(f"a lookup has {keys.numel()} keys but {weights.shape[0]} weights")
        return cls(lookup, keys.reshape(-1), offsets, weights, shape)

    @property
    def rows(self) -> int:
        return math.prod(self.leading_shape)

    @property
    def inputs(self) -> list[Tensor]:
        return [each for each in (self.keys, self.offsets, self.weights) if each is not None]

    @property
    def dtype(self) -> torch.dtype:
        return torch_dtype(self.lookup.rows.dtype)


class EagerKernels:
    """Calls the native lookups from Python, on PyTorch's current stream."""

    fuses = False

    def __init__(self, tables: Sequence[Table], device: int | None) -> None:
        self._tables, self._device = tables, device
        self._interactions: dict[int, _native.Interaction] = {}

    def look_up(self, node: gs.Node, calls: Sequence[LookupCall]) -> list[Tensor]:
        if self._device is None:
            return [self._look_up_on_host(call) for call in calls]
        outputs = [c.keys.new_empty((c.rows, c.lookup.width), dtype=c.dtype) for c in calls]
        requests = [self._request(*pair, self._device) for pair in zip(calls, outputs, strict=True)]
        _native.lookup_many_async(requests, torch.cuda.current_stream(self._device).cuda_stream)
        return outputs

    def look_up_side_by_side(
        self, node: gs.Node, calls: Sequence[LookupCall], placement: Placement
    ) -> None:
        """The rows have been looked up already, since nothing here removes unused work."""

    def _look_up_on_host(self, call: LookupCall) -> Tensor:
        keys, bags = call.keys.long(), None
        keys = torch.where(keys < 0, keys + call.lookup.negative_offset, keys).contiguous()
        if call.lookup.combiner != "none":
            offsets = call.offsets
            if offsets is None:
                offsets = torch.arange(call.rows + 1) * (len(keys) // max(call.rows, 1))
            weights = None if call.weights is None else call.weights.numpy()
            bags = Bags.unchecked(len(keys), call.lookup.combiner, offsets.numpy(), weights)
        rows = self._tables[call.lookup.table_id].lookup(keys.numpy(), None, bags)
        return torch.from_numpy(rows).to(call.dtype)

    def _request(self, call: LookupCall, output: Tensor, device: int) -> "_native.LookupRequest":
        pooling = _native.Pooling()
        if call.lookup.combiner != "none":
            pooling = _native.Pooling(
                _native.Combiner.__members__[call.lookup.combiner],
                call.rows,
                0 if call.offsets is None else call.offsets.data_ptr(),
                0 if call.weights is None else call.weights.data_ptr(),
                None,
            )
        return _native.LookupRequest(
            self._tables[call.lookup.table_id].cache(device),
            call.keys.data_ptr(),
            call.keys.dtype == torch.int64,
            len(call.keys),
            output.data_ptr(),
            output.dtype == torch.float16,
            pooling,
            0,
            0,
            call.keys.stride(0),
            call.lookup.negative_offset,
        )

    def interact(self, node: gs.Node, keys: Tensor, dense: Tensor) -> Tensor:
        assert self._device is not None, "the node is expanded for the CPU"
        columns = node.attrs["columns"]
        if id(node) not in self._interactions:
            cache = self._tables[node.attrs["table_id"]].cache(self._device)
            self._interactions[id(node)] = _native.Interaction(cache, keys.shape[1], columns, False)
        output = dense.new_empty((len(keys), len(columns)))
        self._interactions[id(node)].run_async(
            keys.data_ptr(),
            keys.dtype == torch.int64,
            dense.data_ptr(),
            output.data_ptr(),
            dense.dtype == torch.float16,
            len(keys),
            0,
            torch.cuda.current_stream(self._device).cuda_stream,
        )
        return output

    def product(self, call: ProductCall) -> Tensor:
        return call.plainly()

    def linear_relu(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return torch._addmm_activation(bias, x, weight.T)

    def allow_reading_values(self, node: gs.Node) -> None:
        pass
