"""Rewrites a graph so that its heavy operators work in FP16 or BF16.

This is mixed precision: only matrix products, lookups and the cheap operators between them are
narrowed to 16 bits. Reductions, normalisations, masks' large constants, the items' features and
everything that a key is computed from stay in FP32. Each tensor keeps its name and type, and its
narrow version has SUFFIX added to the name, so inputs, outputs and subgraphs see no change.

Under FP8, passes/fp8.py has already marked the layers that use it, and the rest works in FP16.
"""

from collections.abc import Collection
from typing import Any, Literal

import ml_dtypes
import numpy as np
import onnx_graphsurgeon as gs

from hotrow.graph_surgery.ir.item_nodes import is_item_lookup
from hotrow.graph_surgery.ir.layers import is_fp8_conversion
from hotrow.graph_surgery.ir.lookup_nodes import lookups_of
from hotrow.graph_surgery.ir.nodes import (
    FLOAT32,
    INTERACTION,
    LOOKUP,
    REARRANGING,
    add_cast,
    add_node,
    onnx_type,
    producer,
    reads,
)

Precision = Literal["fp32", "fp16", "bf16", "fp8"]
SUFFIX = "/narrow"
LARGEST_FP16 = float(np.finfo(np.float16).max)
_FLOAT16 = np.dtype(np.float16)
_TYPES = {"fp16": _FLOAT16, "bf16": np.dtype(ml_dtypes.bfloat16), "fp8": _FLOAT16}
_HEAVY = ("Conv", "Einsum", "Gemm", "MatMul")
_ARITHMETIC = ("Add", "LeakyRelu", "Mul", "Neg", "PRelu", "Relu", "Sigmoid", "Sub", "Tanh")
_REARRANGING = ("Concat", *REARRANGING)


def key_sources(graph: gs.Graph) -> set[str]:
    """Name the tensors that keys are computed from, where rounding would fetch another row."""
    sources: set[str] = set()
    for node in reversed(graph.nodes):
        if node.op == LOOKUP:
            sources |= {lookup.keys.name for lookup in lookups_of(node)}
        elif node.op == INTERACTION:
            sources.add(node.inputs[0].name)
        elif node.op == "Gather":
            sources.add(node.inputs[1].name)
        elif node.op in ("GRU", "LSTM", "RNN"):
            # These count too, because TensorRT-RTX fails on one whose input was widened from FP16.
            sources |= {tensor.name for tensor in reads(node)}
        for body in node.subgraphs():
            inner = key_sources(body)
            # A loop may carry anything that it reads into a later iteration's keys.
            is_carried = any(tensor.name in inner for tensor in body.inputs)
            sources |= {tensor.name for tensor in reads(node)} if is_carried else inner
        if node.op != "Shape" and any(tensor.name in sources for tensor in node.outputs):
            sources |= {tensor.name for tensor in reads(node)}
    return sources


def _fits_fp16(constant: gs.Constant) -> bool:
    """A mask's -1e9 does not fit, and neither does an epsilon that would round to zero."""
    largest = float(np.abs(constant.values).max(initial=0))
    return largest == 0 or float(np.finfo(np.float16).tiny) <= largest <= LARGEST_FP16


class _Narrowing:
    """Keeps track of the narrow version of each tensor while a graph is rewritten."""

    def __init__(self, graph: gs.Graph, dtype: np.dtype[Any]) -> None:
        self._graph, self._dtype = graph, dtype
        self._copies: dict[str, gs.Tensor] = {}
        self._produced_narrow: set[str] = set()

    def should_narrow(self, node: gs.Node) -> bool:
        """Tell whether a cheap operator should keep the narrow type in which its inputs arrive."""
        floats = [tensor for tensor in node.inputs if self._is_float(tensor)]
        narrow = [tensor.name in self._produced_narrow for tensor in floats]
        if any(tensor.name and tensor.dtype is None for tensor in node.inputs):
            return False
        if not any(narrow) or not all(_fits_fp16(t) for t in floats if isinstance(t, gs.Constant)):
            return False
        # An FP32 operand of arithmetic may be a mask that was multiplied by -1e9.
        all_narrow = sum(narrow) == sum(isinstance(tensor, gs.Variable) for tensor in floats)
        return node.op in _REARRANGING or (node.op in _ARITHMETIC and all_narrow)

    def narrow_inputs(self, node: gs.Node) -> None:
        node.inputs = [self._copy_of(t) if self._is_float(t) else t for t in node.inputs]

    def narrow_outputs(self, node: gs.Node) -> None:
        wide = list(node.outputs)
        node.outputs = [gs.Variable(t.name + SUFFIX, self._dtype, t.shape) for t in wide]
        for tensor, narrow in zip(wide, node.outputs, strict=True):
            tensor.dtype = FLOAT32
            add_node(self._graph, "Cast", [narrow], tensor, to=onnx_type(FLOAT32))
            self._copies[tensor.name] = narrow
            self._produced_narrow.add(tensor.name)

    def _is_float(self, tensor: gs.Tensor) -> bool:
        return tensor.dtype is not None and tensor.dtype == FLOAT32

    def _copy_of(self, tensor: gs.Tensor) -> gs.Tensor:
        name = tensor.name
        if name not in self._copies:
            if isinstance(tensor, gs.Constant):
                with np.errstate(over="ignore"):  # `hotrow verify` names what overflows.
                    self._copies[name] = gs.Constant(
                        name + SUFFIX, tensor.values.astype(self._dtype)
                    )
            else:
                self._copies[name] = add_cast(self._graph, tensor, self._dtype, name + SUFFIX)
        return self._copies[name]

    def read_narrow_where_produced(self, node: gs.Node) -> None:
        node.inputs = [
            self._copies[t.name] if t.name in self._produced_narrow else t for t in node.inputs
        ]


def lower_precision(
    graph: gs.Graph, precision: Precision, self_casting: Collection[str] = ()
) -> None:
    """`self_casting` names further heavy operators, which take inputs of either precision."""
    if precision == "fp32":
        return
    narrowing, exact = _Narrowing(graph, _TYPES[precision]), key_sources(graph)
    for node in list(graph.nodes):
        if is_item_lookup(node) or any(tensor.name in exact for tensor in node.outputs):
            continue
        if node.op in (LOOKUP, INTERACTION):
            # The kernels write FP32 or FP16. Under BF16, the next product casts their rows.
            if precision != "bf16":
                if node.op == LOOKUP:
                    node.attrs["output_type"] = onnx_type(_FLOAT16)
                else:
                    narrowing.narrow_inputs(node)
                narrowing.narrow_outputs(node)
        elif precision == "fp8" and is_fp8_conversion(node):
            narrowing.narrow_inputs(node)
            if node.op == "DequantizeLinear":
                narrowing.narrow_outputs(node)
        elif any(producer(tensor, "DequantizeLinear") for tensor in node.inputs):
            continue  # TensorRT uses an INT8 kernel only if the product directly follows that node.
        elif node.op == "Shape":
            narrowing.read_narrow_where_produced(node)
        elif node.op in self_casting:
            narrowing.read_narrow_where_produced(node)
            narrowing.narrow_outputs(node)
        elif narrowing.should_narrow(node) or (
            node.op in _HEAVY
            and all(tensor.dtype == FLOAT32 for tensor in node.inputs if tensor.name)
        ):
            narrowing.narrow_inputs(node)
            narrowing.narrow_outputs(node)
    graph.cleanup().toposort()
