"""The CPU runtime: ONNX Runtime runs the graph, and the host tables answer its lookups."""

from collections.abc import Mapping

from numpy.typing import ArrayLike

from hotrow.bundle.bundle import Bundle
from hotrow.bundle.file_names import GRAPH
from hotrow.bundle.signature import Arrays
from hotrow.graph_surgery.ir.interaction_nodes import expand_interactions
from hotrow.graph_surgery.ir.interpreter import Interpreter
from hotrow.graph_surgery.ir.protos import import_graph, read_bundle_graph
from hotrow.plugin.lookup.table import one_version, open_tables
from hotrow.serving.runtimes.base import Runtime


class OnnxRuntime(Runtime):
    name = "onnxruntime"

    def __init__(self, bundle: Bundle) -> None:
        super().__init__(bundle)
        model = read_bundle_graph(bundle)
        self._graph = import_graph(model)
        expand_interactions(self._graph)
        tables = open_tables(bundle)
        self._interpreter = Interpreter(
            model,
            bundle.folder / GRAPH,
            lambda lookup, keys, bags: tables[lookup.table_id].lookup(keys, None, bags),
        )
        self._function = self._interpreter.function(self._graph.inputs, self._graph.outputs)

    def predict(self, inputs: Mapping[str, ArrayLike]) -> Arrays:
        # All the lookups of one request must see the same version of each table.
        with one_version():
            return super().predict(inputs)

    def _run(self, inputs: Arrays) -> Arrays:
        return self._function(inputs)

    def trace(self, inputs: Arrays) -> Arrays:
        tensors = [tensor for node in self._graph.nodes for tensor in node.outputs if tensor.name]
        return self._interpreter.function(self._graph.inputs, tensors)(inputs)
