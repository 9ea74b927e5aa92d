"""Options that several commands share."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from hotrow.common.errors import HotrowError

BundleArgument = Annotated[Path, typer.Argument(metavar="BUNDLE", help="A bundle's folder.")]
BundleOut = Annotated[Path, typer.Option(metavar="BUNDLE", help="The bundle's folder, to write.")]
CacheFraction = Annotated[
    float | None,
    typer.Option(
        min=0,
        max=1,
        help="The share of the tables' rows that a GPU caches. By default it is 1 for tables of "
        "up to 256 MiB in all, and otherwise 0.2.",
    ),
]
Fuse = Annotated[bool, typer.Option(help="Fuse a DLRM's lookup with its dot interaction.")]
MaxBatch = Annotated[int, typer.Option(min=1, max=2**24, help="The most rows in one batch.")]
Runtime = Annotated[
    Literal["auto", "tensorrt", "torch", "onnxruntime"],
    typer.Option(help="auto takes the first that works, and says which and why."),
]
TrustEngine = Annotated[
    bool, typer.Option("--trust-engine", help="Run an engine that was built elsewhere. It is code.")
]
TrustStores = Annotated[
    bool,
    typer.Option("--trust-stores", help="Use the Redis, RocksDB or Kafka that a bundle names."),
]
TrustRemoteCode = Annotated[
    bool, typer.Option("--trust-remote-code", help="Run the code that a text model brings.")
]
Precision = Annotated[
    Literal["fp32", "fp16", "bf16"], typer.Option(help="Of the matrix products and looked-up rows.")
]


def named_paths(option: str, values: list[str]) -> dict[str, Path]:
    paths = {}
    for value in values:
        name, _, path = value.partition("=")
        if not name or not path or name in paths:
            raise HotrowError(f"{option}: found {value!r}, expected NAME=PATH, once for each NAME")
        paths[name] = Path(path)
    return paths
