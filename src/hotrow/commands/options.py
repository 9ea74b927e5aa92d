"""Options that several commands share."""

from pathlib import Path
from typing import Annotated, Literal

import typer

BundleArgument = Annotated[Path, typer.Argument(metavar="BUNDLE", help="A bundle's folder.")]
BundleOut = Annotated[Path, typer.Option(metavar="BUNDLE", help="The bundle's folder, to write.")]
CacheFraction = Annotated[
    float, typer.Option(min=0, max=1, help="The share of each table's rows that a GPU caches.")
]
Fuse = Annotated[bool, typer.Option(help="Fuse a DLRM's lookup with its dot interaction.")]
MaxBatch = Annotated[int, typer.Option(min=1, max=2**24, help="The most rows in one batch.")]
Runtime = Annotated[
    Literal["auto", "tensorrt", "torch", "onnxruntime"],
    typer.Option(help="auto takes the first that works, and says which and why."),
]
Precision = Annotated[Literal["fp32", "fp16"], typer.Option(help="fp16 needs torch on a GPU.")]
