"""What a bundle can be held to: the model that it was made from, or a running server."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx

from hotrow.bundle.bundle import Bundle
from hotrow.bundle.signature import Arrays
from hotrow.client import Client
from hotrow.common.errors import HotrowError
from hotrow.graph_surgery.importers.source import as_onnx
from hotrow.graph_surgery.importers.tensorflow_source import TensorFlowModel, is_tensorflow_model
from hotrow.graph_surgery.ir.interpreter import Session
from hotrow.graph_surgery.ir.nodes import LOOKUP
from hotrow.graph_surgery.ir.protos import graphs_in, read_model
from hotrow.serving.verify.comparison import Scorer


def _checked(
    path: Path, names: list[str], bundle: Bundle, run: Callable[[Arrays], Arrays]
) -> Callable[[Arrays], Arrays]:
    if set(names) != set(expected := [spec.name for spec in bundle.manifest.inputs]):
        raise HotrowError(f"{path}: found inputs {names}, expected {expected}")
    return functools.partial(
        bundle.manifest.run_in_batches, max_batch=bundle.config.max_batch_size, run=run
    )


@contextmanager
def source_model(path: Path, bundle: Bundle) -> Iterator[Scorer]:
    """The model as its own framework or plain ONNX Runtime scores it, with nothing of ours."""
    if is_tensorflow_model(path):
        loaded = TensorFlowModel.load(path)
        yield Scorer(str(path), _checked(path, loaded.inputs, bundle, loaded.run))
        return
    with as_onnx(path) as onnx_path:
        model = read_model(onnx_path)
        if any(node.op_type == LOOKUP for graph in graphs_in(model.graph) for node in graph.node):
            raise HotrowError(
                f"{path}: found {LOOKUP} nodes, which only a server can run; compare with --url"
            )
        session = Session(model, onnx_path)

        def trace(inputs: Arrays) -> Arrays:
            declared = {value.name: value for value in model.graph.output}
            made = [name for node in model.graph.node for name in node.output if name]
            shown = [declared.get(name, onnx.ValueInfoProto(name=name)) for name in made]
            opened = onnx.ModelProto()
            opened.CopyFrom(model)
            del opened.graph.output[:]
            opened.graph.output.extend(shown)
            return Session(opened, onnx_path).run(inputs)

        yield Scorer(str(path), _checked(path, session.inputs, bundle, session.run), trace)


@contextmanager
def served_model(url: str, name: str) -> Iterator[Scorer]:
    with Client(url, name) as client:
        yield Scorer(f"{name} at {url}", client.predict)
