"""The child process of `build_engine`. It prints TensorRT's version last."""

import sys
from pathlib import Path
from typing import cast

import onnx

from hotrow.common.errors import HotrowError
from hotrow.graph_surgery.nodes import INTERACTION, LOOKUP, read_model
from hotrow.hps_config.bundle import GRAPH, Bundle
from hotrow.hps_config.signature import DYNAMIC
from hotrow.serving.engine.library import Flavour, error_collector, import_tensorrt


def _graph_with_bundle_id(bundle: Bundle) -> bytes:
    """The id is a checksum of the graph among other things, so the stored graph cannot hold it."""
    model = read_model(bundle.folder / GRAPH)
    for node in model.graph.node:
        if node.op_type in (LOOKUP, INTERACTION):
            node.attribute.append(onnx.helper.make_attribute("bundle_id", bundle.manifest.id))
    return bytes(model.SerializeToString())


def build(bundle: Bundle, plan: Path, flavour: Flavour, opt_batch: int, max_batch: int) -> str:
    tensorrt = import_tensorrt(flavour)
    logger = error_collector(tensorrt)
    builder = tensorrt.Builder(logger)
    network = builder.create_network(
        1 << int(tensorrt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
    )
    parser = tensorrt.OnnxParser(network, logger)
    if not parser.parse(_graph_with_bundle_id(bundle)):
        raise HotrowError("; ".join(str(parser.get_error(i)) for i in range(parser.num_errors)))

    config = builder.create_builder_config()
    if flavour == "tensorrt":
        # TF32 is on by default, and would put scores outside `hotrow verify`'s tolerance.
        config.clear_flag(tensorrt.BuilderFlag.TF32)
    profile = builder.create_optimization_profile()
    for spec in bundle.manifest.inputs:
        if DYNAMIC in spec.shape[1:]:
            raise HotrowError(
                f"input {spec.name}: found shape {spec.shape}, expected only its first axis to vary"
            )
        if spec.shape[:1] == [DYNAMIC]:
            profile.set_shape(spec.name, *([n, *spec.shape[1:]] for n in (1, opt_batch, max_batch)))
    config.add_optimization_profile(profile)
    engine = builder.build_serialized_network(network, config)
    if engine is None:
        raise HotrowError("; ".join(logger.errors))
    plan.write_bytes(engine)
    return str(tensorrt.__version__)


if __name__ == "__main__":
    folder, plan, flavour, opt_batch, max_batch = sys.argv[1:]
    try:
        print(
            build(
                Bundle.open(folder),
                Path(plan),
                cast(Flavour, flavour),
                int(opt_batch),
                int(max_batch),
            )
        )
    except (HotrowError, OSError) as error:
        sys.exit(str(error))
