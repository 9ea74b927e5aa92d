"""Fuses a linear layer with a cross layer's elementwise work, and with conversions to and from FP8.

The fused operator computes

    relu(x @ weight.T * scales + bias) * multiplier + addend * addend_scale

in which the ReLU, the multiplier and the addend are each optional. Any of the matrices and the
result may be in FP8. Every FP8 scale is folded into `scales`, `bias` and `addend_scale`, which
together form one weight, so compiled code does not depend on the calibration.
"""

from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.nn import functional

from hotrow.graph_surgery.ir.layers import fp8_source, is_fp8_conversion
from hotrow.graph_surgery.ir.nodes import FLOAT8, FLOAT32, add_node, only_consumer, scalar_value
from hotrow.serving.runtimes.lowering.linear import LINEAR
from hotrow.serving.runtimes.lowering.tensors import in_row_order, saturated

PRODUCT = "FusedProduct"
"""Our operator. Its inputs are x, the weight, the factors, and any multiplier and addend."""
# The kernel reads the scales and the bias of whole tiles, and so past the last column.
WIDEST_TILE = 256


def _other_operand(node: gs.Node | None, tensor: gs.Tensor) -> gs.Tensor | None:
    """Return the operand of `node` that is not `tensor`, if it is a variable of the same type."""
    others = [each for each in node.inputs if each is not tensor] if node else []
    if len(others) != 1 or isinstance(others[0], gs.Constant):
        return None
    return others[0] if others[0].dtype is not None and others[0].dtype == tensor.dtype else None


def _unscaled(tensor: gs.Tensor) -> tuple[gs.Tensor, float]:
    return fp8_source(tensor) or (tensor, 1.0)


def _fuse(graph: gs.Graph, layer: gs.Node) -> None:
    x, weight, bias, *given_scales = layer.inputs
    output, operands, addend_scale = layer.outputs[0], [], 0.0
    shifts = bias.values.astype(float)
    scales = np.ones_like(shifts)
    if given_scales:
        x, x_scale = _unscaled(x)
        scales = given_scales[0].values * x_scale

    product = only_consumer(graph, output, "Mul")
    multiplier = _other_operand(product, output)
    total = product and only_consumer(graph, product.outputs[0], "Add")
    addend = product and _other_operand(total, product.outputs[0])
    if multiplier and addend and total and not layer.attrs["relu"]:
        output = total.outputs[0]
        (codes, scale), (addend_codes, addend_scale) = _unscaled(multiplier), _unscaled(addend)
        operands = [codes, addend_codes]
        if addend is multiplier:  # The first cross layer is x0 * (... + 1), which saves a read.
            shifts, operands = shifts + 1, [codes]
        scales, shifts = scales * scale, shifts * scale

    output_scale, quantising = 1.0, only_consumer(graph, output, "QuantizeLinear")
    if quantising and is_fp8_conversion(quantising):
        output, output_scale = quantising.outputs[0], float(scalar_value(quantising.inputs[1]))
    if output is layer.outputs[0] and not given_scales:
        return
    factors = np.concatenate([scales, shifts, [addend_scale], np.zeros(WIDEST_TILE)]) / output_scale
    inputs = [x, weight, gs.Constant(f"{output.name}/factors", factors.astype(FLOAT32)), *operands]
    add_node(graph, PRODUCT, inputs, output, **layer.attrs, to=np.dtype(output.dtype).name)


def fuse_products(graph: gs.Graph) -> None:
    """The graph must be in 16 bits already. Layers with nothing to fuse stay as they are."""
    for node in [node for node in graph.nodes if node.op == LINEAR]:
        is_narrow = node.outputs[0].dtype != FLOAT32 and node.attrs["size"] > 1
        if is_narrow or node.inputs[1].dtype == FLOAT8:
            _fuse(graph, node)
    graph.cleanup().toposort()


@dataclass(frozen=True)
class ProductCall:
    x: Tensor
    """A matrix with as many columns as the weight."""
    weight: Tensor
    factors: Tensor
    """The scales and then the bias of the weight's rows, the addend's scale, and padding."""
    operands: list[Tensor]
    """The multiplier and the addend, as far as there are any."""
    has_relu: bool
    dtype: torch.dtype
    shape: tuple[int, ...]
    """The shape of the layer's output, which lacks any rows that were added to the weight."""

    @classmethod
    def of(cls, node: gs.Node, x: Tensor, weight: Tensor, *rest: Tensor) -> "ProductCall":
        rows, shape = layer_rows(node, x, weight), (*x.shape[:-1], node.attrs["size"])
        factors, *operands = rest
        dtype = getattr(torch, node.attrs["to"])
        return cls(rows, weight, factors, operands, node.attrs["relu"], dtype, shape)

    @property
    def has_only_matrices(self) -> bool:
        """Tell whether the result and each operand have exactly the shape of the bare product."""
        return self.shape[-1] == self.weight.shape[0] and all(
            each.ndim == len(self.shape) and statically_known_true(sym_eq(each.shape, self.shape))
            for each in self.operands
        )

    def plainly(self) -> Tensor:
        """Compute it with PyTorch's operators, which on a CPU emulate FP8."""
        if self.x.dtype != torch.float8_e4m3fn:
            sums = self.x @ self.weight.T
        elif self.x.is_cpu:
            sums = self.x.float() @ self.weight.float().T
        else:
            # These sums are not scaled yet, and would overflow FP16.
            one = self.factors.new_ones(())
            sums = torch._scaled_mm(
                self.x.contiguous(), self.weight.T, one, one, out_dtype=torch.bfloat16
            )
        size = self.weight.shape[0]
        result = sums.float() * self.factors[:size] + self.factors[size : 2 * size]
        result = result.relu() if self.has_relu else result
        result = result.view(*self.shape[:-1], size)[..., : self.shape[-1]]
        if self.operands:
            result = result * self.operands[0].float()
        if len(self.operands) > 1:
            result = result + self.operands[1].float() * self.factors[2 * size]
        return saturated(result, self.dtype)


def layer_rows(node: gs.Node, x: Tensor, weight: Tensor) -> Tensor:
    """Turn a layer's input into a matrix with the type and the depth of its weight."""
    depth = node.attrs["depth"]
    if x.shape[-1] != depth:
        raise ValueError(f"a layer of {depth} inputs is given {x.shape[-1]}")
    rows = x if x.ndim == 2 else in_row_order(x).reshape(-1, depth)
    if depth < weight.shape[1]:
        # Not every device can pad in FP8.
        wide = rows.half() if rows.dtype == torch.float8_e4m3fn else rows.to(weight.dtype)
        rows = functional.pad(wide, (0, weight.shape[1] - depth))
    return rows.to(weight.dtype)
