"""Runs a graph in ONNX Runtime on the CPU, cut at its lookups, which the caller answers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import onnxruntime
from numpy.typing import NDArray

from hotrow.bundle.signature import Arrays
from hotrow.bundle.table_files import as_keys
from hotrow.common.errors import HotrowError
from hotrow.graph_surgery.ir.control_flow import bodies_of, run_control_flow
from hotrow.graph_surgery.ir.lookup_nodes import Lookup, lookups_of
from hotrow.graph_surgery.ir.nodes import LOOKUP, all_nodes, captured_by, in_waves, reads, upstream
from hotrow.graph_surgery.ir.protos import export_graph, graphs_in
from hotrow.plugin.lookup.bags import Bags

Answer = Callable[[Lookup, NDArray[np.int64], Bags | None], NDArray[np.float32]]
"""Gives rows for contiguous keys, or one for each bag."""
_Step = Callable[[Arrays], Mapping[str, NDArray[Any]]]
_FATAL_ONLY = 4


class Session:
    """An ONNX Runtime session whose failures are HotrowErrors. Its own share no base class."""

    def __init__(self, model: onnx.ModelProto, source: Path) -> None:
        """External data is looked for beside `source`."""
        self._source = source
        options = onnxruntime.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        # Stages take turns, so one's idle threads must not spin on the next one's cores.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", str(source.absolute().parent)
        )
        try:
            self._session = onnxruntime.InferenceSession(
                model.SerializeToString(), options, ["CPUExecutionProvider"]
            )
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


def look_up(lookup: Lookup, values: Mapping[str, Any], answer: Answer) -> NDArray[Any]:
    """Do on the host all that the GPU's kernel does around the table itself."""
    keys = as_keys(values[lookup.keys.name])
    if lookup.negative_offset and keys.min(initial=0) < 0:
        keys = np.where(keys < 0, keys + lookup.negative_offset, keys)
    if lookup.combiner == "none":
        return answer(lookup, keys, None)
    weights = None if lookup.weights is None else np.reshape(values[lookup.weights.name], -1)
    if lookup.offsets is None:
        shape = keys.shape[:-1]
        offsets = np.arange(np.prod(shape, dtype=int) + 1) * keys.shape[-1]
    else:
        offsets = np.asarray(values[lookup.offsets.name])
        shape = (len(offsets) - 1,)
    bags = Bags.unchecked(keys.size, lookup.combiner, offsets, weights)
    return np.asarray(answer(lookup, keys.reshape(-1), bags).reshape(*shape, lookup.width))


def stand_in(lookup: Lookup, keys: NDArray[np.int64], bags: Bags | None) -> NDArray[Any]:
    """Answers with distinct rows made from the keys, to try a graph out without its tables."""
    phases = (keys[..., None] % 10007 + 1 + lookup.table_id) * np.arange(1, lookup.width + 1)
    rows: NDArray[np.float32] = np.sin(phases, dtype=np.float32) / 4
    if bags is None:
        return rows
    assert bags.offsets is not None
    positions = np.arange(len(keys))
    members = (bags.offsets[:-1, None] <= positions) & (positions < bags.offsets[1:, None])
    shares: NDArray[Any] = members * (np.float32(1) if bags.weights is None else bags.weights)
    if lookup.combiner == "mean":
        totals = shares.sum(axis=1, keepdims=True)
        shares = shares / np.where(totals == 0, 1, totals)
    return np.asarray(shares @ rows, np.float32)


def _needs_the_host(node: gs.Node) -> bool:
    return node.op == LOOKUP or any(all_nodes(body, LOOKUP) for body in node.subgraphs())


@dataclass(frozen=True)
class Interpreter:
    """Turns any part of `model`'s graph into a function. Errors name `source`."""

    model: onnx.ModelProto
    source: Path
    answer: Answer = stand_in

    def function(
        self, inputs: Sequence[gs.Tensor], outputs: Sequence[gs.Tensor], *, ranked: bool = True
    ) -> Callable[[Arrays], Arrays]:
        """Unless `ranked`, the inputs may have other ranks than the graph declares."""
        known = {tensor.name for tensor in inputs}
        steps: list[_Step] = []
        for wave in in_waves(upstream(outputs, known), _needs_the_host):
            steps.append(self._session([t for node in wave for t in reads(node)], known, ranked))
            steps += map(self._host_step, wave)
            known |= {t.name for node in wave for t in (*reads(node), *node.outputs)}
        steps.append(self._session(outputs, known, ranked))

        def run(given: Arrays) -> Arrays:
            values = dict(given)
            for step in steps:
                values |= step(values)
            return {tensor.name: values[tensor.name] for tensor in outputs}

        return run

    def _session(self, tensors: Sequence[gs.Tensor], known: set[str], ranked: bool) -> _Step:
        constants = {t.name: t.values for t in tensors if isinstance(t, gs.Constant)}
        wanted = {t.name: t for t in tensors if t.name not in known and t.name not in constants}
        if not wanted:
            return lambda _: constants
        nodes = upstream(wanted.values(), known)
        read = [t for node in nodes for t in reads(node) if isinstance(t, gs.Variable)]
        inputs = {t.name: t for t in read if t.name in known}
        # A node with several outputs may make one of the known tensors again.
        for node in nodes:
            for tensor in node.outputs:
                inputs.pop(tensor.name, None)
        part = gs.Graph(nodes, list(inputs.values()), list(wanted.values()))
        model = export_graph(part, self.model)
        # Exporters often declare sizes equal that are not, and ONNX Runtime would rely on that.
        for graph in graphs_in(model.graph):
            del graph.value_info[:]
        for value in model.graph.output:
            value.ClearField("type")
        for value in model.graph.input:
            for dim in value.type.tensor_type.shape.dim:
                dim.Clear()
            if not ranked:
                value.type.tensor_type.ClearField("shape")
        session = Session(model, self.source)
        return lambda values: constants | session.run(values)

    def _host_step(self, node: gs.Node) -> _Step:
        if node.op == LOOKUP:
            lookups = lookups_of(node)
            return lambda values: {x.rows.name: look_up(x, values, self.answer) for x in lookups}
        bodies = {
            name: (body, self.function([*body.inputs, *captured_by(body)], body.outputs))
            for name, body in bodies_of(node).items()
        }

        def step(values: Arrays) -> Arrays:
            def run_body(name: str, arguments: Sequence[Any]) -> list[Any]:
                body, function = bodies[name]
                given = zip((tensor.name for tensor in body.inputs), arguments, strict=True)
                results = function(values | dict(given))
                return [results[tensor.name] for tensor in body.outputs]

            inputs = [values.get(tensor.name) for tensor in node.inputs]
            results = run_control_flow(node, inputs, run_body, np)
            return dict(zip((tensor.name for tensor in node.outputs), results, strict=True))

        return step
