"""A graph's inputs and outputs, and whether its rows may be split and joined."""

from collections.abc import Callable
from pathlib import Path
from typing import get_args

import numpy as np
import onnx_graphsurgeon as gs
from numpy.typing import NDArray

from hotrow.bundle.signature import DYNAMIC, DataType, Signature, TensorSpec
from hotrow.common.errors import HotrowError
from hotrow.graph_surgery.analysis.sample_inputs import draw_inputs, rows_are_independent
from hotrow.graph_surgery.ir.interpreter import Interpreter

_TRIAL_ROWS = 7
_NUMBERS = [name for name in get_args(DataType) if name != "string"]


def _spec_of(tensor: gs.Tensor, source: Path) -> TensorSpec:
    if tensor.shape is None or str(tensor.dtype) not in _NUMBERS:
        raise HotrowError(
            f"{source}: tensor {tensor.name}: found type {tensor.dtype} and shape {tensor.shape}, "
            f"expected a known rank and one of {', '.join(_NUMBERS)}"
        )
    shape = [size if isinstance(size, int) and size > 0 else DYNAMIC for size in tensor.shape]
    return TensorSpec.model_validate(
        {"name": tensor.name, "dtype": str(tensor.dtype), "shape": shape}
    )


def read_signature(
    graph: gs.Graph, interpreter: Interpreter, keys_of: Callable[[int], NDArray[np.int64]]
) -> Signature:
    """Shapes cannot tell a batch from, say, keys beside their bags' offsets, so the graph is tried.

    One that cannot be tried, for an operator or an input that we cannot supply, is taken at its
    shapes' word.
    """
    inputs = [_spec_of(tensor, interpreter.source) for tensor in graph.inputs]
    try:
        drawn = draw_inputs(graph, interpreter, inputs, keys_of, _TRIAL_ROWS)
        run = interpreter.function(graph.inputs, graph.outputs)
        scores = run(drawn)
    except HotrowError:
        scores = {}
    for tensor in graph.outputs:
        if tensor.shape is None and tensor.name in scores:
            tensor.dtype = scores[tensor.name].dtype
            tensor.shape = [None] * scores[tensor.name].ndim
    outputs = [_spec_of(tensor, interpreter.source) for tensor in graph.outputs]
    signature = Signature(inputs=inputs, outputs=outputs)
    if signature.is_batched and scores and not rows_are_independent(run, drawn, scores):
        return Signature(inputs=inputs, outputs=outputs, independent_rows=False)
    return signature
