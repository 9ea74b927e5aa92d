"""Writes a program: all that the native executor needs to run a model, apart from its tables.

serving/backend/executor/program.cpp reads it. A program is made anew each time a model is loaded,
and names libraries on this machine, so it is no part of a bundle.
"""

import dataclasses
import json
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, get_args

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import onnxruntime

from hotrow.bundle.bundle import Bundle
from hotrow.bundle.signature import MOST_CANDIDATES, Signature
from hotrow.common.errors import HotrowError
from hotrow.graph_surgery.ir.interaction_nodes import expand_interactions
from hotrow.graph_surgery.ir.lookup_nodes import Combiner, Lookup, lookups_of
from hotrow.graph_surgery.ir.nodes import DOMAIN, FLOAT32, INT64, LOOKUP, add_cast, all_nodes
from hotrow.graph_surgery.ir.protos import export_graph, graphs_in, import_graph, read_bundle_graph
from hotrow.graph_surgery.passes.batching.plan import BatchPlan, plan_batches

_FORMAT_VERSION = 3
# A group is large enough for a GPU's matrix units, and small enough to waste little of a CPU.
_GROUP_SIZES = {"gpu": 64, "cpu": 16}
# Where a model's rows are users, its batch limit allows this many candidates for each.
_CANDIDATES_PER_ROW = 8


@dataclass(frozen=True)
class Program:
    description: dict[str, Any]
    graph: bytes = b""
    """The serialised graph for ONNX Runtime."""
    weights: bytes = b""
    """The arguments of compiled code, packed."""

    @classmethod
    def of(
        cls, signature: Signature, plan: BatchPlan, max_size: int, group: int = 1, **parts: Any
    ) -> Self:
        limits = {"group_size": group, "most_candidates": MOST_CANDIDATES}
        description = {
            "format_version": _FORMAT_VERSION,
            "inputs": [spec.model_dump() for spec in signature.inputs],
            "outputs": [spec.model_dump() for spec in signature.outputs],
            "plan": plan.describe(signature) | limits,
            "max_size": max_size,
            "sample_keys": 0,
            "marks_unknown_items": False,
            "weights_id": "",
            "is_draft": False,
            "onnx": None,
            "compiled": None,
        }
        return cls(description | parts)

    @property
    def text(self) -> str:
        return json.dumps(self.description)

    def write(self, folder: Path) -> None:
        (folder / "program.json").write_text(self.text, encoding="utf-8")
        self.write_weights(folder)

    def write_weights(self, folder: Path) -> None:
        (folder / "graph.onnx").write_bytes(self.graph)
        (folder / "weights.bin").write_bytes(self.weights)


def group_size(on_gpu: bool) -> int:
    """The number of candidates in each of the groups that ranking requests are cut into."""
    return _GROUP_SIZES["gpu" if on_gpu else "cpu"]


def describe_lookup(lookup: Lookup, keys_by_row: Collection[str] = ()) -> dict[str, Any]:
    return {
        "table": lookup.table_id,
        "combiner": get_args(Combiner).index(lookup.combiner),
        "negative_offset": lookup.negative_offset,
        "has_offsets": lookup.offsets is not None,
        "has_weights": lookup.weights is not None,
        "is_by_row": lookup.keys.name in keys_by_row and lookup.offsets is None,
    }


def _onnxruntime_library() -> str:
    folder = Path(onnxruntime.__file__).parent / "capi"
    for library in folder.glob("libonnxruntime.so*"):
        return str(library)
    raise HotrowError(f"{folder} has no libonnxruntime.so; reinstall onnxruntime from its wheel")


def _replace_lookups(graph: gs.Graph) -> list[Lookup]:
    """Give each lookup a node of the executor's custom operator, and return them in its order."""
    lookups: list[Lookup] = []
    for scope, node in all_nodes(graph, LOOKUP):
        own = lookups_of(node)
        node.inputs.clear()
        node.outputs.clear()
        for lookup in own:
            name = lookup.rows.name
            inputs = [add_cast(scope, lookup.keys, INT64, f"{name}/keys")]
            if lookup.offsets is not None:
                inputs.append(add_cast(scope, lookup.offsets, INT64, f"{name}/offsets"))
            if lookup.weights is not None:
                inputs.append(add_cast(scope, lookup.weights, FLOAT32, f"{name}/weights"))
            attributes = {"node": len(lookups), "width": lookup.width}
            scope.nodes.append(gs.Node("Lookup", None, attributes, inputs, [lookup.rows], DOMAIN))
            lookups.append(lookup)
    graph.cleanup().toposort()
    return lookups


def _forget_declared_sizes(model: onnx.ModelProto, lookups: list[Lookup]) -> None:
    """Exporters often declare sizes equal that are not, and ONNX Runtime would rely on that."""
    # ONNX Runtime cannot infer the shape of our operator's output, and fuses less without it.
    shapes = {
        lookup.rows.name: [*[None] * (len(lookup.rows.shape) - 1), lookup.width]
        for lookup in lookups
        if lookup.rows.shape
    }
    float_type = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(FLOAT32))
    for graph in graphs_in(model.graph):
        kept = [value.name for value in graph.value_info if value.name in shapes]
        del graph.value_info[:]
        for name in kept:
            graph.value_info.append(
                onnx.helper.make_tensor_value_info(name, float_type, shapes[name])
            )
    for value in model.graph.output:
        value.ClearField("type")
    for value in model.graph.input:
        for size in value.type.tensor_type.shape.dim:
            if size.dim_value <= 0:
                size.Clear()


def onnx_program(bundle: Bundle, max_batch: int | None = None, *, on_gpu: bool = False) -> Program:
    """The program with which ONNX Runtime runs a bundle on the CPU.

    With `on_gpu`, it is the base of a program whose compiled code runs on a GPU.
    """
    source = read_bundle_graph(bundle)
    graph, plan = plan_batches(import_graph(source), bundle.manifest)
    expand_interactions(graph)
    lookups = _replace_lookups(graph)
    model = export_graph(graph, source)
    _forget_declared_sizes(model, lookups)
    described = {
        "library": _onnxruntime_library(),
        "inputs": [tensor.name for tensor in graph.inputs],
        "outputs": [tensor.name for tensor in graph.outputs],
        "lookups": [[describe_lookup(lookup)] for lookup in lookups],
    }
    max_size, group = max_batch or bundle.config.max_batch_size, group_size(on_gpu)
    if plan.is_stacked:
        max_size = max(group, max_size * (_CANDIDATES_PER_ROW if plan.candidate_axis else 1))
    has_items = bundle.manifest.items is not None
    program = Program.of(
        bundle.manifest,
        plan,
        max_size,
        group,
        onnx=described,
        marks_unknown_items=has_items,
        weights_id=bundle.weights,
        is_draft=bundle.draft is not None,
    )
    return dataclasses.replace(program, graph=model.SerializeToString())
