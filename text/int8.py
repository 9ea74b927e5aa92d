"""Quantises to INT8 with QuantizeLinear and DequantizeLinear nodes, as TensorRT needs them."""

import logging
from collections.abc import Iterable
from pathlib import Path

from onnxruntime import quantization

from hotrow.bundle.signature import Arrays
from hotrow.common.errors import wrapping_errors
from hotrow.graph_surgery.ir.protos import read_model

# TensorRT takes only symmetric scales, and needs a separate Q/DQ pair on each MatMul input.
_OPTIONS = {
    "ActivationSymmetric": True,
    "WeightSymmetric": True,
    "DedicatedQDQPair": True,
    "MatMulConstBOnly": True,
    "OpTypesToExcludeOutputQuantization": ["MatMul"],
    "CalibMaxIntermediateOutputs": 8,
}


class _Batches(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, batches: Iterable[Arrays]) -> None:
        self._batches = iter(batches)

    def get_next(self) -> Arrays | None:
        return next(self._batches, None)


def quantise(source: Path, target: Path, batches: Iterable[Arrays]) -> None:
    """Each activation's scale is the largest value that it takes on `batches`."""
    graph = read_model(source).graph
    shapes = {tensor.name: tensor.dims for tensor in graph.initializer}
    # A down-projection reads a feed-forward block's activations, whose outliers would leave only a
    # level or two for the other values. Quantising those layers too doubles MiniLM's loss.
    down_projections = [
        node.name
        for node in graph.node
        if node.op_type == "MatMul"
        and len(dims := shapes.get(node.input[1], [])) == 2
        and dims[0] > dims[1]
    ]
    logging.disable(logging.WARNING)  # It advises on steps that the exporter has already taken.
    try:
        with wrapping_errors("the model", "be quantised"):
            quantization.quantize_static(
                source,
                target,
                _Batches(batches),
                quant_format=quantization.QuantFormat.QDQ,
                op_types_to_quantize=["MatMul"],
                nodes_to_exclude=down_projections,
                per_channel=True,
                use_external_data_format=True,
                extra_options=_OPTIONS,
            )
    finally:
        logging.disable(logging.NOTSET)
