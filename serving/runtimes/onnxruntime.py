"""ONNX Runtime on the CPU. The graph is cut at its lookups, which the host tables answer."""

from hotrow.bundle.bundle import GRAPH, Bundle
from hotrow.bundle.signature import Arrays
from hotrow.graph_surgery.ir.interpreter import Interpreter
from hotrow.graph_surgery.ir.protos import import_graph, read_bundle_graph
from hotrow.graph_surgery.passes.interaction import expand_interactions
from hotrow.plugin.lookup.table import open_tables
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

    def _run(self, inputs: Arrays) -> Arrays:
        return self._function(inputs)

    def trace(self, inputs: Arrays) -> Arrays:
        made = [tensor for node in self._graph.nodes for tensor in node.outputs if tensor.name]
        return self._interpreter.function(self._graph.inputs, made)(inputs)
