"""From an ONNX model to a bundle."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from hotrow.common.errors import HotrowError
from hotrow.graph_surgery.interaction import fuse_interactions
from hotrow.graph_surgery.lookups import find_tables, swap_lookups
from hotrow.graph_surgery.source import SourceModel
from hotrow.hps_config.bundle import CONFIG, GRAPH, TABLES, TableRecord, write_manifest
from hotrow.hps_config.config import HpsConfig, ModelConfig
from hotrow.hps_config.signature import DYNAMIC, DataType, Signature, TensorSpec
from hotrow.hps_config.table import write_table_chunks


@dataclass(frozen=True)
class Conversion:
    moved: list[TableRecord]
    left: dict[str, str]
    """Why each of the other tables stays in the graph."""
    fused_interactions: int


def model_name_for(folder: Path) -> str:
    """A name that HPS and Triton accept, from the bundle's folder."""
    return re.sub(r"[^a-zA-Z0-9_-]+", "_", folder.resolve().name).strip("_")[:120] or "model"


def _spec_of(tensor: gs.Tensor, source: Path) -> TensorSpec:
    dtype = np.dtype(tensor.dtype).name if isinstance(tensor.dtype, np.dtype) else str(tensor.dtype)
    if tensor.shape is None or dtype not in get_args(DataType):
        raise HotrowError(
            f"{source}: tensor {tensor.name}: found type {dtype} and shape {tensor.shape}, "
            f"expected a known rank and one of {', '.join(get_args(DataType))}"
        )
    shape = [size if isinstance(size, int) and size > 0 else DYNAMIC for size in tensor.shape]
    return TensorSpec.model_validate({"name": tensor.name, "dtype": dtype, "shape": shape})


def _keys_per_sample(lookups: list[gs.Node]) -> int:
    shapes = [node.inputs[0].shape or [] for node in lookups]
    return max(1, sum(math.prod(n for n in shape[1:] if isinstance(n, int)) for shape in shapes))


def convert(
    model_path: Path,
    folder: Path,
    *,
    name: str,
    min_rows: int = 1,
    fuse: bool = True,
    cache_fraction: float = 0.2,
    max_batch: int = 1024,
) -> Conversion:
    """Write a bundle into `folder`, which exists and holds at most features.json."""
    source = SourceModel.read(model_path)
    graph = source.graph
    signature = Signature(
        inputs=[_spec_of(tensor, model_path) for tensor in graph.inputs],
        outputs=[_spec_of(tensor, model_path) for tensor in graph.outputs],
    )
    tables, left = find_tables(graph, min_rows)
    if not tables:
        reasons = "".join(f"\n  {table} stays: {reason}" for table, reason in left.items())
        raise HotrowError(
            f"{model_path}: found no table to move, expected a Gather of rows from a constant "
            f"float32 matrix{reasons}"
        )
    lookups = [swap_lookups(graph, table, name, i) for i, table in enumerate(tables)]
    model_config = ModelConfig(
        model=name,
        sparse_files=[f"{TABLES}/{table.name}" for table in tables],
        embedding_table_names=[table.name for table in tables],
        embedding_vecsize_per_table=[table.width for table in tables],
        maxnum_catfeature_query_per_table_per_sample=[_keys_per_sample(n) for n in lookups],
        default_value_for_each_table=[table.default_value for table in tables],
        deployed_device_list=[0],
        max_batch_size=max_batch,
        gpucache=True,
        gpucacheper=cache_fraction,
        # We are exact at any threshold; this one makes HPS exact on the same file.
        hit_rate_threshold=1.0,
    )
    for table in tables:
        write_table_chunks(folder / TABLES / table.name, table.chunks())
    graph.cleanup().toposort()
    fused = fuse_interactions(graph) if fuse else 0

    onnx.save(source.export(), folder / GRAPH)
    HpsConfig(supportlonglong=True, models=[model_config]).write(folder / CONFIG)
    records = [
        TableRecord(name=t.name, rows=t.rows, width=t.width, default_value=t.default_value)
        for t in tables
    ]
    write_manifest(folder, name, signature, records)
    return Conversion(records, left, fused)
