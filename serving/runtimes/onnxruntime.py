"""The CPU runtime: ONNX Runtime runs the graph, and the host tables answer its lookups."""

from hotrow.bundle.bundle import Bundle
from hotrow.bundle.signature import Arrays
from hotrow.graph_surgery.analysis.batching import with_batching_verdict
from hotrow.graph_surgery.ir.interaction_nodes import expand_interactions
from hotrow.graph_surgery.ir.interpreter import Interpreter
from hotrow.graph_surgery.ir.protos import import_graph, read_bundle_graph
from hotrow.serving.runtimes.native import NativeRuntime
from hotrow.serving.runtimes.program import onnx_program


class OnnxRuntime(NativeRuntime):
    name = "onnxruntime"

    def __init__(self, bundle: Bundle) -> None:
        bundle = with_batching_verdict(bundle)
        super().__init__(bundle, onnx_program(bundle), onnx_program, None)

    def trace(self, inputs: Arrays) -> Arrays:
        model = read_bundle_graph(self._bundle)
        graph = import_graph(model)
        expand_interactions(graph)
        interpreter = Interpreter(
            model,
            self._bundle.graph_path,
            lambda lookup, keys, bags: self._tables[lookup.table_id].lookup(keys, None, bags),
        )
        tensors = [tensor for node in graph.nodes for tensor in node.outputs if tensor.name]
        return interpreter.function(graph.inputs, tensors)(inputs)
