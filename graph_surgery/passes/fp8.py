"""Puts QuantizeLinear and DequantizeLinear nodes in front of the layers that are to work in FP8.

The format is E4M3, with one scale for each tensor. Scales are powers of two, which lose nothing in
a floating-point format, and which stay exact in FP16 and when they are multiplied together.
"""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
import onnx_graphsurgeon as gs
from numpy.typing import NDArray

from hotrow.common.errors import HotrowError
from hotrow.graph_surgery.ir.layers import Layer, layer_of
from hotrow.graph_surgery.ir.nodes import FLOAT8, FLOAT32, add_node, replace_input
from hotrow.graph_surgery.passes.precision import key_sources

LARGEST_FP8 = float(ml_dtypes.finfo(FLOAT8).max)
# A smaller product is not limited by its arithmetic, so FP8 would only add error.
SMALLEST_SIDE = 32
# An input may be this many times as large as any in the calibration before it saturates.
_HEADROOM = 2
# These are the powers of two that are normal or subnormal numbers in FP16.
_EXPONENTS = (-24, 15)
_FIRST_CAPABILITY = (8, 9)


def check_gpu_has_fp8(name: str, capability: Sequence[int]) -> None:
    if tuple(capability) < _FIRST_CAPABILITY:
        raise HotrowError(
            f"precision fp8: found {name}, with compute capability "
            f"{capability[0]}.{capability[1]}, expected 8.9 or later; use fp16"
        )


@dataclass(frozen=True)
class Candidate:
    layer: Layer
    digest: str
    """It identifies the weights, whose name and orientation other passes change."""


def find_candidates(graph: gs.Graph) -> list[Candidate]:
    """List the layers that could work in FP8, in the order in which they run."""
    exact, found = key_sources(graph), []
    for layer in filter(None, map(layer_of, graph.nodes)):
        weight, node = layer.weight, layer.node
        is_suitable = weight.dtype == FLOAT32 and min(weight.shape) >= SMALLEST_SIDE
        if is_suitable and node.outputs[0].name not in exact and np.isfinite(weight).all():
            digest = hashlib.sha256(weight.tobytes()).hexdigest()[:16]
            found.append(Candidate(layer, digest))
    return found


def _scale_for(largest: float) -> NDArray[Any]:
    exponent = math.ceil(math.log2(largest / LARGEST_FP8)) if largest else 0
    return np.array(2.0 ** np.clip(exponent, *_EXPONENTS), FLOAT32)


def to_fp8(values: NDArray[Any], scale: NDArray[Any]) -> NDArray[Any]:
    """This is what QuantizeLinear computes."""
    rounded: NDArray[Any] = np.clip(values / scale, -LARGEST_FP8, LARGEST_FP8).astype(FLOAT8)
    return rounded


def _dequantised(graph: gs.Graph, codes: Any, scale: NDArray[Any], name: str) -> gs.Variable:
    result = gs.Variable(f"{name}/dequantised", FLOAT32, codes.shape)
    return add_node(graph, "DequantizeLinear", [codes, scale, np.zeros((), FLOAT8)], result)


def _quantise_input(graph: gs.Graph, x: gs.Tensor, largest: float, exact: set[str]) -> gs.Variable:
    scale, codes = _scale_for(largest * _HEADROOM), gs.Variable(f"{x.name}/fp8", FLOAT8, x.shape)
    x.dtype = FLOAT32
    add_node(graph, "QuantizeLinear", [x, scale, np.zeros((), FLOAT8)], codes)
    rounded = _dequantised(graph, codes, scale, x.name)
    # Cross layers and residual connections read the rounded values too. The tensor is then written
    # and read only in FP8, and those layers' time is that of their reads and writes.
    for node in [node for node in x.outputs if node.op in ("Add", "Mul")]:
        if node.outputs[0].name not in exact and any(node is own for own in graph.nodes):
            replace_input(node, x, rounded)
    return rounded


def quantise_layers(graph: gs.Graph, ranges: Mapping[str, float]) -> None:
    """`ranges` has the largest magnitude of the input of each chosen layer, by its digest."""
    inputs: dict[str, gs.Variable] = {}
    exact = key_sources(graph)
    for candidate in find_candidates(graph):
        if candidate.digest not in ranges:
            continue
        layer, node = candidate.layer, candidate.layer.node
        if layer.x.name not in inputs:
            inputs[layer.x.name] = _quantise_input(graph, layer.x, ranges[candidate.digest], exact)
        stored = node.inputs[layer.weight_position].values
        scale = _scale_for(float(np.abs(stored).max()))
        weight = _dequantised(graph, to_fp8(stored, scale), scale, f"{node.outputs[0].name}/weight")
        node.inputs[layer.weight_position] = weight
        node.inputs[1 - layer.weight_position] = inputs[layer.x.name]
    graph.cleanup().toposort()
