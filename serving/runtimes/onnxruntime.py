"""ONNX Runtime on the CPU. The graph is cut at its lookups, which the host tables answer."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import onnxruntime

from hotrow.common.errors import HotrowError
from hotrow.graph_surgery.interaction import expand_interactions
from hotrow.graph_surgery.nodes import LOOKUP, export_graph, import_graph, read_model
from hotrow.hps_config.bundle import GRAPH, Bundle
from hotrow.hps_config.signature import Arrays
from hotrow.hps_config.table import as_keys
from hotrow.plugin.table import open_tables
from hotrow.serving.runtimes.base import Runtime

_FATAL_ONLY = 4


class Session:
    """An ONNX Runtime session whose failures are HotrowErrors. Its own share no base class."""

    def __init__(self, model: bytes | Path, source: Path) -> None:
        self._source = source
        options = onnxruntime.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        # Stages take turns, so one's idle threads must not spin on the next one's cores.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        try:
            self._session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        except Exception as error:
            raise HotrowError(f"{source}: ONNX Runtime cannot load it: {error}") from None
        self.inputs: list[str] = [value.name for value in self._session.get_inputs()]
        self.outputs: list[str] = [value.name for value in self._session.get_outputs()]

    def run(self, values: Arrays) -> Arrays:
        try:
            results = self._session.run(None, {name: values[name] for name in self.inputs})
        except Exception as error:
            raise HotrowError(f"{self._source}: ONNX Runtime failed: {error}") from None
        return dict(zip(self.outputs, results, strict=True))


@dataclass(frozen=True)
class _Stage:
    """Computes what its lookups need, if anything, and then runs them."""

    session: Session | None
    lookups: list[tuple[str, int, str]]
    """Keys, table id, rows."""


def _session_for(
    graph: gs.Graph, known: set[str], wanted: set[str], like: onnx.ModelProto, source: Path
) -> Session | None:
    if wanted <= known:
        return None
    part = graph.copy()
    tensors = part.tensors()
    part.inputs = [tensors[name] for name in sorted(known) if name in tensors]
    for tensor in part.inputs:
        tensor.inputs.clear()
    part.outputs = [tensors[name] for name in sorted(wanted - known)]
    part.nodes = [node for node in part.nodes if node.outputs]
    part.cleanup(remove_unused_graph_inputs=True)
    return Session(export_graph(part, like).SerializeToString(), source)


def _split(model: onnx.ModelProto, source: Path) -> list[_Stage]:
    graph = import_graph(model)
    expand_interactions(graph)
    # A lookup's stage is the number of lookups on the longest path to its keys.
    depth: dict[str, int] = {}
    by_stage: dict[int, list[gs.Node]] = {}
    for node in graph.nodes:
        stage = max((depth.get(tensor.name, 0) for tensor in node.inputs), default=0)
        if node.op == LOOKUP:
            by_stage.setdefault(stage, []).append(node)
            node.outputs[0].dtype = np.dtype(np.float32)
        depth.update({tensor.name: stage + (node.op == LOOKUP) for tensor in node.outputs})

    stages, known = [], {tensor.name for tensor in graph.inputs}
    for _, nodes in sorted(by_stage.items()):
        lookups = [(n.inputs[0].name, n.attrs["table_id"], n.outputs[0].name) for n in nodes]
        keys = {name for name, _, _ in lookups}
        stages.append(_Stage(_session_for(graph, known, keys, model, source), lookups))
        known |= keys | {name for _, _, name in lookups}
    outputs = {tensor.name for tensor in graph.outputs}
    return [*stages, _Stage(_session_for(graph, known, outputs, model, source), [])]


class OnnxRuntime(Runtime):
    name = "onnxruntime"

    def __init__(self, bundle: Bundle) -> None:
        super().__init__(bundle)
        self._stages = _split(read_model(bundle.folder / GRAPH), bundle.folder / GRAPH)
        self._tables = open_tables(bundle)

    def _run(self, inputs: Arrays) -> Arrays:
        values = dict(inputs)
        for stage in self._stages:
            if stage.session:
                values |= stage.session.run(values)
            for keys, table_id, rows in stage.lookups:
                values[rows] = self._tables[table_id].lookup(as_keys(values[keys]))
        return {spec.name: values[spec.name] for spec in self._bundle.manifest.outputs}
