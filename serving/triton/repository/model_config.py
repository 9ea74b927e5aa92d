"""A model's config.pbtxt."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

from hotrow.bundle.signature import DYNAMIC, TensorSpec
from hotrow.common.triton_protocol import (
    ITEM_KEY_PARAMETER,
    MAX_ROWS_PARAMETER,
    SHARED_PARAMETER,
    TRITON_TYPES,
)
from hotrow.features.encoding.encoder import FEATURES_PARAMETER, encoding_of
from hotrow.serving.engine.record import read_engine_record
from hotrow.serving.triton.repository.deployment import Deployment


def _data_type(spec: TensorSpec) -> str:
    return "TYPE_STRING" if spec.dtype == "string" else f"TYPE_{TRITON_TYPES[spec.numpy_dtype]}"


def _dims(spec: TensorSpec, deployment: Deployment) -> list[int]:
    shape = spec.shape[1:] if deployment.max_batch else spec.shape
    # Triton has no scalars, so one gets an axis, which our backend removes again.
    return shape or [1]


def _add_tensors(config: Any, deployment: Deployment) -> None:
    for spec in deployment.signature.inputs:
        config.input.add(
            name=spec.name,
            data_type=_data_type(spec),
            dims=_dims(spec, deployment),
            allow_ragged_batch=deployment.executor == "tables",
        )
    for spec in deployment.signature.outputs:
        config.output.add(name=spec.name, data_type=_data_type(spec), dims=_dims(spec, deployment))


def _add_execution(config: Any, deployment: Deployment) -> None:
    settings = deployment.settings
    kind = "KIND_GPU" if deployment.gpus else "KIND_CPU"
    group = config.instance_group.add(count=deployment.instances, kind=kind, gpus=deployment.gpus)
    if deployment.is_native:
        config.backend = "hotrow"
        # To Triton an instance is a thread, and the backend needs one only to take requests.
        group.count = 1
        return
    if deployment.executor == "tensorrt_plan":
        config.platform = "tensorrt_plan"
        sizes = read_engine_record(deployment.bundle).values if deployment.bundle else {}
        for declared in config.input:
            declared.is_shape_tensor = declared.name in sizes
        if not sizes:  # A size of zero would be outside the engine's range.
            _add_warm_up(config, deployment)
    else:
        config.backend = "python"
    # No queue policy is set, as it would stall requests: see plugin/triton/gate/queue.cpp.
    if settings.dynamic_batching and deployment.max_batch:
        config.dynamic_batching.preferred_batch_size.extend(settings.preferred_batch_sizes)
        config.dynamic_batching.max_queue_delay_microseconds = settings.queue_delay_us


def _add_warm_up(config: Any, deployment: Deployment) -> None:
    """Only for the batch axis do we know a size that is sure to fit the engine."""
    inputs = deployment.signature.inputs
    if any(DYNAMIC in _dims(spec, deployment) for spec in inputs):
        return
    zeros = {
        s.name: {"data_type": _data_type(s), "dims": _dims(s, deployment), "zero_data": True}
        for s in inputs
    }
    config.model_warmup.add(name="zeros", batch_size=max(1, deployment.max_batch), inputs=zeros)


def _add_steps(config: Any, steps: list[Deployment], version: int) -> None:
    config.platform = "ensemble"
    for step in steps:
        names = step.ensemble_names
        config.ensemble_scheduling.step.add(
            model_name=step.name,
            model_version=version,
            input_map={s.name: names.get(s.name, s.name) for s in step.signature.inputs},
            output_map={s.name: names.get(s.name, s.name) for s in step.signature.outputs},
        )


def _parameters(deployment: Deployment, view: Path) -> dict[str, object]:
    settings = deployment.settings
    parameters: dict[str, object] = {
        "runtime": deployment.executor,
        "view": view,
        "max_queue": settings.max_queue,
        "max_wait_ms": settings.max_wait_ms,
    }
    if deployment.is_native:
        parameters |= {
            "workers": deployment.instances,
            "dynamic_batching": int(settings.dynamic_batching),
            "queue_delay_us": settings.queue_delay_us,
            "preferred_batch_sizes": settings.preferred_batch_sizes,
        }
    if deployment.frozen_tables:
        parameters["frozen_tables"] = deployment.frozen_tables
    if not (bundle := deployment.bundle):
        return parameters | {"hps_config": deployment.source}
    parameters |= {"bundle": bundle.folder, "bundle_id": bundle.manifest.id}
    if bundle.manifest.shared:
        parameters[SHARED_PARAMETER] = json.dumps(bundle.manifest.shared)
    if bundle.manifest.items:
        parameters[ITEM_KEY_PARAMETER] = bundle.manifest.items.key
    if deployment.max_rows:
        parameters[MAX_ROWS_PARAMETER] = deployment.max_rows
    if precision := settings.precision:
        parameters["precision"] = precision
    if (encoding := encoding_of(bundle)) and not bundle.manifest.encoded_inputs:
        # Clients encode raw rows themselves, with the settings of the model that is being served.
        parameters[FEATURES_PARAMETER] = encoding.model_dump_json()
    return parameters


def model_config(
    deployment: Deployment, version: int, view: Path, parameters: Mapping[str, str] | None = None
) -> str:
    """`view` is where the backend finds what it serves, relative to the model's folder.

    `parameters` are added to the model's own, which take precedence.
    """
    config = model_config_pb2.ModelConfig(name=deployment.name, max_batch_size=deployment.max_batch)
    config.version_policy.specific.versions.append(version)
    _add_tensors(config, deployment)
    values = {**(parameters or {}), **_parameters(deployment, view)}
    if steps := deployment.steps(version):
        _add_steps(config, steps, version)
    else:
        _add_execution(config, deployment)
        values |= deployment.parameters
    for key, value in values.items():
        config.parameters[key].string_value = str(value)
    return str(text_format.MessageToString(config, as_utf8=True))
