"""Rewrites a graph so that its heavy operators work in FP16 or BF16.

Only matrix products and lookups are narrowed, with the cheap operators between them. Sums over
many values, normalisations, masks' large constants and all that leads to a key stay FP32. Every
tensor keeps its name and type, and a narrow one has SUFFIX added, so inputs, outputs and subgraphs
see no change.
"""

from collections.abc import Collection
from typing import Any, Literal

import ml_dtypes
import numpy as np
import onnx_graphsurgeon as gs

from hotrow.graph_surgery.ir.lookup_nodes import lookups_of
from hotrow.graph_surgery.ir.nodes import (
    FLOAT32,
    INTERACTION,
    LOOKUP,
    add_cast,
    add_node,
    onnx_type,
    producer,
    reads,
)

Precision = Literal["fp32", "fp16", "bf16"]
SUFFIX = "/narrow"
LARGEST_FP16 = float(np.finfo(np.float16).max)
_TYPES = {"fp16": np.dtype(np.float16), "bf16": np.dtype(ml_dtypes.bfloat16)}
_HEAVY = ("Conv", "Einsum", "Gemm", "MatMul")
_ARITHMETIC = ("Add", "LeakyRelu", "Mul", "Neg", "PRelu", "Relu", "Sigmoid", "Sub", "Tanh")
_REARRANGING = (
    *("Concat", "Expand", "Flatten", "Gather", "Identity", "Reshape"),
    *("Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
)


def _leading_to_keys(graph: gs.Graph) -> set[str]:
    """Tensors whose values decide a key, where a rounding would fetch another row."""
    deciding: set[str] = set()
    for node in reversed(graph.nodes):
        if node.op == LOOKUP:
            deciding |= {lookup.keys.name for lookup in lookups_of(node)}
        elif node.op in (INTERACTION, "Gather"):
            deciding.add(node.inputs[node.op == "Gather"].name)
        for body in node.subgraphs():
            inner = _leading_to_keys(body)
            # A loop may carry anything that it reads into a later trip's keys.
            is_carried = any(tensor.name in inner for tensor in body.inputs)
            deciding |= {tensor.name for tensor in reads(node)} if is_carried else inner
        if node.op != "Shape" and any(tensor.name in deciding for tensor in node.outputs):
            deciding |= {tensor.name for tensor in reads(node)}
    return deciding


def _fits(constant: gs.Constant) -> bool:
    """Not a mask's -1e9, nor an epsilon that would round to zero."""
    largest = float(np.abs(constant.values).max(initial=0))
    return largest == 0 or float(np.finfo(np.float16).tiny) <= largest <= LARGEST_FP16


class _Narrowing:
    def __init__(self, graph: gs.Graph, dtype: np.dtype[Any]) -> None:
        self._graph, self._dtype = graph, dtype
        self._copies: dict[str, gs.Tensor] = {}
        self._born_narrow: set[str] = set()

    def follows(self, node: gs.Node) -> bool:
        """Whether a cheap operator should stay in the precision that its inputs come in."""
        floats = [tensor for tensor in node.inputs if self._is_float(tensor)]
        narrow = [tensor.name in self._born_narrow for tensor in floats]
        if any(tensor.name and tensor.dtype is None for tensor in node.inputs):
            return False
        if not any(narrow) or not all(_fits(t) for t in floats if isinstance(t, gs.Constant)):
            return False
        # A wide operand of arithmetic may be a mask, times -1e9.
        is_uniform = sum(narrow) == sum(isinstance(tensor, gs.Variable) for tensor in floats)
        return node.op in _REARRANGING or (node.op in _ARITHMETIC and is_uniform)

    def narrow_inputs(self, node: gs.Node) -> None:
        node.inputs = [self._copy_of(t) if self._is_float(t) else t for t in node.inputs]

    def narrow_outputs(self, node: gs.Node) -> None:
        wide = list(node.outputs)
        node.outputs = [gs.Variable(t.name + SUFFIX, self._dtype, t.shape) for t in wide]
        for tensor, narrow in zip(wide, node.outputs, strict=True):
            tensor.dtype = FLOAT32
            add_node(self._graph, "Cast", [narrow], tensor, to=onnx_type(FLOAT32))
            self._copies[tensor.name] = narrow
            self._born_narrow.add(tensor.name)

    def _is_float(self, tensor: gs.Tensor) -> bool:
        return tensor.dtype is not None and tensor.dtype == FLOAT32

    def _copy_of(self, tensor: gs.Tensor) -> gs.Tensor:
        if (name := tensor.name) not in self._copies:
            if isinstance(tensor, gs.Constant):
                with np.errstate(over="ignore"):  # `hotrow verify` names what overflows.
                    self._copies[name] = gs.Constant(
                        name + SUFFIX, tensor.values.astype(self._dtype)
                    )
            else:
                self._copies[name] = add_cast(self._graph, tensor, self._dtype, name + SUFFIX)
        return self._copies[name]

    def read_narrow_where_born(self, node: gs.Node) -> None:
        node.inputs = [
            self._copies[t.name] if t.name in self._born_narrow else t for t in node.inputs
        ]


def lower_precision(
    graph: gs.Graph, precision: Precision, self_casting: Collection[str] = ()
) -> None:
    """`self_casting` names further heavy operators, which take inputs of either precision."""
    if precision == "fp32":
        return
    narrowing, exact = _Narrowing(graph, _TYPES[precision]), _leading_to_keys(graph)
    for node in list(graph.nodes):
        if any(tensor.name in exact for tensor in node.outputs):
            continue
        if node.op in (LOOKUP, INTERACTION):
            # The kernels write FP32 or FP16. Under BF16, the next product casts their rows.
            if precision == "fp16":
                if node.op == LOOKUP:
                    node.attrs["output_type"] = onnx_type(_TYPES["fp16"])
                else:
                    narrowing.narrow_inputs(node)
                narrowing.narrow_outputs(node)
        elif any(producer(tensor, "DequantizeLinear") for tensor in node.inputs):
            continue  # TensorRT makes an INT8 kernel of a product only if nothing stands between.
        elif node.op == "Shape":
            narrowing.read_narrow_where_born(node)
        elif node.op in self_casting:
            narrowing.read_narrow_where_born(node)
            narrowing.narrow_outputs(node)
        elif narrowing.follows(node) or (
            node.op in _HEAVY
            and all(tensor.dtype == FLOAT32 for tensor in node.inputs if tensor.name)
        ):
            narrowing.narrow_inputs(node)
            narrowing.narrow_outputs(node)
    graph.cleanup().toposort()
