"""The operators through which compiled code calls our kernels.

Here they have only shapes, which is all that tracing needs. serving/backend/torch_adapter.cpp
implements them.
"""

from collections.abc import Sequence
from typing import Any

import onnx_graphsurgeon as gs
import torch
from torch import Tensor

from hotrow.common.errors import HotrowError
from hotrow.serving.runtimes.compiling.products import ProductKernels
from hotrow.serving.runtimes.lowering.concatenation import ALIGNMENT, Placement
from hotrow.serving.runtimes.lowering.graph import LoweredGraph
from hotrow.serving.runtimes.lowering.lookups import LookupCall
from hotrow.serving.runtimes.lowering.products import ProductCall
from hotrow.serving.runtimes.lowering.tensors import in_row_order

# The adapter has the same list.
_OUTPUT_TYPES = (torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float32)

_library = torch.library.Library("hotrow", "DEF")
_library.define(
    "hotrow_look_up(int node, Tensor[] inputs, SymInt[] layout, SymInt[] shape, int type) -> Tensor"
)
_library.define("hotrow_interact(int node, Tensor keys, Tensor dense, int columns) -> Tensor")
_library.define("hotrow_linear_relu(Tensor x, Tensor weight, Tensor bias) -> Tensor")
# Without the tag, an operand that elementwise work makes would be written anew for each product.
_library.define(
    "hotrow_product(int number, Tensor[] matrices, Tensor factors, int type) -> Tensor",
    tags=[torch.Tag.flexible_layout],
)
_operators = torch.ops.hotrow
_C_PARAMETERS = {
    "hotrow_look_up": "int64_t, const AtenTensorHandle*, int64_t, const int64_t*, int64_t, "
    "const int64_t*, int64_t, int64_t",
    "hotrow_interact": "int64_t, AtenTensorHandle, AtenTensorHandle, int64_t",
    "hotrow_linear_relu": "AtenTensorHandle, AtenTensorHandle, AtenTensorHandle",
    "hotrow_product": "int64_t, const AtenTensorHandle*, int64_t, AtenTensorHandle, int64_t",
}


def _look_up(
    _: int, inputs: list[Tensor], __: list[int], shape: list[int], output_type: int
) -> Tensor:
    return inputs[0].new_empty(shape, dtype=_OUTPUT_TYPES[output_type])


def _interact(_: int, __: Tensor, dense: Tensor, columns: int) -> Tensor:
    return dense.new_zeros(dense.shape[0], columns)


def _linear_relu(x: Tensor, weight: Tensor, _: Tensor) -> Tensor:
    return x.new_zeros(x.shape[0], weight.shape[0])


def _product(_: int, matrices: list[Tensor], __: Tensor, output_type: int) -> Tensor:
    x, weight = matrices[:2]
    return x.new_empty((x.shape[0], weight.shape[0]), dtype=_OUTPUT_TYPES[output_type])


torch.library.register_fake("hotrow::hotrow_product", _product, lib=_library)
torch.library.register_fake("hotrow::hotrow_look_up", _look_up, lib=_library)
torch.library.register_fake("hotrow::hotrow_interact", _interact, lib=_library)
torch.library.register_fake("hotrow::hotrow_linear_relu", _linear_relu, lib=_library)


def c_declarations(device_type: str) -> dict[Any, list[str]]:
    """Tell AOTInductor to call each operator as a C function."""
    return {
        getattr(_operators, name).default: [
            f"AOTITorchError aoti_torch_{device_type}_{name}({parameters}, AtenTensorHandle*)"
        ]
        for name, parameters in _C_PARAMETERS.items()
    }


class UntraceableError(HotrowError):
    """The graph cannot be compiled, on this machine or any other."""


def _position(node: gs.Node, nodes: Sequence[gs.Node]) -> int:
    return next(position for position, other in enumerate(nodes) if other is node)


class TracedKernels:
    fuses = True

    def __init__(self, lowered: LoweredGraph, products: ProductKernels | None) -> None:
        self._lowered, self._products = lowered, products

    def _written_type(self, calls: Sequence[LookupCall]) -> torch.dtype:
        is_fp16 = self._lowered.on_gpu and calls[0].dtype == torch.float16
        return torch.float16 if is_fp16 else torch.float32

    def _look_up(
        self,
        node: gs.Node,
        calls: Sequence[LookupCall],
        layout: list[int],
        shape: list[int],
        fp8_scale: Tensor | None = None,
    ) -> Tensor:
        inputs, dtype = [x for call in calls for x in call.inputs], self._written_type(calls)
        if fp8_scale is not None:
            inputs, dtype = [*inputs, fp8_scale], torch.float8_e4m3fn
        position = _position(node, self._lowered.lookup_nodes)
        output: Tensor = _operators.hotrow_look_up(
            position, inputs, layout, shape, _OUTPUT_TYPES.index(dtype)
        )
        return output

    def look_up(self, node: gs.Node, calls: Sequence[LookupCall]) -> list[Tensor]:
        """All the lookups of a node write into one flat tensor."""
        layout, starts, size = [], [], 0
        for call in calls:
            width = call.lookup.width
            layout += [size, call.rows, width, width]
            starts.append(size)
            size += call.rows * (width + -width % ALIGNMENT)
        flat, parts = self._look_up(node, calls, layout, [size]), []
        for call, start in zip(calls, starts, strict=True):
            width = call.lookup.width
            parts.append(flat.as_strided((call.rows, width), (width, 1), start).to(call.dtype))
        return parts

    def look_up_side_by_side(
        self, node: gs.Node, calls: Sequence[LookupCall], placement: Placement
    ) -> Tensor | None:
        if calls[0].dtype != self._written_type(calls):
            return None
        layout, rows = [], calls[0].rows
        for call, start in zip(calls, placement.starts, strict=True):
            layout += [start, rows, call.lookup.width, placement.width]
        return self._look_up(node, calls, layout, [rows, placement.width], placement.fp8_scale)

    def product(self, call: ProductCall) -> Tensor:
        number = self._products.number_of(call) if self._products else None
        if number is None:
            return call.plainly()
        size = call.shape[-1]
        operands = [x if x.ndim == 2 else in_row_order(x).reshape(-1, size) for x in call.operands]
        output: Tensor = _operators.hotrow_product(
            number, [call.x, call.weight, *operands], call.factors, _OUTPUT_TYPES.index(call.dtype)
        )
        return output.view(call.shape)

    def interact(self, node: gs.Node, keys: Tensor, dense: Tensor) -> Tensor:
        position = _position(node, self._lowered.interaction_nodes)
        output: Tensor = _operators.hotrow_interact(
            position, keys, dense, len(node.attrs["columns"])
        )
        return output

    def linear_relu(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        output: Tensor = _operators.hotrow_linear_relu(x, weight, bias)
        return output

    def allow_reading_values(self, node: gs.Node) -> None:
        raise UntraceableError(f"the shape or the course of its {node.op} depends on values")
