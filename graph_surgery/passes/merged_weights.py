"""Separates the weights that an exporter merged because they were equal.

An untrained model's biases are all zeros and its norms' scales are all ones, so exporters keep one
constant for several layers. A release could then never give those layers different values.
"""

import math
from collections import Counter

import onnx_graphsurgeon as gs

from hotrow.graph_surgery.ir.nodes import all_nodes, constants_of

SEPARATED = "/separate"
"""A copy has the name of its original, then this, and then a number."""


def _looks_untrained(constant: gs.Constant) -> bool:
    """It is a vector, perhaps with further axes of size 1, and all its values are the same."""
    shape = list(constant.shape)
    if "float" not in str(constant.dtype) or not 0 < math.prod(shape) == max(shape, default=0):
        return False
    return bool((constant.values == constant.values.flat[0]).all())


def separate_merged_weights(graph: gs.Graph) -> None:
    untrained = {each.name for each in constants_of(graph) if _looks_untrained(each)}
    readings: Counter[str] = Counter()
    for _, node in all_nodes(graph):
        for position, tensor in enumerate(list(node.inputs)):
            if tensor.name in untrained:
                if earlier := readings[tensor.name]:
                    name = f"{tensor.name}{SEPARATED}{earlier}"
                    node.inputs[position] = gs.Constant(name, tensor.values)
                readings[tensor.name] += 1
