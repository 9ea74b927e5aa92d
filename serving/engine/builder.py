"""The child process of `build_engine`. It reads an order, and prints TensorRT's version last."""

import sys
from pathlib import Path
from typing import Any

from hotrow.bundle.bundle import Bundle
from hotrow.common.atomic import replacing_file
from hotrow.common.document import Document
from hotrow.common.errors import HotrowError
from hotrow.graph_surgery.ir.nodes import INTERACTION, LOOKUP, all_nodes
from hotrow.graph_surgery.ir.protos import export_graph, graphs_in, import_graph, read_bundle_graph
from hotrow.graph_surgery.passes.precision import Precision, lower_precision
from hotrow.serving.engine.library import Flavour, error_collector, import_tensorrt
from hotrow.serving.engine.profile import Shapes


class Order(Document):
    bundle: str
    plan: str
    flavour: Flavour
    precision: Precision
    shapes: dict[str, Shapes]
    timing_cache: str | None = None


def graph_for_engine(bundle: Bundle, precision: Precision) -> bytes:
    """Networks are strongly typed, so the precision must be in the graph."""
    stored = read_bundle_graph(bundle)
    graph = import_graph(stored)
    lower_precision(graph, precision)
    # The id is a checksum of the graph among other things, so the stored graph cannot hold it.
    for _, node in all_nodes(graph, LOOKUP, INTERACTION):
        node.attrs["bundle_id"] = bundle.manifest.id
    model = export_graph(graph, stored)
    # TensorRT holds axes of one name to one size, and exporters hand out names carelessly.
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
    # TensorRT may take any bytes for an empty cache, and the file would then be overwritten.
    magic = bytes(config.create_timing_cache(b"").serialize())[:4]
    cache = config.create_timing_cache(stored) if stored[:4] in (b"", magic) else None
    if cache is None or not config.set_timing_cache(cache, False):
        raise HotrowError(
            f"{path}: found no timing cache of this TensorRT and GPU; name another file"
        )
    return cache


def build(order: Order) -> str:
    tensorrt = import_tensorrt(order.flavour)
    logger = error_collector(tensorrt)
    builder = tensorrt.Builder(logger)
    network = builder.create_network(
        1 << int(tensorrt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
    )
    parser = tensorrt.OnnxParser(network, logger)
    if not parser.parse(graph_for_engine(Bundle.open(order.bundle), order.precision)):
        raise HotrowError("; ".join(str(parser.get_error(i)) for i in range(parser.num_errors)))

    config = builder.create_builder_config()
    if order.flavour == "tensorrt":
        # TF32 is on by default, and would put scores outside `hotrow verify`'s tolerance.
        config.clear_flag(tensorrt.BuilderFlag.TF32)
    profile = builder.create_optimization_profile()
    for name, shapes in order.shapes.items():
        profile.set_shape(name, shapes.min, shapes.opt, shapes.max)
    config.add_optimization_profile(profile)
    cache = _use_timing_cache(config, Path(order.timing_cache)) if order.timing_cache else None
    engine = builder.build_serialized_network(network, config)
    if engine is None:
        raise HotrowError("; ".join(logger.errors))
    Path(order.plan).write_bytes(engine)
    if order.timing_cache and cache is not None:
        with replacing_file(Path(order.timing_cache)) as draft:
            draft.write_bytes(cache.serialize())
    return str(tensorrt.__version__)


if __name__ == "__main__":
    try:
        print(build(Order.parse(sys.stdin.read(), "the build order")))
    except (HotrowError, OSError) as error:
        sys.exit(str(error))
