"""Imports a graph that was edited for HPS: its HPS_TRT nodes, and the JSON file they name."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from hotrow.common.errors import HotrowError
from hotrow.graph_surgery.ir.nodes import INTERACTION, LOOKUP
from hotrow.graph_surgery.ir.protos import graphs_in
from hotrow.hps_config.config import HpsConfig, ModelConfig, read_config
from hotrow.plugin import _native
from hotrow.plugin.stores.download import download_tables

_ATTRIBUTES = {"ps_config_file": str, "model_name": str, "table_id": int, "emb_vec_size": int}


@dataclass(frozen=True)
class HpsImport:
    path: Path
    config: HpsConfig
    entry: ModelConfig
    table_ids: dict[str, int]
    """For each stub's name, the id of the table in `entry` that it stands for."""


def _attributes_of(node: onnx.NodeProto, source: Path) -> dict[str, Any]:
    given = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
    if node.op_type == INTERACTION or "combiner" in given:
        raise HotrowError(f"{source} is a bundle's own graph; convert the model that it came from")
    for name, kind in _ATTRIBUTES.items():
        value = given.get(name)
        if isinstance(value, bytes):  # HPS's recipe ends its strings with a null byte.
            given[name] = value.split(b"\0")[0].decode(errors="surrogateescape")
        if not isinstance(given.get(name), kind):
            raise HotrowError(
                f"{source}: {LOOKUP} node {node.name!r}: {name}: found {value!r}, "
                f"expected {'a string' if kind is str else 'an integer'}"
            )
    return given


def _find_config(written: str, source: Path) -> Path:
    """The path was written on another machine, so the model's own folder is tried first."""
    for path in (source.parent / written, source.with_name(Path(written).name), Path(written)):
        if path.is_file():
            return path
    raise HotrowError(
        f"{source}: its {LOOKUP} nodes name {written}, which is not there; give --hps-config FILE"
    )


def stub_hps_nodes(
    model: onnx.ModelProto, source: Path, config_path: Path | None
) -> HpsImport | None:
    """Rewrite each HPS_TRT node as a Gather from a stub, which converts like any other lookup."""
    graphs = graphs_in(model.graph)
    nodes = [node for g in graphs for node in g.node if node.op_type in (LOOKUP, INTERACTION)]
    if not nodes:
        if config_path:
            raise HotrowError(f"{source} has no {LOOKUP} node, so --hps-config does not apply")
        return None
    settings = [_attributes_of(node, source) for node in nodes]
    names = sorted({given["model_name"] for given in settings})
    if len(names) > 1:
        raise HotrowError(f"{source}: its {LOOKUP} nodes name several models: {', '.join(names)}")
    # As in HPS, the first node's configuration applies to all of them.
    path = config_path or _find_config(settings[0]["ps_config_file"], source)
    config = read_config(path)
    entry = config.model_named(names[0], path)

    table_ids: dict[str, int] = {}
    widths = dict(enumerate(entry.embedding_vecsize_per_table))
    for node, given in zip(nodes, settings, strict=True):
        table_id, width = given["table_id"], given["emb_vec_size"]
        if widths.get(table_id) != width:
            raise HotrowError(
                f"{source}: {LOOKUP} node {node.name!r}: found table_id {table_id} of width "
                f"{width}, expected one of {widths} as in {path}"
            )
        stub = f"{LOOKUP}/{entry.table_name(table_id)}"
        if stub not in table_ids:
            zeros = np.zeros((1, width), np.float32)
            model.graph.initializer.append(onnx.numpy_helper.from_array(zeros, stub))
        if table_ids.setdefault(stub, table_id) != table_id:
            raise HotrowError(
                f"{path}: embedding_table_names: found {entry.table_name(table_id)!r} twice, "
                "expected each table to have its own name"
            )
        node.CopyFrom(onnx.helper.make_node("Gather", [stub, *node.input], node.output, node.name))
    download_tables(_native.find_table(str(path), entry.model, i) for i in table_ids.values())
    return HpsImport(path, config.located(path), entry, table_ids)
