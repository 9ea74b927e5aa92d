"""Exports a benchmark's model to ONNX, with the tracing exporter."""

import warnings
from pathlib import Path

import torch
from torch import nn

from hotrow.bundle.signature import Arrays


def export_by_row(model: nn.Module, example: Arrays, path: Path, opset: int | None = None) -> None:
    """The first axis of each input is the batch, and the output is called "score"."""
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model,
            tuple(map(torch.tensor, example.values())),
            path,
            input_names=list(example),
            output_names=["score"],
            dynamic_axes={name: {0: "batch"} for name in (*example, "score")},
            opset_version=opset,
            dynamo=False,
        )
