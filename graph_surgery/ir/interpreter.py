"""Runs a graph on the CPU: ONNX Runtime runs the parts between lookups, and a callback the rest."""

import itertools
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
from hotrow.graph_surgery.ir.nodes import (
    LOOKUP,
    all_nodes,
    captured_by,
    group_by_depth,
    reads,
    upstream,
)
from hotrow.graph_surgery.ir.protos import export_graph, graphs_in
from hotrow.plugin.lookup.bags import Bags

LookupFunction = Callable[[Lookup, NDArray[np.int64], Bags | None], NDArray[np.float32]]
"""Returns a row for each of the contiguous keys, or one pooled row for each bag."""
_Step = Callable[[Arrays], Mapping[str, NDArray[Any]]]
_FATAL_ONLY = 4


class Session:
    """Wraps an ONNX Runtime session, whose exceptions share no base class, to raise HotrowError."""

    def __init__(self, model: onnx.ModelProto, source: Path) -> None:
        """`source` is named in errors, and the model's external data must lie in its folder."""
        self._source = source
        options = onnxruntime.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        # Sessions run one after another, so an idle one's threads must not spin on the cores.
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


def look_up(lookup: Lookup, values: Mapping[str, Any], lookup_rows: LookupFunction) -> NDArray[Any]:
    """Run one lookup on the host, wrapping negative keys and forming bags as the GPU does."""
    keys = as_keys(values[lookup.keys.name])
    if lookup.negative_offset and keys.min(initial=0) < 0:
        keys = np.where(keys < 0, keys + lookup.negative_offset, keys)
    if lookup.combiner == "none":
        return lookup_rows(lookup, keys, None)
    weights = None if lookup.weights is None else np.reshape(values[lookup.weights.name], -1)
    if lookup.offsets is None:
        shape = keys.shape[:-1]
        offsets = np.arange(np.prod(shape, dtype=int) + 1) * keys.shape[-1]
    else:
        offsets = np.asarray(values[lookup.offsets.name])
        shape = (len(offsets) - 1,)
    bags = Bags.unchecked(keys.size, lookup.combiner, offsets, weights)
    return np.asarray(lookup_rows(lookup, keys.reshape(-1), bags).reshape(*shape, lookup.width))


def pool_rows(rows: NDArray[np.float32], bags: Bags, combiner: str) -> NDArray[np.float32]:
    """Pool one row for each key into one for each bag. A mean divides by the sum of the weights."""
    assert bags.offsets is not None
    weights = np.ones(len(rows), np.float32) if bags.weights is None else bags.weights
    pooled = np.zeros((bags.count, rows.shape[1]), np.float32)
    for bag, (first, last) in enumerate(itertools.pairwise(bags.offsets)):
        pooled[bag] = weights[first:last] @ rows[first:last]
        total = weights[first:last].sum()
        if combiner == "mean" and total != 0:
            pooled[bag] /= total
    return pooled


def fake_rows(lookup: Lookup, keys: NDArray[np.int64], bags: Bags | None) -> NDArray[Any]:
    """Compute distinct rows from the keys, so that a graph can be tried without its tables."""
    phases = (keys[..., None] % 10007 + 1 + lookup.table_id) * np.arange(1, lookup.width + 1)
    rows: NDArray[np.float32] = np.sin(phases, dtype=np.float32) / 4
    return rows if bags is None else pool_rows(rows, bags, lookup.combiner)


def _contains_lookup(node: gs.Node) -> bool:
    return node.op == LOOKUP or any(all_nodes(body, LOOKUP) for body in node.subgraphs())


@dataclass(frozen=True)
class Interpreter:
    """Turns any part of `model`'s graph into a Python function. Its errors name `source`."""

    model: onnx.ModelProto
    source: Path
    lookup_rows: LookupFunction = fake_rows

    def function(
        self, inputs: Sequence[gs.Tensor], outputs: Sequence[gs.Tensor], *, check_ranks: bool = True
    ) -> Callable[[Arrays], Arrays]:
        """Without `check_ranks`, the inputs may have other ranks than the graph declares."""
        known = {tensor.name for tensor in inputs}
        steps: list[_Step] = []
        for group in group_by_depth(upstream(outputs, known), _contains_lookup):
            steps.append(
                self._session_step([t for node in group for t in reads(node)], known, check_ranks)
            )
            steps += map(self._lookup_step, group)
            known |= {t.name for node in group for t in (*reads(node), *node.outputs)}
        steps.append(self._session_step(outputs, known, check_ranks))

        def run(given: Arrays) -> Arrays:
            values = dict(given)
            for step in steps:
                values |= step(values)
            return {tensor.name: values[tensor.name] for tensor in outputs}

        return run

    def _session_step(
        self, tensors: Sequence[gs.Tensor], known: set[str], check_ranks: bool
    ) -> _Step:
        constants = {t.name: t.values for t in tensors if isinstance(t, gs.Constant)}
        wanted = {t.name: t for t in tensors if t.name not in known and t.name not in constants}
        if not wanted:
            return lambda _: constants
        nodes = upstream(wanted.values(), known)
        read = [t for node in nodes for t in reads(node) if isinstance(t, gs.Variable)]
        inputs = {t.name: t for t in read if t.name in known}
        # A node with several outputs may recompute a known tensor, which is then not an input.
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
            if not check_ranks:
                value.type.tensor_type.ClearField("shape")
        session = Session(model, self.source)
        return lambda values: constants | session.run(values)

    def _lookup_step(self, node: gs.Node) -> _Step:
        """Run a lookup, or a control flow node that has one inside."""
        if node.op == LOOKUP:
            lookups = lookups_of(node)
            return lambda values: {
                x.rows.name: look_up(x, values, self.lookup_rows) for x in lookups
            }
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
