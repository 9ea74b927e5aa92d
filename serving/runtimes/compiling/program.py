"""The program that runs a bundle as compiled code."""

import dataclasses
from typing import Any

import torch

from hotrow.bundle.bundle import Bundle
from hotrow.bundle.calibration import Calibration
from hotrow.graph_surgery.analysis.batching import with_batching_verdict
from hotrow.graph_surgery.ir.lookup_nodes import lookups_of
from hotrow.graph_surgery.passes.fp8 import check_gpu_has_fp8
from hotrow.graph_surgery.passes.precision import Precision
from hotrow.serving.runtimes.compiling.code import compiled_code
from hotrow.serving.runtimes.lowering.graph import LoweredGraph
from hotrow.serving.runtimes.lowering.tensors import dtype_name
from hotrow.serving.runtimes.program import Program, describe_lookup, onnx_program

# The executor's kAlignment.
_ALIGNMENT = 256


def lower_bundle(
    bundle: Bundle, precision: Precision, gpu: int | None, *, for_executor: bool = True
) -> LoweredGraph:
    """The executor's graph takes whole batches, and any other takes the bundle's own inputs."""
    signature = with_batching_verdict(bundle).manifest if for_executor else None
    ranges = Calibration.of(bundle).ranges if precision == "fp8" else None
    if precision == "fp8" and gpu is not None and gpu < torch.cuda.device_count():
        check_gpu_has_fp8(torch.cuda.get_device_name(gpu), torch.cuda.get_device_capability(gpu))
    return LoweredGraph(bundle.graph_path, precision, gpu is not None, signature, ranges)


def _packed_weights(lowered: LoweredGraph) -> bytes:
    parts = []
    for weight in lowered.weights.values():
        data = weight.reshape(-1).view(torch.uint8).numpy().tobytes()
        parts += [data, bytes(-len(data) % _ALIGNMENT)]
    return b"".join(parts)


def _describe_nodes(lowered: LoweredGraph) -> dict[str, Any]:
    lookups = [
        [describe_lookup(lookup, lowered.keys_by_row) for lookup in lookups_of(node)]
        for node in lowered.lookup_nodes
    ]
    interactions = [
        {
            "table": node.attrs["table_id"],
            "keys_per_sample": node.inputs[0].shape[1],
            "columns": [int(column) for column in node.attrs["columns"]],
            "is_by_row": node.inputs[0].name in lowered.keys_by_row,
        }
        for node in lowered.interaction_nodes
    ]
    return {"lookups": lookups, "interactions": interactions}


def compiled_program(
    bundle: Bundle, lowered: LoweredGraph, gpu: int | None, max_batch: int | None = None
) -> Program:
    """Compile whatever the cache lacks. Raises NotCompiledError if that cannot be done."""
    code = compiled_code(lowered, gpu)
    compiled = {
        "adapter": str(code.adapter),
        "library": str(code.library),
        "guards": code.record.guards,
        "faults": code.record.faults,
        "weights": [
            {"dtype": dtype_name(weight.dtype), "shape": list(weight.shape)}
            for weight in lowered.weights.values()
        ],
        **_describe_nodes(lowered),
    }
    program = onnx_program(with_batching_verdict(bundle), max_batch, on_gpu=lowered.on_gpu)
    description = program.description | {"compiled": compiled}
    return dataclasses.replace(program, description=description, weights=_packed_weights(lowered))
