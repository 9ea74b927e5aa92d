"""The child process of `build_engine`. It reads a request, and prints its result last."""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from hotrow.bundle.bundle import Bundle
from hotrow.bundle.calibration import Calibration
from hotrow.common.atomic import replacing_file
from hotrow.common.document import Document
from hotrow.common.errors import HotrowError
from hotrow.graph_surgery.analysis.batching import with_batching_verdict
from hotrow.graph_surgery.ir.nodes import INTERACTION, LOOKUP, add_node, add_unsqueeze, all_nodes
from hotrow.graph_surgery.ir.protos import export_graph, graphs_in, import_graph, read_bundle_graph
from hotrow.graph_surgery.passes.fp8 import quantise_layers
from hotrow.graph_surgery.passes.precision import Precision, lower_precision
from hotrow.serving.engine.library import Flavour, import_tensorrt, loaded_version, start_logger
from hotrow.serving.engine.profile import Shapes


class BuildRequest(Document):
    bundle: str
    weights_folder: str
    """The bundle may have other weights by the time the child opens it."""
    plan: str
    flavour: Flavour
    precision: Precision
    shapes: dict[str, Shapes]
    values: dict[str, Shapes]
    timing_cache: str | None = None


class BuildResult(Document):
    version: str
    size_inputs: list[str]
    """The inputs whose values decide a size, which TensorRT calls shape tensors."""


def _give_softmaxes_two_axes(graph: gs.Graph) -> None:
    """TensorRT has no softmax of a vector."""
    for scope, node in all_nodes(graph, "Softmax", "LogSoftmax"):
        (x,), (y,) = node.inputs, node.outputs
        if x.shape is not None and len(x.shape) == 1:
            row = add_unsqueeze(scope, x, 0, f"{y.name}/row")
            result = add_node(scope, node.op, [row], f"{y.name}/matrix", axis=1)
            add_node(scope, "Reshape", [result, np.array([-1])], y)
    graph.cleanup().toposort()


def graph_for_engine(bundle: Bundle, precision: Precision) -> bytes:
    """Serialise the graph for TensorRT, whose strongly typed networks take precision from it."""
    bundle = with_batching_verdict(bundle)
    stored = read_bundle_graph(bundle)
    graph = import_graph(stored)
    _give_softmaxes_two_axes(graph)
    if precision == "fp8":
        quantise_layers(graph, Calibration.of(bundle).ranges)
    lower_precision(graph, precision)
    # The bundle's id is a hash that covers the graph, so the stored graph cannot contain it.
    for _, node in all_nodes(graph, LOOKUP, INTERACTION):
        node.attrs["bundle_id"] = bundle.manifest.id
    model = export_graph(graph, stored)
    # TensorRT requires axes of one name to have one size, and exporters often reuse names.
    for scope in graphs_in(model.graph):
        del scope.value_info[:]
    for value in model.graph.input:
        for position, dim in enumerate(value.type.tensor_type.shape.dim):
            if dim.dim_value <= 0:
                is_batch = position == 0 and bundle.manifest.is_batched
                dim.dim_param = "batch" if is_batch else f"{value.name}:{position}"
    return bytes(model.SerializeToString())


def _use_timing_cache(config: Any, path: Path) -> Any:
    stored = path.read_bytes() if path.exists() else b""
    # TensorRT may read an unrelated file as an empty cache, which would then overwrite the file.
    magic = bytes(config.create_timing_cache(b"").serialize())[:4]
    cache = config.create_timing_cache(stored) if stored[:4] in (b"", magic) else None
    if cache is None or not config.set_timing_cache(cache, False):
        raise HotrowError(
            f"{path}: found no timing cache of this TensorRT and GPU; name another file"
        )
    return cache


def build(request: BuildRequest) -> BuildResult:
    tensorrt = import_tensorrt(request.flavour)
    logger = start_logger(tensorrt)
    builder = tensorrt.Builder(logger)
    network = builder.create_network(
        1 << int(tensorrt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
    )
    parser = tensorrt.OnnxParser(network, logger)
    bundle = Bundle.open(request.bundle, ["links"]).with_draft(Path(request.weights_folder))
    if not parser.parse(graph_for_engine(bundle, request.precision)):
        raise HotrowError("; ".join(str(parser.get_error(i)) for i in range(parser.num_errors)))

    config = builder.create_builder_config()
    if request.flavour == "tensorrt":
        # TF32 is on by default, and would put scores outside `hotrow verify`'s tolerance.
        config.clear_flag(tensorrt.BuilderFlag.TF32)
    profile = builder.create_optimization_profile()
    for name, shapes in request.shapes.items():
        profile.set_shape(name, shapes.min, shapes.opt, shapes.max)
    inputs = map(network.get_input, range(network.num_inputs))
    size_inputs = [tensor.name for tensor in inputs if tensor.is_shape_tensor]
    for name in size_inputs:
        if (values := request.values.get(name)) is None:
            raise HotrowError(
                f"the values of input {name} decide a size, so it must be one integer"
            )
        profile.set_shape_input(name, values.min, values.opt, values.max)
    config.add_optimization_profile(profile)
    cache = _use_timing_cache(config, Path(request.timing_cache)) if request.timing_cache else None
    engine = builder.build_serialized_network(network, config)
    if engine is None:
        raise HotrowError("; ".join(logger.errors))
    Path(request.plan).write_bytes(engine)
    if request.timing_cache and cache is not None:
        with replacing_file(Path(request.timing_cache)) as draft:
            draft.write_bytes(cache.serialize())
    return BuildResult(version=loaded_version(tensorrt), size_inputs=size_inputs)


if __name__ == "__main__":
    try:
        print(build(BuildRequest.parse(sys.stdin.read(), "the build request")).model_dump_json())
    except (HotrowError, OSError) as error:
        sys.exit(str(error))
